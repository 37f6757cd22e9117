"""Engines on real worker processes."""

import contextlib
import tempfile
from pathlib import Path

import torch

from shoal._step import Block, Region
from shoal.engine import (
    FSDPEngine,
    MegatronEngine,
    ModelAllocation,
    OptimizerConfig,
    TrainEngineConfig,
    current_platform,
)
from shoal.engine._state import exchange
from shoal.train import DataParallelTrainer, RunConfig, ScalingConfig, get_context
from tests.engine import reference

# Workers fork with what this process has loaded.
with contextlib.suppress(ModuleNotFoundError):
    import shoal.engine._megatron.backend  # noqa: F401

OPTIMIZER = OptimizerConfig(
    reference.LR, weight_decay=reference.WEIGHT_DECAY, eps=reference.EPS, max_grad_norm=reference.MAX_NORM
)


def new_engine(folder, allocation, **settings):
    kind = FSDPEngine if allocation.startswith("fsdp") else MegatronEngine
    defaults = {"dtype": "float32", "device": "cpu", "optimizer": OPTIMIZER, "micro_batch_tokens": 32}
    return kind(TrainEngineConfig(folder, backend=allocation, **{**defaults, **settings}))


def build(folder, allocation, **settings):
    engine = new_engine(folder, allocation, **settings)
    engine.initialize()
    return engine


def on_workers(workers, function, **scaling):
    """What `function` returns on each rank of a trainer. `workers` is a count, or an allocation."""
    count = workers if isinstance(workers, int) else ModelAllocation.from_str(workers).parallel.world_size
    with tempfile.TemporaryDirectory() as folder:

        def run():
            torch.save(function(), Path(folder, f"{get_context().get_world_rank()}.pt"))

        config = RunConfig(storage_path=folder)
        DataParallelTrainer(run, scaling_config=ScalingConfig(count, **scaling), run_config=config).fit()
        return [torch.load(Path(folder, f"{rank}.pt"), weights_only=False) for rank in range(count)]


def own_rows(engine, batch):
    """The first data rank gets most, so that the ranks differ in their numbers of micro-batches."""
    rank, size = engine.data_parallel_rank, engine.data_parallel_size
    return {name: column[size - 1 :] if rank == 0 else column[rank - 1 : rank] for name, column in batch.items()}


def gradients(engine, batch, loss_fn=None):
    """The whole gradients of the mean loss."""
    weight = engine.compute_gradients(own_rows(engine, batch), loss_fn)["weight"]
    local, shapes = engine.state.local, engine.state.shapes()
    shards = [shard for shard in local.backend.shards if not shard.duplicate and shard.master.grad is not None]
    held = [block for shard in shards for block in shard.blocks("gradients", shard.master.grad)]
    whole = {name: Block.empty(Region.all_of(f"gradients.{name}", shape)) for name, shape in shapes.items()}
    exchange(engine.state.link, {local.mesh.state_shard: held}, whole.values())
    engine.discard_gradients()
    return {name: block.tensor / weight for name, block in whole.items()}


def weights(engine):
    return engine.state.weights(list(engine.state.shapes()))


def addresses(engine):
    return [block.tensor.data_ptr() for block in engine.state.local.blocks()]


def offload_figures(folder, allocation, **settings):
    """The memory in use before, between and after an offload and an onload, and what each returned."""
    engine, used = build(folder, allocation, **settings), current_platform.device_memory_used
    engine.train_batch(batch := reference.make_batch(0))
    scores, before = engine.forward_batch(batch), addresses(engine)
    current_platform.empty_cache(engine.device)
    figures = used(engine.device), engine.offload(), used(engine.device), engine.onload(), used(engine.device)
    assert_close(engine.forward_batch(batch), scores, 0)
    assert not engine.config.memory_saver or addresses(engine) == before
    engine.train_batch(batch)
    engine.offload()
    engine.destroy()
    return figures


def assert_close(ours, theirs, tolerance=1e-5):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance)
