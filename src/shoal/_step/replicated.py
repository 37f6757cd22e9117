"""The `Stepper` in which every worker holds the whole model and optimizer.

A step is computed in *rounds*. In each, the micro-batches that are still missing are dealt, and the workers then add up
all that they have. One round is enough, unless a worker has been lost, has fallen behind, or has computed a NaN.
"""

import contextlib
import dataclasses
import functools
import statistics
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from shoal._base import evaluation_mode
from shoal._step.dealer import Deal, Dealer
from shoal._step.gradient_sums import ExactGradientSums
from shoal._step.loss_result import Evaluation, LossResult, Metrics, checked_loss, read_results, total_metrics
from shoal._step.loss_scaling import LossScaling
from shoal._step.offload import OffloadBuffer, make_offload_buffer
from shoal._step.optimizer import step_with_factor
from shoal._step.process_groups import gather
from shoal._step.protocol import (
    NO_GRADIENTS,
    Assignment,
    Contribution,
    DataParallelRanks,
    Gradients,
    Group,
    StepwideLoss,
)
from shoal._step.replicated_state import ReplicatedState
from shoal._step.step_work import StepWork, Totals


class ReplicatedStepper:
    def __init__(
        self,
        state: ReplicatedState,
        loss: Callable[[nn.Module, Any], Any],
        *,
        max_grad_norm: float | None,
        exact: bool,
        stepwide: StepwideLoss | None = None,
    ) -> None:
        self.state, self._loss, self._stepwide = state, loss, stepwide
        self._max_grad_norm, self._exact = max_grad_norm, exact
        self._scaling = LossScaling(state.user_state.scaler)
        self._pending = NO_GRADIENTS  # the figures of the gradients that wait to be applied
        self._work: StepWork | None = None
        self._work_version = 0  # of the weights that it was computed with
        self._group: Group | None = None  # the one that the dealer knows
        self._dealer, self._rank = Dealer([1.0], 0.0), 0
        self._reduce_s = deque[float](maxlen=8)  # The shortest wait is the one that had least waiting for others in it.

    @property
    def device(self) -> torch.device:
        return self.state.device

    def place(self, group: Group) -> DataParallelRanks:
        return DataParallelRanks(group.rank, group.size, group.size)

    def likely_share(self, assignment: Assignment, group: Group) -> list[int]:
        return self._dealer_of(group).forecast(assignment.costs)[group.rank]

    def compute_gradients(self, assignment: Assignment, group: Group) -> tuple[Gradients, Contribution]:
        state, started = self.state, time.perf_counter()
        if not (assignment.resumes and self._work_is_current()):
            self._work = None
        try:
            missing, late_s = self._meet(assignment, group)
            deal = self._dealer.deal(assignment.costs, missing, late_s)
            assignment.await_state()
            state.buffers.before_step = state.buffers.copies()
            if self._stepwide is not None:
                self._stepwide.survey(
                    lambda measure, size: self._measure_step(assignment, group, lambda _: measure(), size)[0]
                )
                started = time.perf_counter()
            if (work := self._work) is None:
                factor = self._scaling.factor(sum(assignment.costs))
                work = StepWork(state, self._forward, assignment.count, exact=self._exact, loss_factor=factor)
                self._work = work
            totals = self._first_round(work, assignment, group, deal, time.perf_counter() - started)
            behind_s = max(totals.seconds[group.rank] - statistics.median_low(totals.seconds), 0)
            totals, gradients = self._complete(work, assignment, group, totals)
            nan_s = None
            if gradients.is_faulty and (suspects := _ranks_with_nan(work, group)):
                started = time.perf_counter()
                totals, gradients = self._recompute_without(suspects, work, assignment, group, totals)
                if gradients.usable and group.rank in suspects:
                    nan_s = time.perf_counter() - started
            if totals.has_sums:
                gradients = dataclasses.replace(gradients, metrics=_gather_metrics(work.finished.values(), group))
            state.buffers.load(work.buffers if self._exact else {})
            state.buffers.broadcast(group, totals.owners[0] if self._exact else min(totals.owners.values()))
        except BaseException:
            self.discard_gradients()
            raise
        self._pending = gradients
        return gradients, Contribution(
            kept=assignment.count - len(missing),
            pace=self._dealer.paces[group.rank],
            by_speed=self._dealer.is_by_speed,
            behind_s=behind_s,
            nan_s=nan_s,
        )

    def apply_gradients(self) -> None:
        assert self._work is not None
        if isinstance(sums := self._work.sums, ExactGradientSums):
            self.state.limits = self.state.trainable(), sums.next_limits
        self._work.clear()  # before the optimizer needs memory
        step_with_factor(self.state.optimizer, self._gradients(), self._pending.factor(self._max_grad_norm))
        self._scaling.update(self._pending)
        if self.state.scheduler is not None:
            self.state.scheduler.step()
        self._work, self.state.buffers.before_step = None, {}  # the step's own buffers stay
        self.discard_gradients()

    def skip_gradients(self) -> None:
        self._scaling.update(self._pending)
        self._work = None
        self.discard_gradients()
        if self.state.scheduler is not None:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
                self.state.scheduler.step()

    def discard_gradients(self) -> None:
        buffers, self._pending = self.state.buffers, NO_GRADIENTS
        buffers.load(buffers.before_step)
        buffers.before_step = {}
        for parameter in self.state.parameters:
            parameter.grad = None
        if self._work is not None:
            self._work_version = self.state.version()

    def evaluate(self, assignment: Assignment, group: Group) -> Evaluation:
        with evaluation_mode(self.state.model):
            table, mine = self._measure_step(assignment, group, lambda result: torch.tensor(len(result.sums)), 1)
        loss, weight, has_sums = map(sum, table.T.tolist())
        return Evaluation.of_sums(loss, weight, _gather_metrics(mine, group) if has_sums else {})

    @contextlib.contextmanager
    def offloaded(self) -> Iterator[None]:
        self._work = None
        self._offload_buffer.offload([one for one in self.state.optimizer_tensors() if one.device == self.device], [])
        try:
            yield
        finally:
            self._offload_buffer.onload()

    def forget_work(self) -> None:
        """Call this when the worker is to take another's state."""
        self._work = None

    @functools.cached_property
    def _offload_buffer(self) -> OffloadBuffer:
        return make_offload_buffer(self.device)

    def _dealer_of(self, group: Group) -> Dealer:
        return self._dealer if group is self._group else Dealer([1.0] * group.size, 0.0)

    def _work_is_current(self) -> bool:
        if self._work is None or self._work_version != self.state.version() or not self._work.is_finite():
            return False
        # Only some of the workers may have learnt that the step outgrew its scales.
        return not (isinstance(sums := self._work.sums, ExactGradientSums) and sums.rescaled)

    def _meet(self, assignment: Assignment, group: Group) -> tuple[list[int], dict[int, float]]:
        """The micro-batches that nobody has, and how long each newcomer may still wait for its state."""
        if group is self._group:
            self._work = None
            return list(range(assignment.count)), {}
        figures = torch.zeros(assignment.count + 3 * group.size, dtype=torch.float64)
        holders, of_ranks = figures[: assignment.count], figures[assignment.count :].view(3, -1)
        holders[list(self._work.finished) if self._work else []] = 1
        own = self._dealer.paces[self._rank], self._dealer.unit_s, assignment.late_s
        of_ranks[:, group.rank] = torch.tensor(own, dtype=torch.float64)
        group.all_reduce(figures)
        group.wait()
        paces, units_s, late_s = of_ranks.tolist()
        self._group, self._dealer, self._rank = group, Dealer(paces, max(units_s)), group.rank
        missing = [index for index, count in enumerate(holders.tolist()) if not count]
        return missing, {rank: seconds for rank, seconds in enumerate(late_s) if seconds}

    def _first_round(self, work: StepWork, assignment: Assignment, group: Group, deal: Deal, waited_s: float) -> Totals:
        def gives_up(done: int, computed_s: float) -> bool:
            reduce_s = min(self._reduce_s, default=0.0)
            return self._dealer.should_give_up(
                deal, assignment.costs, group.rank, done, waited_s=waited_s, computed_s=computed_s, reduce_s=reduce_s
            )

        totals = work.run_round(assignment, group, deal[group.rank], gives_up)
        self._dealer.observe(totals.seconds, totals.costs)
        self._reduce_s.append(totals.reduce_s)
        return totals

    def _complete(
        self,
        work: StepWork,
        assignment: Assignment,
        group: Group,
        totals: Totals,
        without: frozenset[int] = frozenset(),
    ) -> tuple[Totals, Gradients]:
        """Run rounds until the step is whole, and give the parameters their gradients. Ranks in `without` get none."""
        while len(totals.owners) < assignment.count or not work.sums.validate(totals.peaks):
            if not (missing := [index for index in range(assignment.count) if index not in totals.owners]):
                work.clear()
                missing = list(range(assignment.count))
            totals.gradients.clear()
            mine = self._dealer.deal_again(assignment.costs, missing, without)[group.rank]
            totals = work.run_round(assignment, group, mine, lambda *_: False)
        # As in plain PyTorch, a parameter that no micro-batch used has no gradient, and is not decayed.
        while totals.gradients:
            index, total = totals.gradients.popitem()
            gradient = work.sums.result(index, total)  # It may be the work's own sum, which a retry would use again.
            work.sums.parameters[index].grad = gradient if work.loss_factor == 1 else gradient / work.loss_factor
        norm = float(nn.utils.get_total_norm(self._gradients())) if totals.norm is None else totals.norm
        return totals, self._scaling.judged(Gradients.of_sums(totals.loss, totals.weight, norm, {}))

    def _recompute_without(
        self, suspects: frozenset[int], work: StepWork, assignment: Assignment, group: Group, totals: Totals
    ) -> tuple[Totals, Gradients]:
        if group.rank in suspects:
            work.clear()
        totals.owners = {index: owner for index, owner in totals.owners.items() if owner not in suspects}
        return self._complete(work, assignment, group, totals, suspects)

    def _forward(self, assignment: Assignment, index: int) -> LossResult:
        assignment.begin(index)
        batch = assignment.load(index)
        with self._scaling.calling_loss():
            return checked_loss(self._loss(self.state.model, batch))

    @torch.no_grad()
    def _measure_step(
        self, assignment: Assignment, group: Group, measure: Callable[[LossResult], Tensor], size: int
    ) -> tuple[Tensor, list[LossResult]]:
        """A table of the whole step, and the results of this worker's micro-batches.

        The table has a row for each micro-batch: its loss, its weight, and `size` numbers from `measure`.
        """
        table = torch.zeros(assignment.count, 2 + size, dtype=torch.float64)
        mine = self._dealer_of(group).deal(assignment.costs, range(assignment.count))[group.rank]
        assignment.expect(mine)
        results, measures = [], []
        for index in mine:
            group.check()
            result = self._forward(assignment, index)
            results.append(result._replace(loss=result.loss.clone()))  # The function may use its tensor again.
            measures.append(measure(result))
        results, measures = read_results(results, *measures)
        for index, result, numbers in zip(mine, results, measures, strict=True):
            table[index, 0], table[index, 1], table[index, 2:] = float(result.loss), result.weight, numbers
        group.all_reduce(table)  # only one worker has filled each row, so this sum is exact
        group.wait()
        return table, results

    def _gradients(self) -> list[Tensor]:
        return [parameter.grad for parameter in self.state.parameters if parameter.grad is not None]


def _gather_metrics(mine: Iterable[LossResult], group: Group) -> Metrics:
    """The totals over all the workers. Each gives the micro-batches that count as its own, so each counts once."""
    parts = [result.metrics() for result in mine]
    if group.size == 1:
        return total_metrics(parts)
    link: Any = group
    group.check()
    with link.guarded():
        return total_metrics(part for theirs in gather(link, parts, list[Metrics]) for part in theirs)


def _ranks_with_nan(work: StepWork, group: Group) -> frozenset[int]:
    """If only some workers have a NaN, it may be their fault. If all have, it is the data's, and this is empty."""
    flags = torch.zeros(group.size)
    flags[group.rank] = not work.is_finite()
    group.all_reduce(flags)
    group.wait()
    return frozenset() if flags.all() else frozenset(flags.nonzero().flatten().tolist())
