"""A small Lightning module, and a process that trains it as one peer of several."""

import contextlib
import functools
import importlib
import json
import os
import signal
import sys
import time
from pathlib import Path

import torch

from shoal._base.atomic_writes import write_atomically
from shoal.swarm import HivemindStrategy
from tests.support import wait_for

LOOPBACK = ["/ip4/127.0.0.1/tcp/0"]
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


def batches(count, seed=0, size=2):
    inputs = torch.randn(count * size, 4, generator=torch.Generator().manual_seed(seed))
    return torch.utils.data.DataLoader(torch.utils.data.TensorDataset(inputs, inputs.sum(1, keepdim=True)), size)


def optimizer_of(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.5, weight_decay=0.01)


def halving(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)


@functools.cache
def module_class(package="lightning.pytorch"):
    class Module(importlib.import_module(package).LightningModule):
        def __init__(self, seed=0, width=4, scheduled=False, each_step=lambda module: None):
            super().__init__()
            torch.manual_seed(seed)
            self.layer, self.scheduled, self.each_step = torch.nn.Linear(width, 1), scheduled, each_step

        def training_step(self, batch, index):
            self.each_step(self)
            return torch.nn.functional.mse_loss(self.layer(batch[0]), batch[1])

        def configure_optimizers(self):
            optimizer = optimizer_of(self.parameters())
            return ([optimizer], [halving(optimizer)]) if self.scheduled else optimizer

    return Module


def fit(strategy, module, data, package="lightning.pytorch", checkpoint=None, **options):
    options = {"max_epochs": 1, "accelerator": "cpu", **QUIET, **options}
    trainer = importlib.import_module(package).Trainer(strategy=strategy, **options)
    trainer.fit(
        module, torch.utils.data.DataLoader(data, None) if isinstance(data, list) else data, ckpt_path=checkpoint
    )
    return trainer


def write(path, value):
    write_atomically(path, json.dumps(value).encode())


def read(path):
    wait_for(path.exists, path.name, 150)
    return json.loads(path.read_text())


def main(folder, number, count, together, options):
    """The first peer founds the swarm. `together` of them start training at about the same time."""
    seen, peers = [], read(folder / "address") if number else []
    strategy = HivemindStrategy(8, host_maddrs=LOOPBACK, initial_peers=peers, **options)
    if not number:
        write(folder / "address", str(strategy.dht.get_visible_maddrs()[0]))

    def each_step(module):
        seen.append(strategy.num_peers)
        (folder / f"epoch-{number}-{module.trainer.optimizers[0].local_epoch}").touch()
        time.sleep(0.25)

    module = module_class()(number, scheduled="scheduler_fn" in options, each_step=each_step)
    (folder / f"ready-{number}").touch()
    wait_for(lambda: len(list(folder.glob("ready-*"))) >= together, "the other peers")
    started = time.monotonic()
    trainer = fit(strategy, module, batches(count, number, size=1))
    weights = torch.cat([parameter.flatten() for parameter in module.parameters()]).tolist()
    outcome = {"peers": max(seen), "epoch": trainer.optimizers[0].local_epoch, "seconds": time.monotonic() - started}
    write(folder / f"outcome-{number}", outcome | {"weights": weights})


def serve():
    """Fork a peer for each line of input, so that Lightning is imported once. Each exits as a script does."""
    module_class()

    def reap(*_):
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                write(exits[ended[0]], os.waitstatus_to_exitcode(ended[1]))

    exits = {}
    signal.signal(signal.SIGCHLD, reap)
    for line in sys.stdin:
        folder, number, *rest = json.loads(line)
        if not (pid := os.fork()):
            os.setsid()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            main(Path(folder), number, *rest)
            return
        exits[pid] = Path(folder, f"exit-{number}")
        write(Path(folder, f"pid-{number}"), pid)


if __name__ == "__main__":
    serve()
