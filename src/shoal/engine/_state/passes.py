"""Cuts and packs batches into passes. A pass is one forward and one backward run of the model, over packed rows."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from shoal._base import copy_to_device
from shoal._lm import PackedRows, balancing_coefficient, pack
from shoal._step import Assignment, DataParallelRanks, checked_loss, failing_together, split_by_tokens
from shoal.engine._state.batches import Batch, Divisible, Row, checked_rows
from shoal.engine._state.mesh import Mesh
from shoal.errors import DataError

Work = Assignment | Batch
"""A loop's micro-batches, or a batch that was given to the engine directly."""
LossFn = Callable[
    [list[Tensor], dict[str, list[Any]]],
    tuple[Tensor, float | Tensor] | tuple[Tensor, float | Tensor, Mapping[str, float | Tensor]],
]
"""Takes each row's log-probabilities and the rows' columns. Returns the summed loss, its weight, and any other sums."""


@dataclass
class Pass:
    """The backend calls `begin`, runs the model, and calls `finish` on the worker that has the output.

    Attributes:
        rows: The rows in the pack, by their places in their batch. An idle pass has none.
        summed: Whether the output is to be the summed cross-entropy, or else each target's log-probability.
        seed: Seeds the random draws, if this is the first pass of a micro-batch.
        scores: The output, if it is neither summed nor given to a `loss_fn`.
        sums: The further sums that the `loss_fn` has returned.
    """

    pack: PackedRows
    rows: dict[int, Row]
    loss_fn: LossFn | None = None
    summed: bool = False
    seed: Callable[[], None] = lambda: None
    scores: Tensor | None = None
    loss: Tensor | float = 0.0
    weight: float = 0.0
    sums: dict[str, float | Tensor] = field(default_factory=dict)

    def begin(self, device: torch.device) -> PackedRows:
        self.seed()
        return self.pack.to(device)

    def finish(self, output: Tensor) -> Tensor:
        """Returns what the backward pass starts from. That always reaches the whole model, as the collectives need."""
        if self.summed:
            self.loss, self.weight = output.detach(), len(self.pack.labels)
            return output
        zero = output[:0].sum()
        if self.loss_fn is None:
            self.scores = output.detach()
            return zero
        rows, device = list(self.rows.values()), output.device
        targets = np.concatenate([row.targets[1:] for row in rows])
        places = copy_to_device(torch.from_numpy(np.flatnonzero(targets)), device)  # A mask would wait for the device.
        spread = output.new_zeros(len(targets)).index_copy(0, places, output)
        columns = {name: [row.entries[name] for row in rows] for name in rows[0].entries}
        for name, entries in columns.items():
            columns[name] = [copy_to_device(one, device) if isinstance(one, Tensor) else one for one in entries]
        result = checked_loss(self.loss_fn(list(spread.split([len(row.ids) - 1 for row in rows])), columns))
        self.loss, self.weight, self.sums = result.loss.detach().reshape(()), result.weight, result.sums
        return result.loss.reshape(()) + zero


def idle_pass() -> Pass:
    """A pass with no loss, for a worker that has run out of rows and must still join the others' collectives."""
    return Pass(pack([(np.zeros(3, np.int64), np.ones(3, bool))]), {})


def plan_passes(
    mesh: Mesh, config: Any, budget: int, work: Work, loss_fn: LossFn | None, *, scoring: bool = False
) -> list[Pass]:
    """This worker's passes, padded to as many as any other has. Only a `Divisible` batch is cut into several."""
    assignment = work if isinstance(work, Assignment) else _as_one_micro_batch(work)
    passes: list[Pass] = []
    summed, digest = loss_fn is None and not scoring, xxhash.xxh3_64()
    whole = bool(balancing_coefficient(config))  # a balancing loss also counts the tokens after the last target
    with failing_together(mesh.link, tuple[int, int, int]) as plans:
        assignment.expect(mine := assignment.even_share())
        for micro_batch in mine:  # all at once, since the workers must agree on a number of passes
            assignment.begin(micro_batch)
            rows = checked_rows(batch := assignment.load(micro_batch), config, masked=not scoring)
            lengths = [len(row.ids) for row in rows]
            digest.update(repr(lengths).encode() + b"".join(row.ids.tobytes() + row.targets.tobytes() for row in rows))
            parts = split_by_tokens(lengths, budget) if isinstance(batch, Divisible) else [list(range(len(rows)))]
            for number, part in enumerate(filter(None, parts)):
                packed = pack([(rows[index].ids, rows[index].targets) for index in part], whole=whole)
                passes.append(Pass(packed, {index: rows[index] for index in part}, loss_fn, summed))
                if number == 0:
                    passes[-1].seed = functools.partial(assignment.begin, micro_batch)
        plans.append((len(passes), mesh.data_rank, digest.intdigest()))
    firsts: dict[int, int] = {}
    for rank, (_, data_rank, theirs) in enumerate(plans):
        if theirs != plans[first := firsts.setdefault(data_rank, rank)][2]:
            raise DataError(
                f"Ranks {first} and {rank} compute the same rows together, and were given different ones. "
                "Divide the data by engine.data_parallel_rank, not by the worker's rank."
            )
    return passes + [idle_pass() for _ in range(max(1, *(count for count, _, _ in plans)) - len(passes))]


def _as_one_micro_batch(batch: Batch) -> Assignment:
    return Assignment([1], DataParallelRanks(0, 1, 1), begin=lambda _: None, load=lambda _: Divisible(batch))
