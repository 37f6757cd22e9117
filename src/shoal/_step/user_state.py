"""The objects that a user gives a loop as `state=`, such as an average of the weights."""

from collections.abc import Collection, Mapping
from typing import Any

import torch

from shoal.errors import ConfigError


class UserState:
    """They are saved and loaded by name.

    Attributes:
        scaler: The `GradScaler` among them, if there is one.
    """

    def __init__(self, objects: Mapping[str, Any] | None) -> None:
        if not isinstance(objects, Mapping | None):
            raise ConfigError(f'state must be a dict, as in state={{"ema": ema}}, not a {type(objects).__name__}.')
        self.objects = dict(objects or {})
        for name, one in self.objects.items():
            if not isinstance(name, str):
                raise ConfigError(f"The names in state must be strings, not {name!r}.")
            if not all(callable(getattr(one, method, None)) for method in ("state_dict", "load_state_dict")):
                raise ConfigError(
                    f"state[{name!r}] is a {type(one).__name__}, which lacks state_dict() or load_state_dict(). "
                    "Keep it in an object that has both, or in a buffer of a torch.nn.Module."
                )
        scalers = [name for name, one in self.objects.items() if isinstance(one, torch.amp.GradScaler)]
        if len(scalers) > 1:
            raise ConfigError(f"state has the GradScalers {_listed(scalers)}. A loop has one loss, so give it one.")
        self.scaler: torch.amp.GradScaler | None = self.objects[scalers[0]] if scalers else None

    def state_dict(self) -> dict[str, Any]:
        return {name: one.state_dict() for name, one in self.objects.items()}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        if saved.keys() != self.objects.keys():
            raise ConfigError(
                f"This run was started with {_listed(saved)} in state=, and now has {_listed(self.objects)}. "
                "Give the same names, or start a run under another name."
            )
        for name, one in self.objects.items():
            one.load_state_dict(saved[name])


def _listed(names: Collection[str]) -> str:
    return ", ".join(map(repr, sorted(names))) or "nothing"
