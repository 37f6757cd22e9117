import json
import queue
import signal

import psutil
import pytest

from shoal.cluster import LocalCluster, _local
from shoal.cluster._runtime import Exited, ProcessSpec, runtime_of
from shoal.errors import ClusterError, ConfigError
from tests.cluster import processes
from tests.cluster.processes import Process
from tests.support import is_alive, wait_for


def test_processes_fork_from_one_server_with_the_present_environment(tmp_path, monkeypatch):
    with LocalCluster() as cluster:
        first = Process(cluster, "describe", tmp_path / "a.log")
        assert first.next() == Exited("exit", 0)
        monkeypatch.setenv("FLAVOUR", "lemon")
        second = Process(cluster, "describe", tmp_path / "b.log").output()
        monkeypatch.setenv("MALLOC_ARENA_MAX", "2")  # read at exec, so it needs a server of its own
        third = Process(cluster, "describe", tmp_path / "c.log").output()
    assert (second["payload"], second["FLAVOUR"], second["GLOO_SOCKET_IFNAME"]) == ("hello", "lemon", "lo")
    assert first.output()["parent"] == second["parent"] != third["parent"]


def test_a_dead_fork_server_loses_its_processes_and_is_replaced(tmp_path):
    with LocalCluster() as cluster:
        process = Process(cluster, "linger", tmp_path / "a.log")
        grandchild = process.output()
        psutil.Process(process.pid).parent().send_signal(signal.SIGKILL)
        assert process.next().cause == "node_lost"
        wait_for(lambda: not is_alive(process.pid) and not is_alive(grandchild), "the orphans to die")
        assert Process(cluster, "describe", tmp_path / "b.log").next() == Exited("exit", 0)


def test_each_process_sees_only_its_own_gpus(tmp_path, monkeypatch):
    monkeypatch.setattr(_local, "visible_gpus", lambda: ["4", "5", "7"])
    with LocalCluster(nodes=[{"gpus": 2}, {"gpus": 1}, {"gpus": 1}]) as cluster:
        runtime, done = runtime_of(cluster), queue.Queue()
        slots = [*runtime.reserve({"GPU": 1}, 4, 4), *runtime.reserve({"CPU": 1}, 1, 1)]
        for index, slot in enumerate(slots):
            runtime.start(slot, ProcessSpec(f"{processes.__name__}:describe", b"", tmp_path / f"{index}.log"), done.put)
        for _ in range(2 * len(slots)):
            done.get(timeout=120)
    seen = [json.loads((tmp_path / f"{index}.log").read_text())["CUDA_VISIBLE_DEVICES"] for index in range(5)]
    assert seen == ["4", "5", "7", "", ""]  # the last GPU is only logical, and the last process asked for none


def test_cores_are_divided_by_what_slots_reserve(monkeypatch):
    monkeypatch.setattr(_local, "usable_cores", lambda: 16)
    runtime = runtime_of(LocalCluster(nodes=[{"cpus": 64}]))
    (small,) = runtime.reserve({"CPU": 1}, 1, 1)
    assert runtime.threads(small) == 16
    (large,) = runtime.reserve({"CPU": 3}, 1, 1)
    assert (runtime.threads(small), runtime.threads(large)) == (4, 12)
    runtime.reserve({"CPU": 1}, 40, 40)
    assert runtime.threads(small) == 1


def test_mistakes_are_named():
    with LocalCluster(nodes=[]) as cluster:
        with pytest.raises(ConfigError, match="'cpus' must be 0 or more"):
            cluster.add_node(cpus=-1)
        with pytest.raises(ConfigError, match="as cpus= and gpus="):
            cluster.add_node(resources={"GPU": 1})
        with pytest.raises(ClusterError, match="no node 'node-7'"):
            cluster.remove_node("node-7")
    with pytest.raises(ClusterError, match="closed"):
        cluster.add_node()
