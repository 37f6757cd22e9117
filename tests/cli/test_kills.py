"""`shoal sft` is killed at its writes. tests/test_kills.py kills the parts that write, at every one."""

import random
import shutil

import pytest
from safetensors.torch import load_file

from shoal._base.export_record import is_as_written, read_record
from tests.cli.conftest import metrics
from tests.killing import command_killed_at
from tests.test_kills import STAYING, holds, whole_checkpoints, write


def is_whole(folder, step):
    record = read_record(folder)
    names = set(record.files if record else ()) - STAYING.keys()
    return bool(names) and record.step == step and all(is_as_written(folder, name, record) for name in names)


@pytest.mark.parametrize("extends", [False, True], ids=["new", "extended"])
def test_the_command_survives_kills_at_a_sample_of_its_writes(shoal, model, data, tmp_path, extends):
    check_kills(shoal, model, data, tmp_path, extends, sample=4 if extends else 2)


@pytest.mark.slow
@pytest.mark.parametrize("extends", [False, True], ids=["new", "extended"])
def test_the_command_survives_a_kill_at_every_write(shoal, model, data, tmp_path, extends):
    check_kills(shoal, model, data, tmp_path, extends, sample=None)


def check_kills(shoal, model, data, tmp_path, extends, sample):
    """After each, the run has a whole model and checkpoint, and the same command reaches the calm run's weights."""
    start, run = tmp_path / "start", tmp_path / "run"
    words = ["sft", "--model", model, "--data", data, "--out", run, "--device", "cpu", "--batch-size", 2]
    words += ["--schedule", "constant", "--checkpoint-every", 1, "--keep-checkpoints", 1]
    run.mkdir()
    if extends:
        shoal(*words, "--steps", 1)
        write(run / "model", STAYING)
    run.rename(start)

    def kill_at(number):
        shutil.rmtree(run, ignore_errors=True)
        shutil.copytree(start, run, symlinks=True)
        return command_killed_at(run, number, [*words, "--steps", 3])

    _, writes = kill_at(-1)
    calm, losses = (run / "model/model.safetensors").read_bytes(), metrics(run, "loss")
    assert len(losses) == 3 and load_file(run / "model/model.safetensors")
    numbers = range(len(writes))
    if sample:  # Half of them are among the export's writes.
        chance, export = random.Random(extends), next(n for n in numbers if "/.staging/model" in writes[n])
        numbers = [*chance.sample(numbers[:export], sample // 2), *chance.sample(numbers[export:-10], sample // 2)]

    kills = 0
    for number in numbers:
        was_killed, done = kill_at(number)  # The status is written by the clock, so the count varies a little.
        kills, where = kills + was_killed, f"killed at {done[-1]}"
        assert is_whole(run / "model", 3) or (is_whole(run / "model", 1) if extends else not (run / "model").exists())
        has_saved = extends or any(one.startswith(f"os.rename {run}/checkpoints/") for one in done[:-1])
        assert whole_checkpoints(run) or not has_saved, where
        assert holds(run / "model", STAYING) or not extends, where

        shoal(*words, "--steps", 3)
        assert (run / "model/model.safetensors").read_bytes() == calm and metrics(run, "loss") == losses, where
        assert is_whole(run / "model", 3) and 3 in whole_checkpoints(run), where
        assert not extends or (holds(run / "model", STAYING) and is_whole(run / "exports/step-1", 1)), where
    assert kills >= 0.9 * len(numbers)
