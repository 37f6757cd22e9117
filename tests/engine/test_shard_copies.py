"""Where the copies of shards go, and that they follow their originals. `test_elastic.py` kills their owners."""

import contextlib
import itertools
from collections import Counter
from pathlib import Path
from unittest import mock

import pytest
import torch

from shoal.engine._state.copy_placement import Memory, choose_routes, lack_of_room
from shoal.train import ElasticLoop, LoopHook
from tests.engine import job, reference, support


@pytest.mark.parametrize("replicas", [1, 2])
def test_every_shard_outlives_any_one_node_and_no_copy_is_needless(replicas):
    for sizes in itertools.product(range(5), repeat=3):
        nodes = [node for node, size in enumerate(sizes) for _ in range(size)]
        if len(nodes) < 2 or len(nodes) % replicas:
            continue
        shards = list(range(len(nodes) // replicas)) * replicas
        places, routes = nodes if len(set(nodes)) > 1 else range(len(nodes)), choose_routes(shards, nodes)
        for shard in set(shards):
            held = {place for place, its in zip(places, shards, strict=True) if its == shard}
            kept = [places[route.keeper] for route in routes if route.shard == shard == shards[route.owner]]
            assert len(held | set(kept)) == len(held) + len(kept) == 2
        if replicas == 1 and not len(nodes) / 2 < max(sizes) < len(nodes):
            assert set(Counter(route.keeper for route in routes).values()) == {1}


def test_the_workers_of_a_machine_share_its_memory_and_a_newcomer_has_yet_to_grow():
    def lack(*hosts):
        veteran, newcomer = Memory(hosts[0], 9 * 10**9, 4 * 10**9, 5 * 10**9), Memory(hosts[1], 9 * 10**9, 10**9, 10**9)
        return lack_of_room([veteran, newcomer], [3 * 10**9] * 2)

    assert lack("a", "b") is None
    assert lack("a", "a") == "a has 9.00 GB of memory available, and would need 11.00 GB"


@pytest.mark.parametrize(
    ("allocation", "dtype", "shares_memory"), [("fsdp:d2", "float32", True), ("megatron:t2", "bfloat16", False)]
)
def test_a_copy_has_the_bits_of_its_shard_after_whatever_a_loop_does(saved, tmp_path, allocation, dtype, shares_memory):
    folder = saved()

    def train():
        engine, seen = support.new_engine(folder, allocation, dtype=dtype, offload_dir=tmp_path), []
        state = engine.state

        def loss_fn(logprobs, rows):
            loss, weight = reference.cross_entropy(logprobs, rows)
            return loss * (torch.nan if loop.steps_done == 1 else 1), weight

        class Meddler(LoopHook):
            def before_step(self, boundary):
                if boundary.index == 2:  # as a swarm does
                    state.load((name, torch.full(shape, 0.01)) for name, shape in list(state.shapes().items())[::2])
                with boundary.offloaded():
                    boundary.check()

            def computed(self, turn):
                if turn.index == 3:  # as for a parameter that the step did not use
                    state.local.backend.shards[1].master.grad = None

        def values(blocks):
            return {repr(region): tensor.clone() for region, tensor in blocks}

        loop = ElasticLoop(engine, job.dataset(), loss_fn, global_batch_size=4, steps=5, hooks=[Meddler()])
        # In another container, the keeper's process number leads to some other file.
        hidden = contextlib.nullcontext() if shares_memory else mock.patch.object(Path, "readlink", lambda _: "other")
        with mock.patch("shoal.engine._state.gradient_transfer._CHUNK", 5000), hidden:
            for step in loop:
                assert Path("/proc/self/maps").read_text().count("memfd:shoal-") == 1 + shares_memory
                (copy,) = state.copies.blocks().values()
                seen.append((step.skipped, values(state.local.blocks(trained=True)), values(copy)))
        assert state.copies is None
        return seen

    first, second = support.on_workers(2, train)
    assert [skipped for skipped, _, _ in first] == [False, True, False, False, False]
    for (_, shard_0, copy_of_1), (_, shard_1, copy_of_0) in zip(first, second, strict=True):
        support.assert_close([copy_of_0, copy_of_1], [shard_0, shard_1], 0)
