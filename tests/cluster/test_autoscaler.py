"""Runs and sweeps under both versions of Ray's real autoscaler. Each test begins and ends with no worker node."""

import contextlib
import functools
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from shoal import tune
from shoal.cli import main
from shoal.cluster import RayCluster
from shoal.errors import ClusterError
from tests.cli.conftest import tiny_folder, write_sums
from tests.cluster.autoscaling import autoscaled_ray
from tests.cluster.processes import reserve
from tests.support import events, fitting, status, wait_for
from tests.train import toy

pytestmark = pytest.mark.isolated
LIMITS = {"max_workers": 2, "small": ({"CPU": 1}, 2)}


@pytest.fixture(scope="module", params=[1, 2], ids=["v1", "v2"])
def autoscaled(request):
    with autoscaled_ray(request.param, **LIMITS) as started:
        yield started


@pytest.fixture
def scaled(autoscaled, monkeypatch):
    monkeypatch.setattr("shoal.cluster._ray.runtime._IDLE_UNDER_AUTOSCALER_S", 1)
    monkeypatch.setattr("shoal.cluster._agents.runtime._IDLE_S", 1000)
    yield autoscaled
    autoscaled.configure(**LIMITS)
    autoscaled.wait_for_workers(0)  # while this process, the driver, lives on


def sweep(folder, function, trials, resources):
    return tune.Tuner(
        tune.with_resources(function, resources),
        param_space={"number": tune.grid_search(list(range(trials)))},
        run_config=tune.RunConfig("sweep", folder),
    )


def wait_at_a_gate(folder, config):
    (folder / f"began-{config['number']}").touch()
    wait_for((folder / f"gate-{config['number']}").exists, "the gate")
    return {"score": 1}


def test_a_run_grows_from_no_worker_to_its_maximum_and_the_nodes_go_when_it_ends(scaled, tmp_path):
    run = tmp_path / "run"
    with fitting(toy.trainer(tmp_path, (1, 2), gates={1: "grown"})) as future:
        wait_for(lambda: len(toy.notes(tmp_path, "looping")) == 2 or future.done(), "both workers")
        (tmp_path / "grown").touch()
        assert future.result(200).metrics["index"] == toy.STEPS - 1
    assert events(run, "regrouped")[-1]["world_size"] == 2
    assert len({event["node"] for event in events(run, "worker_started")}) == 2
    assert not any("Ask for less" in event["message"] for event in events(run, "waiting"))


@pytest.mark.slow
def test_a_sweep_grows_from_no_worker_and_gives_nodes_back_as_its_trials_end(scaled, tmp_path):
    with fitting(sweep(tmp_path, functools.partial(wait_at_a_gate, tmp_path), 2, {"CPU": 1})) as future:
        wait_for(lambda: len(list(tmp_path.glob("began-*"))) == 2 or future.done(), "both trials to run at once")
        (tmp_path / "gate-0").touch()
        scaled.wait_for_workers(1)
        (tmp_path / "gate-1").touch()
        assert [result.metrics["score"] for result in future.result(200)] == [1, 1]


def test_what_the_autoscaler_can_never_add_is_refused_with_the_cause_and_the_fix(scaled, tmp_path):
    before = scaled.launched()
    too_large = r"can add only 'small' \(1 CPU, max_workers 2\)\. Ask for less, or add a node type"
    with pytest.raises(ClusterError, match=f"can never start: it needs a process with 2 CPU.*{too_large}"):
        toy.trainer(tmp_path / "large", 1, scaling={"resources_per_worker": {"CPU": 2}}).fit()
    with pytest.raises(ClusterError, match=f"No trial can start: its process needs 1 GPU.*{too_large}"):
        sweep(tmp_path, print, 1, {"GPU": 1}).fit()
    with pytest.raises(ClusterError, match=r"3 workers with 1 CPU each.*has room for 2.*raise max_workers"):
        toy.trainer(tmp_path / "many", (3, 8)).fit()
    assert scaled.launched() == before


