"""Two ways for a worker to add up the gradients of its micro-batches: in floating point, and exactly.

`GradientSender` sends copies of the sums, so that they still say what this worker has computed if the group breaks.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from shoal.errors import ConfigError

_HEADROOM_BITS = 18


class GradientSums:
    """One step's sums, in each parameter's own dtype. The last bits of the total depend on which worker added what.

    Attributes:
        by_parameter: The sum for each parameter that a micro-batch of this worker's has given a gradient, by its index.
    """

    def __init__(self, parameters: Sequence[nn.Parameter]) -> None:
        self.parameters = parameters
        self.by_parameter: dict[int, Tensor] = {}
        self._addresses: set[int] = set()  # of their memory

    def dtype_of(self, index: int) -> torch.dtype:
        return self.parameters[index].dtype

    def clear(self) -> None:
        self.by_parameter, self._addresses = {}, set()

    def add(self, index: int, gradient: Tensor) -> None:
        """The first gradient's memory becomes the sum's, unless autograd has given that to another parameter too."""
        if index in self.by_parameter:
            self.by_parameter[index].add_(gradient)
        else:
            address = gradient.untyped_storage().data_ptr()
            self.by_parameter[index] = gradient.clone() if address in self._addresses else gradient
            self._addresses.add(address)

    def is_finite(self) -> bool:
        return all(one.isfinite().all() for one in self.by_parameter.values())

    def peaks(self) -> Tensor | None:
        """Numbers that `validate` needs the maximum of, over the workers."""
        return None

    def validate(self, peaks: Tensor | None) -> bool:
        """After the all-reduce: whether the totals are good. If they are not, the step must be computed again."""
        return True

    def result(self, index: int, total: Tensor) -> Tensor:
        """A parameter's gradient, from the total of the workers' sums."""
        return total


class ExactGradientSums(GradientSums):
    """Sums as 64-bit fixed-point numbers. Integer addition is associative, so any split gives the same bits.

    Each parameter has its own scale, set from its largest gradient entry in the step before: that entry
    gets about 40 bits, with room to grow by `_HEADROOM_BITS`. A step that outgrows the room is computed
    again at the right scale. Maxima do not depend on the split either, so neither do the scales.

    Attributes:
        limits: For each parameter, the power of two below which a micro-batch's gradient fits.
        next_limits: Those for the next step, once `validate` has been called.
        rescaled: Whether the step has outgrown the limits that it began with.
    """

    def __init__(self, parameters: Sequence[nn.Parameter], micro_batches: int, limits: list[int] | None) -> None:
        """`micro_batches` is how many the step has over all workers."""
        if any(parameter.is_complex() for parameter in parameters):
            raise ConfigError("deterministic=True does not support complex parameters. Store them as real pairs.")
        super().__init__(parameters)
        self.limits = self.next_limits = limits or [_HEADROOM_BITS] * len(parameters)
        self.rescaled = False
        self._value_bits = 62 - micro_batches.bit_length()
        self._peaks = torch.zeros(len(parameters), dtype=torch.float64, device=parameters[0].device)

    def dtype_of(self, index: int) -> torch.dtype:
        return torch.int64

    def clear(self) -> None:
        super().clear()
        self._peaks.zero_()

    def add(self, index: int, gradient: Tensor) -> None:
        if gradient.numel():
            low, high = torch.aminmax(gradient)
            peak = self._peaks[index]
            torch.maximum(peak, torch.maximum(-low, high).to(peak), out=peak)
        wide = gradient.to(torch.promote_types(gradient.dtype, torch.float32))
        super().add(index, wide.mul(2.0 ** (self._value_bits - self.limits[index])).round_().long())

    def is_finite(self) -> bool:
        return bool(self._peaks.isfinite().all())

    def peaks(self) -> Tensor:
        return self._peaks.nan_to_num(math.inf, math.inf)

    def validate(self, peaks: Tensor | None) -> bool:
        assert peaks is not None
        values = peaks.tolist()
        self._finite = math.inf not in values
        if not self._finite:
            self.next_limits = self.limits
            return True
        self.next_limits = [
            # The floor keeps the scale within float32.
            max(math.frexp(peak)[1] + _HEADROOM_BITS, -60) if peak else limit
            for peak, limit in zip(values, self.limits, strict=True)
        ]
        if all(peak < 2.0**limit for peak, limit in zip(values, self.limits, strict=True)):
            return True
        self.limits, self.rescaled = self.next_limits, True
        return False

    def result(self, index: int, total: Tensor) -> Tensor:
        dtype = self.parameters[index].dtype
        unit = 2.0 ** (self.limits[index] - self._value_bits) if self._finite else math.nan
        return total.to(torch.promote_types(dtype, torch.float32)).mul_(unit).to(dtype)
