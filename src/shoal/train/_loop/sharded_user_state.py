"""How a loop's `state=` is saved and sent under an engine."""

import base64
import io
from typing import Any

import torch

from shoal._step import UserState
from shoal.errors import ConfigError
from shoal.train._loop.hooks import LoopHook
from shoal.train._loop.state_transfer import map_tensors


class UserStateHook(LoopHook):
    """Adds the state to the loop's position. That is JSON in an engine's checkpoint, so each entry becomes text."""

    def __init__(self, state: UserState) -> None:
        if state.scaler is not None:
            raise ConfigError(
                "An engine trains in bfloat16 or float32, which need no GradScaler. Leave it out of state."
            )
        self._state = state
        map_tensors(state.state_dict(), lambda tensor: tensor)  # refuse now what could not be saved later

    def state_dict(self) -> dict[str, Any]:
        # These are copies, since torch would save all the memory that a view is a part of.
        on_host = map_tensors(self._state.state_dict(), lambda tensor: tensor.to("cpu", copy=True))
        return {"state": {name: _encode(one) for name, one in on_host.items()}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._state.load_state_dict({name: _decode(text) for name, text in state.get("state", {}).items()})


def _encode(value: Any) -> str:
    torch.save(value, data := io.BytesIO())
    return base64.b64encode(data.getbuffer()).decode()


def _decode(text: str) -> Any:
    return torch.load(io.BytesIO(base64.b64decode(text)), weights_only=True)
