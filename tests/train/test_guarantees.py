"""Each row of docs/guarantees.md for `ElasticLoop`, with real processes and signals, against one calm worker."""

import os
import signal
import subprocess
import sys
from collections import Counter

import psutil
import pytest

from shoal._supervision import Supervisor
from shoal.cluster import LocalCluster
from shoal.train import CheckpointConfig, Result, TorchTrainer
from tests.support import ROOT, events, fitting, is_alive, status, wait_for
from tests.train import toy
from tests.train.toy import Fault, Outcome

STEP_POINTS = ["forward", "backward", "reducing", "reduced", "voted", "updating"]
STEP_POINTS += ["comparing", "evaluating", "body", "reported"]


def run(folder, calm, exact, workers, faults, **options):
    toy.trainer(folder, workers, faults=faults, loop={"deterministic": exact}, **options).fit()
    assert all((folder / f"fault-{index}").exists() for index in range(len(faults))), "a fault never struck"
    Outcome.of(folder).assert_matches(calm(exact), exact=exact)


def assert_nothing_was_redone(folder):
    """No process entered the function twice or yielded a step twice, and the state was never reloaded."""
    assert set(Counter(note["pid"] for note in toy.notes(folder, "entered")).values()) == {1}
    assert set(Counter((note["pid"], note["index"]) for note in toy.notes(folder, "step")).values()) == {1}
    assert all("live state" in event["message"] for event in events(folder / "run", "regrouped")[1:])


def worlds(folder):
    return {note["index"]: note["world"] for note in toy.notes(folder, "step")}


def reach_gate(folder, step):
    wait_for(lambda: step in worlds(folder), f"step {step}")


def test_a_calm_run_sees_each_sample_once_an_epoch(calm):
    history = calm(False).history
    assert [len(row["ids"]) for row in history] == [12, 12, 12, 12, 2] * 3
    epochs = [[sample for row in history[start : start + 5] for sample in row["ids"]] for start in (0, 5, 10)]
    assert all(sorted(epoch) == list(range(toy.SAMPLES)) for epoch in epochs)
    assert epochs[0] != epochs[1] != epochs[2]


@pytest.mark.parametrize("workers", [2, 3, 6])  # six is more than there are micro-batches
def test_the_worker_count_changes_nothing(tmp_path, calm, exact, workers):
    run(tmp_path, calm, exact, workers, [])


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize("point", STEP_POINTS)
def test_a_kill_at_any_point_of_a_step(tmp_path, calm, exact, point, rank):
    run(tmp_path, calm, exact, 4, [Fault(point, 7 if point == "evaluating" else 6, rank)], failure={"max_failures": 1})
    assert_nothing_was_redone(tmp_path)
    assert len(toy.notes(tmp_path, "entered")) == 5


@pytest.mark.parametrize("point", ["forward", "reducing", "voted", "body", "saving"])
def test_a_frozen_worker_is_evicted(tmp_path, calm, point):
    fault = Fault(point, None if point == "saving" else 6, 0, signal.SIGSTOP)
    run(tmp_path, calm, True, 3, [fault], failure={"heartbeat_timeout_s": 3})
    assert_nothing_was_redone(tmp_path)
    assert "without a heartbeat" in events(tmp_path / "run", "worker_lost")[0]["message"]


@pytest.mark.parametrize(
    "fault",
    [
        Fault("setup", rank=0),
        Fault("ready", rank=1),
        Fault("giving"),
        Fault("forward", 0, 0),
        Fault("updating", 4, 0),  # the short last batch of an epoch
        Fault("forward", 5, 0),
        Fault("saving", rank=0),
        Fault("body", toy.STEPS - 1, 0),
        Fault("saving", toy.STEPS, 0),
        Fault("voted", toy.STEPS, 1),
        Fault("after", rank=0),
    ],
    ids=lambda fault: f"{fault.point}-{fault.step}",
)
def test_a_kill_at_the_edges_of_a_run(tmp_path, calm, fault):
    run(tmp_path, calm, True, 2, [fault])
    assert Result.from_path(tmp_path / "run").checkpoint.path.endswith("step-00000015")
    assert not (tmp_path / "run" / ".staging").exists()


