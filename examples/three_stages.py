"""Three stages over one queue: generate, score and train, each in a process of its own.

The first scorer dies with a batch in its hands, and the second does those rows again. Expect 32 rows trained.
"""

import os
import signal
from multiprocessing import Process

import torch

from shoal.queue import EndOfPartition, QueueDataset, SampleQueue, WholeGroups, connect


def generate(address):
    with connect(address) as client:
        for prompt in range(8):
            answers = [torch.randint(100, [length]) for length in (3, 5, 4, 6)]
            tokens = torch.nested.nested_tensor(answers, layout=torch.jagged)
            client.put({"tokens": tokens, "prompt": [f"question {prompt}"] * 4}, "step-0", tags={"group": prompt})
        client.seal("step-0")


def score(address, dies):
    with connect(address) as client:
        while True:
            try:
                meta = client.get_meta(["tokens"], batch_size=6, partition_id="step-0", task_name="score")
            except EndOfPartition:
                return
            if dies:
                os.kill(os.getpid(), signal.SIGKILL)
            rewards = torch.stack([row.float().mean() for row in client.get_data(meta)["tokens"].unbind()])
            client.put({"reward": rewards}, metadata=meta)
            client.ack(meta)


def train(address):
    rows = 0
    for batch in QueueDataset(address, ["prompt", "reward"], 8, "step-0", "train", sampler=WholeGroups(4)):
        rewards = batch["reward"].view(-1, 4)
        print(batch["prompt"][::4], "have mean rewards of", rewards.mean(1).round().tolist())
        rows += rewards.numel()
    print(rows, "rows trained")


def start(stage, *arguments):
    process = Process(target=stage, args=arguments)
    process.start()
    return process


if __name__ == "__main__":
    with SampleQueue.start(shards=2, capacity_bytes=1 << 30) as queue:
        stages = [start(generate, queue.address), start(train, queue.address)]
        start(score, queue.address, True).join()
        for stage in [*stages, start(score, queue.address, False)]:
            stage.join()
