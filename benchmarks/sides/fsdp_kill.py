"""Kills one worker of `fsdp:d3` half way between two checkpoints, and counts the steps that a survivor takes twice.

Its argument is "copies" or "no-copies". It writes its figures to `figures.json`.
"""

import json
import os
import signal
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks.sides.fsdp_turns import LR, SHAPES, save_random_model
from shoal.engine import FSDPEngine, OptimizerConfig, TrainEngineConfig
from shoal.train import DataParallelTrainer, ElasticLoop, RunConfig, ScalingConfig, get_context, report

STEPS, CHECKPOINT_EVERY, KILLED_AFTER = 20, 10, 15


def train_fn(config: dict) -> None:
    scratch, killed = config["scratch"], Path(config["scratch"], "killed")
    settings = TrainEngineConfig(f"{scratch}/model", optimizer=OptimizerConfig(LR), shard_copies=config["copies"])
    rows = torch.randint(SHAPES["3M"]["vocab_size"], (60, 128), generator=torch.Generator().manual_seed(0))
    dataset = [{"input_ids": row} for row in rows]
    loop = ElasticLoop(
        FSDPEngine(settings), dataset, global_batch_size=6, steps=STEPS, checkpoint_every=CHECKPOINT_EVERY
    )
    for taken, _ in enumerate(loop, 1):
        report({"replayed": taken - loop.steps_done})  # Rank 0's counts, and it survives.
        if loop.steps_done == KILLED_AFTER and get_context().get_world_rank() == 1 and not killed.exists():
            killed.touch()
            os.kill(os.getpid(), signal.SIGKILL)


def main(*, copies: bool) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as scratch:
        save_random_model("3M", f"{scratch}/model")
        result = DataParallelTrainer(
            train_fn,
            train_loop_config={"scratch": scratch, "copies": copies},
            scaling_config=ScalingConfig(3),
            run_config=RunConfig(storage_path=scratch),
        ).fit()
        assert Path(scratch, "killed").exists()
        return result.metrics


if __name__ == "__main__":
    Path("figures.json").write_text(json.dumps(main(copies=sys.argv[1] == "copies")))
