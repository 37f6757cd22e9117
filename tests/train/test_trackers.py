"""The callbacks for TensorBoard and Weights & Biases, read back with those libraries."""

import pytest

from shoal import tune
from shoal.errors import ConfigError
from shoal.train import TensorBoardCallback, WandbCallback
from tests.cli.conftest import data, metrics, model, sft, shoal  # noqa: F401
from tests.support import read_lines
from tests.train import toy
from tests.train.toy import Fault


def scalars(folder, tag):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return [(one.step, pytest.approx(one.value)) for one in EventAccumulator(str(folder)).Reload().Scalars(tag)]


def sweep(tmp_path, callback):
    def trial(config):
        for step in (10, 20):
            tune.report({"step": step, "eval": {"loss": config["x"] / step}, "note": "text"})

    run_config = tune.RunConfig("sweep", tmp_path, [callback])
    return tune.Tuner(trial, param_space={"x": tune.grid_search([1, 2])}, run_config=run_config).fit()


def test_tensorboard_has_the_history_through_a_replay_and_a_resume(tmp_path):
    run = {"callbacks": [TensorBoardCallback()]}
    toy.trainer(tmp_path, 1, faults=[Fault("forward", 7)], loop={"epochs": 2}, run=run).fit()
    toy.trainer(tmp_path, 1, run=run).fit()
    losses = [row["loss"] for row in read_lines(tmp_path / "run/metrics.jsonl")]
    assert scalars(tmp_path / "run/tensorboard", "loss") == list(enumerate(losses, 1)) and len(losses) == toy.STEPS


def test_tensorboard_keeps_a_sweeps_trials_apart(tmp_path):
    for trial in sweep(tmp_path, TensorBoardCallback(tmp_path / "board")):
        x = trial.config["x"]
        assert scalars(tmp_path / "board" / trial.trial_id, "eval/loss") == [(10, x / 10), (20, x / 20)]


@pytest.mark.isolated
def test_wandb_gets_one_run_through_a_resume_and_one_for_each_trial(sft, tmp_path, monkeypatch):  # noqa: F811
    import wandb

    for name in ("CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path / "home"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    ended, close = [], WandbCallback._close

    def closing(callback, run, **options):
        ended.append({"id": run.id, "name": run.name, "group": run.group, **run.config, **dict(run.summary)})
        close(callback, run, **options)

    monkeypatch.setattr(WandbCallback, "_close", closing)
    for steps in (2, 3):
        sft("--steps", steps, "--report-to", "wandb", "--report-to", "tensorboard")
    first, second = ended
    assert first["id"] == second["id"] and (second["name"], second["step"], second["batch_size"]) == ("run", 3, 8)
    assert (
        second["loss"] == metrics(tmp_path / "run", "loss")[-1] == scalars(tmp_path / "run/tensorboard", "loss")[-1][1]
    )
    sweep(tmp_path, WandbCallback(project="tests"))
    assert sorted((one["group"], one["x"], one["eval/loss"]) for one in ended[2:]) == [
        ("sweep", 1, 0.05),
        ("sweep", 2, 0.1),
    ]
    wandb.teardown()


def test_a_missing_extra_is_named_before_anything_starts(sft, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setattr("shoal._base.extras.find_spec", lambda name: None)
    assert "'shoal[wandb]'" in sft("--report-to", "wandb", expect=2).err and not (tmp_path / "run").exists()
    with pytest.raises(ConfigError, match=r"shoal\[tensorboard\]"):
        TensorBoardCallback()
