"""What a trial's reports hold, which of them is its last, and who hears of them."""

import itertools
import json
import os
import time
from pathlib import Path

import numpy as np
import pytest

from shoal import train, tune
from shoal.tune import stopper
from tests.support import ROOT, events, first_time, wait_for
from tests.tune.trials import column, reported, save, saved

GRID = tune.grid_search


def climb(config):
    for step in itertools.count(1):
        tune.report({"eval": {"height": config["slope"] * step}})


def lengths(grid):
    return [(result.state, len(result.history)) for result in grid]


def test_the_count_and_the_time_go_on_from_a_checkpoint(tuner, tmp_path):
    def trial():
        if tune.get_checkpoint() is None:
            time.sleep(0.05)
            save({"step": 0}, "")
        tune.report({"step": 1})
        assert not first_time(tmp_path / "failed")

    (result,) = tuner(trial, run={"failure_config": tune.FailureConfig(1), "echo_logs": False}).fit()
    assert column(result, "training_iteration") == [1, 2] and set(column(result, "trial_id")) == {result.trial_id}
    each, total = column(result, "time_this_iter_s"), column(result, "time_total_s")
    assert each[0] >= 0.05 and total == pytest.approx(list(itertools.accumulate(each)))
    assert column(result, "done") == [False, False] and result.metrics["done"] is True


def test_a_report_that_says_done_is_the_last(tuner):
    def trial():
        for step in range(50):
            tune.report({"step": step, "done": np.bool_(step == 2)})

    assert lengths(tuner(trial).fit()) == [("finished", 3)]


def test_what_a_trial_returns_or_yields_is_reported(tuner, tmp_path):
    def trial(config):
        tune.report({"loss": 1})
        return config["value"]

    def yielding(config, *, values):
        yield from values

    grid = tuner(trial, {"value": GRID([0, np.float32(0.25), {}, "text"])}, mode="max").fit()
    assert [result.metrics.get("_metric") for result in grid] == [0, 0.25, None, None]
    assert grid.get_best_result() is grid[1] and all(result.metrics["loss"] == 1 for result in grid)
    (warning,) = events(tmp_path / "sweep", "return_value")
    assert warning["trial_id"] == grid[3].trial_id and "returned a str" in warning["message"]
    (result,) = tuner(tune.with_parameters(yielding, values=[{"loss": 2}, 3]), name="yields").fit()
    assert [*map(reported, result.history)] == [{"loss": 2}, {"_metric": 3}]


def test_parameters_reach_the_function_and_are_not_stored(tuner, cluster, tmp_path):
    def trial(config, data):
        return {"total": data.sum() * config["scale"], "name": tune.get_context().get_trial_name()}

    trainable = tune.with_parameters(tune.with_resources(trial, {"licence": 1}), data=np.ones(100_000))
    (result,) = tuner(trainable, {"scale": 2}, cluster(licence=1)).fit()
    assert reported(result.metrics) == {"total": 200_000, "name": f"trial_{result.trial_id}"}
    assert result.config == {"scale": 2} and (tmp_path / "sweep/sweep.json").stat().st_size < 2000


def test_a_computed_value_is_drawn_once_for_good(tuner, tmp_path):
    def trial(config):
        assert not first_time(tmp_path / "failed")
        return config

    space = {"x": tune.sample_from(lambda _: np.random.default_rng().normal(size=1)[0]), "fixed": [{"a": 1}]}
    (failed,) = tuner(trial, space, run={"echo_logs": False}).fit()
    (again,) = tune.Tuner.restore(tmp_path / "sweep", trial, resume_errored=True).fit()
    (read,) = tune.ResultGrid.from_path(tmp_path / "sweep")
    assert failed.config == reported(again.metrics) == read.config and read.searched == {"x": failed.config["x"]}


@pytest.mark.parametrize(
    ("stop", "expected"),
    [
        ({"training_iteration": 5, "eval/height": 6}, [5, 3]),
        (lambda trial_id, result: result["training_iteration"] > result["config"]["slope"], [1, 3]),
        (tune.CombinedStopper(tune.TrialPlateauStopper("eval/height"), tune.MaximumIterationStopper(6)), [4, 6]),
    ],
    ids=["dict", "function", "stoppers"],
)
def test_a_stop_condition_ends_trials_also_after_a_restore(tuner, tmp_path, stop, expected):
    unbegun = tuner(climb, {"slope": GRID([0, 2])}, run={"stop": stop})
    unbegun.stop()
    assert len(unbegun.fit()) == 0
    grid = tune.Tuner.restore(tmp_path / "sweep", climb).fit()
    assert lengths(grid) == [("finished", count) for count in expected]
    assert all(result.history[-1]["done"] for result in grid)


def test_a_stopper_ends_the_sweep_at_that_report(tuner):
    class GoodEnough(tune.Stopper):
        best = 0

        def __call__(self, trial_id, result):
            self.best = result["eval"]["height"]

        def stop_all(self):
            return self.best >= 3

    grid = tuner(climb, {"slope": GRID([1, 2])}, run={"stop": GoodEnough()}, max_concurrent_trials=1).fit()
    assert lengths(grid) == [("stopped", 3)]


def test_a_timeout_counts_from_the_first_check(monkeypatch):
    timeout, times = tune.TimeoutStopper(10), [100, 109, 110]
    with monkeypatch.context() as patch:
        patch.setattr(stopper, "time", type("Clock", (), {"monotonic": lambda: times[0]}))
        assert [(timeout.stop_all(), times.pop(0))[0] for _ in range(3)] == [False, False, True]


