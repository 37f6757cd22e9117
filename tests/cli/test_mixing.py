"""Runs on several sources, and on a held-out share."""

import os
import signal
import tomllib

import pandas as pd
import pytest

from shoal import recipes
from shoal.errors import ConfigError, DataError
from tests.cli.conftest import metrics, write_rows, write_sums
from tests.support import read_lines, status


def test_a_mix_is_the_same_after_a_resume_a_resize_and_a_kill(sft, data, tmp_path, at_step):
    other = write_rows(tmp_path / "other.jsonl", [{"text": "word " * count} for count in range(1, 6)])
    flags = [
        "--data",
        f"{data}@1",
        "--data",
        f"{other}@3",
        "--eval-data",
        0.1,
        "--deterministic",
        "--schedule",
        "constant",
    ]
    said = sft(*flags, "--steps", 12, "--out", tmp_path / "calm").out
    assert "sums.jsonl is 25.0% of the mix" in said and "Holding out 2 of 25 rows" in said
    sft(*flags, "--steps", 3)
    at_step[6] = lambda: os.kill(status(tmp_path / "run")["workers"][0]["pid"], signal.SIGKILL)
    sft(*flags, "--steps", 12, "--workers", 2)
    for name in ("loss", "tokens", "initial_eval_loss"):
        assert metrics(tmp_path / "run", name) == metrics(tmp_path / "calm", name)

    assert tomllib.loads((tmp_path / "run/config.toml").read_text())["data"] == [f"{data}@1", f"{other}@3"]
    for change in ([*flags[:3], f"{other}@2", *flags[4:]], [*flags[:5], 0.3, *flags[6:]]):
        assert "--data was" in sft(*change, "--steps", 13, expect=2).err


def test_a_held_out_file_that_overlaps_the_training_data_is_reported(sft, data, tmp_path):
    fresh, trained = read_lines(write_sums(tmp_path / "fresh", 4, seed=9)), read_lines(data)
    held_out = write_rows(tmp_path / "test.jsonl", [*fresh, *({"id": 1, **row} for row in trained[:3])])
    said = sft("--eval-data", held_out, "--steps", 1).err
    assert "test.jsonl: The training data also has 3 rows (lines 5, 6, 7) of these 7 held-out ones" in said


@pytest.mark.parametrize(
    ("value", "message"),
    [("1", "a share between 0 and 1"), ("200", "a share between 0 and 1"), ("org/name@2", "takes no weight")],
)
def test_a_bad_held_out_set(sft, value, message):
    assert message in sft("--eval-data", value, expect=2).err


def test_a_mix_from_python_and_in_rl(model, data, tmp_path):
    rows, given = read_lines(write_sums(tmp_path / "more", 4, seed=5)), {"model": model, "progress": False, "steps": 1}
    mix = [(data, 1), (rows, 1), pd.DataFrame(rows)]
    run = recipes.grpo(**given, data=mix, eval_data=0.1, out=tmp_path / "a", reward="regex:[a-m]", max_new_tokens=3)
    assert "eval_reward" in run.metrics
    assert tomllib.loads((tmp_path / "a/config.toml").read_text())["data"][1:] == [
        "<rows in memory>@1",
        "<rows in memory>",
    ]
    with pytest.raises(DataError, match=r"data\[1\], index 4: the row has no 'answer'"):
        recipes.sft(**given, data=[data, [*rows, {"question": "Q"}]], out=tmp_path / "b")
    with pytest.raises(ConfigError, match="does not exist"):
        recipes.sft(**given, data=["some text"], out=tmp_path / "b")
