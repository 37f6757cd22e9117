"""A user's script for a Slurm job. It records each step, and trains until the file "finish" exists."""

import argparse
import contextlib
import json
import os
import time
from pathlib import Path

from shoal.cluster import SlurmCluster
from shoal.train import DataParallelTrainer, RunConfig, ScalingConfig, get_context


def train_fn(config):
    import torch

    from shoal.train import ElasticLoop

    def loss_fn(model, batch):
        time.sleep(config["pause"])
        assert not Path("fail").exists()
        return model(batch).sum(), len(batch)

    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=config["lr"])
    loop = ElasticLoop(
        model, optimizer, torch.ones(4, 2), loss_fn, global_batch_size=4, micro_batch_size=2, steps=10**6
    )
    for step in loop:
        if get_context().get_world_rank() == 0:
            with Path("steps.jsonl").open("a") as file:
                file.write(json.dumps({"step": step.index}) + "\n")
            if Path("finish").exists():
                loop.finish()


def describe():
    Path(f"seen-{get_context().get_world_rank()}").write_text(
        f"{os.environ['SLURMD_NODENAME']} {os.environ['CUDA_VISIBLE_DEVICES']}"
    )


def linger():
    (marker := Path("lingering")).touch()
    while marker.exists():
        time.sleep(0.05)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float, default=0.1)
    parser.add_argument("--pause", type=float, default=0.02)
    parser.add_argument("--workers", type=int, default=(1, 3))
    parser.add_argument("--storage", default="runs")
    parser.add_argument("--idle", action="store_true", help="neither train nor save")
    parser.add_argument("--describe", action="store_true", help="only write each node's CPUs and GPUs to nodes.json")
    parser.add_argument("--linger", action="store_true", help='after the run, wait until "lingering" is deleted')
    given = parser.parse_args()
    with SlurmCluster() as cluster, contextlib.ExitStack() as stack:
        if given.linger:
            stack.callback(linger)
        if given.describe:
            nodes = {node.id: [node.cpus, []] for node in cluster.nodes}
            if gpus := sum(node.gpus for node in cluster.nodes):
                DataParallelTrainer(describe, scaling_config=ScalingConfig(gpus, use_gpu=True), cluster=cluster).fit()
            for node, device in sorted(path.read_text().split() for path in Path().glob("seen-*")):
                nodes[node][1].append(device)
            Path("nodes.json").write_text(json.dumps(nodes))
            return
        result = DataParallelTrainer(
            (lambda config: time.sleep(600)) if given.idle else train_fn,
            train_loop_config={"lr": given.lr, "pause": given.pause},
            scaling_config=ScalingConfig(given.workers, elastic_resize_monitor_interval_s=0.1),
            run_config=RunConfig("first", given.storage),
            cluster=cluster,
        ).fit()
    print(f"It ended at step {json.loads(Path(result.path, 'status.json').read_text())['step']}.")


if __name__ == "__main__":
    main()