def test_a_limit_on_what_is_never_reported_is_only_warned_of(tuner, tmp_path):
    options = {"metric": "loss", "mode": "min", "scheduler": "asha", "num_samples": 4}
    assert len(tuner(lambda: {"loss": 1}, run={"stop": {"accuracy": 1}}, **options).fit()) == 4
    (warning,) = events(tmp_path / "sweep", "metric_missing")
    assert "'accuracy'" in warning["message"]


def test_a_trial_that_no_limit_ends_is_warned_of_while_it_runs(tuner, tmp_path):
    def trial():
        while not events(tmp_path / "sweep", "metric_missing"):
            tune.report({"timesteps_this_iter": 2})

    (result,) = tuner(trial, run={"stop": {"accuracy": 1}}).fit()
    assert result.metrics["timesteps_total"] == 2 * result.metrics["training_iteration"] >= 200


def test_fail_fast_starts_no_more_trials(tuner):
    run = {"failure_config": tune.FailureConfig(fail_fast=True), "echo_logs": False}
    grid = tuner(lambda config: 1 / config["x"], {"x": GRID([1, 0, 2])}, run=run, max_concurrent_trials=1).fit()
    assert [result.state for result in grid] == ["finished", "failed"]


def test_a_scheduler_and_a_searcher_go_by_their_own_metrics(tuner, tmp_path):
    def trial(config):
        for _ in range(3):
            tune.report({"up": config["x"], "down": -config["x"]})

    rule = tune.MedianStoppingRule("training_iteration", "down", "max", grace_period=2, min_samples_required=2)
    searcher = tune.ConcurrencyLimiter(tune.OptunaSearch(1, metric="up", mode="min"), max_concurrent=1)
    space = {"x": GRID([1, 3, 4, 2]), "noise": tune.randn()}
    grid = tuner(trial, space, metric="up", mode="max", scheduler=rule, search_alg=searcher).fit()
    assert lengths(grid) == [("finished", 3), ("finished", 3), ("pruned", 2), ("finished", 3)]
    assert grid.get_best_result() is grid[2]
    order = [event["event"] for event in events(tmp_path / "sweep")]
    assert ("trial_started", "trial_started") not in itertools.pairwise(order)


@pytest.mark.parametrize("base", [tune.Callback, train.Callback])
def test_ray_tunes_hooks_are_called(tuner, base, capsys):
    def trial():
        if tune.get_checkpoint() is None:
            save({"loss": 1}, "weights")
        raise ValueError

    def hook(name):
        return lambda self, **keywords: calls.append((name, keywords))

    calls, lost = [], ["on_trial_recover", "on_trial_start", "on_trial_restore", "on_trial_error"]
    names = ["setup", "on_trial_start", "on_trial_result", "on_checkpoint", "on_trial_save", *lost, "on_experiment_end"]
    callback = type("Recorder", (base,), {name: hook(name) for name in [*names, "on_trial_complete"]})()
    run = {"callbacks": [callback], "failure_config": tune.FailureConfig(1), "echo_logs": False, "verbose": 1}
    (result,) = tuner(trial, {"lr": 0.1}, run=run).fit()
    given = dict(calls)
    assert [name for name, _ in calls] == names and given["setup"]["total_num_samples"] == 1
    assert given["on_trial_result"]["result"] == result.history[0] | {"config": {"lr": 0.1}}
    assert saved(given["on_checkpoint"]["checkpoint"]) == "weights"
    assert [(one.trial_id, one.status) for one in given["on_experiment_end"]["trials"]] == [(result.trial_id, "ERROR")]
    assert f"Trial {result.trial_id} has started" in capsys.readouterr().err


@pytest.mark.parametrize("where", ["shared", "own", "unwritten"])
def test_no_checkpoint_holds_another_trials_files(tuner, cluster, tmp_path, monkeypatch, where):
    def trial(config):
        if where != "unwritten":
            Path("saved").mkdir(exist_ok=True)
            Path("saved/state").write_text(config["name"])
        Path(os.environ["TUNE_ORIG_WORKING_DIR"], f"{config['name']}.written").touch()
        wait_for(lambda: len(list(tmp_path.glob("*.written"))) == 2, "both trials")
        tune.report({}, tune.Checkpoint.from_directory(ROOT / "docs" if where == "unwritten" else "saved"))

    monkeypatch.chdir(tmp_path)
    run = {"chdir_to_trial_dir": where == "own"}
    grid = tuner(trial, {"name": GRID(["a", "b"])}, cluster(cpus=2), run=run).fit()
    assert len(grid.errors) == (2 if where == "shared" else 0)
    assert all("both reported" in str(error) and "chdir_to_trial_dir=True" in str(error) for error in grid.errors)
    if where == "own":
        assert [saved(result.checkpoint) for result in grid] == ["a", "b"]


def test_a_sweep_of_the_first_release_goes_on_in_its_own_order(tuner, tmp_path):
    space, plan = {"a": GRID([0, 1]), "b": GRID([*"xyz"])}, tmp_path / "sweep/sweep.json"
    first_only = {"failure_config": tune.FailureConfig(fail_fast=True), "echo_logs": False}
    assert len(tuner(lambda config: 1 / 0, space, max_concurrent_trials=1, run=first_only).fit()) == 1
    stored = json.loads(plan.read_text())
    del stored["first_grid_fastest"]
    plan.write_text(json.dumps(stored))
    configs = [result.config for result in tuner(lambda config: 1, space).fit()]
    assert configs == [{"a": a, "b": b} for a in (0, 1) for b in "xyz"]