@pytest.mark.parametrize(
    "second",
    [
        Fault("ready", rank=0, after=0),
        Fault("setup", after=0),
        Fault("meeting", rank=1, after=0),
        Fault("connecting", rank=1, after=0),
        *(Fault("dialling", rank=rank, after=0, signal=n) for rank in (0, 2) for n in (signal.SIGKILL, signal.SIGSTOP)),
        Fault("giving", after=0),
        Fault("giving", after=0, signal=signal.SIGSTOP),
        Fault("taking", rank=2, after=0),
        Fault("taking", rank=2, after=0, signal=signal.SIGSTOP),
    ],
    ids=lambda fault: f"{fault.point}-{fault.rank}-{fault.signal.name}",
)
@pytest.mark.timeout(50)  # short of any of gloo's own timeouts
def test_a_second_fault_at_any_point_of_the_recovery(tmp_path, calm, second):
    run(tmp_path, calm, True, 3, [Fault("backward", 6, 1), second], failure={"heartbeat_timeout_s": 4})
    assert_nothing_was_redone(tmp_path)


def test_the_last_holder_dies_while_a_newcomer_copies_from_it(tmp_path, calm, exact):
    run(tmp_path, calm, exact, 2, [Fault("forward", 6, 1), Fault("giving", after=0)])
    assert "live state" not in events(tmp_path / "run", "regrouped")[-1]["message"]


@pytest.mark.parametrize("step", [2, 5, 11])  # before any checkpoint, at an epoch's edge, and later
def test_every_worker_is_killed_and_the_replay_replaces_its_metrics(tmp_path, calm, exact, step):
    run(tmp_path, calm, exact, 2, [Fault("body", step, 0), Fault("body", step, 1)], failure={"max_failures": 1})
    assert len({note["pid"] for note in toy.notes(tmp_path, "step") if note["index"] == step - 1}) >= 2


def test_a_kill_while_restoring_a_checkpoint(tmp_path, calm):
    run(tmp_path, calm, True, 1, [Fault("forward", 9), Fault("restoring")])


@pytest.mark.parametrize("point", ["forward", "reducing", "body"])
@pytest.mark.parametrize("workers", [1, 3])
def test_sigterm_to_a_worker_redoes_no_step_and_is_no_failure(tmp_path, calm, workers, point):
    point = "backward" if (workers, point) == (1, "reducing") else point
    run(tmp_path, calm, True, workers, [Fault(point, 5, 0, signal.SIGTERM)], failure={"max_failures": 0})
    assert Counter(note["index"] for note in toy.notes(tmp_path, "step")) == dict.fromkeys(range(toy.STEPS), workers)
    assert [event["worker"] for event in events(tmp_path / "run", "worker_left")] == ["worker-0"]


def test_capacity_arrives_and_leaves_with_notice(tmp_path, calm, exact):
    with LocalCluster(nodes=[]) as cluster:
        options = {
            "loop": {"deterministic": exact},
            "gates": {3: "grown", 8: "drained"},
            "faults": [Fault("ready", rank=2, signal=0)],
        }
        with fitting(toy.trainer(tmp_path, (1, 3), cluster=cluster, failure={"max_failures": 0}, **options)) as fit:
            waiting = wait_for(lambda: events(tmp_path / "run", "waiting"), "the run to say that it waits")
            assert "1 worker with 1 CPU each" in waiting[0]["message"]
            first = cluster.add_node(cpus=1)
            reach_gate(tmp_path, 3)
            cluster.add_node(cpus=2)
            wait_for((tmp_path / "fault-0").exists, "a newcomer to be ready")
            (tmp_path / "grown").touch()
            reach_gate(tmp_path, 8)
            cluster.drain_node(first, timeout=300)
            wait_for(lambda: events(tmp_path / "run", "worker_draining"), "the notice")
            (tmp_path / "drained").touch()
            fit.result(120)
    assert worlds(tmp_path)[3] == 1 and worlds(tmp_path)[8] > 1 and worlds(tmp_path)[14] <= 2
    assert_nothing_was_redone(tmp_path)
    Outcome.of(tmp_path).assert_matches(calm(exact), exact=exact)


def test_below_the_minimum_the_run_saves_waits_and_says_what_for(tmp_path, calm):
    with LocalCluster(nodes=[{"cpus": 1}, {"cpus": 1}]) as cluster:
        trainer = toy.trainer(tmp_path, 2, cluster=cluster, loop={"deterministic": True}, gates={5: "lost"})
        with fitting(trainer) as fit:
            reach_gate(tmp_path, 5)
            cluster.remove_node(cluster.nodes[0])
            (tmp_path / "lost").touch()
            wait_for((tmp_path / "run" / "checkpoints" / "step-00000006").exists, "the survivor to save")
            wait_for(lambda: status(tmp_path / "run")["state"] == "waiting", "the status")
            assert "the run has 1 and needs 2" in status(tmp_path / "run")["waiting_for"]
            cluster.add_node(cpus=1)
            fit.result(120)
    assert_nothing_was_redone(tmp_path)
    Outcome.of(tmp_path).assert_matches(calm(True), exact=True)


