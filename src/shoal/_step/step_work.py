"""What one worker has computed of a step. It outlives a group that breaks, so that only lost work is done again."""

import contextlib
import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from shoal._step.gradient_sender import GradientSender
from shoal._step.gradient_sums import ExactGradientSums, GradientSums
from shoal._step.loss_result import LossResult, read_results
from shoal._step.protocol import Assignment, Group
from shoal._step.replicated_state import ReplicatedState

Forward = Callable[[Assignment, int], LossResult]


@dataclass
class Totals:
    """What the workers have computed of a step between them. It is the same on all of them.

    Attributes:
        owners: For each micro-batch that has been computed, the rank whose sums have its gradients.
        seconds: For each rank, how long it computed in this round.
        costs: For each rank, the cost of what it computed in this round.
        reduce_s: How long this worker then waited for the others.
        has_sums: Whether the loss function has returned further sums for any micro-batch.
        norm: That of the gradients, if it could be read together with the losses.
    """

    loss: float
    weight: float
    owners: dict[int, int]
    gradients: dict[int, Tensor]
    peaks: Tensor | None
    seconds: list[float]
    costs: list[float]
    reduce_s: float
    has_sums: bool
    norm: float | None


class StepWork:
    """Computes micro-batches into sums of gradients.

    Attributes:
        finished: What the loss function has returned for each micro-batch whose gradients are in `sums`.
        loss_factor: What each loss is multiplied by for its backward pass.
        buffers: The model's buffers as this work has left them. With exact sums, as micro-batch 0 has.
    """

    def __init__(
        self, state: ReplicatedState, forward: Forward, micro_batches: int, *, exact: bool, loss_factor: float
    ) -> None:
        self._state, self._forward, self._exact, self.loss_factor = state, forward, exact, loss_factor
        trained = [parameter for parameter in state.parameters if parameter.requires_grad]
        self.sums = (
            ExactGradientSums(trained, micro_batches, state.current_limits()) if exact else GradientSums(trained)
        )
        self.finished: dict[int, LossResult] = {}
        self.buffers: dict[str, Tensor] = {}

    def clear(self) -> None:
        self.sums.clear()
        self.finished, self.buffers = {}, {}

    def is_finite(self) -> bool:
        return self.sums.is_finite() and all(one.loss.isfinite() for one in self.finished.values())

    def run_round(
        self, assignment: Assignment, group: Group, mine: Sequence[int], gives_up: Callable[[int, float], bool]
    ) -> Totals:
        """Compute these micro-batches too, and add up all the workers' work.

        Before each, `gives_up` is told how many are done, and in how many seconds. It may end the round early.
        """
        sender, buffers = GradientSender(self.sums, group), self._state.buffers
        started, cost = time.perf_counter(), 0
        assignment.expect(mine)
        buffers.load(self.buffers or buffers.before_step)
        try:
            with contextlib.ExitStack() as hooks:
                for index, parameter in enumerate(self.sums.parameters):
                    parameter.grad = None
                    take = functools.partial(self._take_gradient, assignment, sender, index)
                    hooks.callback(parameter.register_post_accumulate_grad_hook(take).remove)
                for done, index in enumerate(mine):
                    group.check()
                    if gives_up(done, time.perf_counter() - started):
                        break
                    self._compute(assignment, index, sender if index == mine[-1] else None)
                    cost += assignment.costs[index]
        finally:
            if self.finished and not self._exact:
                self.buffers = buffers.copies()
        sender.send_rest()
        return self._add_up(assignment.count, group, sender, started, cost)

    def _compute(self, assignment: Assignment, index: int, sender: GradientSender | None) -> None:
        buffers = self._state.buffers
        try:
            if self._exact:  # So nothing depends on which micro-batches this worker has had before.
                buffers.load(buffers.before_step)
            with torch.enable_grad():
                result = self._forward(assignment, index)
                loss = result.loss if self.loss_factor == 1 else result.loss.float() * self.loss_factor
            if sender is not None:
                sender.expect_last_backward()
            if loss.requires_grad:
                loss.backward()
        except BaseException:
            self.clear()  # The sums may have a part of its gradients.
            raise
        self.finished[index] = result._replace(loss=result.loss.detach())
        if self._exact and index == 0:
            self.buffers = buffers.copies()

    def _take_gradient(self, assignment: Assignment, sender: GradientSender, index: int, parameter: Tensor) -> None:
        assignment.check()
        if (gradient := parameter.grad) is not None:
            parameter.grad = None
            self.sums.add(index, gradient.detach().to_dense())
            sender.on_gradient(index)

    def _add_up(self, count: int, group: Group, sender: GradientSender, started: float, cost: int) -> Totals:
        # Each micro-batch and each rank has entries of its own, so these sums are exact whoever computed what.
        sizes = [count, count, count, group.size, group.size, len(self.sums.parameters), 1]
        figures = torch.zeros(sum(sizes), dtype=torch.float64)
        losses, weights, owners, seconds, costs, used, has_sums = [part.numpy() for part in figures.split(sizes)]
        norm = self._read(is_alone=group.size == 1)
        for index, (loss, weight, _) in self.finished.items():
            losses[index], weights[index], owners[index] = float(loss), weight, group.rank + 1
        computed = time.perf_counter()  # only now, since reading the losses waits for the GPU
        seconds[group.rank], costs[group.rank] = computed - started, cost
        used[list(self.sums.by_parameter)] = 1
        has_sums[0] = any(one.sums for one in self.finished.values())
        group.all_reduce(figures)
        group.wait()
        return Totals(
            loss=sum(losses.tolist()),
            weight=sum(weights.tolist()),
            owners={index: int(owner) - 1 for index, owner in enumerate(owners.tolist()) if owner},
            gradients={index: sender.totals[index] for index in used.nonzero()[0].tolist()},
            peaks=sender.peaks,
            seconds=seconds.tolist(),
            costs=costs.tolist(),
            reduce_s=time.perf_counter() - computed,
            has_sums=bool(has_sums[0]),
            norm=norm,
        )

    def _read(self, *, is_alone: bool) -> float | None:
        """Bring the results to the host. If the sums are already the step's gradients, their norm shares that wait."""
        norms = []
        if is_alone and not self._exact and self.loss_factor == 1:
            norms.append(nn.utils.get_total_norm([total for _, total in sorted(self.sums.by_parameter.items())]))
        results, norms = read_results(list(self.finished.values()), *norms)
        self.finished = dict(zip(self.finished, results, strict=True))
        return float(norms[0]) if norms else None
