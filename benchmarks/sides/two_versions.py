"""Two versions of Shoal take turns: `two_versions WORKLOAD`. It uses only names that both have."""

import dataclasses
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch

from benchmarks.processes import ROOT
from benchmarks.sides.workload import THROUGHPUT, summed_loss
from shoal.train import DataParallelTrainer, ElasticLoop, RunConfig, ScalingConfig, get_context, report

RELEASE = "ac38ffd"
TURNS_AND_STEPS = {"perceptron": (100, 2), "135M": (10, 1), "135M-fsdp": (7, 2), "3M-fsdp": (40, 3)}
WARM_UP_TURNS = 2


def make_loop(workload: str, steps: int) -> ElasticLoop:
    options = {"steps": steps, "checkpoint_every": None}
    if workload == "perceptron":
        sizes = {"global_batch_size": THROUGHPUT.global_batch_size, "micro_batch_size": THROUGHPUT.micro_batch_size}
        data = dataclasses.replace(THROUGHPUT, steps=steps).dataset()
        return ElasticLoop(*THROUGHPUT.build(), data, summed_loss, **sizes, **options)
    from transformers import AutoModelForCausalLM

    from shoal.engine import FSDPEngine, OptimizerConfig, TrainEngineConfig

    rows = torch.randint(4096, (64, 128), generator=torch.Generator().manual_seed(0))
    options |= {"global_batch_size": 4, "micro_batch_size": 2}
    if workload.endswith("fsdp"):
        engine = FSDPEngine(TrainEngineConfig("model", optimizer=OptimizerConfig(1e-4)))
        return ElasticLoop(engine, [{"input_ids": row} for row in rows], **options)
    model = AutoModelForCausalLM.from_pretrained("model", dtype=torch.float32).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    return ElasticLoop(model, optimizer, rows, lambda model, ids: (model(ids, labels=ids).loss, 1), **options)


def take_turns(config: dict[str, str]) -> None:
    """A turn ends once the worker's threads are idle, so that none of their work falls into the other version's."""
    torch.set_num_threads(1)
    turns, steps = TURNS_AND_STEPS[config["workload"]]
    loop, rank = iter(make_loop(config["workload"], turns * steps + 2)), get_context().get_world_rank()
    next(loop)
    ours, theirs = (os.open(f"{config[side]}-{rank}", os.O_RDWR) for side in ("version", "other"))
    seconds = []
    for _ in range(turns):
        os.read(ours, 1)
        started = time.perf_counter()
        for _ in range(steps):
            report({"loss": next(loop).loss})
        seconds.append(_when_threads_are_idle() - started)
        os.write(theirs, b".")
    os.read(ours, 1)
    os.write(theirs, b".")
    report({"seconds": seconds[WARM_UP_TURNS:]})
    list(loop)


def _when_threads_are_idle() -> float:
    while True:
        now, used = time.perf_counter(), time.process_time()
        time.sleep(0.002)
        if time.process_time() - used < 0.0005:
            return now


def run_version(workload: str, version: str, other: str) -> None:
    trainer = DataParallelTrainer(
        take_turns,
        train_loop_config={"workload": workload, "version": version, "other": other},
        scaling_config=ScalingConfig(2),
        run_config=RunConfig(version, "runs"),
    )
    Path(f"{version}.json").write_text(json.dumps(trainer.fit().metrics["seconds"]))


def main(workload: str) -> None:
    from benchmarks.sides.fsdp_turns import save_random_model

    if workload != "perceptron":
        save_random_model(workload.removesuffix("-fsdp"), "model")
    archive = subprocess.run(["git", "archive", RELEASE, "src"], cwd=ROOT, check=True, capture_output=True).stdout
    subprocess.run(["tar", "x"], input=archive, check=True)
    for name in ("new-0", "new-1", "old-0", "old-1"):
        os.mkfifo(name)
    for rank in range(2):
        os.write(os.open(f"new-{rank}", os.O_RDWR), b".")
    drivers = [
        subprocess.Popen(
            [sys.executable, "-m", __spec__.name, workload, *versions],
            env=os.environ | {"PYTHONPATH": f"{tree}/src:{ROOT}"},
        )
        for tree, versions in ((ROOT, ("new", "old")), (Path.cwd(), ("old", "new")))
    ]
    if any(driver.wait() for driver in drivers):
        sys.exit("A trainer has failed.")
    new, old = (json.loads(Path(f"{version}.json").read_text()) for version in ("new", "old"))
    ratio = statistics.median(ours / theirs for ours, theirs in zip(new, old, strict=True))
    step_s = statistics.median(new) / TURNS_AND_STEPS[workload][1]
    Path("figures.json").write_text(json.dumps({"ratio": ratio, "step": step_s}))


if __name__ == "__main__":
    (main if len(sys.argv) == 2 else run_version)(*sys.argv[1:])
