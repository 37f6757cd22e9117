"""`FSDPEngine`, with and without copies of its shards, and a bare FSDP2 loop take turns of a step in the same workers.

Each has a model of its own. It uses the GPUs if there are any, in bfloat16. It prints its figures, and writes them to
`figures.json` with `--save`.
"""

import itertools
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoModelForCausalLM, LlamaConfig

from shoal.engine import FSDPEngine, OptimizerConfig, TrainEngineConfig, current_platform
from shoal.engine._state import ShardCopies
from shoal.train import RunConfig, ScalingConfig, TorchTrainer, get_context, get_device, report

# The first is SmolLM2-135M's shape. In the second, what the engine adds to a step counts for more.
SHAPES = {
    "135M": {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30},
    "3M": {"vocab_size": 4096, "hidden_size": 288, "intermediate_size": 512, "num_hidden_layers": 3},
}
TURNS, WARM_UP_TURNS = {"135M": 14, "3M": 62}, 2
ROWS_AND_LENGTH = {"cpu": (2, 128), "cuda": (8, 1024)}  # of each worker
LR = 1e-4


def save_random_model(shape: str, folder: str) -> None:
    config = LlamaConfig(**SHAPES[shape], num_attention_heads=9, num_key_value_heads=3, tie_word_embeddings=True)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def bare_fsdp(folder: str, device: torch.device):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(device).train()
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    policy = MixedPrecisionPolicy(torch.bfloat16 if device.type == "cuda" else None, torch.float32)
    for unit in [*model.model.layers, model]:
        fully_shard(unit, mesh=mesh, mp_policy=policy)
    optimizer = torch.optim.AdamW(model.parameters(), LR, weight_decay=0, fused=True)

    def step(ids: torch.Tensor) -> float:
        ids = ids.to(device)
        loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(loss := loss.detach())
        return loss.item() / dist.get_world_size()

    return step


def engine_step(folder: str, *, with_copies: bool):
    """An `ElasticLoop` would not take turns, so this makes the calls on the copies that it makes."""
    engine = FSDPEngine(TrainEngineConfig(folder, optimizer=OptimizerConfig(LR)))
    engine.initialize()
    if not with_copies:
        return lambda ids: engine.train_batch({"input_ids": ids})["loss"]
    copies = ShardCopies(engine.state.placed(), engine.config.optimizer, 0, get_context().get_node_rank())

    def step(ids: torch.Tensor) -> float:
        loss = engine.compute_gradients({"input_ids": ids})["loss"]
        copies.send_gradients()
        copies.update(LR)
        engine.apply_gradients()
        copies.blocks()  # which waits for the update, so that none of it falls into the next side's turn
        return loss

    return step


def train_fn(config: dict) -> None:
    device, shape, folder = get_device(), config["shape"], config["folder"]
    steps = {
        "engine": engine_step(folder, with_copies=False),
        "copies": engine_step(folder, with_copies=True),
        "bare": bare_fsdp(folder, device),
    }
    seconds, processor_seconds = ({side: [] for side in steps} for _ in range(2))
    orders = itertools.cycle(itertools.permutations(steps))
    generator = torch.Generator().manual_seed(dist.get_rank())
    for _ in range(TURNS[shape]):
        ids, losses = torch.randint(SHAPES[shape]["vocab_size"], ROWS_AND_LENGTH[device.type], generator=generator), []
        for side in next(orders):
            dist.barrier()
            started, used = time.perf_counter(), time.process_time()
            losses.append(steps[side](ids))
            current_platform.synchronize(device)
            seconds[side].append(time.perf_counter() - started)
            processor_seconds[side].append(time.process_time() - used)
        assert max(losses) - min(losses) < (0.05 if device.type == "cuda" else 1e-3), f"they differ: {losses}"
    step_s, processor_s = (
        {side: statistics.median(times[WARM_UP_TURNS:]) for side, times in clock.items()}
        for clock in (seconds, processor_seconds)
    )
    report(
        {
            **{side: ids.numel() * dist.get_world_size() / step_s[side] for side in steps},
            "ratio": step_s["bare"] / step_s["engine"],
            "copies_cost": step_s["copies"] / step_s["engine"],
            "copies_processor_cost": processor_s["copies"] / processor_s["engine"],
        }
    )
    dist.barrier()


def main(shape: str) -> dict[str, float]:
    gpus = torch.cuda.device_count()
    with tempfile.TemporaryDirectory() as scratch:
        save_random_model(shape, f"{scratch}/model")
        return (
            TorchTrainer(
                train_fn,
                train_loop_config={"folder": f"{scratch}/model", "shape": shape},
                scaling_config=ScalingConfig(gpus or 2, use_gpu=gpus > 0),
                run_config=RunConfig(storage_path=scratch),
            )
            .fit()
            .metrics
        )


if __name__ == "__main__":
    print(figures := json.dumps(main(sys.argv[1])))
    if "--save" in sys.argv:
        Path("figures.json").write_text(figures)
