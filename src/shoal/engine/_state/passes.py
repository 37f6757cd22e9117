"""A pass is one forward and backward run over a pack of rows. Here rows become passes, and passes become losses."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shoal._lm import PackedRows, pack
from shoal._step import checked_loss, split_by_tokens, together
from shoal.engine._state.mesh import Mesh
from shoal.engine._state.rows import Batch, Rows
from shoal.errors import DataError

LossFn = Callable[[list[Tensor], dict[str, list[Any]]], tuple[Tensor, float | Tensor]]
"""Takes each row's log-probabilities and the rows' columns. Returns the summed loss and its weight."""


class MicroBatch(NamedTuple):
    load: Callable[[], Batch]
    begin: Callable[[], None] = lambda: None
    """Called before it is loaded, and again before it is computed."""
    masked: bool = True


class Pass:
    """Its loss is the summed cross-entropy. The backend calls `begin`, and where the output arrives, `finish`."""

    summed = True
    """Whether that output is the summed cross-entropy, or each target's log-probability."""

    def __init__(self, rows: Rows, places: list[int]) -> None:
        self.rows, self.places = rows, places
        self.pack = pack(rows.examples, whole=rows.whole)
        self.on_begin: Callable[[], None] = lambda: None
        self.loss: Tensor | float = 0.0
        self.weight = 0.0

    def begin(self, device: torch.device) -> PackedRows:
        self.on_begin()
        return self.pack.to(device)

    def finish(self, output: Tensor) -> Tensor:
        self.loss, self.weight = output.detach(), len(self.pack.labels)
        return output


class _CustomPass(Pass):
    summed = False

    def __init__(self, rows: Rows, places: list[int], loss_fn: LossFn) -> None:
        super().__init__(rows, places)
        self._loss_fn = loss_fn

    def finish(self, output: Tensor) -> Tensor:
        device = output.device
        targets = torch.from_numpy(np.concatenate([targets[1:] for _, targets in self.rows.examples])).to(device)
        spread = output.new_zeros(len(targets)).masked_scatter(targets, output)
        columns = {
            name: [entry.to(device) if isinstance(entry, Tensor) else entry for entry in entries]
            for name, entries in self.rows.columns.items()
        }
        scores = list(spread.split([length - 1 for length in self.rows.lengths]))
        loss, self.weight = checked_loss(self._loss_fn(scores, columns))
        self.loss = loss.detach().reshape(())
        return loss.reshape(()) + _nothing(output)


class ScoringPass(Pass):
    summed = False
    scores: Tensor | None = None

    def finish(self, output: Tensor) -> Tensor:
        self.scores = output
        return _nothing(output)


class _IdlePass(Pass):
    """For a worker with fewer passes than the others, whose collectives it must still match."""

    summed = False

    def __init__(self) -> None:
        super().__init__(Rows({}, [(np.zeros(3, np.int64), np.ones(3, bool))]), [])

    def finish(self, output: Tensor) -> Tensor:
        return _nothing(output)


MakePass = Callable[[Rows, list[int]], Pass]


def training_pass(loss_fn: LossFn | None) -> MakePass:
    return Pass if loss_fn is None else functools.partial(_CustomPass, loss_fn=loss_fn)


def plan_passes(
    mesh: Mesh, config: Any, micro_batches: Sequence[MicroBatch], budget: int, pack_limit: int, make: MakePass
) -> list[Pass]:
    """This worker's passes, as many as any other's. Above `pack_limit` tokens, the model takes a row at a time."""
    passes: list[Pass] = []

    def plan() -> tuple[int, int, list[int]]:
        digests = []
        for micro_batch in micro_batches:
            micro_batch.begin()
            rows = Rows.of(micro_batch.load(), config, masked=micro_batch.masked)
            digests.append(rows.digest())
            made = [make(rows.take(places), places) for places in _cut(rows.lengths, budget, pack_limit)]
            for first in made[:1]:
                first.on_begin = micro_batch.begin
            passes.extend(made)
        return len(passes), mesh.data_rank, digests

    plans = together(mesh.link, plan, tuple[int, int, list[int]])
    firsts: dict[int, int] = {}
    for rank, (_, data_rank, digests) in enumerate(plans):
        if digests != plans[first := firsts.setdefault(data_rank, rank)][2]:
            raise DataError(
                f"Ranks {first} and {rank} compute the same rows together, and were given different ones. "
                "Divide the data by engine.data_parallel_rank, not by the worker's rank."
            )
    return passes + [_IdlePass() for _ in range(max(1, *(count for count, _, _ in plans)) - len(passes))]


def _cut(lengths: list[int], budget: int, pack_limit: int) -> Iterator[list[int]]:
    for part in split_by_tokens(lengths, budget):
        if sum(lengths[index] for index in part) <= pack_limit:
            yield part
        else:
            yield from ([index] for index in part)


def _nothing(output: Tensor) -> Tensor:
    """An exact zero whose backward pass still runs through the whole model."""
    return output[:0].sum()
