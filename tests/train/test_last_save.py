"""A run succeeds only if its work is stored, and one that fails first saves what is healthy."""

import contextlib
import math
import os
import resource
import signal
from pathlib import Path

import pytest
import torch

from shoal._runs import retrying as _retrying
from shoal.errors import NonFiniteLossError, TrainingFailedError
from shoal.train import Callback, Checkpoint, CheckpointConfig, ElasticLoop, Result, get_context, report
from shoal.train._loop import checkpoint_files as _snapshot
from shoal.train._rules import saving
from tests.engine import job, reference, support
from tests.engine.conftest import saved  # noqa: F401
from tests.support import events, first_time, status, wait_for
from tests.train import toy
from tests.train.test_trainer import report_epoch

UNLIMITED = resource.getrlimit(resource.RLIMIT_FSIZE)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(_retrying, "PATIENCE_S", 0.2)


def refuse_writes():
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, UNLIMITED[1]))


class MakesRoom(Callback):
    """Lifts the workers' limit on files, once the run says that it is waiting."""

    def __init__(self, sign="Trying again"):
        self.pids, self.sign = [], sign

    def on_event(self, event):
        if event["event"] == "worker_started":
            self.pids.append(event["pid"])
        if self.sign in event["message"]:
            for pid in self.pids:
                with contextlib.suppress(ProcessLookupError):
                    resource.prlimit(pid, resource.RLIMIT_FSIZE, UNLIMITED)


def steps_saved(folder):
    return sorted(int(path.name.removeprefix("step-")) for path in (folder / "run/checkpoints").glob("step-*"))


def new_loop(config, before_loss=lambda: None):
    """Eight steps, with a checkpoint after the fourth. The model is None if it is sharded."""
    options = {"global_batch_size": 6, "micro_batch_size": 2, "steps": config.get("steps", 8), "checkpoint_every": 4}
    if "model" in config:
        engine = support.new_engine(config["model"], "fsdp")
        loss_fn = lambda *batch: before_loss() or reference.cross_entropy(*batch)  # noqa: E731
        return None, None, ElasticLoop(engine, job.dataset(), loss_fn, **options)
    model, optimizer, _, dataset = toy.build()
    loss_fn = lambda *batch: before_loss() or toy.loss_fn(*batch)  # noqa: E731
    return model, optimizer, ElasticLoop(model, optimizer, dataset, loss_fn, deterministic=True, **options)


def runs_out_of_room(config):
    """After step 6, storage refuses the workers' writes, and the run ends in the given way."""
    folder = Path(config["folder"])
    for step in new_loop(config)[2]:
        if step.index == 5:
            wait_for(lambda: events(folder / "run", "checkpoint"), "the first checkpoint")
            refuse_writes()
            report({"at": "the end"})
            if config["how"] == "break":
                break
            if config["how"] == "stop":
                wait_for(lambda: status(folder / "run")["state"] == "stopping", "the stop")
            if config["how"] == "notice" and first_time(folder / "noticed"):
                os.kill(os.getpid(), signal.SIGTERM)
                wait_for(lambda: events(folder / "run", "worker_draining"), "the notice to arrive")


def ending(folder, how, workers, *callbacks, **config):
    class Stopper(Callback):
        def on_report(self, metrics, checkpoint):
            if how == "stop":
                trainer.stop()

    run = {"callbacks": [Stopper(), *callbacks]}
    trainer = toy.trainer(folder, workers, function=runs_out_of_room, how=how, run=run, **config)
    return trainer


@pytest.mark.parametrize(("how", "workers", "step"), [("end", 2, 8), ("break", 2, 6), ("stop", 2, 6), ("notice", 1, 7)])
def test_a_failed_last_save_is_tried_again(tmp_path, how, workers, step):
    ending(tmp_path, how, workers, MakesRoom()).fit()
    assert (
        step in steps_saved(tmp_path)
        and "File too large" in events(tmp_path / "run", "checkpoint_failed")[0]["message"]
    )


@pytest.mark.parametrize(("how", "workers"), [("end", 2), ("break", 2), ("stop", 2)])
def test_a_last_save_that_keeps_failing_fails_the_run(tmp_path, impatient, how, workers):
    with pytest.raises(TrainingFailedError, match=r"steps after 4 could not be saved.*File too large") as raised:
        ending(tmp_path, how, workers).fit()
    assert raised.value.error_type == "CheckpointError" and status(tmp_path / "run")["state"] == "failed"
    assert steps_saved(tmp_path) == [4]


def test_a_worker_with_notice_stays_until_its_state_is_saved(tmp_path, impatient, monkeypatch):
    monkeypatch.setattr(saving, "_RETRY_S", 0.1)
    result = ending(tmp_path, "notice", 1, MakesRoom("Only the workers hold the steps after 4")).fit()
    assert steps_saved(tmp_path) == [4, 7, 8] and "step-00000007" in events(result.path, "regrouped")[-1]["message"]


def test_a_run_does_not_wait_to_save_weights_that_are_not_finite(tmp_path):
    def function():
        model, _, loop = new_loop({})
        for step in loop:
            if step.index == 5:
                os.kill(os.getpid(), signal.SIGTERM)
                wait_for(lambda: events(tmp_path / "run", "worker_draining"), "the notice to arrive")
                model.last.bias.data.fill_(math.nan)

    with pytest.raises(TrainingFailedError, match=r"last\.bias is not finite"):
        toy.trainer(tmp_path, 1, function=function).fit()
    assert steps_saved(tmp_path) == [4]


def test_the_last_save_of_shards_is_tried_again(tmp_path, saved):  # noqa: F811
    ending(tmp_path, "end", 2, MakesRoom(), model=saved()).fit()
    assert steps_saved(tmp_path) == [4, 8] and events(tmp_path / "run", "checkpoint_failed")