@pytest.mark.parametrize("point", ["forward", "body"])
def test_a_hung_worker_that_still_beats_is_evicted_with_its_stack(tmp_path, calm, point):
    run(tmp_path, calm, True, 3, [Fault(point, 6, 1, None)], failure={"step_timeout_s": 3})
    assert_nothing_was_redone(tmp_path)
    (evicted,) = events(tmp_path / "run", "worker_evicted")
    assert evicted["rank"] == 1 and "hang_for_ever" in evicted["stack"]


def test_an_evicted_worker_that_wakes_changes_nothing(tmp_path, calm, monkeypatch):
    # On one machine eviction is a SIGKILL. Across a broken link that cannot arrive, so withhold it here.
    kill = Supervisor.kill
    monkeypatch.setattr(Supervisor, "kill", lambda self, name: name == "worker-0" or kill(self, name))
    options = {"loop": {"deterministic": True}, "faults": [Fault("saving", rank=0, signal=signal.SIGSTOP)]}
    trainer = toy.trainer(tmp_path, 2, gates={12: "woken"}, failure={"heartbeat_timeout_s": 3}, **options)
    with fitting(trainer) as fit:
        wait_for(lambda: events(tmp_path / "run", "worker_lost"), "the eviction")
        reach_gate(tmp_path, 12)
        zombie = psutil.Process(events(tmp_path / "run", "worker_started")[0]["pid"])
        zombie.resume()
        staged = tmp_path / "run" / ".staging"
        wait_for(
            lambda: any(path.stat().st_size for path in staged.glob("worker-0.*/state.pt")), "it to write its file"
        )
        (tmp_path / "woken").touch()
        fit.result(120)
    Outcome.of(tmp_path).assert_matches(calm(True), exact=True)
    assert not (tmp_path / "run" / "checkpoints" / "step-00000004").exists()


def test_threads_and_sockets_do_not_grow_with_failures(tmp_path, calm):
    faults = [Fault("reducing", step, 2) for step in (1, 3, 5, 7, 10, 12)]
    run(tmp_path, calm, False, 4, faults, run={"checkpoint_config": CheckpointConfig(1)})
    survivor = events(tmp_path / "run", "worker_started")[1]["pid"]
    seen = {note["index"]: note for note in toy.notes(tmp_path, "step") if note["pid"] == survivor}
    assert seen[14]["threads"] <= seen[2]["threads"] + 1
    assert seen[14]["files"] <= seen[2]["files"] + 1


def test_a_torch_trainer_runs_the_loop_too(tmp_path, calm):
    run(tmp_path, calm, True, 2, [Fault("backward", 6, 0)], kind=TorchTrainer)
    assert_nothing_was_redone(tmp_path)


DRIVER = """
import signal, sys
from pathlib import Path
from tests.train import toy
signal.signal(signal.SIGHUP, signal.SIG_DFL)
toy.trainer(Path(sys.argv[1]), 2, loop={"deterministic": True}, gates={9: "go"}).fit()
"""


@pytest.mark.parametrize(
    "number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP], ids=lambda number: number.name
)
def test_the_driver_is_signalled_and_the_run_resumes_on_other_workers(tmp_path, calm, number):
    with subprocess.Popen([sys.executable, "-c", DRIVER, tmp_path], cwd=ROOT, start_new_session=True) as driver:
        try:
            reach_gate(tmp_path, 9)
            wait_for((tmp_path / "run" / "checkpoints" / "step-00000008").exists, "a checkpoint")
            family = [process.pid for process in psutil.Process(driver.pid).children(recursive=True)]
            os.killpg(driver.pid, number)
            if number != signal.SIGKILL:
                wait_for(lambda: status(tmp_path / "run")["state"] == "stopping", "the run to begin stopping")
                (tmp_path / "go").touch()
            assert driver.wait(120) in (-number, 128 + number)
        finally:
            driver.kill()
    assert len(family) == 3
    wait_for(lambda: not any(map(is_alive, family)), "the fork server and the workers to be gone")
    saved = "step-00000008" if number == signal.SIGKILL else "step-00000010"
    assert Result.from_path(tmp_path / "run").checkpoint.path.endswith(saved)
    run(tmp_path, calm, True, 3, [])
    assert saved in events(tmp_path / "run", "regrouped")[-1]["message"]
