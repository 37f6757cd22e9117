"""What only Ray has: tasks, the autoscaler's view, runtime environments, and nodes that differ."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from shoal import __version__, tune
from shoal.cluster import RayCluster
from shoal.errors import ClusterError
from shoal.queue import SampleQueue, connect
from shoal.train import report
from tests.support import ROOT, events, fitting, is_alive, read_lines, status, wait_for
from tests.train import toy

pytestmark = [pytest.mark.isolated, pytest.mark.slow]


def run_python(script, **environment):
    return subprocess.run([sys.executable, "-c", script], env=os.environ | environment, capture_output=True, text=True)


def test_no_ray_at_the_address_is_said_at_once_and_none_is_started():
    import ray

    with socket.create_server(("127.0.0.1", 0)) as stranger:
        for address, text in [
            ("auto", "No Ray cluster is running on this machine.*ray start --head"),
            ("127.0.0.1:1", "There is no Ray at .*:1: Connection refused"),
            (f"127.0.0.1:{stranger.getsockname()[1]}", "something else is listening"),
            ("nonsense", "not the address of a Ray cluster"),
            ("ray://127.0.0.1:10001", "ray job submit"),
        ]:
            with pytest.raises(ClusterError, match=text):
                RayCluster(address)
    assert not ray.is_initialized()
    without = run_python("import sys, shoal.cluster; sys.modules['ray'] = None; shoal.cluster.RayCluster()")
    assert "Install Shoal with its `ray` extra" in without.stderr


def test_a_ray_that_shoal_was_asked_to_start_is_the_default_and_ends_with_its_block():
    import ray

    with RayCluster("local") as cluster, SampleQueue.start(1) as queue, connect(queue.address) as client:
        assert [shard.node for shard in client.stats().shards] == [node.id for node in cluster.nodes]
    assert not ray.is_initialized()


def demand(head):
    """The CPUs that Ray's autoscaler is asked for and that no node has."""
    from ray.autoscaler.v2.sdk import get_cluster_status

    demands = get_cluster_status(head.address).resource_demands
    requests = [*demands.ray_task_actor_demand, *demands.placement_group_demand]
    return sum(one.count * one.bundle.get("CPU", 0) for request in requests for one in request.bundles_by_count)


def fit_in_a_task(folder, workers, runtime_env=None, **config):
    import ray

    @ray.remote(num_cpus=0, max_retries=0, runtime_env=runtime_env, resources={"node:__internal_head__": 0.01})
    def drive():
        (folder / "driver").write_text(str(os.getpid()))
        return toy.trainer(folder, workers, **config).fit()

    return drive.remote()


def test_a_run_in_a_task_starts_from_nothing_grows_loses_a_node_loses_all_and_comes_back(on_ray, tmp_path, calm):
    import ray

    run, gates = tmp_path / "run", {1: "grown", 5: "one lost", 9: "all lost"}
    task = fit_in_a_task(tmp_path, (1, 3), gates=gates, loop={"deterministic": True})
    wait_for(lambda: status(run)["state"] == "waiting", "the run to wait")
    wait_for(lambda: demand(on_ray.head) == 3, "the whole demand to show")

    first = on_ray.add(cpus=1)
    wait_for(lambda: status(run)["step"] == 2, "the first gate")
    on_ray.add(cpus=1)
    wait_for(lambda: len(toy.notes(tmp_path, "looping")) == 2, "the newcomer")
    wait_for(lambda: demand(on_ray.head) == 1, "the rest of the demand to show")
    (tmp_path / "grown").touch()

    wait_for(lambda: status(run)["step"] == 6, "the second gate")
    assert len(status(run)["workers"]) == 2
    on_ray.remove(first)
    wait_for(lambda: events(run, "worker_lost"), "the loss")
    (tmp_path / "one lost").touch()

    wait_for(lambda: status(run)["step"] == 10 and events(run, "checkpoint")[1:], "the third gate")
    (survivor,) = status(run)["workers"]
    on_ray.remove(survivor["node"])
    wait_for(lambda: status(run)["state"] == "waiting", "the run to wait again")
    (tmp_path / "all lost").touch()
    on_ray.add(cpus=1)

    assert ray.get(task, timeout=200).metrics["index"] == toy.STEPS - 1
    toy.Outcome.of(tmp_path).assert_matches(calm(True), exact=True)
    assert [event["world_size"] for event in events(run, "regrouped")] == [1, 2, 1, 1]
    assert "from step-00000008" in events(run, "regrouped")[-1]["message"]
    wait_for(lambda: not demand(on_ray.head) and ray.available_resources().get("CPU") == 1, "all to be given back")


def test_without_an_autoscaler_a_run_waits_for_a_node_and_a_sweep_is_refused(on_ray, tmp_path):
    assert on_ray.cluster.runtime.autoscaler() is None
    with fitting(toy.trainer(tmp_path, 1, cluster=on_ray.cluster)):
        wait_for(lambda: "or add such a node" in (status(tmp_path / "run").get("waiting_for") or ""), "an explanation")
    with pytest.raises(ClusterError, match=r"No trial can start.*or add such a node"):
        tune.Tuner(print, run_config=tune.RunConfig("sweep", tmp_path), cluster=on_ray.cluster).fit()


def look_around(config):
    import greeting

    found = {"flavour": os.environ["FLAVOUR"], "word": greeting.WORD, "file": Path("beside.txt").read_text()}
    report({**found, "threads": os.environ["OMP_NUM_THREADS"], "gpu": os.environ["CUDA_VISIBLE_DEVICES"]})
    toy.hang_for_ever()


