"""Kills in the middle of a message, after which gloo's own collectives never return."""

import os
import signal
import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn

from shoal._step.protocol import GroupBroken
from shoal.train import ElasticLoop, get_context, report
from shoal.train._worker.context import current_call
from tests.support import events, first_time, status, wait_for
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


def kill_once_overwritten(tensor, pid):
    """Kills the process as soon as a message has begun to arrive in the tensor."""

    def watch():
        while tensor[0] == before:
            pass
        os.kill(pid, signal.SIGKILL)

    before = tensor[0].item()
    threading.Thread(target=watch).start()


def die_while_receiving(folder, *, donor):
    def strike(tensor, source):
        if get_context().get_world_rank() == 2 and tensor.numel() > SIZE and first_time(f"{folder}/struck"):
            victim = status(f"{folder}/run")["workers"][source]["pid"] if donor else os.getpid()
            kill_once_overwritten(tensor.fill_(7), victim)

    toy.at_point("broadcasting", strike)


def die_while_reducing(folder):
    def strike(tensor):
        step = max((note["index"] for note in toy.notes(folder, "step")), default=STEPS)
        chosen = get_context().get_world_rank() == 1 and tensor.numel() >= SIZE and step < STEPS - 2
        if chosen and first_time(f"{folder}/struck-{step}"):
            threading.Timer(0.02 * (step + 1), os.kill, [os.getpid(), signal.SIGKILL]).start()

    toy.at_point("reducing", strike)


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


@pytest.mark.parametrize("operation", ["broadcast", "send"])
def test_a_collective_that_an_engines_library_waits_for_ends_too(tmp_path, operation):
    def function():
        group, tensor = current_call().group(), torch.full([4 * SIZE], float(get_context().get_world_rank()))
        if group.rank == 1 and first_time(tmp_path / "struck"):
            kill_once_overwritten(tensor, os.getpid())
        try:
            with group.guarded():
                if operation == "broadcast":
                    dist.broadcast(tensor, 0)
                else:
                    dist.recv(tensor, 0) if group.rank else dist.send(tensor, 1)
                dist.barrier()
                wait_for(lambda: group.check() or len(toy.notes(tmp_path, "broken")), "the kill")
        except GroupBroken:
            toy.note(tmp_path, "broken")
            raise

    toy.trainer(tmp_path, 2, function=function).fit()
    assert toy.notes(tmp_path, "broken") and not events(tmp_path / "run", "worker_evicted")
