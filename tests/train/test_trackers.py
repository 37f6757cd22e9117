"""The callbacks for TensorBoard and Weights & Biases, read back with those libraries."""

import re
import threading
from pathlib import Path

import pytest

from shoal import tune
from shoal.errors import ConfigError
from shoal.train import Callback, TensorBoardCallback, WandbCallback, report
from shoal.train._driver import tracker_thread
from tests.cli.conftest import data, metrics, model, sft, shoal  # noqa: F401
from tests.support import read_lines, wait_for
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


def reporting(tmp_path, rows, *callbacks):
    return toy.trainer(tmp_path, 1, function=lambda: list(map(report, rows)), run={"callbacks": callbacks}).fit()


@pytest.fixture
def wandb(tmp_path, monkeypatch):
    for name in ("CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path / "home"))
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    import wandb

    yield wandb
    wandb.teardown()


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
def test_wandb_gets_one_run_through_a_resume_and_one_for_each_trial(sft, wandb, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setenv("WANDB_MODE", "offline")
    ended, finish = [], wandb.Run.finish

    def finishing(run, **options):
        ended.append({"id": run.id, "name": run.name, "group": run.group, **run.config, **dict(run.summary)})
        finish(run, **options)

    monkeypatch.setattr(wandb.Run, "finish", finishing)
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


@pytest.mark.isolated
def test_reports_are_stored_offline_if_wandb_cannot_start(wandb, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")  # in the test's own network, and with no key
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    assert reporting(tmp_path, [{"step": 1, "loss": 2}], WandbCallback()).error is None
    (stored,) = (tmp_path / "run/wandb").glob("offline-run-*")
    assert "Cannot write to Weights & Biases" in caplog.text and re.search(
        rf"wandb sync --id \w+ {stored}", caplog.text
    )


@pytest.mark.parametrize("call", ["init", "log", "finish"])
@pytest.mark.parametrize("trouble", ["hangs", "raises"])
def test_a_tracker_that_hangs_or_raises_only_warns(tmp_path, monkeypatch, caplog, call, trouble):
    released = threading.Event()

    def reach(name):
        if name == call:
            released.wait() if trouble == "hangs" else None
            raise ConnectionError("it is down")

    class Run:
        dir = "files"
        define_metric, log, finish = (
            lambda *_, name=name, **__: reach(name) for name in ("define_metric", "log", "finish")
        )

    monkeypatch.setattr("wandb.init", lambda **_: reach("init") or Run())
    monkeypatch.setattr(tracker_thread, "_LAST_WAIT_S", 0.1 if trouble == "hangs" else 240)
    try:
        result = reporting(tmp_path, [{"step": step} for step in range(5)], WandbCallback())
    finally:
        released.set()
    assert result.metrics == {"step": 4} and ("Waiting up to" if trouble == "hangs" else "it is down") in caplog.text
    assert ("did not get 5 of the reports" in caplog.text) == (call != "finish")


def test_tensorboard_catches_up_once_it_can_write(tmp_path, caplog):
    class Obstacle(Callback):
        def on_start(self, path):
            Path(path, "tensorboard").touch()

        def on_report(self, metrics, checkpoint):
            if metrics["step"] == 2:
                wait_for(lambda: "Cannot write to TensorBoard" in caplog.text, "the warning")
                (tmp_path / "run/tensorboard").unlink()

    rows = [{"step": step, "loss": loss} for step, loss in enumerate([0, 1, 2, 3])]
    reporting(tmp_path, rows, TensorBoardCallback(), Obstacle())
    assert scalars(tmp_path / "run/tensorboard", "loss") == [(step, step) for step in range(4)]


def test_tensorboard_keeps_several_reports_of_one_step(tmp_path):
    rows = []
    for step in (100, 200):
        rows += [{"step": step, "loss": 1, "epoch": 0}, {"step": step, "val_loss": 2, "epoch": 0}, {"epoch": 0}]
    reporting(tmp_path, rows, TensorBoardCallback())
    assert scalars(tmp_path / "run/tensorboard", "loss") == [(100, 1), (200, 1)]
    assert scalars(tmp_path / "run/tensorboard", "val_loss") == [(100, 2), (200, 2)]


def test_bad_options_are_refused_at_once():
    for options in ({"projekt": "x"}, {"mode": "ofline"}, {"settings": {"no_such": 1}}):
        with pytest.raises(ConfigError, match="WandbCallback takes the options of"):
            WandbCallback(**options)
    for log_dir in ("s3://bucket/board", Path(__file__, "board"), 3):
        with pytest.raises(ConfigError, match="TensorBoard's log_dir"):
            TensorBoardCallback(log_dir)


def test_a_missing_extra_is_named_before_anything_starts(sft, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setattr("shoal._base.extras.find_spec", lambda name: None)
    assert "'shoal[wandb]'" in sft("--report-to", "wandb", expect=2).err and not (tmp_path / "run").exists()
    with pytest.raises(ConfigError, match=r"shoal\[tensorboard\]"):
        TensorBoardCallback()