def test_workers_get_the_runtime_env_and_a_killed_driver_frees_everything(on_ray, tmp_path):
    import ray

    (project := tmp_path / "project").mkdir()
    (project / "greeting.py").write_text("WORD = 'hello'")
    (project / "beside.txt").write_text("uploaded")
    archive = shutil.make_archive(tmp_path / "project", "zip", tmp_path, "project")
    runtime_env = {"working_dir": f"file://{archive}", "env_vars": {"FLAVOUR": "lemon", "OMP_NUM_THREADS": "3"}}
    on_ray.add(gpus=2)
    holder = ray.remote(num_cpus=0, num_gpus=1)(type("Other", (), {"gpus": lambda _: ray.get_gpu_ids()})).remote()
    (taken,) = ray.get(holder.gpus.remote())

    fit_in_a_task(tmp_path, (1, 2), runtime_env, function=look_around, scaling={"use_gpu": True})
    (found,) = wait_for(lambda: read_lines(tmp_path / "run/metrics.jsonl"), "the report")
    assert found == {
        "flavour": "lemon",
        "word": "hello",
        "file": "uploaded",
        "threads": "3",
        "gpu": str(1 - int(taken)),
    }

    (worker,) = status(tmp_path / "run")["workers"]
    os.kill(int((tmp_path / "driver").read_text()), signal.SIGKILL)
    wait_for(lambda: not is_alive(worker["pid"]), "the worker to go")
    wait_for(lambda: ray.available_resources().get("GPU") == 1, "its GPU to be free")


def test_a_run_below_its_minimum_holds_nothing_but_is_seen_until_its_driver_dies(on_ray, tmp_path):
    import ray

    def groups():
        return [group for group in ray.util.placement_group_table().values() if group["state"] != "REMOVED"]

    on_ray.add(cpus=2)
    fit_in_a_task(tmp_path, 3)
    wait_for(lambda: groups() and ray.available_resources().get("CPU") == 2, "the part to be given back")
    wait_for(lambda: demand(on_ray.head) == 3, "the group to show")
    wait_for(lambda: "has 0 and needs 3" in (status(tmp_path / "run").get("waiting_for") or ""), "an explanation")
    os.kill(int((tmp_path / "driver").read_text()), signal.SIGKILL)
    wait_for(lambda: not groups(), "the group to go")


def test_a_runtime_env_in_which_nothing_starts_ends_the_run_with_its_error(on_ray, tmp_path):
    on_ray.add(cpus=1)
    done = run_python(f"""
import pathlib, ray
from shoal.train import DataParallelTrainer, RunConfig
def hook():
    raise RuntimeError("the hook is broken")
ray.init({on_ray.head.address!r}, runtime_env={{"worker_process_setup_hook": hook}})
DataParallelTrainer(lambda: None, run_config=RunConfig(storage_path={str(tmp_path)!r})).fit()
""")
    assert re.search("ClusterError: Ray cannot reserve 1 CPU: .*the hook is broken", done.stderr, re.DOTALL), (
        done.stderr
    )


def test_a_node_with_other_versions_or_no_such_interface_is_named(on_ray, tmp_path):
    for name, text in [
        ("a/shoal/__init__.py", "__version__ = '0.0.1'"),
        ("b/torch-2.0.dist-info/METADATA", "Version: 2.0"),
    ]:
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)

    def refused(cluster, text, **resources):
        with pytest.raises(ClusterError, match=text):
            toy.trainer(tmp_path, 1, cluster=cluster, scaling={"resources_per_worker": {"CPU": 0, **resources}}).fit()

    old = on_ray.add(a=1, env_vars={"PYTHONPATH": str(tmp_path / "a")})
    refused(on_ray.cluster, f"node {old[:8]} at .* It has Shoal 0.0.1, and the driver has Shoal {__version__}", a=1)
    on_ray.add(cpus=1, b=1, env_vars={"PYTHONPATH": str(tmp_path / "b")})
    for _ in range(2):
        refused(on_ray.cluster, "It has torch 2.0, and the driver has torch 2", b=1)
    with pytest.raises(ClusterError, match=r"no network interface that matches 'ib0', only lo \(127.0.0.1\)"):
        RayCluster(interface="ib0")
    assert not toy.notes(tmp_path, "entered")


def test_the_scripts_of_the_porting_guide_learn(on_ray, tmp_path):
    on_ray.add(cpus=2)
    *scripts, sweep = re.findall("```python\n(.*?)```", (ROOT / "docs/migrating.md").read_text(), re.DOTALL)
    environment = os.environ | {"RAY_ADDRESS": on_ray.head.address}
    for script, name in zip(scripts, ("ported", "elastic"), strict=True):
        (tmp_path / "script.py").write_text(script)
        subprocess.run([sys.executable, "script.py"], cwd=tmp_path, env=environment, check=True)
        assert read_lines(tmp_path / "runs" / name / "metrics.jsonl")[-1]["loss"] < 1e-3
        assert {event["node"] for event in events(tmp_path / "runs" / name, "worker_started")} == {
            node.id for node in on_ray.cluster.nodes if node.cpus
        }
    (tmp_path / "script.py").write_text(sweep)
    printed = subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path, env=environment, text=True)
    assert "'lr': 0.1}" in printed and len(events(tmp_path / "runs" / "tuned", "trial_pruned")) >= 1
