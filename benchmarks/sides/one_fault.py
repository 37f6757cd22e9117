"""The scenarios of `benchmarks.faults`: `one_fault NAME` writes that one's figures to `figures.json`."""

import json
import os
import signal
import statistics
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from benchmarks.journal import Journal
from shoal.cluster import LocalCluster
from shoal.train import DataParallelTrainer, ElasticLoop, RunConfig, ScalingConfig, get_context, report

Work = Callable[[int, int, int], None]
"""A micro-batch. It gets the step, the rank, and how many the worker has begun before in that step."""


def _fit(function: Callable[[], None], workers: Any, cluster: LocalCluster | None = None) -> Any:
    scaling, run = ScalingConfig(workers, elastic_resize_monitor_interval_s=0), RunConfig("run", "runs")
    return DataParallelTrainer(function, scaling_config=scaling, run_config=run, cluster=cluster).fit()


def _sleeping(work: Work, micro_batches: int, steps: int) -> None:
    model, begun, journal = nn.Linear(1, 1), Counter[int](), Journal(Path.cwd())

    def loss_fn(model: nn.Module, batch: torch.Tensor) -> tuple[torch.Tensor, int]:
        begun[step := loop.steps_done] += 1
        with Path("begun").open("a") as file:
            file.write(".")
        work(step, get_context().get_world_rank(), begun[step] - 1)
        return model(batch).sum(), 1

    sizes = {"global_batch_size": micro_batches, "micro_batch_size": 1, "steps": steps}
    loop = ElasticLoop(model, torch.optim.SGD(model.parameters()), torch.ones(micro_batches, 1), loss_fn, **sizes)
    for step in loop:
        journal.step_done(step.index)


def _is_first_time() -> bool:
    is_first = not Path("struck").exists()
    if is_first:
        Path("struck").write_text(str(time.time()))
    return is_first


def late_kill() -> dict[str, float]:
    def work(step: int, rank: int, done: int) -> None:
        time.sleep(0.025)
        if (step, rank, done) == (3, 2, 6) and _is_first_time():
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.025)

    _fit(partial(_sleeping, work, 32, 6), (3, 4))
    return {"again": Path("begun").stat().st_size - 32 * 6}


def slow() -> dict[str, float]:
    _fit(partial(_sleeping, lambda step, rank, _: time.sleep(0.25 if step >= 10 and rank == 2 else 0.05), 32, 40), 4)
    done = Journal(Path.cwd()).first_done
    return {"kept": 100 * (30 / (done(39) - done(9))) / (9 / (done(9) - done(0)))}


def hang() -> dict[str, float]:
    def work(step: int, rank: int, _: int) -> None:
        time.sleep(3600 if (step, rank) == (5, 1) and _is_first_time() else 0.25)

    result = _fit(partial(_sleeping, work, 8, 8), 2)
    events = map(json.loads, Path(result.path, "events.jsonl").read_text().splitlines())
    (evicted,) = (event for event in events if event["event"] == "worker_evicted")
    return {"seconds": evicted["time"] - float(Path("struck").read_text())}


def _when_done(step: int, action: Callable[[], object]) -> None:
    def watch() -> None:
        while not any(entry.step == step for entry in Journal(Path.cwd()).steps()):
            time.sleep(0.02)
        action()

    threading.Thread(target=watch, daemon=True).start()


def notice() -> dict[str, float]:
    def replace_nodes() -> None:
        time.sleep(1)
        for node in cluster.nodes:
            cluster.drain_node(node, timeout=4)
        time.sleep(4.5)
        cluster.add_node(cpus=2)

    with LocalCluster(nodes=[{"cpus": 1}] * 2) as cluster:
        _when_done(1, replace_nodes)
        _fit(partial(_sleeping, lambda *_: time.sleep(8), 2, 3), 2, cluster)
    done = Counter(entry.step for entry in Journal(Path.cwd()).steps())
    assert Path("begun").stat().st_size > 6, "the notice did not cut a step short"
    return {"replayed": sum(count > 2 for count in done.values())}


def _perceptron(vectors: int, steps: int) -> None:
    torch.set_num_threads(1)
    model, journal = nn.Sequential(*(nn.Linear(4096, 4096) for _ in range(5))), Journal(Path.cwd())
    optimizer, marks = torch.optim.AdamW(model.parameters(), 1e-6, fused=True), []
    model[0].bias.register_hook(lambda _: marks.append(time.perf_counter()))

    def loss_fn(model: nn.Module, batch: torch.Tensor) -> tuple[torch.Tensor, int]:
        marks.append(-time.perf_counter())
        return model(batch).square().sum(), 1

    ended, data = time.perf_counter(), torch.randn(8, vectors, 4096)
    for step in ElasticLoop(model, optimizer, data, loss_fn, global_batch_size=8, steps=steps):
        started, ended = ended, time.perf_counter()
        report({"computing": sum(marks), "idle": ended - started - sum(marks), "workers": step.world_size})
        journal.step_done(step.index)
        marks.clear()


def newcomer(vectors: int = 64, steps: int = 12) -> dict[str, float]:
    with LocalCluster(nodes=[{"cpus": 1}]) as cluster:
        _when_done(2, partial(cluster.add_node, cpus=1))
        rows = _fit(partial(_perceptron, vectors, steps), (1, 2), cluster).history
    joined = next(index for index, row in enumerate(rows) if row["workers"] == 2)
    usual = statistics.median(row["idle"] for row in rows[joined + 2 :])
    return {"wait": max(row["idle"] for row in rows[3 : joined + 2]) - usual, "computing": rows[2]["computing"]}


newcomer_in_short_steps = partial(newcomer, 4, 20)

if __name__ == "__main__":
    Path("figures.json").write_text(json.dumps(globals()[sys.argv[1]]()))
