"""`data=` as a list of dicts, a pandas frame or a `datasets.Dataset`."""

import contextlib
import datetime
import re
import stat
import tomllib
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest

from shoal.errors import ConfigError, DataError
from shoal.recipes import grpo, sft
from shoal.recipes._rows_in_memory import save_rows
from shoal.train import Callback
from tests.cluster.worlds import RayWorld, ray_head
from tests.support import events, read_lines


def saved(folder, rows, ignored=()):
    save_rows("data", rows, folder / "data.rows", ignored)
    return read_lines(folder / "data.rows")


def test_rows_train_as_their_file_does_and_resume_in_any_form(shoal, given, rows, data, tmp_path):
    from_file = sft(**given | {"out": tmp_path / "file", "eval_data": data})
    run = sft(**given | {"data": rows, "eval_data": pd.DataFrame(rows)})
    assert list(run.metrics_dataframe["loss"]) == list(from_file.metrics_dataframe["loss"])
    assert run.metrics["eval_loss"] == from_file.metrics["eval_loss"]

    for same in (pd.DataFrame(rows), datasets.Dataset.from_list(rows), data):
        assert sft(**given | {"data": same}).metrics == run.metrics
    with pytest.raises(ConfigError, match=r"`data` was <rows in memory> \(20 rows.*now <rows in memory> \(19 rows"):
        sft(**given | {"data": rows[1:]})

    config = tmp_path / "run" / "config.toml"
    assert tomllib.loads(config.read_text())["data"] == "<rows in memory>"
    assert "was rows in memory" in shoal("sft", "--config", config, expect=2).err
    assert sft(config=config, data=rows, eval_data=rows, steps=4).metrics["step"] == 4


def test_copies_of_the_rows_are_private_and_the_temporary_one_is_removed(given, rows, tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    modes = []

    class Look(Callback):
        def on_start(self, path):
            copies = [*scratch.glob("shoal-rows-*"), Path(path, ".tokens/train")]
            modes.extend(stat.S_IMODE(one.stat().st_mode) for one in copies)

    sft(**given | {"data": rows}, callbacks=[Look()])
    assert modes == [0o700, 0o700] and not [*scratch.glob("shoal-rows-*")]


def test_rows_resume_at_a_url(given, rows, s3):
    given |= {"data": rows, "out": f"{s3.url}/run"}
    first = sft(**given)
    run = sft(**given | {"steps": 4})
    assert run.model == f"{s3.url}/run/model" and run.history[:3] == first.history and run.metrics["step"] == 4
    assert sft(**given | {"steps": 4}).metrics == run.metrics


@pytest.mark.slow
@pytest.mark.isolated
def test_rows_and_a_lambda_reach_workers_on_ray(given, policy, rows, tmp_path):
    given |= {"model": policy, "data": rows, "steps": 1, "batch_size": 2, "max_new_tokens": 8, "deterministic": True}
    given["reward"] = lambda completions: [len(set(one)) for one in completions]
    with ray_head() as head, contextlib.closing(RayWorld(head)) as world:
        world.add(cpus=2)
        on_ray = grpo(**given, cluster="ray")
    assert on_ray.metrics["grad_norm"] == grpo(**given | {"out": tmp_path / "here"}).metrics["grad_norm"] > 0


def test_errors_and_warnings_name_a_rows_index(given, rows, tmp_path, caplog):
    with pytest.raises(DataError, match=r"^data, index 20: .*answer"):
        sft(**given | {"data": pd.DataFrame([*rows, {"question": "1 + 1"}])})
    with pytest.raises(DataError, match=r"^eval_data, index 0: .*answer"):
        sft(**given | {"eval_data": [{"question": "1 + 1", "answer": float("nan")}]})
    assert not events(tmp_path / "run")
    sft(**given | {"data": [*rows, {"question": "1 + 1", "answer": ""}]})
    assert re.search(r"Dropped 1 row \(index 20\)", caplog.text)


def test_values_keep_their_meaning(tmp_path):
    row = {
        "n": np.int64(2**60 + 1),
        "x": np.float64(0.1),
        "ok": np.True_,
        "ids": np.array([[1], [2]]),
        "é": ("a", None),
    }
    dates = {"day": datetime.date(2024, 1, 2), "at": np.datetime64("2024-01-02T03:04", "ns"), "image": object()}
    assert saved(tmp_path, [row, dates], ignored=["Image"]) == [
        {"n": 2**60 + 1, "x": 0.1, "ok": True, "ids": [[1], [2]], "é": ["a", None]},
        {"day": "2024-01-02", "at": "2024-01-02T03:04:00.000000000"},
    ]


def test_a_frames_empty_cells_are_none_and_its_named_index_is_a_column(tmp_path):
    columns = {"q": ["a", "b"], "n": pd.array([1, None]), "x": [0.5, np.nan], "at": pd.to_datetime([None, None])}
    assert saved(tmp_path, pd.DataFrame(columns).set_index("q")) == [
        {"q": "a", "n": 1, "x": 0.5, "at": None},
        {"q": "b", "n": None, "x": None, "at": None},
    ]


def test_a_datasets_dicts_do_not_gain_the_keys_of_other_rows(tmp_path):
    rows = [{"arguments": {"city": "Oslo"}}, {"arguments": {"days": 2}}]
    assert saved(tmp_path, datasets.Dataset.from_list(rows).with_format("numpy")) == rows


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "data has no rows"),
        (pd.DataFrame(columns=["text"]), "data has no rows"),
        ((row for row in [{"text": "a"}]), r"not generator\. Give list"),
        (5, "data must be a path, a list of dicts"),
        (datasets.DatasetDict(train=datasets.Dataset.from_list([{"text": "a"}])), "DatasetDict.*Give one split"),
        ({"text": ["a", "b"]}, "turn columns into rows"),
        ([{"text": "a"}, "b"], "index 1: a row must be a dict, not str"),
        ([{"text": "a", "tags": [{"b"}]}], "index 0: 'tags' cannot be used: JSON has no set.*ignore_column='tags'"),
        ([{"text": "a", "scores": {1: 2}}], "keys of a dict must be text"),
        (pd.DataFrame([["a", "b"]], columns=["text", "text"]), "two columns named 'text'"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_is_not_rows_is_refused(given, tmp_path, rows, message):
    with pytest.raises(DataError, match=message):
        sft(**given | {"data": rows})
    assert not (tmp_path / "run").exists()
