"""A sweep ranks only trials of the same space and the same files, wherever its folder is."""

import dataclasses
import re
import shutil

import numpy as np
import pytest

from shoal import tune
from shoal._runs.checkpoint_store import CheckpointStore
from shoal.errors import ConfigError, RunDirectoryError
from shoal.recipes._sweep.inputs import Inputs
from tests.cli.conftest import data, shoal, write_sums  # noqa: F401
from tests.cli.test_same_run import LENGTH, flip
from tests.grpo.conftest import policy  # noqa: F401
from tests.support import events, first_time
from tests.tune.trials import column, save, saved, train


@dataclasses.dataclass
class Loader:
    workers: int


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_another_fixed_value_is_refused_unless_it_may_change(tmp_path):
    def fit(may_change=(), **values):
        space = {"x": tune.grid_search([1]), "rows": np.zeros(5000), "loader": Loader(1)} | values
        run_config = tune.RunConfig("sweep", tmp_path)
        return tune.Tuner(lambda _: {"score": 1}, param_space=space, run_config=run_config, may_change=may_change).fit()

    fit()
    before, rows = contents(tmp_path), np.where(np.arange(5000) == 2500, 1.0, 0)  # whose `repr` is the same
    with pytest.raises(ConfigError, match=r"(?s)rows was .*a new name.*may_change=\['loader', 'rows'\]"):
        fit(["loader"], rows=rows, loader=Loader(2))
    with pytest.raises(ConfigError, match=r"(?s)x was grid_search\(\[1\]\), and is now 1\n(?!.*may_change)"):
        fit(["x"], x=1)
    with pytest.raises(ConfigError, match="loader/workers was 1, and is now grid_search"):
        fit(["loader"], loader={"workers": tune.grid_search([1])})
    assert contents(tmp_path) == before
    assert len(fit(["loader/workers"], loader=Loader(2))) == 1
    assert len(tune.Tuner.restore(tmp_path / "sweep", lambda _: None).fit()) == 1


def test_a_moved_sweep_keeps_its_checkpoints_and_resumes(tuner, tmp_path):
    def work(config):
        if tune.get_checkpoint() is None:
            save({"loss": 1}, "weights")

    def trial():
        train(work, config={"folder": tune.get_context().get_trial_dir()})
        assert not first_time(tmp_path / "tried")

    tuner(trial).fit()
    moved = shutil.move(tmp_path / "sweep", tmp_path / "moved")
    (read,) = tune.ResultGrid.from_path(moved)
    assert saved(read.checkpoint) == "weights" and read.metrics[tune.CHECKPOINT_PATH_KEY] == read.checkpoint.path
    (resumed,) = tune.Tuner.restore(moved, trial, resume_errored=True).fit()
    assert resumed.error is None and column(resumed, "loss") == [1] and saved(resumed.checkpoint) == "weights"


def test_the_best_checkpoint_of_a_trial_is_kept_by_a_nested_score(tuner):
    def trial():
        for loss in (5, 1, 7, 9):
            save({"eval": {"loss": loss}}, loss)

    (result,) = tuner(trial, run={"checkpoint_config": tune.CheckpointConfig(1, "eval/loss", "min")}).fit()
    assert [saved(checkpoint) for checkpoint, _ in result.best_checkpoints] == ["1"] and saved(result.checkpoint) == "9"


def test_a_trial_whose_last_checkpoint_is_not_saved_fails(tuner, monkeypatch):
    def full(*_, **__):
        raise OSError("No space left on device")

    monkeypatch.setattr(CheckpointStore, "publish", full)
    (result,) = tuner(lambda: save({"loss": 1}, "weights")).fit()
    assert result.state == "failed" and "was not saved: No space left" in str(result.error)


def test_a_users_files_are_not_overwritten(tuner, tmp_path):
    for name in ("identity.json", ".lock"):
        (mine := tmp_path / "sweep" / name).parent.mkdir(exist_ok=True)
        mine.write_text("mine")
        with pytest.raises(RunDirectoryError, match=f"has a {name} of its own"):
            tuner(lambda: None).fit()
        assert mine.read_text() == "mine"
        mine.unlink()
    tuner(lambda: None).fit()
    (table := tmp_path / "sweep/results.csv").write_text("trial_id,my notes")
    with pytest.raises(ConfigError, match="not a table of trials"):
        tuner(lambda: None).fit().to_csv(table)
    assert table.read_text() == "trial_id,my notes" and len(events(table.parent, "storage_failed")) == 1


def test_the_command_refuses_other_files_and_lets_the_same_ones_move(shoal, policy, data, tmp_path):  # noqa: F811
    def sweep(*words, expect=0, **values):
        settings = {"model": base, "data": data, "eval_data": held_out, "reward": f"{reward}:score"} | values
        lines = [f'{name} = "{value}"' for name, value in settings.items() if value]
        lines += ["steps = 1", "batch_size = 2", "group_size = 4", "max_new_tokens = 4", 'device = "cpu"']
        (tmp_path / "sweep.toml").write_text("\n".join(lines))
        return shoal("tune", tmp_path / "sweep.toml", "--out", out, *words, expect=expect)

    out, base, reward = tmp_path / "out", shutil.copytree(policy, tmp_path / "base"), tmp_path / "reward.py"
    reward.write_text(LENGTH)
    (held_out := tmp_path / "held-out.jsonl").write_text("not JSON")
    sweep(expect=2)
    write_sums(held_out, 2)  # No trial has results, so it may be mended.
    sweep("--retry-failed")
    before = contents(out)
    for name, file, offset in [
        ("data", data, 15),
        ("eval_data", held_out, 15),
        ("model", base / "model.safetensors", -3),
        ("model", base / "chat_template.jinja", 5),
        ("reward", reward, LENGTH.index("len")),
    ]:
        flip(file, offset)
        assert re.search(rf"another sweep:\n  {name} was .*\nTo resume(?s:.*)new --out", sweep(expect=2).err)
        flip(file, offset)
    assert re.search("eval_data was .* now not given", sweep(expect=2, eval_data=None).err)
    assert contents(out) == before
    sweep(data=shutil.copy(data, tmp_path / "moved.jsonl"), model=base.rename(tmp_path / "moved"), workers="1:2")
    assert len(events(out, "trial_started")) == 2


def test_a_trial_gets_the_commit_and_the_files_that_its_sweep_began_with(data, monkeypatch):  # noqa: F811
    commits = iter(["first", "second"])
    monkeypatch.setattr("shoal.recipes._sweep.inputs.latest_revision", lambda _: next(commits))
    inputs, settings = Inputs(), {"model": "org/name", "data": str(data)}
    for setting, value in settings.items():
        inputs.note(setting, value)
    inputs.check(settings)
    assert inputs.base("org/name") == ("org/name", "first")
    write_sums(data, 3)
    with pytest.raises(ConfigError, match=r"data was .* when the sweep started"):
        inputs.check(settings)
