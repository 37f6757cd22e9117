"""The `Stepper` in which every worker holds the whole model and optimizer."""

import contextlib
import functools
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from shoal._base import evaluation_mode
from shoal._step.gradient_sender import GradientSender
from shoal._step.gradient_sums import ExactGradientSums, GradientSums
from shoal._step.offload import OffloadBuffer, make_offload_buffer
from shoal._step.protocol import Assignment, DataParallelRanks, Gradients, Group, StepwideLoss, checked_loss
from shoal.errors import ConfigError


class Scheduler(Protocol):
    def step(self) -> None: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any], /) -> None: ...


class ReplicatedStepper:
    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        scheduler: Scheduler | None,
        loss: Callable[[nn.Module, Any], Any],
        *,
        max_grad_norm: float | None,
        exact: bool,
        include_frozen: bool,
        stepwide: StepwideLoss | None = None,
    ) -> None:
        if isinstance(model, nn.parallel.DistributedDataParallel):
            raise ConfigError("ElasticLoop reduces gradients itself. Pass the model without prepare_model or DDP.")
        if isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
            raise ConfigError("ReduceLROnPlateau needs a metric, and ElasticLoop steps its scheduler with none.")
        if isinstance(optimizer, torch.optim.SparseAdam | torch.optim.LBFGS):
            raise ConfigError(
                f"ElasticLoop steps with one dense gradient, which {type(optimizer).__name__} cannot use. Use AdamW."
            )
        self._model, self._optimizer, self._scheduler = model, optimizer, scheduler
        self._loss, self._stepwide = loss, stepwide
        self._max_grad_norm, self._exact, self._include_frozen = max_grad_norm, exact, include_frozen
        in_model = list(model.parameters())
        known = {id(parameter) for parameter in in_model}
        # The optimizer may train what the model does not own, such as a loss's temperature.
        self._extra = [p for group in optimizer.param_groups for p in group["params"] if id(p) not in known]
        self._parameters: list[nn.Parameter] = in_model + self._extra
        if not any(parameter.requires_grad for parameter in self._parameters):
            raise ConfigError("There is nothing to train: no parameter has requires_grad=True.")
        self._saved_names = model.state_dict().keys()
        self._has_buffers = any(name in self._saved_names for name, _ in model.named_buffers())
        self._trainable: list[bool] = []
        self._sums: GradientSums | None = None
        self._limits: list[int] | None = None  # the scales of the exact sums, as of the last commit
        self._buffers_before: dict[str, Tensor] = {}

    @property
    def device(self) -> torch.device:
        return self._parameters[0].device

    def named_parameters(self) -> dict[str, nn.Parameter]:
        outside = {f"the optimizer's own parameter {index}": one for index, one in enumerate(self._extra)}
        return dict(self._model.named_parameters()) | outside

    def place(self, group: Group) -> DataParallelRanks:
        return DataParallelRanks(group.rank, group.size, group.size)

    def compute_gradients(self, assignment: Assignment, group: Group) -> Gradients:
        sums = self._current_sums()
        self._buffers_before = {name: buffer.clone() for name, buffer in self._buffers().items()}
        try:
            if self._stepwide is not None:
                self._stepwide.survey(functools.partial(self._measure_step, assignment, group))
                self._restore_buffers()
            while True:
                losses, weights, used = self._sum_gradients(assignment, group, sums)
                if sums.validate():
                    break
                self._restore_buffers()
            self._broadcast_buffers(group)
        except BaseException:
            self._sums = None  # an aborted collective may still write to these buckets
            self.discard_gradients()
            raise
        # As in plain PyTorch, a parameter that no micro-batch used has no gradient, and is not decayed.
        for index, parameter in enumerate(sums.parameters):
            parameter.grad = sums.result(index) if used[index] else None
        norm = float(nn.utils.get_total_norm(self._gradients()))
        self._pending = Gradients.of_sums(sum(losses), sum(weights), norm)
        return self._pending

    def apply_gradients(self) -> None:
        self._pending.average_and_clip(self._gradients(), self._max_grad_norm)
        self._optimizer.step()
        if isinstance(self._sums, ExactGradientSums):
            self._limits = self._sums.next_limits
        if self._scheduler is not None:
            self._scheduler.step()
        self._buffers_before = {}  # the step's own buffers stay
        self.discard_gradients()

    def skip_gradients(self) -> None:
        self.discard_gradients()
        if self._scheduler is not None:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
                self._scheduler.step()

    def discard_gradients(self) -> None:
        self._restore_buffers()
        self._buffers_before = {}
        for parameter in self._parameters:
            parameter.grad = None

    def evaluate(self, assignment: Assignment, group: Group) -> float:
        with evaluation_mode(self._model):
            total, weight = map(sum, self._measure_step(assignment, group).T.tolist())
        return total / weight if weight else math.nan

    @contextlib.contextmanager
    def offloaded(self) -> Iterator[None]:
        values = (value for state in self._optimizer.state.values() for value in state.values())
        moments = [value for value in values if isinstance(value, Tensor) and value.device == self.device]
        self._offload_buffer.offload(moments, [] if self._sums is None else self._sums.buckets)
        try:
            yield
        finally:
            self._offload_buffer.onload()

    @functools.cached_property
    def _offload_buffer(self) -> OffloadBuffer:
        return make_offload_buffer(self.device)

    def state_dict(self) -> dict[str, Any]:
        model = self._model.state_dict()
        if not self._include_frozen:
            for name in self._frozen_names():
                model.pop(name, None)
        trainable = [parameter.requires_grad for parameter in self._parameters]
        return {
            "model": model,
            "optimizer": self._optimizer.state_dict(),
            "scheduler": None if self._scheduler is None else self._scheduler.state_dict(),
            "extra_parameters": [parameter.detach() for parameter in self._extra],
            "trainable": trainable,
            "gradient_limits": self._limits if trainable == self._trainable else None,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._check_same_model(state)
        self._model.load_state_dict(state["model"], strict=False)
        with torch.no_grad():
            for parameter, value in zip(self._extra, state["extra_parameters"], strict=True):
                parameter.copy_(value)
        for parameter, trainable in zip(self._parameters, state["trainable"], strict=True):
            parameter.requires_grad_(trainable)
        _load_optimizer(self._optimizer, state["optimizer"])
        if self._scheduler is not None:
            self._scheduler.load_state_dict(state["scheduler"])
        self._sums, self._trainable, self._limits = None, state["trainable"], state["gradient_limits"]

    def _forward(self, assignment: Assignment, index: int) -> tuple[Tensor, float]:
        assignment.begin(index)
        return checked_loss(self._loss(self._model, assignment.load(index)))

    @torch.no_grad()
    def _measure_step(
        self, assignment: Assignment, group: Group, measure: Callable[[], Tensor] | None = None, size: int = 0
    ) -> Tensor:
        """A row for each micro-batch of the step: its loss, its weight, and `size` numbers from `measure`."""
        table = torch.zeros(assignment.count, 2 + size, dtype=torch.float64)
        for index, _ in assignment.claims():
            group.check()
            loss, table[index, 1] = self._forward(assignment, index)
            table[index, 0] = float(loss)
            if measure is not None:
                table[index, 2:] = measure()
        group.all_reduce(table)  # only one worker has filled each row, so this sum is exact
        group.wait()
        return table

    def _sum_gradients(self, assignment: Assignment, group: Group, sums: GradientSums) -> list[list[float]]:
        """Compute the micro-batches that this worker claims, and sum the gradients over all workers.

        Returns each micro-batch's loss, each one's weight, and for each parameter how many workers used it.
        """
        count, sender = assignment.count, GradientSender(sums, group)
        # Each micro-batch has an entry of its own, so these sums are exact whoever computed what.
        figures = torch.zeros(2 * count + len(sums.parameters), dtype=torch.float64)
        losses = {}

        def take_gradient(index: int, parameter: Tensor) -> None:
            group.check()
            if (gradient := parameter.grad) is not None:
                parameter.grad = None
                sums.add(index, gradient.detach().to_dense())
                sender.on_gradient(index)

        sums.reset(count)
        with contextlib.ExitStack() as hooks:
            for index, parameter in enumerate(sums.parameters):
                parameter.grad = None
                hook = parameter.register_post_accumulate_grad_hook(functools.partial(take_gradient, index))
                hooks.callback(hook.remove)
            for index, is_last in assignment.claims():
                group.check()
                with torch.enable_grad():
                    loss, figures[count + index] = self._forward(assignment, index)
                if is_last:
                    sender.expect_last_backward()
                if loss.requires_grad:
                    loss.backward()
                losses[index] = loss.detach()
            sender.send_rest()
            for index, loss in losses.items():
                figures[index] = float(loss)  # late, because reading it waits for the GPU
            figures[2 * count :] = torch.tensor(sums.used)
            group.all_reduce(figures)
        group.wait()
        return [part.tolist() for part in figures.tensor_split([count, 2 * count])]

    def _current_sums(self) -> GradientSums:
        trainable = [parameter.requires_grad for parameter in self._parameters]
        if trainable != self._trainable:  # the first step, or the loop's body has frozen or thawed something
            self._sums, self._trainable, self._limits = None, trainable, None
        if self._sums is None:
            kind = ExactGradientSums if self._exact else GradientSums
            self._sums = kind([parameter for parameter in self._parameters if parameter.requires_grad])
        if isinstance(self._sums, ExactGradientSums):
            self._sums.limits = self._limits = self._limits or self._sums.limits
        return self._sums

    def _gradients(self) -> list[Tensor]:
        return [parameter.grad for parameter in self._parameters if parameter.grad is not None]

    def _buffers(self) -> dict[str, Tensor]:
        """The buffers that are state, such as BatchNorm's statistics, and not caches."""
        if not self._has_buffers:
            return {}
        return {name: buffer for name, buffer in self._model.named_buffers() if name in self._saved_names}

    @torch.no_grad()
    def _restore_buffers(self) -> None:
        for name, before in self._buffers_before.items():
            self._model.get_buffer(name).copy_(before)

    @torch.no_grad()
    def _broadcast_buffers(self, group: Group) -> None:
        """Give every worker the buffers of rank 0, which always has a micro-batch."""
        if group.size == 1:
            return
        by_kind: dict[object, list[Tensor]] = {}
        for buffer in self._buffers().values():
            by_kind.setdefault((buffer.dtype, buffer.device), []).append(buffer)
        for buffers in by_kind.values():
            flat = torch.cat([buffer.reshape(-1) for buffer in buffers])
            group.broadcast(flat.view(torch.uint8), 0)
            group.wait()
            for buffer, value in zip(buffers, flat.split([b.numel() for b in buffers]), strict=True):
                buffer.copy_(value.view(buffer.shape))

    def _frozen_names(self) -> set[str]:
        named = self._model.named_parameters(remove_duplicate=False)
        return {name for name, parameter in named if not parameter.requires_grad}

    def _check_same_model(self, state: dict[str, Any]) -> None:
        saved, ours = state["model"], self._model.state_dict()
        differences = [
            *(f"{name} is not in the model" for name in saved if name not in ours),
            *(f"{name} was not saved" for name in sorted(ours.keys() - saved.keys() - self._frozen_names())),
            *(
                f"{name} was {tuple(value.shape)} and is {tuple(ours[name].shape)}"
                for name, value in saved.items()
                if isinstance(value, Tensor) and name in ours and value.shape != ours[name].shape
            ),
        ]
        if not differences and len(state["trainable"]) != len(self._parameters):
            differences.append(f"it had {len(state['trainable'])} parameters and has {len(self._parameters)}")
        if (state["scheduler"] is None) != (self._scheduler is None):
            differences.append(f"it had {'no' if state['scheduler'] is None else 'a'} scheduler")
        if differences:
            raise ConfigError(
                f"This run was started with another model: {'; '.join(differences[:5])}. "
                "Build the same one, or start a run under another name."
            )


def _load_optimizer(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    """torch casts each parameter's state to its dtype, which would round float32 master weights. Undo that."""
    optimizer.load_state_dict(saved)
    for ours, theirs in zip(optimizer.param_groups, saved.get("param_groups", ()), strict=False):
        for parameter, key in zip(ours["params"], theirs["params"], strict=True):
            for name, value in saved.get("state", {}).get(key, {}).items():
                loaded = optimizer.state[parameter].get(name)
                if isinstance(value, Tensor) and isinstance(loaded, Tensor) and loaded.dtype != value.dtype:
                    optimizer.state[parameter][name] = value.to(loaded.device)
