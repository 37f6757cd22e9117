"""Trials that hang, that only seem to, and that always die at the same place."""

import ctypes
import os
import signal
import subprocess
import sys
import time

import pytest

from shoal import tune
from shoal._supervision import watchdog
from shoal.cluster import default_cluster
from shoal.train import FailureConfig
from shoal.train._worker.context import current_trial
from tests.support import events, first_time, wait_for
from tests.tune.trials import column, save, saved, train

GRID = tune.grid_search


def test_a_hung_trial_goes_on_from_its_checkpoint_and_busy_ones_stay(tuner, cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(watchdog, "_SHORTEST_LIMIT_S", 2)
    monkeypatch.setattr(watchdog, "_START_UP_FACTOR", 1)  # so that a trial with a trainer has no more time
    pool, sweep = cluster(cpus=3), tmp_path / "sweep"

    def is_over():
        return (tmp_path / "over").exists()

    def trial(config):
        if config["kind"] == "trains":
            train(lambda: wait_for(is_over, "the hung trial's end"))
        for step in range(int(saved(tune.get_checkpoint(), -1)) + 1, 2):
            if step and config["kind"] == "hangs" and first_time(tmp_path / "hung"):
                time.sleep(600)
            while step and config["kind"] == "computes" and not is_over():
                sum(range(10**5))
            save({"step": step}, step)
        if config["kind"] == "hangs":
            (tmp_path / "over").touch()

    run = {"failure_config": FailureConfig(health_check_interval_s=0.1)}
    grid = tuner(trial, {"kind": GRID(["computes", "trains", "hangs"])}, pool, run=run).fit()
    assert not grid.errors and [column(result, "step") for result in grid] == [[0, 1]] * 3
    (lost,) = events(sweep, "trial_lost")
    assert (lost["trial_id"], lost["cause"], lost["step"]) == (grid[2].trial_id, "hung", 1)
    assert lost["stack"].endswith("time.sleep(600)\n") and lost["lost_s"] >= 2 and "learnt" in lost["message"]


def test_a_timeout_evicts_a_trial_that_spins_or_holds_the_gil_and_the_budget_ends_it(tuner, tmp_path):
    def trial(config):
        tune.report({"step": 0})
        while True:
            if config["holds_gil"]:
                ctypes.PyDLL(None).sleep(600)

    run = {"failure_config": FailureConfig(0, step_timeout_s=1), "echo_logs": False}
    spins, holds = tuner(tune.with_resources(trial, {}), {"holds_gil": GRID([False, True])}, run=run).fit().errors
    assert "step_timeout_s=1" in str(holds) and "in trial\n" in str(spins)
    assert [event["cause"] for event in events(tmp_path / "sweep", "trial_failed")] == ["hung"] * 2


@pytest.mark.parametrize("kind", ["ignores its checkpoints", "has a trainer", "does its epoch again"])
def test_a_trial_that_is_always_killed_at_the_same_place_ends(tuner, cluster, tmp_path, monkeypatch, kind):
    monkeypatch.setattr("shoal._supervision.failure_budget._WITHOUT_NEW_STEP", 2)

    def trial():
        if kind == "has a trainer":
            train(lambda: tune.report({"step": 0}))
        else:
            if kind == "does its epoch again":
                tune.get_checkpoint()
            save({"step": 0}, 0)
        os.kill(os.getpid(), signal.SIGKILL)

    (error,) = tuner(trial, cluster=cluster(cpus=1)).fit().errors
    assert "2 times without getting past step" in str(error) and "killed by SIGKILL" in str(error)


@pytest.mark.parametrize("resumes", ["from its own file", "in its trainer"])
def test_a_trial_that_gets_one_report_further_each_time_goes_on(tuner, cluster, tmp_path, monkeypatch, resumes):
    monkeypatch.setattr("shoal._supervision.failure_budget._WITHOUT_NEW_STEP", 2)

    def trial():
        call = next(number for number in range(9) if first_time(tmp_path / f"call-{number}"))
        if resumes == "from its own file":
            save({"epoch": call}, 0)
        else:
            train(lambda: save({"loss": time.time()}, 0))
        if call < 3:
            os.kill(os.getpid(), signal.SIGKILL)

    assert not tuner(trial, cluster=cluster(cpus=1)).fit().errors


def test_a_node_on_which_trials_keep_failing_is_avoided(tuner, cluster, tmp_path):
    pool = cluster(cpus=1)
    bad, _ = pool.nodes[0], pool.add_node(cpus=1)

    def trial():
        if default_cluster().nodes[0].id == bad.id:  # its own node comes first
            os.kill(os.getpid(), signal.SIGKILL)

    assert not tuner(trial, cluster=pool).fit().errors
    assert [event["node"] for event in events(tmp_path / "sweep", "trial_lost")] == [bad.id] * 2
    assert [event["node"] for event in events(tmp_path / "sweep", "node_avoided")] == [bad.id]


def test_a_bad_node_fails_no_trial_that_only_waits_for_room_on_a_good_one(tuner, cluster, tmp_path):
    pool = cluster(cpus=1)
    bad = pool.add_node(cpus=1)

    def trial():
        if default_cluster().nodes[0].id == bad.id:
            os.kill(os.getpid(), signal.SIGKILL)
        wait_for(lambda: len(events(tmp_path / "sweep", "node_avoided")) >= 2, "three failures")

    assert not tuner(trial, cluster=pool, num_samples=2).fit().errors


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_trial_that_holds_the_gil_while_it_works_is_not_evicted(tuner, cluster, tmp_path, monkeypatch, is_remote):
    """Its main thread only waits, as in native code that has threads or processes of its own."""
    monkeypatch.setattr(watchdog, "_SHORTEST_LIMIT_S", 1.5)
    monkeypatch.setattr(watchdog, "_MARGIN", 0)
    pool = cluster(cpus=1)
    monkeypatch.setattr(pool.runtime, "spans_machines", is_remote)

    def trial():
        helper = subprocess.Popen([sys.executable, "-Sc", "while True: pass"])
        try:
            tune.report({"step": 0})
            pulse = current_trial().link.pulse
            while pulse._marks_sent != pulse.marks:  # noqa: SLF001 (so that no later heartbeat has a mark)
                pass
            ctypes.PyDLL(None).sleep(3)
        finally:
            helper.kill()
        time.sleep(0.3)  # The sweep's next look at its deadlines must find it still there.

    run = {"failure_config": FailureConfig(0, heartbeat_timeout_s=1, health_check_interval_s=0.1)}
    assert not tuner(trial, cluster=pool, run=run).fit().errors
