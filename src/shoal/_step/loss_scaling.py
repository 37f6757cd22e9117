"""Loss scaling for float16, with the settings and the state of a user's `GradScaler`.

The scaler's own `step` and `update` go by the gradients of one process. Here the summed gradient decides, so that every
worker skips the same steps and has the same scale.
"""

import contextlib
import dataclasses
import math
from collections.abc import Iterator

import torch

from shoal._step.protocol import Gradients
from shoal.errors import UsageError

_USUAL_SCALE = 2.0**16


class LossScaling:
    """With no scaler, or a disabled one, it scales nothing."""

    def __init__(self, scaler: torch.amp.GradScaler | None) -> None:
        self._scaler = scaler if scaler is not None and scaler.is_enabled() else None
        self._size = 1  # of the present step

    def factor(self, size: int) -> float:
        """What to multiply a summed loss by, in a step of `size` samples or tokens. The scale is that of their mean."""
        self._size = max(size, 1)
        return 1.0 if self._scaler is None else self._scaler.get_scale() / self._size

    def judged(self, gradients: Gradients) -> Gradients:
        """Marks a gradient that a smaller scale may make finite. Once the scale is down to 1, it is not to blame."""
        if self._scaler is None or not math.isfinite(gradients.loss) or gradients.usable:
            return gradients
        return dataclasses.replace(gradients, overflowed=self._scaler.get_scale() * self._excess(gradients) > 1)

    def update(self, gradients: Gradients) -> None:
        """After a committed step, do what `GradScaler.update` does."""
        if self._scaler is None or not gradients.weight:
            return
        state = self._scaler.state_dict()
        factor, good_steps = 1.0, state["_growth_tracker"] + 1
        if not math.isfinite(gradients.norm):
            factor, good_steps = state["backoff_factor"], 0
            if (excess := self._excess(gradients)) > 1:
                factor = min(factor, _USUAL_SCALE / (state["scale"] * excess))
        elif good_steps >= state["growth_interval"]:
            factor, good_steps = state["growth_factor"], 0
        scale = float(torch.tensor(state["scale"] * factor, dtype=torch.float32))
        state |= {"scale": scale if math.isfinite(scale) else state["scale"], "_growth_tracker": good_steps}
        self._scaler.load_state_dict(state)

    def _excess(self, gradients: Gradients) -> float:
        """If the weight counts pixels, say, the mean loss has been multiplied by this much more than the scale."""
        return float(2 ** max(math.floor(math.log2(max(gradients.weight, 1) / self._size)), 0))

    @contextlib.contextmanager
    def calling_loss(self) -> Iterator[None]:
        """Refuses a loss function that scales the loss itself. A scaler makes `_scale` at its first `scale()`."""
        was_unused = self._scaler is not None and self._scaler._scale is None  # noqa: SLF001
        yield
        if was_unused and self._scaler is not None and self._scaler._scale is not None:  # noqa: SLF001
            raise UsageError(
                "loss_fn has called scaler.scale(). ElasticLoop scales the loss itself, unscales the gradient and "
                "updates the GradScaler in state=. Return the loss as it is."
            )