@pytest.mark.slow
def test_a_minimum_is_gathered_from_nodes_that_come_far_apart(scaled, tmp_path):
    """The first node is given back, and must stay although it would be idle for longer than the autoscaler allows."""
    import ray

    before = scaled.launched()
    with contextlib.ExitStack() as stack:
        with scaled.nodes_held_back(allowed=1):
            future = stack.enter_context(fitting(toy.trainer(tmp_path, 2)))
            wait_for(lambda: any(one["state"] == "PENDING" for one in ray.util.placement_group_table().values()), "it")
            (first,), since = scaled.workers(), time.monotonic()
            wait_for(lambda: not scaled.workers() or time.monotonic() - since > 4 * scaled.idle_s, "the idle timeout")
            assert scaled.workers() == {first}
            assert "The autoscaler has been asked for nodes" in status(tmp_path / "run")["waiting_for"]
        future.result(200)
    assert scaled.launched() == before + 2


@pytest.mark.slow
def test_a_group_and_slots_that_avoid_a_node_are_demand_too(scaled):
    import ray

    with RayCluster() as cluster, contextlib.closing(cluster.runtime.claim({"CPU": 1})) as claim:
        claim.avoid(frozenset([cluster.nodes[0].id]), frozenset())
        for slot in reserve(claim, 1):
            cluster.runtime.stop(slot)
        claim.close()
        scaled.wait_for_workers(0)
        ended = []
        calls = cluster.runtime._calls  # noqa: SLF001
        calls.await_group({"CPU": 1}, 2, 2, [cluster.nodes[0].id], ended.append)
        assert wait_for(lambda: ended, "the group")[0].cause == "done" and ray.cluster_resources()["CPU"] == 2


@pytest.mark.slow
def test_scaling_a_run_up_adds_a_node_and_scaling_it_down_gives_one_back(scaled, tmp_path):
    run = tmp_path / "run"
    with fitting(toy.trainer(tmp_path, 1, loop={"epochs": 10**6, "checkpoint_every": 10**6})) as future:
        for count in (1, 2, 1):
            wait_for(lambda: status(run)["state"] == "running" or future.done(), "the run")
            assert main(["scale", str(run), str(count)]) == 0
            wait_for(lambda count=count: len(status(run)["workers"]) == count, f"{count} workers")
            scaled.wait_for_workers(count)
        assert main(["scale", str(run), "3"]) == 0
        wait_for(lambda: "raise max_workers" in (status(run).get("waiting_for") or ""), "an explanation")
        assert not future.done()


def train_on(folder, config):
    workers = 2 + config["number"]
    toy.trainer(folder / str(workers), workers).fit()
    return {"score": 1}


@pytest.mark.slow
def test_a_trials_trainer_gets_nodes_or_is_refused(scaled, tmp_path):
    fits, too_many = sweep(tmp_path, functools.partial(train_on, tmp_path), 2, {"CPU": 1}).fit()
    assert fits.error is None
    assert "3 workers with 1 CPU each. At its largest the cluster has room for 2" in str(too_many.error)


@pytest.mark.slow
def test_limits_count_a_node_added_by_hand_and_are_read_again_and_from_any_node(scaled, tmp_path):
    script = """
import ray, shoal.cluster
@ray.remote(num_cpus=0, resources={"by_hand": 1})
def room():
    with shoal.cluster.RayCluster() as cluster:
        return cluster.runtime.autoscaler().room({"CPU": 1}, cluster.nodes)
assert ray.get(room.remote()) == 5
"""
    with scaled.node_added_by_hand(cpus=1, by_hand=1):
        with fitting(toy.trainer(tmp_path, 3, gates={1: "seen"})) as future:
            wait_for(lambda: status(tmp_path / "run")["step"] or future.done(), "three workers")
            with pytest.raises(ClusterError, match="has room for 3"):  # the autoscaler's own nodes count once
                toy.trainer(tmp_path / "more", 4).fit()
            (tmp_path / "seen").touch()
            future.result(200)
        scaled.configure(5, small=({"CPU": 1}, 4))
        environment = os.environ | {"RAY_ADDRESS": scaled.address}
        subprocess.run([sys.executable, "-c", script], env=environment, check=True)


