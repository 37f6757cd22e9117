"""Turns micro-batches into passes. A pass is one forward and one backward run of the model, over packed rows."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shoal._lm import PackedRows, pack
from shoal._step import checked_loss, run_on_all_workers, split_by_tokens
from shoal.engine._state.batches import Batch, Divisible, Rows
from shoal.engine._state.mesh import Mesh
from shoal.errors import DataError

LossFn = Callable[[list[Tensor], dict[str, list[Any]]], tuple[Tensor, float | Tensor]]
"""Takes each row's log-probabilities and the rows' columns. Returns the summed loss and its weight."""


class MicroBatch(NamedTuple):
    load: Callable[[], Batch]
    seed: Callable[[], None] = lambda: None
    """Called before it is loaded, and again before it is computed."""


class Pass:
    """The backend calls `begin`, runs the model, and calls `finish` on the worker that has the output.

    Attributes:
        indices: Where the rows are in their batch. An idle pass has none.
        summed: Whether the output is to be the summed cross-entropy, or else each target's log-probability.
        scores: With `scoring` in place of a `loss_fn`, there is no loss, and the output is kept here.
    """

    def __init__(self, rows: Rows, indices: list[int], loss_fn: LossFn | None = None, *, scoring: bool = False) -> None:
        self._rows, self._loss_fn = rows, loss_fn
        self.indices, self.pack = indices, pack(rows.tokens, whole=rows.whole)
        self.summed = loss_fn is None and not scoring
        self.seed: Callable[[], None] = lambda: None
        self.scores: Tensor | None = None
        self.loss: Tensor | float = 0.0
        self.weight = 0.0

    def begin(self, device: torch.device) -> PackedRows:
        self.seed()
        return self.pack.to(device)

    def finish(self, output: Tensor) -> Tensor:
        """Returns what the backward pass starts from. That always reaches the whole model, as the collectives need."""
        if self.summed:
            self.loss, self.weight = output.detach(), len(self.pack.labels)
            return output
        zero = output[:0].sum()
        if self._loss_fn is None:
            self.scores = output.detach()
            return zero
        rows, device = self._rows, output.device
        targets = torch.from_numpy(np.concatenate([targets[1:] for _, targets in rows.tokens])).to(device)
        spread = output.new_zeros(len(targets)).masked_scatter(targets, output)
        columns = {
            name: [entry.to(device) if isinstance(entry, Tensor) else entry for entry in entries]
            for name, entries in rows.columns.items()
        }
        loss, self.weight = checked_loss(self._loss_fn(list(spread.split([n - 1 for n in rows.lengths])), columns))
        self.loss = loss.detach().reshape(())
        return loss.reshape(()) + zero


def idle_pass() -> Pass:
    """A pass with no loss, for a worker that has run out of rows and must still join the others' collectives."""
    return Pass(Rows({}, [(np.zeros(3, np.int64), np.ones(3, bool))]), [], scoring=True)


def plan_passes(
    mesh: Mesh, config: Any, micro_batches: Sequence[MicroBatch], budget: int, loss_fn: LossFn | None, *, scoring: bool
) -> list[Pass]:
    """This worker's passes, padded to as many as any other has. Only a `Divisible` batch is cut into several."""
    passes: list[Pass] = []

    def plan() -> tuple[int, int, list[int]]:
        digests = []
        for micro_batch in micro_batches:
            micro_batch.seed()
            rows = Rows.of(batch := micro_batch.load(), config, masked=not scoring)
            digests.append(rows.digest())
            everything = [list(range(len(rows.tokens)))]
            parts = split_by_tokens(rows.lengths, budget) if isinstance(batch, Divisible) else everything
            if made := [Pass(rows.take(part), part, loss_fn, scoring=scoring) for part in parts if part]:
                made[0].seed = micro_batch.seed
            passes.extend(made)
        return len(passes), mesh.data_rank, digests

    plans = run_on_all_workers(mesh.link, plan, tuple[int, int, list[int]])
    firsts: dict[int, int] = {}
    for rank, (_, data_rank, digests) in enumerate(plans):
        if digests != plans[first := firsts.setdefault(data_rank, rank)][2]:
            raise DataError(
                f"Ranks {first} and {rank} compute the same rows together, and were given different ones. "
                "Divide the data by engine.data_parallel_rank, not by the worker's rank."
            )
    return passes + [idle_pass() for _ in range(max(1, *(count for count, _, _ in plans)) - len(passes))]
