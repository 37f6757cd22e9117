"""A training function in Ray Train's style, which Shoal runs unchanged."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import torch
from torch import nn

from benchmarks.journal import Journal
from benchmarks.sides.workload import WORKLOADS, summed_loss


def train(
    api: ModuleType, prepare_model: Callable[[nn.Module], nn.Module], journal: Journal, name: str = "recovery"
) -> None:
    """`api` is `ray.train` or `shoal.train`."""
    rank, workload = api.get_context().get_world_rank(), WORKLOADS[name]
    model, optimizer = workload.build()
    first_step = 0
    if checkpoint := api.get_checkpoint():
        with checkpoint.as_directory() as directory:
            state = torch.load(Path(directory, "state.pt"))
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        first_step = state["steps"]
    parallel = prepare_model(model)

    for step, batch in enumerate(workload.batches(rank, first_step), first_step):
        loss, weight = summed_loss(parallel, batch)
        if rank == 0 and step == workload.kill_step:
            journal.die_once(step)
        (loss / weight).backward()
        optimizer.step()
        optimizer.zero_grad()
        journal.step_done(step)

        if (step + 1) % workload.checkpoint_every == 0:
            with tempfile.TemporaryDirectory() as directory:
                checkpoint = None
                if rank == 0:
                    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                    torch.save({**state, "steps": step + 1}, Path(directory, "state.pt"))
                    checkpoint = api.Checkpoint.from_directory(directory)
                api.report({"loss": loss.item() / weight}, checkpoint=checkpoint)
