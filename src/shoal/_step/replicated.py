"""The engine in which every worker holds the whole model and optimizer."""

import contextlib
import functools
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from shoal._base import evaluation_mode
from shoal._step.offload import OffloadBuffer, make_offload_buffer
from shoal._step.optimizer import gradient_scale
from shoal._step.protocol import NOTHING, Assignment, Gradients, Group, Place, StepwideLoss, checked_loss
from shoal._step.reducers import ExactReducer, Reducer
from shoal.errors import ConfigError


class Scheduler(Protocol):
    def step(self) -> None: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any], /) -> None: ...


class ReplicatedEngine:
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
        self._loss, self._max_grad_norm = loss, max_grad_norm
        self._exact, self._stepwide = exact, stepwide
        self._include_frozen = include_frozen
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
        self._reducer: Reducer | None = None
        self._limits: list[int] | None = None  # the exact reducer's scales, as of the last commit
        self._buffers_before: dict[str, Tensor] = {}
        self._scale = 1.0

    @property
    def device(self) -> torch.device:
        return self._parameters[0].device

    def named_parameters(self) -> dict[str, nn.Parameter]:
        outside = {f"the optimizer's own parameter {index}": one for index, one in enumerate(self._extra)}
        return dict(self._model.named_parameters()) | outside

    def place(self, group: Group) -> Place:
        return Place(group.rank, group.size, group.size)

    def compute_gradients(self, assignment: Assignment, group: Group) -> Gradients:
        reducer = self._current_reducer()
        self._buffers_before = {name: buffer.clone() for name, buffer in self._buffers().items()}
        try:
            if self._stepwide is not None:
                self._stepwide.survey(assignment, group, functools.partial(self._forward, assignment))
                self._restore_buffers()
            while True:
                losses, weights, used = self._reduce(assignment, group, reducer)
                if reducer.settle():
                    break
                self._restore_buffers()
            self._share_buffers(group)
        except BaseException:
            self._reducer = None  # the redone step must not share its buckets with a dying collective
            self.discard_gradients()
            raise
        # As in plain PyTorch, a parameter that no micro-batch used has no gradient, and is not decayed.
        for index, parameter in enumerate(reducer.parameters):
            parameter.grad = reducer.result(index) if used[index] else None
        loss, weight = sum(losses), sum(weights)
        if not weight:
            return NOTHING
        norm = float(nn.utils.get_total_norm(self._gradients())) / weight
        self._scale = gradient_scale(weight, norm, self._max_grad_norm)
        return Gradients(loss / weight, weight, norm)

    def apply_gradients(self) -> None:
        if gradients := self._gradients():
            torch._foreach_mul_(gradients, self._scale)
        self._optimizer.step()
        if isinstance(self._reducer, ExactReducer):
            self._limits = self._reducer.next_limits
        if self._scheduler is not None:
            self._scheduler.step()
        self._clear()

    def skip_gradients(self) -> None:
        self.discard_gradients()
        if self._scheduler is not None:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
                self._scheduler.step()

    def discard_gradients(self) -> None:
        self._restore_buffers()
        self._clear()

    def evaluate(self, assignment: Assignment, group: Group) -> float:
        figures = torch.zeros(2, assignment.count, dtype=torch.float64)
        with torch.no_grad(), evaluation_mode(self._model):
            for index in assignment.mine:
                group.check()
                loss, weight = self._forward(assignment, index)
                figures[0, index], figures[1, index] = float(loss), weight
        group.all_reduce(figures)
        group.wait()
        total, weight = map(sum, figures.tolist())
        return total / weight if weight else math.nan

    @contextlib.contextmanager
    def offloaded(self) -> Iterator[None]:
        values = (value for state in self._optimizer.state.values() for value in state.values())
        moments = [value for value in values if isinstance(value, Tensor) and value.device == self.device]
        self._offload_buffer.offload(moments, [] if self._reducer is None else self._reducer.buffers())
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
        self._check_fit(state)
        self._model.load_state_dict(state["model"], strict=False)
        with torch.no_grad():
            for parameter, value in zip(self._extra, state["extra_parameters"], strict=True):
                parameter.copy_(value)
        for parameter, trainable in zip(self._parameters, state["trainable"], strict=True):
            parameter.requires_grad_(trainable)
        _load_optimizer(self._optimizer, state["optimizer"])
        if self._scheduler is not None:
            self._scheduler.load_state_dict(state["scheduler"])
        self._reducer, self._trainable, self._limits = None, state["trainable"], state["gradient_limits"]

    def _forward(self, assignment: Assignment, index: int) -> tuple[Tensor, float]:
        assignment.begin(index)
        return checked_loss(self._loss(self._model, assignment.load(index)))

    def _reduce(self, assignment: Assignment, group: Group, reducer: Reducer) -> list[list[float]]:
        """Run this worker's micro-batches. Returns all the losses and weights, and who has a gradient."""
        count = assignment.count
        # Each micro-batch has a place of its own, so these sums are exact whoever computed what.
        figures = torch.zeros(2 * count + len(reducer.parameters), dtype=torch.float64)
        losses = []
        reducer.begin(group, count)
        hooks = [
            parameter.register_post_accumulate_grad_hook(functools.partial(reducer.take, index))
            for index, parameter in enumerate(reducer.parameters)
        ]
        try:
            for index in assignment.mine:
                group.check()
                with torch.enable_grad():
                    loss, figures[count + index] = self._forward(assignment, index)
                if index == assignment.mine[-1]:
                    reducer.expect_last_backward()
                if loss.requires_grad:
                    loss.backward()
                losses.append(loss.detach())
            reducer.flush()
            for index, loss in zip(assignment.mine, losses, strict=True):
                figures[index] = float(loss)  # late, because reading it waits for the GPU
            figures[2 * count :] = torch.tensor(reducer.used)
            group.all_reduce(figures)
        finally:
            for hook in hooks:
                hook.remove()
        group.wait()
        return [part.tolist() for part in figures.tensor_split([count, 2 * count])]

    def _current_reducer(self) -> Reducer:
        trainable = [parameter.requires_grad for parameter in self._parameters]
        if trainable != self._trainable:  # the first step, or the loop's body has frozen or thawed something
            self._reducer, self._trainable, self._limits = None, trainable, None
        if self._reducer is None:
            kind = ExactReducer if self._exact else Reducer
            self._reducer = kind([parameter for parameter in self._parameters if parameter.requires_grad])
        if isinstance(self._reducer, ExactReducer):
            self._reducer.limits = self._limits = self._limits or self._reducer.limits
        return self._reducer

    def _gradients(self) -> list[Tensor]:
        return [parameter.grad for parameter in self._parameters if parameter.grad is not None]

    def _clear(self) -> None:
        self._buffers_before = {}
        for parameter in self._parameters:
            parameter.grad = None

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
    def _share_buffers(self, group: Group) -> None:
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

    def _check_fit(self, state: dict[str, Any]) -> None:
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
