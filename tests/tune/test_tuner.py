"""Trials that are plain functions: how they run, end, fail and come back."""

import csv
import itertools
import json
import math
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from shoal import tune
from shoal.cluster._cpus import usable_cpus
from shoal.errors import ConfigError, RunDirectoryError
from shoal.train import CheckpointConfig, FailureConfig, Result
from tests.support import ROOT, events, first_time, fitting, is_alive, read_lines, wait_for
from tests.tune.trials import column, reported, save, saved

GRID = tune.grid_search


def test_results_and_the_best(tuner, tmp_path):
    def trial(config):
        for step in range(3):
            save({"step": step, "eval": {"loss": config["loss"][step]}}, step)
        return {"tested": True}

    losses = [[3, 2, 1.5], [0.1, 5, 4], [1, 0, math.nan], [0, 0, -math.inf]]
    run = {"checkpoint_config": CheckpointConfig(1)}
    fitted = tuner(trial, {"loss": GRID(losses), "kind": dict}, metric="eval/loss", mode="min", run=run).fit()
    for grid in (fitted, tune.ResultGrid.from_path(tmp_path / "sweep")):
        assert len(grid) == 4 and not grid.errors and reported(grid[0].metrics) == {"tested": True}
        assert grid.get_best_result() is grid[0] and grid.get_best_result(mode="max") is grid[1]
        assert grid.get_best_result(scope="all") is grid[2]
        assert saved(grid[0].checkpoint) == "2" and len(grid[0].best_checkpoints) == 1
        table = grid.get_dataframe()
        assert table["eval/loss"].tolist()[:2] == [1.5, 4] and table["training_iteration"].tolist() == [4] * 4
        assert table["config/loss"][0] == losses[0]
        assert grid[0].metrics_dataframe["eval/loss"].tolist()[:3] == losses[0]
        with pytest.raises(ConfigError, match=r"'accuracy'.*that were: 'done', 'eval/loss', 'step'"):
            grid.get_best_result("accuracy")
    assert fitted[0].config["kind"] is dict and grid[0].config["kind"] == "<class 'dict'>"
    assert Result.from_path(grid[0].path).checkpoint == grid[0].checkpoint
    assert tune.Result.from_path(grid[1].path).config == grid[1].config
    with pytest.raises(ConfigError, match="No trial has a finite number"):
        tune.ResultGrid(grid[2:], "", "eval/loss", "min").get_best_result()


def test_failures_are_recorded_and_the_others_go_on(tuner, cluster, tmp_path):
    def trial(config):
        tune.report({"score": 1 if config["fate"] == "fine" else 9})
        if config["fate"] == "raises" and not (tmp_path / "mended").exists():
            raise KeyError("no such column")
        if config["fate"] == "crashes":
            os.abort()

    space = {"fate": GRID(["raises", "crashes", "fine"])}
    run = {"failure_config": FailureConfig(1), "echo_logs": False}
    grid = tuner(trial, space, cluster(cpus=1), metric="score", mode="max", run=run).fit()
    raised, crashed = tune.ResultGrid.from_path(grid.experiment_path).errors
    assert (raised.error_type, raised.error_message) == ("KeyError", "'no such column'")
    assert 'raise KeyError("no such column")' in str(raised) and "killed by SIGABRT" in str(crashed)
    assert len(events(tmp_path / "sweep", "trial_lost")) == 2 and column(grid[0], "score") == [9]
    assert grid.get_best_result().config == {"fate": "fine"}
    (tmp_path / "mended").touch()
    assert tune.Tuner.restore(grid.experiment_path, trial).fit().num_errors == 2
    assert tune.Tuner.restore(grid.experiment_path, trial, resume_errored=True).fit().num_errors == 1


