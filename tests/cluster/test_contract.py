"""What every cluster must do. Each test runs on the local cluster, and on real multi-node Ray."""

import contextlib
import functools
import os
import signal

import pytest
import torch

from shoal import tune
from shoal.cluster import default_cluster
from shoal.cluster._runtime import Draining, Exited
from shoal.errors import ClusterError, RowsLostError
from shoal.queue import SampleQueue, connect
from shoal.train import TorchTrainer, get_context, report
from tests.cluster.processes import Process, check_avoiding, reserve
from tests.cluster.worlds import LocalWorld, wait_for_late_slots
from tests.support import events, fitting, is_alive, status, wait_for
from tests.train import toy


def test_a_process_runs_ends_or_is_stopped_and_its_slot_is_used_again(world, tmp_path):
    node = world.add(cpus=1)
    runtime = world.cluster.runtime
    claim = runtime.claim({"CPU": 1})

    first = Process(world.cluster, "describe", tmp_path / "a.log", *reserve(claim, 1))
    assert first.next() == Exited("exit", 0)
    assert (first.slot.node.id, first.output()["payload"]) == (node, "hello")
    assert "OMP_NUM_THREADS" not in first.output() or "OMP_NUM_THREADS" in os.environ

    second = Process(world.cluster, "crash", tmp_path / "b.log", *reserve(claim, 1))
    assert second.next() == Exited("exit", 1)
    assert "KeyError: 'no such thing'" in second.log.read_text()

    third = Process(world.cluster, "linger", tmp_path / "c.log", *reserve(claim, 1))
    grandchild = third.output()
    assert claim.room() == 0 and claim.reserve(1, 1) == []
    runtime.stop(third.slot)
    assert third.next() == Exited("exit", -signal.SIGKILL)
    wait_for(lambda: not is_alive(grandchild), "the grandchild to die")

    last = Process(world.cluster, "linger", tmp_path / "d.log", *reserve(claim, 1))
    world.cluster.close()
    assert last.next().cause == "node_lost"
    wait_for(lambda: not is_alive(last.pid), "the process to die with its cluster")
    with pytest.raises(ClusterError, match="closed"):
        claim.room()


def test_a_drain_gives_notice_and_a_death_takes_only_its_nodes_processes(world, tmp_path):
    drained, doomed = world.add(cpus=2, first=1), world.add(cpus=1, second=1)
    runtime = world.cluster.runtime
    leaving, dying = (
        Process(world.cluster, "linger", tmp_path / name, *reserve(runtime.claim({"CPU": 1, name: 1}), 1))
        for name in ("first", "second")
    )
    assert (leaving.slot.node.id, dying.slot.node.id) == (drained, doomed)
    grandchild = dying.output()

    world.drain(drained, 100)
    notice = leaving.next()
    assert isinstance(notice, Draining) and 0 < notice.seconds <= 100
    assert drained not in [node.id for node in world.cluster.nodes]

    world.remove(doomed)
    assert dying.next().cause == "node_lost"
    wait_for(lambda: not is_alive(dying.pid) and not is_alive(grandchild), "the node's processes to die")
    assert is_alive(leaving.pid)

    claim = runtime.claim({"CPU": 1})
    claim.want(1, 1)
    fresh = world.add(cpus=1)
    assert reserve(claim, 1)[0].node.id == fresh  # and not the drained node's free CPU


def test_groups_that_cannot_both_fit_take_turns(world):
    world.add(gpus=4)
    runtime = world.cluster.runtime
    halves = [runtime.claim({"GPU": 1}) for _ in range(2)]
    held = [reserve(claim, 2) for claim in halves]
    for claim, slots in zip(halves, held, strict=True):  # each now has a part of a group, and wants the rest
        claim.want(3, 3)
        for slot in slots:
            runtime.stop(slot)
    while halves:
        winner, slots = wait_for(
            lambda: next(((claim, slots) for claim in halves if (slots := claim.reserve(3, 3))), None), "a whole group"
        )
        halves.remove(winner)
        assert len(slots) == 3 and not any(claim.reserve(3, 3) for claim in halves)
        winner.close()
        for slot in slots:
            runtime.stop(slot)


def test_a_claim_keeps_off_barred_nodes_and_takes_the_last_resort_last(world, monkeypatch):
    wait_for_room_elsewhere = functools.partial(monkeypatch.setattr, "shoal.cluster._ray.claim_rules._FALLBACK_S")
    wait_for_room_elsewhere(120)  # Ray is slow to grant a slot on a busy machine.
    check_avoiding(world.cluster.runtime, world.add(gpus=1), world.add(gpus=1), lambda: wait_for_room_elsewhere(0))


def test_a_trials_claim_avoids_nodes_too(tmp_path):
    def trial(config):
        check_avoiding(default_cluster().runtime, *config["nodes"])
        tune.report({"checked": True})

    with contextlib.closing(LocalWorld()) as world:
        space = {"nodes": [world.add(cpus=1, gpus=1), world.add(gpus=1)]}
        run = tune.RunConfig("sweep", tmp_path)
        (result,) = tune.Tuner(trial, param_space=space, run_config=run, cluster=world.cluster).fit()
    assert result.error is None and result.metrics["checked"]


