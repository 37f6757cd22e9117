"""Several files as one set of rows: reading them on all the cores, mixing them, and holding a share out."""

import collections
import os
import pickle
import random
import signal

import numpy as np
import pandas as pd
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shoal._data import DataOptions, Selection, prepare, prepare_prompts, scanning
from shoal.errors import ConfigError, DataError
from tests.cli.conftest import write_rows
from tests.data.tokenizers import family_tokenizer


def sums(count, start=0):
    return [{"question": f"What is {n} + 1?", "answer": str(n + 1)} for n in range(start, start + count)]


def stored(paths, cache, **options):
    return prepare(paths, family_tokenizer("chatml"), DataOptions(**options), cache)


@pytest.fixture
def forking(monkeypatch):
    """Small batches, on two processes."""
    monkeypatch.setattr(scanning, "_BATCH_ROWS", 7)
    monkeypatch.setattr(scanning, "usable_cpus", lambda: 2)


@given(st.lists(st.tuples(st.integers(1, 40), st.floats(0.05, 5)), min_size=2, max_size=4))
def test_a_mix_has_every_row_and_each_source_has_its_share(sources):
    sizes, weights = zip(*sources, strict=True)
    indices = Selection(tuple((str(size), size) for size in sizes), weights).indices(None)
    times, start = np.bincount(indices), 0
    assert len(times) == sum(sizes) and times.min() == 1
    for size, weight in sources:
        own = times[start : (start := start + size)]
        assert own.max() - own.min() <= 1
        assert own.sum() == pytest.approx(len(indices) * weight / sum(weights), abs=len(sources))
        # Without shuffling, the first half of an epoch has half of each source.
        assert np.isin(indices[: len(indices) // 2], range(start - size, start)).sum() == pytest.approx(
            own.sum() / 2, abs=2
        )


@given(
    st.lists(st.integers(0, 30), min_size=2, max_size=80).filter(lambda keys: len({*keys}) > 1), st.floats(0.01, 0.99)
)
def test_a_share_parts_no_equal_rows_whatever_their_order(keys, share):
    def sides(keys):
        keys, sources = np.array(keys, np.uint64), (("a", len(keys) // 2), ("b", len(keys) - len(keys) // 2))
        return [sorted(keys[Selection(sources, None, share, side).indices(keys)].tolist()) for side in (False, True)]

    trained, held_out = sides(keys)
    assert trained and held_out and not {*trained} & {*held_out} and sorted(trained + held_out) == sorted(keys)
    assert abs(len(held_out) - share * len(keys)) <= max(collections.Counter(keys).values())
    assert sides(random.Random(0).sample(keys, len(keys))) == [trained, held_out]


def test_what_cannot_be_split_or_mixed_is_refused():
    with pytest.raises(ConfigError, match="no two of its rows differ"):
        Selection((("a", 3),), None, 0.5).indices(np.zeros(3, np.uint64))
    with pytest.raises(ConfigError, match="an epoch would have 1,000,000,001,000 rows"):
        Selection((("a", 1000), ("b", 1)), (1e-9, 1)).indices(None)
    with pytest.raises(ConfigError, match="No row of --data b is left"):
        Selection((("a", 1), ("b", 0)), (1, 1)).indices(None)


def test_equal_rows_stay_together_in_any_layout_and_with_any_id(tmp_path):
    chats = [
        {
            "id": n,
            "messages": [{"role": "user", "content": row["question"]}, {"role": "assistant", "content": row["answer"]}],
        }
        for n, row in enumerate(sums(50))
    ]
    pd.DataFrame(sums(50)).to_parquet(tmp_path / "b.parquet")
    rows = stored([write_rows(tmp_path / "a.jsonl", chats), tmp_path / "b.parquet"], tmp_path / "cache")
    sides = [rows.select(Selection((("a", 50), ("b", 50)), None, 0.1, side)) for side in (False, True)]
    trained, held_out = ([row.input_ids.tobytes() for row in pickle.loads(pickle.dumps(side))] for side in sides)
    assert (len(held_out), len({*held_out}), {*trained} & {*held_out}) == (10, 5, set())
    for side in sides:
        assert side.summary.target_tokens == sum(row.targets.sum() for row in side)
        assert side.lengths.tolist() == [len(row.input_ids) for row in side] and side.summary.tokens == sum(
            side.lengths
        )


def test_files_give_the_rows_that_one_file_of_them_would(tmp_path):
    rows = [*sums(20), {"question": "Q", "answer": ""}]
    parts = [write_rows(tmp_path / name, some) for name, some in {"a": rows[:9], "empty": [], "b": rows[9:]}.items()]
    several = stored(parts, tmp_path / "cache")
    assert several.digest == stored(write_rows(tmp_path / "all", rows), tmp_path / "cache").digest
    dropped, empty = several.summary.warnings()
    assert "1 row (b line 12) with nothing to train" in dropped and empty == "No row comes from empty."
    assert str(several.place(10, parts).error("")) == f"{parts[2]}, line 2: "


@pytest.mark.parametrize("read", [prepare, prepare_prompts])
def test_two_processes_store_what_one_does(tmp_path, monkeypatch, forking, read):
    path = write_rows(tmp_path / "rows", [*sums(100), {"question": "", "answer": ""}, *sums(100, 100)])
    children = set()

    def entry(name):
        def note(_):
            children.update(psutil.Process().children())

        rows = read(path, family_tokenizer("chatml"), DataOptions(), tmp_path / name, note)
        return {file.name: file.read_bytes() for file in rows.folder.iterdir()}

    before, two = {*psutil.Process().children()}, entry("two")
    assert len(children - before) == 2 and {*psutil.Process().children()} == before
    monkeypatch.setattr(scanning, "usable_cpus", lambda: 1)
    monkeypatch.setattr(scanning, "_BATCH_ROWS", 1000)
    assert entry("one") == two


def test_the_first_error_is_the_one_raised(tmp_path, forking):
    path = write_rows(tmp_path / "rows", [*sums(60), {"question": "Q"}, *sums(3)])
    path.write_text(path.read_text() + "broken")
    with pytest.raises(DataError, match="line 61: the row has no 'answer'"):
        stored(path, tmp_path / "cache")


def test_a_killed_process_is_an_error_and_no_hang(tmp_path, forking):
    path, before = write_rows(tmp_path / "rows", sums(2000)), {*psutil.Process().children()}

    def kill(_):
        for child in {*psutil.Process().children()} - before:
            before.add(child)
            os.kill(child.pid, signal.SIGKILL)

    with pytest.raises(DataError, match="was killed"):
        prepare(path, family_tokenizer("chatml"), DataOptions(), tmp_path / "cache", kill)
    assert not list(tmp_path.glob("cache/rows-*"))
