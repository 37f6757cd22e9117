"""Trains a small image classifier on two workers, and kills one of them on the way.

It has BatchNorm, random augmentation in a loader process, and an average of the weights. The images are noisy 16 x 16
drawings of four shapes, which the script makes itself. Expect the averaged model to get over 90% of the held-out images
right, and to have the very same weights as with `--kill-at 0`, which kills nobody. It takes under a minute on a CPU.
"""

import argparse
import json
import os
import signal
from pathlib import Path

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from shoal.train import Callback, DataParallelTrainer, ElasticLoop, RunConfig, ScalingConfig, get_device, report

SIDE, BATCH_SIZE = 16, 64


class Shapes(torch.utils.data.Dataset):
    """A ring, a square, a plus or a cross. Every worker must make the same ones, so they have a seed."""

    def __init__(self, count, seed, augment):
        generator = torch.Generator().manual_seed(seed)
        self.labels, self.augment = torch.randint(4, (count,), generator=generator), augment
        across = (torch.arange(SIDE) - (SIDE - 1) / 2).abs()
        x, y = across[None, None, :], across[None, :, None]
        radius = 3.5 + 2 * torch.rand(count, 1, 1, generator=generator)
        outer, inner = torch.maximum(x, y), torch.minimum(x, y)
        ring, square = (torch.hypot(x, y) - radius).abs() < 0.7, (outer - radius).abs() < 0.7
        plus, cross = (inner < 1) & (outer < radius), (outer == inner) & (outer < radius)
        drawn = torch.stack([ring, square, plus, cross])[self.labels, torch.arange(count)]
        self.images = drawn[:, None] + 0.2 * torch.randn(count, 1, SIDE, SIDE, generator=generator)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        image = self.images[index]
        if self.augment:  # The loop seeds these draws, so they do not depend on which process makes them.
            image = image.flip(2) if torch.rand(()) < 0.5 else image
            image = image.roll(torch.randint(-2, 3, (2,)).tolist(), (1, 2)) * (0.8 + 0.4 * torch.rand(()))
        return image, self.labels[index]


def make_model():
    def block(inputs, outputs):
        return nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()

    return nn.Sequential(
        *block(1, 8), nn.MaxPool2d(2), *block(8, 16), nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(16, 4)
    )


def loss_fn(model, batch):
    images, labels = batch
    logits = model(images)
    loss = nn.functional.cross_entropy(logits, labels, reduction="sum")
    return loss, len(labels), {"correct": (logits.argmax(1) == labels).sum()}


def train_fn():
    torch.manual_seed(0)
    model = make_model().to(get_device())
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.8), use_buffers=True)
    held_out = Shapes(200, seed=1, augment=False)
    loop = ElasticLoop(
        model,
        torch.optim.AdamW(model.parameters(), lr=0.02),
        Shapes(1000, seed=0, augment=True),
        loss_fn,
        global_batch_size=BATCH_SIZE,
        micro_batch_size=16,  # BatchNorm normalizes each micro-batch by itself.
        epochs=4,
        drop_last=True,
        loader_workers=1,
        state={"average": average},
        deterministic=True,
    )
    for step in loop:
        average.update_parameters(model)  # on every worker, since any of them may be the one that survives
        report({"step": step.index + 1, "loss": step.loss, "accuracy": step.metrics["correct"] / BATCH_SIZE})
    with torch.no_grad():
        answers = average.eval()(held_out.images.to(get_device())).argmax(1).cpu()
    report({"held_out_accuracy": (answers == held_out.labels).float().mean().item()})


class KillAWorker(Callback):
    """Sends SIGKILL to rank 0 once this step has been reported."""

    def __init__(self, folder, step):
        self.folder, self.step = folder, step

    def on_report(self, metrics, checkpoint):
        if metrics.get("step") == self.step:
            pid = json.loads((self.folder / "status.json").read_text())["workers"][0]["pid"]
            print(f"Killing the worker with process id {pid} after step {self.step}.")
            os.kill(pid, signal.SIGKILL)
            self.step = 0


def train(folder, workers, kill_at):
    run = RunConfig(folder.name, storage_path=folder.parent, callbacks=[KillAWorker(folder, kill_at)])
    return DataParallelTrainer(train_fn, scaling_config=ScalingConfig(workers), run_config=run).fit()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("runs/shapes"), help="an earlier run there is resumed")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--kill-at", type=int, default=20, help="the step after which a worker is killed")
    result = train(**vars(parser.parse_args()))
    print(f"The averaged model gets {result.metrics['held_out_accuracy']:.0%} of the held-out images right.")
    print(f'Its weights are torch.load("{result.checkpoint.path}/state.pt")["state"]["average"].')
