"""A stage's processes on a node where they keep failing."""

import os

import pytest

from shoal._runs import RunDirectory
from shoal._supervision import pickled
from shoal.cluster import LocalCluster
from shoal.errors import TrainingFailedError
from shoal.train import Callback, RunConfig, ScalingConfig, StageWork, make_work, report, run_work
from shoal.train._worker.context import current_call
from tests.support import events, wait_for


class Nodes(Callback):
    """Tells each process whether its node is bad."""

    def __init__(self, folder, bad):
        self._folder, self._bad = folder, bad

    def on_event(self, event):
        if event["event"] == "stage_started":
            (self._folder / f"{event['worker']}.{'bad' if event['node'] in self._bad else 'good'}").touch()


def is_over():
    return current_call().controller.interrupted


def serve(folder):
    name = current_call().controller.name
    if wait_for(lambda: list(folder.glob(f"{name}.*")), "its node")[0].suffix == ".bad":
        os._exit(1)
    report({})
    (folder / f"working-{name}").touch()
    wait_for(is_over, "the end")


def run(folder, cluster, bad, until):
    stage = StageWork("sampler", pickled("stage", (serve, (folder,))), 2, {"sampler": 1}, "")
    work = make_work(lambda: wait_for(until, "the stage"), memory_advice="", stages=(stage,))
    config = RunConfig(callbacks=[Nodes(folder, bad)], echo_logs=False)
    with RunDirectory(folder / "run") as directory:
        run_work(work, directory, cluster.runtime, ScalingConfig(1), config)


def nodes(*samplers):
    return LocalCluster([{"cpus": 1, "resources": {"sampler": count}} for count in samplers])


def test_a_stage_moves_away_from_a_node_on_which_all_its_processes_crash(tmp_path):
    with nodes(2, 2) as cluster:
        bad = {cluster.nodes[0].id}
        run(tmp_path, cluster, bad, lambda: len(list(tmp_path.glob("working-*"))) == 2)
    assert {event["node"] for event in events(tmp_path / "run", "node_avoided")} == bad


def test_a_bad_node_does_not_end_a_run_whose_stage_has_an_idle_process_elsewhere(tmp_path):
    with nodes(1, 1) as cluster:
        run(tmp_path, cluster, {cluster.nodes[1].id}, lambda: len(events(tmp_path / "run", "stage_lost")) == 4)
    lost = [event["time"] for event in events(tmp_path / "run", "stage_lost")]
    assert lost[3] - lost[2] >= 1.9


def test_a_stage_whose_processes_crash_everywhere_ends_the_run(tmp_path):
    with nodes(2, 2) as cluster, pytest.raises(TrainingFailedError, match=r"3 times in a row.*exited with status 1"):
        run(tmp_path, cluster, {node.id for node in cluster.nodes}, is_over)
