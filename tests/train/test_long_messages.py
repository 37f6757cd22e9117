"""Kills in the middle of a message, after which gloo's own collectives never return."""

import os
import signal
import threading

import pytest
import torch
from torch import nn

from shoal.train import ElasticLoop, get_context, report
from shoal.train._group import ProcessGroup
from tests.support import first_time, status
from tests.train import toy

SIZE, STEPS = 1 << 24, 8


def train(config):
    folder = config["folder"]
    config["sabotage"](folder)
    model = nn.ParameterList([torch.ones(SIZE)])
    optimizer = torch.optim.SGD(model.parameters(), lr=1 / 8)

    def loss_fn(model, batch):
        return model[0].sum(), 1

    for step in ElasticLoop(model, optimizer, range(3), loss_fn, global_batch_size=3, epochs=STEPS):
        toy.note(folder, "step", index=step.index)
    report({"weights": model[0].detach().unique()})


def die_while_receiving(folder, *, donor):
    broadcast = ProcessGroup.broadcast

    def sabotaged(group, tensor, source):
        strikes = group.rank == 2 and tensor.numel() > SIZE and first_time(f"{folder}/struck")
        if strikes:
            victim = status(f"{folder}/run")["workers"][source]["pid"] if donor else os.getpid()
            tensor.fill_(7)
        broadcast(group, tensor, source)
        if strikes:
            while tensor[0] == 7:
                pass
            os.kill(victim, signal.SIGKILL)

    ProcessGroup.broadcast = sabotaged


def die_while_reducing(folder):
    all_reduce = ProcessGroup.all_reduce

    def sabotaged(group, tensor, **options):
        all_reduce(group, tensor, **options)
        step = max((note["index"] for note in toy.notes(folder, "step")), default=STEPS)
        chosen = get_context().get_world_rank() == 1 and tensor.numel() >= SIZE and step < STEPS - 2
        if chosen and first_time(f"{folder}/struck-{step}"):
            threading.Timer(0.02 * (step + 1), os.kill, [os.getpid(), signal.SIGKILL]).start()

    ProcessGroup.all_reduce = sabotaged


@pytest.mark.timeout(120)
@pytest.mark.parametrize(
    "sabotage",
    [
        lambda folder: die_while_receiving(folder, donor=True),
        lambda folder: die_while_receiving(folder, donor=False),
        die_while_reducing,
    ],
    ids=["donor", "receiver", "reducing"],
)
def test_survivors_go_on_at_once(tmp_path, sabotage):
    result = toy.trainer(tmp_path, 3, function=train, sabotage=sabotage, failure={"max_failures": -1}).fit()
    assert list(tmp_path.glob("struck*"))
    assert result.metrics["weights"] == [0.0]
