import errno
import json
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest

from shoal._data.options import DataOptions
from shoal._data.training_rows import inspect, prepare
from shoal.errors import DataError, RunDirectoryError
from tests.data.tokenizers import family_tokenizer

ROWS = [{"question": f"{index}+1", "answer": f"{index + 1}"} for index in range(300)]


@pytest.fixture
def data(tmp_path):
    path = tmp_path / "data"
    path.write_text(json.dumps(ROWS))
    return path


def run(data, family="chatml", **options):
    """The rows, and the progress reports, of which a reused cache has none."""
    progress = []
    rows = prepare(data, family_tokenizer(family), DataOptions(**options), data.parent / "cache", progress.append)
    return rows, progress


def entries(data):
    return list(data.parent.glob("cache/rows-*"))


def test_stored_rows_are_the_inspected_ones(data):
    rows, progress = run(data)
    summary, views = inspect(data, family_tokenizer("chatml"), DataOptions(), limit=len(ROWS))
    assert (rows.summary, summary.warnings(), progress) == (summary, [], [300])
    assert [example.input_ids.tolist() for example in rows] == [view.input_ids for view in views]
    assert rows.lengths.tolist() == [len(view.input_ids) for view in views]
    assert sum(example.targets.sum() for example in rows) == summary.target_tokens
    assert (rows[-1].input_ids.dtype, rows[np.int64(0)].targets.dtype) == (np.int64, np.bool_)
    with pytest.raises(IndexError):
        rows[len(rows)]


def test_rows_pickle_as_a_path(data):
    rows, _ = run(data)
    last = rows[299]
    pickled = pickle.dumps(rows)
    assert len(pickled) < 1000
    assert np.array_equal(pickle.loads(pickled)[299].input_ids, last.input_ids)


def test_the_cache_is_reused_until_an_input_changes(data):
    first, _ = run(data)
    again, progress = run(data)
    assert (again.digest, again.summary, progress) == (first.digest, first.summary, [])
    assert run(data, max_length=100)[1]
    assert run(data, "nested", max_length=100)[1]
    data.write_text(json.dumps(ROWS[::-1]))
    last, progress = run(data, "nested", max_length=100)
    assert progress and len(entries(data)) == 4
    last.evict_others()
    assert len(entries(data)) == 1 and last.largest_id() > 0


def test_the_digest_follows_the_rows_and_not_the_file(data):
    digest = run(data)[0].digest
    data.write_text("Question;Answer\r\n" + "\r\n".join(";".join(row.values()) for row in ROWS), "utf-16")
    assert run(data)[0].digest == digest
    data.write_text(json.dumps(ROWS[::-1]))
    assert run(data)[0].digest != digest


@pytest.mark.parametrize("name", ["tokens.bin", "targets.bin", "lengths.bin", "manifest.json"])
def test_a_damaged_cache_is_rebuilt(data, name):
    digest = run(data)[0].digest
    file = entries(data)[0] / name
    file.write_bytes(b"\xff" + file.read_bytes()[1:])
    rows, progress = run(data)
    assert (rows.digest, progress[-1]) == (digest, len(ROWS))


def test_what_a_killed_run_left_is_removed_and_nothing_else(data):
    for name in ("rows-partial", "notes"):
        (data.parent / "cache" / name).mkdir(parents=True)
    run(data)
    assert len(entries(data)) == 1
    assert (data.parent / "cache/notes").exists()


def test_a_full_disk_is_named_and_spares_the_last_entry(data, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    run(data)
    before = entries(data)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(RunDirectoryError, match="the disk is full"):
        run(data, max_length=100)
    assert entries(data) == before


def test_a_broken_last_row_leaves_no_entry(data):
    data.write_text(json.dumps([*ROWS, {}]))
    with pytest.raises(DataError):
        run(data)
    assert not entries(data)


def test_a_file_that_changes_while_it_is_read(data):
    def append(_):
        data.write_text(data.read_text() + "\n")

    with pytest.raises(DataError, match="changed while it was being read"):
        prepare(data, family_tokenizer("chatml"), DataOptions(), data.parent / "cache", append)


def test_the_package_imports_nothing_slow():
    code = "import sys, shoal._data; assert not {'torch', 'transformers', 'pyarrow'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
