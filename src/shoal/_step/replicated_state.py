"""All that a worker with the whole model holds: what is saved, what a newcomer is sent, and what replicas compare."""

from collections.abc import Iterator
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from shoal._step.model_buffers import ModelBuffers
from shoal._step.user_state import UserState
from shoal.errors import ConfigError, UsageError


class Scheduler(Protocol):
    def step(self) -> None: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any], /) -> None: ...


class ReplicatedState:
    """It follows what a loop's body changes: what is frozen, the optimizer's groups, and the modules' settings.

    Attributes:
        parameters: The model's, and then those that only the optimizer has, such as a loss's temperature.
        limits: The scales of the exact sums as of the last commit, with which parameters were then trained.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        scheduler: Scheduler | None,
        user_state: UserState,
        *,
        include_frozen: bool,
    ) -> None:
        if isinstance(model, nn.parallel.DistributedDataParallel):
            raise ConfigError("ElasticLoop reduces gradients itself. Pass the model without prepare_model or DDP.")
        if any(isinstance(module, nn.SyncBatchNorm) for module in model.modules()):
            raise ConfigError(
                "ElasticLoop does not support SyncBatchNorm, since workers have different numbers of micro-batches. "
                "Use BatchNorm, whose batch is micro_batch_size."
            )
        if isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
            raise ConfigError(
                "ReduceLROnPlateau needs a metric, and ElasticLoop steps its scheduler with none. "
                "Give it in state=, and step it in the loop's body."
            )
        if isinstance(optimizer, torch.optim.SparseAdam | torch.optim.LBFGS):
            raise ConfigError(
                f"ElasticLoop steps with one dense gradient, which {type(optimizer).__name__} cannot use. Use AdamW."
            )
        self.model, self.optimizer, self.scheduler, self._include_frozen = model, optimizer, scheduler, include_frozen
        self.user_state = user_state
        in_model = list(model.parameters())
        known = {id(parameter) for parameter in in_model}
        self._extra = [p for group in optimizer.param_groups for p in group["params"] if id(p) not in known]
        self.parameters: list[nn.Parameter] = in_model + self._extra
        self._index_of = {id(parameter): index for index, parameter in enumerate(self.parameters)}
        if not any(self.trainable()):
            raise ConfigError("There is nothing to train: no parameter has requires_grad=True.")
        self.buffers = ModelBuffers(model)
        self.limits: tuple[list[bool], list[int] | None] = [], None
        self._settings = {
            f"{path}.{name}": (vars(module), name, value)
            for path, module in model.named_modules()
            for name, value in vars(module).items()
            if name == "training" or (type(value) in (int, float) and not name.startswith("_"))
        }
        self._changed_settings: dict[str, Any] = {}

    @property
    def device(self) -> torch.device:
        return self.parameters[0].device

    def trainable(self) -> list[bool]:
        return [parameter.requires_grad for parameter in self.parameters]

    def current_limits(self) -> list[int] | None:
        """None at the first step, and after the loop's body has frozen or thawed something."""
        return self.limits[1] if self.limits[0] == self.trainable() else None

    def named_parameters(self) -> dict[str, nn.Parameter]:
        outside = {f"the optimizer's own parameter {index}": one for index, one in enumerate(self._extra)}
        return dict(self.model.named_parameters()) | outside

    def optimizer_tensors(self) -> Iterator[Tensor]:
        for parameter in self.parameters:
            state = self.optimizer.state.get(parameter, {})
            yield from (state[name] for name in sorted(state, key=str) if isinstance(state[name], Tensor))

    def version(self) -> int:
        """A number that differs once the weights have been changed."""
        return sum(weight._version for weight in self.parameters if not weight.is_inference())  # noqa: SLF001

    def note_changes(self) -> None:
        """Call this after the loop's body has run to its end. One that is left early may be amid an evaluation."""
        self._groups()
        # Whole numbers and other flags are left out, since they often describe a cache that is not sent along.
        self._changed_settings = {
            key: value
            for key, (attributes, name, first) in self._settings.items()
            if (value := attributes.get(name)) is not first and isinstance(value, int | float)
            if name == "training" or isinstance(value, float) or isinstance(first, float)
        }

    def state_dict(self) -> dict[str, Any]:
        model = self.model.state_dict()
        model.update(self.buffers.committed())
        if not self._include_frozen:
            for name in self._frozen_names():
                model.pop(name, None)
        return {
            "model": model,
            "optimizer": self.optimizer.state_dict(),
            "scheduler": None if self.scheduler is None else self.scheduler.state_dict(),
            "extra_parameters": [parameter.detach() for parameter in self._extra],
            "trainable": self.trainable(),
            "gradient_limits": self.current_limits(),
            "parameter_groups": self._groups(),
            "schedule_functions": [
                list(map(functions.index, functions)) for functions in _functions_of(self.scheduler)
            ],
            "module_settings": self._changed_settings,
            "state": self.user_state.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._check_same_model(state)
        self.user_state.load_state_dict(state.get("state", {}))
        self.model.load_state_dict(state["model"], strict=False)
        with torch.no_grad():
            for parameter, value in zip(self._extra, state["extra_parameters"], strict=True):
                parameter.copy_(value)
        for parameter, trainable in zip(self.parameters, state["trainable"], strict=True):
            parameter.requires_grad_(trainable)
        if (groups := state.get("parameter_groups", self._groups())) != self._groups():
            self._regroup_optimizer(groups, state["schedule_functions"])
        _load_optimizer(self.optimizer, state["optimizer"])
        if self.scheduler is not None:
            self.scheduler.load_state_dict(state["scheduler"])
        self.limits = state["trainable"], state["gradient_limits"]
        changed = state.get("module_settings", {})
        for key in (changed.keys() | self._changed_settings.keys()) & self._settings.keys():
            attributes, name, first = self._settings[key]
            attributes[name] = changed.get(key, first)
        self._changed_settings = changed

    def _groups(self) -> list[list[int]]:
        """For each of the optimizer's groups, the indices of its parameters."""
        try:
            return [[self._index_of[id(one)] for one in group["params"]] for group in self.optimizer.param_groups]
        except KeyError:
            raise UsageError(
                "The optimizer has been given a parameter that neither it nor the model had when the ElasticLoop was "
                "made, so a worker that joins could not have it. Add it to the model before the loop, with "
                "requires_grad=False, and thaw it when its time comes."
            ) from None

    def _regroup_optimizer(self, groups: list[list[int]], schedule_functions: list[list[int]]) -> None:
        """Loading the optimizer's state then gives each group its settings.

        A schedule's functions are code, so its state lacks them. `schedule_functions` says which groups share one.
        """
        self.optimizer.param_groups.clear()
        self.optimizer.state.clear()
        for group in groups:
            self.optimizer.add_param_group({"params": [self.parameters[index] for index in group]})
        for functions, firsts in zip(_functions_of(self.scheduler), schedule_functions, strict=True):
            if max(firsts) >= len(functions):
                raise UsageError(
                    "The loop has added a parameter group with a schedule function of its own, which a worker that "
                    "joins or resumes cannot know. Give the optimizer all its groups before the loop, or let the new "
                    "group use another group's function."
                )
            functions += [functions[first] for first in firsts[len(functions) :]]

    def _frozen_names(self) -> set[str]:
        named = self.model.named_parameters(remove_duplicate=False)
        frozen = {name for name, parameter in named if not parameter.requires_grad}
        # bitsandbytes stores a quantized weight's scales under names that begin with the weight's.
        scales = (name for name in self.model.state_dict() if f"{name.partition('.weight.')[0]}.weight" in frozen)
        return frozen.union(name for name in scales if ".weight." in name)

    def _check_same_model(self, state: dict[str, Any]) -> None:
        saved, ours = state["model"], self.model.state_dict()
        differences = [
            *(f"{name} is not in the model" for name in saved if name not in ours),
            *(f"{name} was not saved" for name in sorted(ours.keys() - saved.keys() - self._frozen_names())),
            *(
                f"{name} was {tuple(value.shape)} and is {tuple(ours[name].shape)}"
                for name, value in saved.items()
                if isinstance(value, Tensor) and name in ours and value.shape != ours[name].shape
            ),
        ]
        if not differences and len(state["trainable"]) != len(self.parameters):
            differences.append(f"it had {len(state['trainable'])} parameters and has {len(self.parameters)}")
        if (state["scheduler"] is None) != (self.scheduler is None):
            differences.append(f"it had {'no' if state['scheduler'] is None else 'a'} scheduler")
        if differences:
            raise ConfigError(
                f"This run was started with another model: {'; '.join(differences[:5])}. "
                "Build the same one, or start a run under another name."
            )


def _functions_of(scheduler: object) -> Iterator[list[Any]]:
    """The lists in which torch's schedulers, and those nested in them, keep a function for each parameter group."""
    if functions := getattr(scheduler, "lr_lambdas", None):
        yield functions
    for inner in getattr(scheduler, "_schedulers", ()):
        yield from _functions_of(inner)


def _load_optimizer(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    """torch casts each parameter's state to its dtype, which would round float32 master weights. Undo that."""
    optimizer.load_state_dict(saved)
    for ours, theirs in zip(optimizer.param_groups, saved.get("param_groups", ()), strict=False):
        for parameter, key in zip(ours["params"], theirs["params"], strict=True):
            for name, value in saved.get("state", {}).get(key, {}).items():
                loaded = optimizer.state[parameter].get(name)
                if isinstance(value, Tensor) and isinstance(loaded, Tensor) and loaded.dtype != value.dtype:
                    optimizer.state[parameter][name] = value.to(loaded.device)