@pytest.mark.parametrize(
    ("resources", "limit", "expected"), [(None, None, 2), ({"licence": 1 / 3}, None, 3), ({}, 4, 4)]
)
def test_how_many_run_at_once(tuner, cluster, tmp_path, resources, limit, expected):
    def trial():
        (mine := tmp_path / f"live-{os.getpid()}").touch()
        most = 0
        while not (tmp_path / "full").exists():
            if len(list(tmp_path.glob("live-*"))) >= expected:
                (tmp_path / "full").touch()
        for _ in range(20):
            most = max(most, len(list(tmp_path.glob("live-*"))))
            time.sleep(0.005)
        mine.unlink()
        tune.report({"most": most})

    function = trial if resources is None else tune.with_resources(trial, resources)
    grid = tuner(function, cluster=cluster(cpus=2, licence=1), num_samples=6, max_concurrent_trials=limit).fit()
    assert len(grid) == 6 and max(result.metrics["most"] for result in grid) <= expected


def test_the_time_budget_or_a_stop_ends_trials_that_a_restore_resumes(tuner, cluster, tmp_path):
    def trial():
        if (checkpoint := tune.get_checkpoint()) is not None:
            return {"from": saved(checkpoint)}
        try:
            save({"from": None}, "half way")
            threading.Event().wait()
        finally:
            (tmp_path / "unwound").touch()

    class Stopper(tune.Callback):
        def on_report(self, metrics, checkpoint):
            sweep.stop()

    endless = tuner(lambda: time.sleep(1000), cluster=cluster(cpus=1), name="timed", num_samples=-1, time_budget_s=1)
    assert [result.state for result in endless.fit()] in ([], ["stopped"])
    sweep = tuner(trial, cluster=cluster(cpus=1), run={"callbacks": [Stopper()]})
    (result,) = sweep.fit()
    assert result.state == "stopped" and result.error is None and (tmp_path / "unwound").exists()
    (result,) = tuner(trial, cluster=cluster(cpus=1)).fit()
    assert result.state == "finished" and reported(result.metrics) == {"from": "half way"}


@pytest.mark.parametrize("how", ["drain_node", "remove_node"])
def test_a_trial_goes_on_from_its_checkpoint_on_another_node(tuner, cluster, tmp_path, how):
    pool = cluster(cpus=1)

    def trial():
        resumed = tune.get_checkpoint() is not None
        for step in range(int(saved(tune.get_checkpoint(), -1)) + 1, 10**6):
            save({"step": step}, step) if step % 2 == 0 else tune.report({"step": step})
            if resumed and step % 2:
                return
            time.sleep(0.01)

    with fitting(tuner(trial, cluster=pool)) as fit:
        wait_for(lambda: list(tmp_path.glob("sweep/trials/*/checkpoints/*")), "a checkpoint")
        getattr(pool, how)(pool.nodes[0])
        pool.add_node()
        (result,) = fit.result(60)
    assert column(result, "step") == list(range(result.metrics["step"] + 1))
    assert len(events(tmp_path / "sweep", "trial_lost")) == (how == "remove_node")


SCRIPT = """
import os, sys, time
from pathlib import Path
from shoal import tune
from shoal.train import get_checkpoint
from tests.tune.trials import save, saved, train

folder = Path(sys.argv[1])

def count(config):
    for step in range(int(saved(get_checkpoint(), -1)) + 1, 4):
        with (folder / "work.jsonl").open("a") as file:
            print([config["number"], step, os.getpid()], file=file)
        save({"step": step, "x": config["x"]}, step)
        while step == 1 and config["number"] in (1, 2) and not (folder / "again").exists():
            time.sleep(0.01)

def trial(config):
    train(count, 1, config) if config["number"] % 2 else count(config)

if (folder / "again").exists():
    tuner = tune.Tuner.restore(folder / "sweep", trial)
else:
    space = {"number": tune.grid_search(range(4)), "x": tune.uniform(0, 1)}
    tuner = tune.Tuner(
        tune.with_resources(trial, {}),
        param_space=space,
        tune_config=tune.TuneConfig(max_concurrent_trials=2),
        run_config=tune.RunConfig("sweep", folder),
    )
tuner.fit()
"""


