import json
import queue
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from shoal.cluster import LocalCluster, close_idle_fork_servers
from shoal.cluster._local import cluster as _local
from shoal.cluster._runtime import Draining, Exited, ProcessSpec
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


def test_an_exception_is_in_the_log_and_the_slot_is_freed(tmp_path):
    with LocalCluster(nodes=[{"cpus": 1}]) as cluster:
        process = Process(cluster, "crash", tmp_path / "a.log")
        assert process.next() == Exited("exit", 1)
        assert "KeyError: 'no such thing'" in process.log.read_text()
        assert cluster.runtime.claim({"CPU": 1}).room() == 1


def test_removing_a_node_kills_its_processes_and_their_children(tmp_path):
    with LocalCluster(nodes=[]) as cluster:
        node = cluster.add_node(cpus=1)
        doomed = Process(cluster, "linger", tmp_path / "a.log")
        cluster.add_node(cpus=1)
        spared = Process(cluster, "linger", tmp_path / "b.log")
        grandchild = doomed.output()
        cluster.remove_node(node)
        assert doomed.next().cause == "node_lost"
        assert not is_alive(doomed.pid) and is_alive(spared.pid)
        wait_for(lambda: not is_alive(grandchild), "the grandchild to die")
        assert cluster.runtime.claim({"CPU": 1}).room() == 0
    assert not is_alive(spared.pid)


def test_a_drain_gives_notice_takes_no_new_work_and_kills_at_its_deadline(tmp_path):
    with LocalCluster(nodes=[{"cpus": 2}]) as cluster:
        process = Process(cluster, "linger", tmp_path / "a.log")
        cluster.drain_node(cluster.nodes[0], timeout=0.2)
        assert cluster.nodes == [] and cluster.runtime.claim({"CPU": 1}).reserve(1, 1) == []
        assert process.next() == Draining(0.2)
        assert process.next().cause == "node_lost"


def test_a_dead_fork_server_loses_its_processes_and_is_replaced(tmp_path):
    with LocalCluster() as cluster:
        process = Process(cluster, "linger", tmp_path / "a.log")
        grandchild = process.output()
        psutil.Process(process.pid).parent().send_signal(signal.SIGKILL)
        assert process.next().cause == "node_lost"
        wait_for(lambda: not is_alive(process.pid) and not is_alive(grandchild), "the orphans to die")
        assert Process(cluster, "describe", tmp_path / "b.log").next() == Exited("exit", 0)


def test_only_idle_fork_servers_are_closed(tmp_path):
    with LocalCluster() as cluster:
        process = Process(cluster, "linger", tmp_path / "a.log")
        server = psutil.Process(process.pid).ppid()
        close_idle_fork_servers()
        assert is_alive(server) and is_alive(process.pid)
    close_idle_fork_servers()
    assert not is_alive(server)


def test_each_process_sees_only_its_own_gpus(tmp_path, monkeypatch):
    monkeypatch.setattr(_local, "visible_gpus", lambda: ["4", "5", "7"])
    with LocalCluster(nodes=[{"gpus": 2}, {"gpus": 1}, {"gpus": 1}]) as cluster:
        runtime, done = cluster.runtime, queue.Queue()
        slots = [*runtime.claim({"GPU": 1}).reserve(4, 4), *runtime.claim({"CPU": 1}).reserve(1, 1)]
        for index, slot in enumerate(slots):
            runtime.start(slot, ProcessSpec(f"{processes.__name__}:describe", b"", tmp_path / f"{index}.log"), done.put)
        for _ in range(2 * len(slots)):
            done.get(timeout=120)
    seen = [json.loads((tmp_path / f"{index}.log").read_text())["CUDA_VISIBLE_DEVICES"] for index in range(5)]
    assert seen == ["4", "5", "7", "", ""]  # the last GPU is only logical, and the last process asked for none


def test_cores_are_divided_by_what_slots_reserve(monkeypatch):
    monkeypatch.setattr(_local, "usable_cores", lambda: 16)
    runtime = LocalCluster(nodes=[{"cpus": 64}]).runtime
    (small,) = runtime.claim({"CPU": 1}).reserve(1, 1)
    assert runtime.threads(small) == 16
    (large,) = runtime.claim({"CPU": 3}).reserve(1, 1)
    assert (runtime.threads(small), runtime.threads(large)) == (4, 12)
    runtime.claim({"CPU": 1}).reserve(40, 40)
    assert runtime.threads(small) == 1


def test_racing_groups_never_hold_half_of_what_they_need():
    runtime = LocalCluster(nodes=[{"gpus": 4}, {"gpus": 4}]).runtime
    with ThreadPoolExecutor(8) as pool:
        groups = list(pool.map(lambda _: runtime.claim({"GPU": 1}).reserve(3, 3), range(8)))
    assert sorted(map(len, groups)) == [0] * 6 + [3, 3]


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
