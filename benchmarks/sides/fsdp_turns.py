"""`FSDPEngine` and a bare FSDP2 loop in the same workers, each with a model of its own, a step at a time.

It uses the GPUs if there are any, in bfloat16. It prints its figures, and writes them to `figures.json` with `--save`.
"""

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
from shoal.train import RunConfig, ScalingConfig, TorchTrainer, get_device, report

# The first is SmolLM2-135M's shape. In the second, what the engine adds to a step counts for more.
SHAPES = {
    "135M": {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30},
    "3M": {"vocab_size": 4096, "hidden_size": 288, "intermediate_size": 512, "num_hidden_layers": 3},
}
TURNS, WARM_UP_TURNS = {"135M": 12, "3M": 62}, 2
ROWS_AND_LENGTH = {"cpu": (2, 128), "cuda": (8, 1024)}  # of each worker
LR = 1e-4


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


def train_fn(config: dict) -> None:
    device, shape = get_device(), config["shape"]
    engine = FSDPEngine(TrainEngineConfig(config["folder"], optimizer=OptimizerConfig(LR)))
    engine.initialize()
    steps = [lambda ids: engine.train_batch({"input_ids": ids})["loss"], bare_fsdp(config["folder"], device)]
    seconds: list[list[float]] = [[], []]
    generator = torch.Generator().manual_seed(dist.get_rank())
    for turn in range(TURNS[shape]):
        ids, losses = torch.randint(SHAPES[shape]["vocab_size"], ROWS_AND_LENGTH[device.type], generator=generator), []
        for side in (0, 1)[:: -1 if turn % 2 else 1]:
            dist.barrier()
            started = time.perf_counter()
            losses.append(steps[side](ids))
            current_platform.synchronize(device)
            seconds[side].append(time.perf_counter() - started)
        assert abs(losses[0] - losses[1]) < (0.05 if device.type == "cuda" else 1e-3), f"they differ: {losses}"
    ours, theirs = (ids.numel() * dist.get_world_size() / statistics.median(one[WARM_UP_TURNS:]) for one in seconds)
    report({"engine": ours, "bare": theirs, "ratio": ours / theirs})
    dist.barrier()


def main(shape: str) -> dict[str, float]:
    gpus = torch.cuda.device_count()
    with tempfile.TemporaryDirectory() as scratch:
        config = LlamaConfig(**SHAPES[shape], num_attention_heads=9, num_key_value_heads=3, tie_word_embeddings=True)
        AutoModelForCausalLM.from_config(config).save_pretrained(f"{scratch}/model")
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