@pytest.mark.parametrize("sent", [signal.SIGKILL, signal.SIGINT])
def test_a_restore_keeps_what_has_finished_and_resumes_the_rest(tmp_path, sent):
    def waiting():
        return [len(read_lines(path)) for path in sorted(tmp_path.glob("sweep/trials/*/metrics.jsonl"))] == [4, 2, 2]

    command = [sys.executable, "-c", SCRIPT, tmp_path]
    with subprocess.Popen(command, cwd=ROOT) as sweep:
        try:
            wait_for(lambda: waiting() and len(list(tmp_path.glob("sweep/trials/*/**/checkpoint-000002"))) == 3, "it")
            with pytest.raises(RunDirectoryError, match="A sweep is already live"):
                tune.Tuner.restore(tmp_path / "sweep", lambda config: None).fit()
            sweep.send_signal(sent)
            sweep.wait(60)
        finally:
            sweep.kill()
    wait_for(lambda: not any(is_alive(pid) for *_, pid in read_lines(tmp_path / "work.jsonl")), "its processes to go")
    before = tune.ResultGrid.from_path(tmp_path / "sweep")
    assert [result.state for result in before] == ["finished", "stopped", "stopped"]
    (tmp_path / "again").touch()
    subprocess.run(command, cwd=ROOT, check=True)
    after = tune.ResultGrid.from_path(tmp_path / "sweep")
    done = sorted((number, step) for number, step, _ in read_lines(tmp_path / "work.jsonl"))
    assert done == [(number, step) for number in range(4) for step in range(4)]
    assert [(one.trial_id, one.config) for one in after[:3]] == [(one.trial_id, one.config) for one in before]
    for result in after:
        assert column(result, "step") == [0, 1, 2, 3] and set(column(result, "x")) == {result.config["x"]}
    assert after[1].metrics_dataframe[tune.CHECKPOINT_PATH_KEY].notna().all()


def test_the_same_name_extends_a_sweep_and_refuses_another(tuner, tmp_path):
    def trial(config):
        assert first_time(tmp_path / tune.get_context().get_trial_id())

    space = {"opt": {"lr": tune.loguniform(1e-4, 1)}, "shape": (2, 3), "made": object()}
    first, more = (tuner(trial, space, num_samples=count).fit() for count in (1, 2))
    assert not more.errors and len(more) == 2 and more[0].config == first[0].config != more[1].config
    with pytest.raises(ConfigError, match=r"opt/lr was loguniform\(0.0001, 1.0\), and is now 0.1\n.*seed was 0"):
        tuner(trial, space | {"opt": {"lr": 0.1}}, seed=1).fit()
    assert len(tune.Tuner.restore(tmp_path / "sweep", trial, param_space=space).fit()) == 2
    with pytest.raises(ConfigError, match="shape was"):
        tune.Tuner.restore(tmp_path / "sweep", trial, param_space=space | {"shape": (3, 3)}).fit()
    plan = tmp_path / "sweep" / "sweep.json"
    plan.write_text(json.dumps({"format": 2}))
    with pytest.raises(RunDirectoryError, match=r"has format 2.*Upgrade"):
        tune.Tuner.restore(plan.parent, trial)
    assert not tune.Tuner.can_restore(tmp_path)


def test_a_search_stops_when_its_metric_is_not_reported(tuner, tmp_path):
    options = {"num_samples": 50, "max_concurrent_trials": 1, "metric": "accuracy", "mode": "max", "search_alg": "tpe"}
    with pytest.raises(ConfigError, match=r"'accuracy'.*that were: 'acc'"):
        tuner(lambda: {"acc": 1}, **options).fit()
    assert len(tune.ResultGrid.from_path(tmp_path / "sweep")) == 3