def test_a_report_is_tried_again(tmp_path):
    def function():
        (tmp_path / "state").mkdir()
        (tmp_path / "state/weights").write_text("trained")
        refuse_writes()
        report({}, Checkpoint.from_directory(tmp_path / "state"))

    result = toy.trainer(tmp_path, 1, function=function, run={"callbacks": [MakesRoom()]}).fit()
    assert Path(result.checkpoint.path, "weights").read_text() == "trained" and events(result.path, "checkpoint_failed")


@pytest.mark.parametrize("mended", [True, False])
@pytest.mark.parametrize("plain", [True, False])
def test_the_driver_tries_again_to_publish(tmp_path, impatient, plain, mended):
    folder = tmp_path / "run/checkpoints"

    class Obstacle(Callback):
        def on_start(self, path):
            folder.rmdir()
            folder.touch()

        def on_event(self, event):
            if "Trying again" in event["message"] and mended:
                folder.unlink()

    def function():
        report_epoch(1) if plain else list(new_loop({})[2])

    with contextlib.nullcontext() if mended else pytest.raises(TrainingFailedError, match="File exists"):
        toy.trainer(tmp_path, 1, function=function, run={"callbacks": [Obstacle()]}).fit()
    assert (Result.from_path(tmp_path / "run").checkpoint is not None) == mended


def fails(config):
    """Step 6 is committed, and then the given thing goes wrong on the given ranks."""
    how, armed = config["how"], False

    def bug(point):
        if armed and how == point and get_context().get_world_rank() in config["ranks"]:
            raise ValueError("a bug")

    def before_loss():
        bug("loss")
        if armed and how == "crash" and get_context().get_world_rank() in config["ranks"]:
            os._exit(1)

    model, optimizer, loop = new_loop(config, before_loss)
    if how == "update":
        optimizer.register_step_post_hook(lambda *_: bug("update"))
    for step in loop:
        report({"index": step.index})
        armed = step.index >= 5
        if armed and how in ("changed", "nan", "diverged"):
            with torch.no_grad():
                model.last.bias.fill_({"changed": 0, "nan": math.nan, "diverged": 1e30}[how])
        bug("changed")
        bug("body")


@pytest.mark.parametrize(
    ("how", "workers", "ranks"), [("body", 1, [0]), ("loss", 1, [0]), ("loss", 2, [0, 1]), ("crash", 2, [0])]
)
def test_a_run_that_fails_first_saves_its_last_step(tmp_path, how, workers, ranks):
    options = {"function": fails, "failure": {"max_failures": 0}}
    with pytest.raises(TrainingFailedError, match="Step 6 is saved, and a resume goes on from there"):
        toy.trainer(tmp_path, workers, how=how, ranks=ranks, **options).fit()
    result = toy.trainer(tmp_path, 1, how=None, ranks=[], **options).fit()
    assert "step-00000006" in events(result.path, "regrouped")[-1]["message"]
    assert list(result.metrics_dataframe["index"]) == list(range(8))
    model, _, loop = new_loop({})
    list(loop)
    resumed = _snapshot.read(Path(result.checkpoint.path))["model"]
    torch.testing.assert_close(resumed, model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(("how", "ranks"), [("loss", [1]), ("body", [0, 1])])
def test_the_shards_of_a_worker_that_raised_are_saved_too(tmp_path, saved, how, ranks):  # noqa: F811
    options = {"function": fails, "model": saved()}
    with pytest.raises(TrainingFailedError, match=r"a bug.*\nStep 6 is saved"):
        toy.trainer(tmp_path, 2, how=how, ranks=ranks, **options).fit()
    result = toy.trainer(tmp_path, 1, how=None, ranks=[], **options).fit()
    assert "step-00000006" in events(result.path, "regrouped")[-1]["message"] and steps_saved(tmp_path) == [4, 6, 8]


@pytest.mark.parametrize(
    ("how", "text", "kept"),
    [
        ("update", "steps after 4 could not be saved", [4]),
        ("changed", "steps after 4 could not be saved", [4]),
        ("nan", "last.bias is not finite", [4]),
        ("diverged", "not been finite for 3 steps.*\nStep 8 is saved", [4, 8]),
    ],
)
def test_doubtful_state_never_displaces_the_last_good_checkpoint(tmp_path, how, text, kept):
    run = {"checkpoint_config": CheckpointConfig(1)}
    with pytest.raises(TrainingFailedError, match=text):
        toy.trainer(tmp_path, 1, function=fails, how=how, ranks=[0], run=run, steps=8 + (how == "diverged")).fit()
    assert steps_saved(tmp_path) == kept


@pytest.mark.parametrize(("how", "kept"), [("loss", [4, 6]), ("nan", [4])])
def test_a_function_may_catch_the_loops_error_and_finish(tmp_path, how, kept):
    def function(config):
        with contextlib.suppress(ValueError, NonFiniteLossError):
            fails(config)

    toy.trainer(tmp_path, 2, function=function, how=how, ranks=[0]).fit()
    assert steps_saved(tmp_path) == kept


def test_weights_that_were_built_infinite_or_in_inference_mode_are_saved(tmp_path):
    def function():
        model, optimizer, _, dataset = toy.build()
        model.mask = torch.nn.Parameter(torch.tensor([0, -math.inf]))
        with torch.inference_mode():
            model.teacher = torch.nn.Linear(1, 1).requires_grad_(False)
        list(ElasticLoop(model, optimizer, dataset, toy.loss_fn, global_batch_size=25))

    toy.trainer(tmp_path, 1, function=function).fit()
    assert steps_saved(tmp_path) == [2]