@pytest.mark.slow
def test_the_commands_start_from_a_head_with_no_cpu(scaled, tmp_path, capsys):
    model, data = tiny_folder(tmp_path / "model"), write_sums(tmp_path / "sums.jsonl", 20)
    flags = [*map(str, ["--model", model, "--data", data, "--steps", 2]), "--cluster", "ray"]
    sampling = ["--reward", "exact", "--samplers", "1", "--workers", "2", "--out", f"{tmp_path}/grpo"]
    assert main(["grpo", *flags, *sampling]) == 2
    assert "at least 3 x 1 CPU. At its largest the cluster has room for 2" in capsys.readouterr().err
    assert main(["sft", *flags, "--workers", "2", "--out", f"{tmp_path}/run"]) == 0
    assert main(["sft", *flags, "--workers", "3:4", "--out", f"{tmp_path}/many"]) != 0
    assert "raise max_workers" in capsys.readouterr().err
    scaled.wait_for_workers(0)

    settings = {"model": str(model), "data": str(data), "eval_data": str(data), "steps": 2, "cluster": "ray"}
    lines = [f"{name} = {json.dumps(value)}" for name, value in (settings | {"out": f"{tmp_path}/sweep"}).items()]
    (file := Path(tmp_path, "sweep.toml")).write_text("\n".join([*lines, "lr = { grid = [1e-3, 1e-2] }"]))
    assert main(["tune", str(file)]) == 0
    assert [one.state for one in tune.ResultGrid.from_path(tmp_path / "sweep")] == ["finished"] * 2


@pytest.mark.slow
def test_a_command_counts_on_the_gpus_that_the_autoscaler_may_add(scaled, tmp_path, capsys):
    """The refusals show what was chosen, for a run and for a trial, with no need for a GPU."""
    scaled.configure(2, gpu=({"CPU": 1, "GPU": 1}, 2))
    model, data = tiny_folder(tmp_path / "model"), write_sums(tmp_path / "sums.jsonl", 20)
    settings = {"model": model, "data": data, "eval_data": data, "cluster": "ray", "workers": 3}
    flags = [word for name, value in settings.items() for word in (f"--{name.replace('_', '-')}", str(value))]
    assert main(["sft", *flags, "--out", f"{tmp_path}/run"]) == 2
    assert "it needs 3 workers with 1 GPU each" in " ".join(capsys.readouterr().err.split())

    lines = [f'{name} = "{value}"' for name, value in (settings | {"out": tmp_path / "sweep"}).items()]
    (file := tmp_path / "sweep.toml").write_text("\n".join([*lines, "lr = { grid = [1e-3] }"]))
    assert main(["tune", str(file)]) != 0
    (trial,) = tune.ResultGrid.from_path(tmp_path / "sweep")
    assert "needs 3 workers with 1 GPU each. At its largest" in str(trial.error)


@pytest.mark.slow
def test_an_autoscaler_whose_config_is_out_of_sight_is_waited_for(scaled, tmp_path, monkeypatch):
    """As on KubeRay, where it runs in another container."""
    monkeypatch.setattr("shoal.cluster._ray.autoscaler.AutoscalerWatch._ask_head", lambda _: None)
    with fitting(sweep(tmp_path, print, 1, {"GPU": 1})) as future:
        wait_for(lambda: events(tmp_path / "sweep", "waiting") or future.done(), "an explanation")
        assert "Shoal cannot read its limits" in events(tmp_path / "sweep", "waiting")[0]["message"]
