"""The models and data that every trainer is given."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Subset, TensorDataset

WORKERS = 2
_ROWS_PER_WORKER = 16


@dataclass(frozen=True)
class Workload:
    """A four-layer perceptron that regresses rows of `length` vectors, for one epoch."""

    width: int
    length: int
    steps: int
    checkpoint_every: int
    kill_step: int | None = None
    micro_batch_size: int = _ROWS_PER_WORKER
    global_batch_size: int = WORKERS * _ROWS_PER_WORKER

    def build(self) -> tuple[nn.Module, torch.optim.Optimizer]:
        torch.set_num_threads(1)
        torch.manual_seed(0)
        blocks = [(nn.Linear(self.width, self.width), nn.GELU()) for _ in range(4)]
        model = nn.Sequential(*(layer for block in blocks for layer in block))
        return model, torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    def dataset(self) -> TensorDataset:
        # One row repeated: its values do not affect the time, and making more would count as recovery.
        inputs, targets = torch.randn(2, 1, self.length, self.width, generator=torch.Generator())
        rows = self.steps * self.global_batch_size
        return TensorDataset(inputs.expand(rows, -1, -1), targets.expand(rows, -1, -1))

    def batches(self, rank: int, first_step: int = 0) -> DataLoader[tuple[Tensor, ...]]:
        """One worker's share of each step, from `first_step` on."""
        dataset = self.dataset()
        share = range(first_step * self.global_batch_size + rank, len(dataset), WORKERS)
        return DataLoader(Subset(dataset, share), batch_size=self.micro_batch_size)

    def stepper(self, replica: int) -> Callable[[nn.Module, int], tuple[Tensor, float]]:
        """Returns a function of the model and the step, which gives the mean loss and the share of a batch."""
        batch = next(iter(self.batches(replica)))

        def loss_of(model: nn.Module, step: int) -> tuple[Tensor, float]:
            loss, weight = summed_loss(model, batch)
            return loss / weight, 1 / WORKERS

        return loss_of


def summed_loss(model: nn.Module, batch: list[Tensor]) -> tuple[Tensor, int]:
    inputs, targets = batch
    return nn.functional.mse_loss(model(inputs), targets, reduction="sum"), targets.numel()


RECOVERY = Workload(width=256, length=16, steps=160, checkpoint_every=50, kill_step=136)
THROUGHPUT = Workload(width=1024, length=24, steps=30, checkpoint_every=1000)
CHURN = Workload(width=1024, length=24, steps=5000, checkpoint_every=20)
SLURM = Workload(width=256, length=16, steps=10_000, checkpoint_every=50, global_batch_size=3 * _ROWS_PER_WORKER)
WORKLOADS = {"slurm": SLURM, "recovery": RECOVERY, "throughput": THROUGHPUT, "churn": CHURN}