def test_halving_ends_a_history_at_its_rung(tuner):
    def trial(config):
        for step in range(1, 100):
            tune.report({"step": step, "score": config["scores"][step >= 4]})

    scheduler = tune.ASHAScheduler(time_attr="step", grace_period=2, reduction_factor=2, max_t=6)
    space = {"scores": GRID([(5, 5), (1, 9), (6, 1), (7, math.nan), (8, 8)])}
    grid = tuner(trial, space, metric="score", mode="max", scheduler=scheduler, max_concurrent_trials=1).fit()
    ends = [("finished", 6), ("pruned", 2), ("pruned", 4), ("pruned", 4), ("finished", 6)]
    assert [(result.state, len(result.metrics_dataframe)) for result in grid] == ends


def test_text_stays_text_in_the_table(tuner, tmp_path):
    texts = ["=cmd|' /C calc'!A0", " @SUM(1)", "-2+3", 'naïve, "quoted"\nline', "007"]
    tuner(lambda config: {"=said": config["text"], "n": -1.5}, {"text": GRID(texts)}).fit()
    with (tmp_path / "sweep" / "results.csv").open(newline="", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file, quoting=csv.QUOTE_NONNUMERIC))
    expected = [f"'{text}" for text in texts[:3]] + texts[3:]
    assert [row["config/text"] for row in rows] == [row["'=said"] for row in rows] == expected
    assert {row["n"] for row in rows} == {-1.5}


def test_what_cannot_work_says_why(tuner, tmp_path):
    lock = threading.Lock()
    with pytest.raises(ConfigError, match="cannot be sent"):
        tuner(lambda: lock).fit()
    with pytest.raises(ConfigError, match="cannot be kept at a URL"):
        tune.Tuner(print, run_config=tune.RunConfig(storage_path="memory://sweeps")).fit()
    Path(tmp_path, "results.csv").write_text("mine")
    with pytest.raises(RunDirectoryError, match=r"has a results\.csv of its own"):
        tune.Tuner(print, run_config=tune.RunConfig(tmp_path.name, tmp_path.parent)).fit()
    (error,) = tuner(lambda: tune.Tuner(print).fit()).fit().errors
    assert "A trial cannot run a sweep of its own" in error.error_message


def test_a_trial_that_is_terminated_again_and_again_fails(tuner):
    (error,) = tuner(lambda: signal.raise_signal(signal.SIGTERM)).fit().errors
    assert "3 times in a row" in str(error) and "stopped by SIGTERM" in str(error)


def test_trials_that_reserve_nothing_do_not_swamp_the_machine(tuner, tmp_path):
    cpus = max(usable_cpus(), 2)
    tuner(tune.with_resources(lambda: tune.report({}) or time.sleep(0.2), {}), num_samples=cpus + 3).fit()
    changes = [{"trial_started": 1, "trial_finished": -1}.get(one["event"], 0) for one in events(tmp_path / "sweep")]
    assert 1 < max(itertools.accumulate(changes)) <= cpus


def test_a_history_stays_until_there_is_another(tuner, tmp_path):
    def trial():
        if first_time(tmp_path / "reported"):
            tune.report({"score": 1})
        raise ValueError

    tuner(trial).fit()
    (result,) = tune.Tuner.restore(tmp_path / "sweep", trial, resume_errored=True).fit()
    assert reported(result.metrics) == {"score": 1}


def test_a_pruning_is_stored_before_the_trial_has_ended(tuner, tmp_path):
    def trial(config):
        try:
            tune.report(config)
        finally:
            (tmp_path / "record").write_text(Path(tune.get_context().get_trial_dir(), "trial.json").read_text())

    tuner(trial, {"x": GRID([1, 0])}, metric="x", mode="max", scheduler="asha", max_concurrent_trials=1).fit()
    assert json.loads((tmp_path / "record").read_text())["state"] == "pruned"
