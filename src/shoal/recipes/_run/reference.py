"""Each row's log-probability under the model that the run began with, for a loss such as DPO's.

No second model is kept. Before some hundreds of steps, the workers put the first weights back into their own model,
and score the rows that those steps will have. The scores are part of the loop's state, so none is computed twice.
"""

import base64
import contextlib
import time
import zlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash
from torch import Tensor

from shoal._base import counted, fault_point, read_numbers
from shoal._data import TokenizedRows
from shoal.recipes._run.job import Job
from shoal.recipes._run.loss import Loss
from shoal.recipes._run.trained_model import AtStart
from shoal.train import LoopHook, SampleOrder, StepBoundary

_STEPS_AHEAD = 500  # Each time costs a read of the first weights. A driver that is lost costs up to this many scores.
_SECONDS_AT_ONCE = 120.0  # No step is taken meanwhile, so a stop, a notice and a new worker wait this long.
_BATCHES_AT_ONCE = 8  # A lost worker costs up to this many.
_STATE = "reference"


class ScoredRow(NamedTuple):
    """A `Row` with its reference: the sum of its targets' log-probabilities under the model that the run began with."""

    input_ids: np.ndarray
    loss_mask: np.ndarray
    reference: float
    place: tuple[int, int]  # The stored row, and which of its sequences this is.


class ScoredRows:
    """A dataset whose examples are lists of `ScoredRow`. A score that is not known yet is NaN."""

    def __init__(self, rows: TokenizedRows) -> None:
        self.rows, self.lengths = rows, rows.lengths
        self.scores = np.full((rows.stored_count, rows.sequences), np.nan, "<f4")

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> list[ScoredRow]:
        stored, example = self.rows.stored_index(index), self.rows[index]
        sequences = enumerate(example if isinstance(example, list) else [example])
        return [ScoredRow(ids, mask, float(self.scores[stored, n]), (stored, n)) for n, (ids, mask) in sequences]

    def unscored(self, batches: Iterable[list[int]]) -> list[list[int]]:
        """The batches without the rows that have a score, or that get one in an earlier batch."""
        wanted, found = np.isnan(self.scores).any(1), list[list[int]]()
        for batch in batches if wanted.any() else ():
            found.append([index for index in batch if wanted[self.rows.stored_index(index)]])
            wanted[[*map(self.rows.stored_index, batch)]] = False
        return [*filter(None, found)]

    def encode(self) -> str:
        """As text, since an engine's checkpoint has the loop's state in JSON."""
        return base64.b64encode(zlib.compress(self.scores.tobytes(), 1)).decode()

    def add(self, encoded: str) -> None:
        theirs = np.frombuffer(zlib.decompress(base64.b64decode(encoded)), "<f4").reshape(self.scores.shape)
        self.scores = np.where(np.isnan(theirs), self.scores, theirs)


class Reference(LoopHook):
    """The rows are scored in the micro-batches of their steps, so the scores do not depend on the workers.

    Attributes:
        seconds: How long scoring has taken since the last step.
    """

    def __init__(self, job: Job, rows: TokenizedRows, held_out: TokenizedRows | None, at_start: AtStart) -> None:
        self._job, self._at_start = job, at_start
        self._by_digest = {one.digest: ScoredRows(one) for one in (held_out, rows) if one is not None}
        self.rows = self._by_digest[rows.digest]
        self.held_out = None if held_out is None else self._by_digest[held_out.digest]
        self._found: dict[tuple[int, int], Tensor] | None = None  # while it scores
        self._state: dict[str, str] | None = None
        self._group: object = None
        self._scored_until, self.seconds = 0, 0.0

    def around(self, loss: Loss) -> Loss:
        """The loss to give the loop. While rows are scored, it notes their log-probabilities instead."""

        def noting(logprobs: Sequence[Tensor], rows: Sequence[ScoredRow]) -> Any:
            if self._found is None:
                return loss(logprobs, rows)
            self._found |= {row.place: values.sum() for row, values in zip(rows, logprobs, strict=True)}
            return logprobs[0].new_zeros(()), 1

        return noting

    def before_step(self, boundary: StepBoundary) -> None:
        job, first = self._job, boundary.next_index
        if boundary.group is not self._group:
            self._agree(boundary)
            self._group, self._scored_until = boundary.group, -1
        if first < self._scored_until:
            return
        end = min(first - first % _STEPS_AHEAD + _STEPS_AHEAD, job.steps)
        order = SampleOrder(len(self.rows), job.config.batch_size, job.seed, shuffle=job.config.shuffle)
        work = [(self.rows, self.rows.unscored(map(order.samples, range(first, end))))]
        if (held_out := self.held_out) is not None:
            in_turn = SampleOrder(len(held_out), job.config.batch_size, 0, shuffle=False)
            work.insert(0, (held_out, held_out.unscored(map(in_turn.samples, range(in_turn.steps_per_epoch)))))
        if count := sum(len(batch) for _, batches in work for batch in batches):
            started = time.perf_counter()
            boundary.tell("reference", f"Scoring up to {counted(count, 'row')} with the model that the run began with.")
            boundary.await_state()
            boundary.before_changing_weights()
            is_untrained = boundary.index == 0 and job.peer is None
            with contextlib.nullcontext() if is_untrained else self._at_start():
                if not self._score_for_a_while(boundary, work):
                    end = next((n for n in range(first, end) if self.rows.unscored([order.samples(n)])), end)
            self.seconds += time.perf_counter() - started
        self._scored_until = end

    def state_dict(self) -> dict[str, Any]:
        if self._state is None:
            self._state = {digest: rows.encode() for digest, rows in self._by_digest.items()}
        return {_STATE: self._state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A score never changes, so those that this worker already has stay."""
        for digest in self._by_digest.keys() & state[_STATE].keys():
            self._by_digest[digest].add(state[_STATE][digest])
        self._state = None

    def _agree(self, boundary: StepBoundary) -> None:
        """When a group breaks, some of its workers may have received the last scores and others not."""
        state = self.state_dict()
        if len(set(boundary.gather(xxhash.xxh3_128_hexdigest(repr(state).encode()), str))) > 1:
            for theirs in boundary.gather(state):
                self.load_state_dict(theirs)

    def _score_for_a_while(self, boundary: StepBoundary, work: list[tuple[ScoredRows, list[list[int]]]]) -> bool:
        """Returns whether the time sufficed. The held-out rows and the next step's are always scored."""
        deadline = time.perf_counter() + _SECONDS_AT_ONCE
        for rows, batches in work:
            for start in range(0, len(batches), _BATCHES_AT_ONCE):
                if start and rows is not self.held_out and any(boundary.gather(time.perf_counter() > deadline, bool)):
                    return False
                self._score(boundary, rows, batches[start : start + _BATCHES_AT_ONCE])
        return True

    def _score(self, boundary: StepBoundary, rows: ScoredRows, batches: list[list[int]]) -> None:
        self._found = sums = dict[tuple[int, int], Tensor]()
        try:
            boundary.compute(rows, batches)
        finally:
            self._found = None
        found = dict(zip(sums, read_numbers(list(sums.values())), strict=True))
        fault_point("scored")
        for some in boundary.gather(found, dict[tuple[int, int], float]):
            for place, score in some.items():
                rows.scores[place] = score
        self._state = None
