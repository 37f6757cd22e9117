"""Plain `DistributedDataParallel` under torchrun, which restarts it from its checkpoint when the group changes."""

from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from benchmarks.journal import Journal
from benchmarks.sides.workload import SLURM, summed_loss


def main() -> None:
    journal, checkpoint, first = Journal(Path.cwd()), Path("checkpoint.pt"), 0
    dist.init_process_group("gloo")
    model, optimizer = SLURM.build()
    if checkpoint.exists():
        first, weights, moments = torch.load(checkpoint)
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    parallel = DistributedDataParallel(model, gradient_as_bucket_view=True)
    batch = list(SLURM.dataset()[: SLURM.global_batch_size // dist.get_world_size()])
    for step in range(first, SLURM.steps):
        loss, weight = summed_loss(parallel, batch)
        (loss / weight).backward()
        optimizer.step()
        optimizer.zero_grad()
        journal.step_done(step, workers=dist.get_world_size())
        if (step + 1) % SLURM.checkpoint_every == 0 and dist.get_rank() == 0:
            torch.save((step + 1, model.state_dict(), optimizer.state_dict()), "partial.pt")
            Path("partial.pt").replace(checkpoint)


if __name__ == "__main__":
    main()