def meet(config):
    context, total = get_context(), torch.ones(1)
    torch.distributed.all_reduce(total)
    ranks = [context.get_world_rank(), context.get_node_rank(), context.get_local_rank()]
    everyone = [None] * context.get_world_size()
    torch.distributed.all_gather_object(everyone, ranks)
    print("a line from a worker")
    report({"total": total.item(), "ranks": everyone})


def test_a_run_starts_on_all_the_room_with_ranks_grouped_by_node(world, tmp_path, monkeypatch):
    world.add(gpus=2), world.add(gpus=1)
    options = {"function": meet, "kind": TorchTrainer, "cluster": world.cluster}
    with monkeypatch.context() as patch:
        wait_for_late_slots(patch, 20)
        result = toy.trainer(tmp_path, (1, 8), scaling={"use_gpu": True}, **options).fit()
    assert result.metrics["total"] == 3
    assert result.metrics["ranks"] in ([[0, 0, 0], [1, 0, 1], [2, 1, 0]], [[0, 0, 0], [1, 1, 0], [2, 1, 1]])
    assert "a line from a worker" in (tmp_path / "run/logs/worker-2.log").read_text()
    assert not events(tmp_path / "run", "waiting")

    greedy = {"use_gpu": True, "resources_per_worker": {"GPU": 4}}
    with fitting(toy.trainer(tmp_path / "large", 1, scaling=greedy, **options)):
        (waiting,) = wait_for(lambda: events(tmp_path / "large/run", "waiting"), "an explanation")
    assert "No node has that much: the most on one is 2 GPU" in waiting["message"]


def test_a_drain_and_a_kill_cost_no_step_and_each_recovery_is_timed(world, tmp_path, calm):
    first, run = world.add(cpus=1), tmp_path / "run"
    world.add(cpus=1)
    faults = [toy.Fault("backward", step=2, rank=0)]
    options = {"faults": faults, "gates": {6: "drained"}, "loop": {"deterministic": True, "checkpoint_every": None}}
    with fitting(toy.trainer(tmp_path, 2, cluster=world.cluster, **options)) as future:
        wait_for(lambda: status(run)["step"] == 7, "the gate")
        world.add(cpus=1)
        world.drain(first, 200)
        wait_for(lambda: events(run, "worker_draining"), "the notice")
        (tmp_path / "drained").touch()
        future.result(200)
    toy.Outcome.of(tmp_path).assert_matches(calm(True), exact=True)
    assert sorted(note["index"] for note in toy.notes(tmp_path, "step")) == sorted([*range(toy.STEPS)] * 2)
    assert len(events(run, "worker_lost")) == 1
    recoveries = events(run, "recovered")
    assert [recovery["cause"] for recovery in recoveries] == ["failure", "resize"]
    for recovery in recoveries:
        phases = [recovery[f"{phase}_s"] for phase in ("detect", "regroup", "hand_over", "first_step")]
        assert min(phases[1:]) > 0 and sum(phases) == pytest.approx(recovery["total_s"], abs=1e-3)
    assert recoveries[0]["detect_s"] > 0 == recoveries[1]["detect_s"]


def test_shards_are_spread_or_pinned_and_replicas_outlive_a_node(world):
    nodes = [world.add(cpus=1), world.add(cpus=1)]
    values = torch.arange(4 << 20).view(64, -1)
    with pytest.raises(ClusterError, match=r"no node '10\.9\.9\.9'"):
        SampleQueue.start(cluster=world.cluster, node="10.9.9.9")
    with (
        SampleQueue.start(4, cluster=world.cluster) as spread,
        SampleQueue.start(2, cluster=world.cluster, replicas=2, node=nodes[1]) as pinned,
        connect(spread.address) as safe,
        connect(pinned.address) as unsafe,
    ):
        assert sorted(shard.node for shard in safe.stats().shards) == sorted(nodes * 2)
        assert [shard.node for shard in unsafe.stats().shards] == [nodes[1]] * 2
        kept = [safe.put({"x": rows}, "p") for rows in (values[:1], values[1:3], values[3:4], values[4:])]
        lost = unsafe.put({"x": values}, "p")
        world.remove(nodes[1])
        wait_for(lambda: safe.stats().shards_lost_total == unsafe.stats().shards_lost_total == 2, "the loss", 60)
        assert torch.equal(torch.cat([safe.get_data(meta)["x"] for meta in kept]), values)
        with pytest.raises(RowsLostError):
            unsafe.get_data(lost)
        world.add(cpus=1)
        wait_for(lambda: not safe.stats().values_lacking_copies, "the copies to be rebuilt", 60)
        for shard in safe.stats().shards:
            if shard.node == nodes[0]:
                os.killpg(os.getpgid(shard.pid), signal.SIGKILL)
        assert torch.equal(torch.cat([safe.get_data(meta)["x"] for meta in kept]), values)
        wait_for(lambda: safe.stats().shards_lost_total >= 4, "the second loss", 60)
        assert safe.stats().rows_lost_total == 0
