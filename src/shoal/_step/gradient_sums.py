"""Two ways for a worker to add up the gradients of its micro-batches: in floating point, and exactly.

The sums lie in flat buckets, each of which can be sent with one collective. `GradientSender` does the sending.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from shoal.errors import ConfigError

_BUCKET_BYTES = 16 << 20


def _partition(parameters: Sequence[Tensor]) -> list[list[int]]:
    """Indices by bucket, the last parameters first, since backward passes reach those first."""
    buckets: list[list[int]] = []
    kind, filled = None, 0
    for index, parameter in reversed(list(enumerate(parameters))):
        if (parameter.dtype, parameter.device) != kind or filled + parameter.nbytes > _BUCKET_BYTES:
            buckets.append([])
            kind, filled = (parameter.dtype, parameter.device), 0
        buckets[-1].append(index)
        filled += parameter.nbytes
    return buckets


class GradientSums:
    """Sums in each parameter's own dtype. The last bits of the result depend on which worker added what.

    Attributes:
        buckets: The memory of the sums. The parameters in one bucket have the same dtype and device.
        members: For each bucket, the indices of its parameters.
        used: For each parameter, whether a micro-batch of this worker's has given it a gradient.
    """

    def __init__(self, parameters: Sequence[nn.Parameter], dtype: torch.dtype | None = None) -> None:
        self.parameters, self.members = parameters, _partition(parameters)
        self.bucket_of = {index: number for number, members in enumerate(self.members) for index in members}
        self.buckets: list[Tensor] = []
        self._sums: dict[int, Tensor] = {}
        for members in self.members:
            # Each sum starts on a multiple of 64 elements, as vectorised kernels like.
            first, sizes = parameters[members[0]], [-(-parameters[index].numel() // 64) * 64 for index in members]
            self.buckets.append(torch.zeros(sum(sizes), dtype=dtype or first.dtype, device=first.device))
            for index, memory in zip(members, self.buckets[-1].split(sizes), strict=True):
                layout = torch.empty_like(parameters[index], device="meta")  # fused optimizers need equal strides
                self._sums[index] = memory.as_strided(layout.shape, layout.stride())

    def reset(self, micro_batches: int) -> None:
        """Start from zero, for a step that has this many micro-batches over all workers."""
        self.used = [False] * len(self.parameters)

    def add(self, index: int, gradient: Tensor) -> None:
        if self.used[index]:
            self._sums[index].add_(gradient)
        else:
            self._sums[index].copy_(gradient)
        self.used[index] = True

    def finished_bucket(self, number: int) -> Tensor:
        """A bucket's memory, to be summed over the workers. Parameters that got no gradient have zeros in it."""
        for index in self.members[number]:
            if not self.used[index]:
                self._sums[index].zero_()
        return self.buckets[number]

    def peaks(self) -> Tensor | None:
        """Numbers that `validate` needs the maximum of, over the workers."""
        return None

    def validate(self) -> bool:
        """After the all-reduce: whether the sums are good. If they are not, the step must be computed again."""
        return True

    def result(self, index: int) -> Tensor:
        return self._sums[index]


class ExactGradientSums(GradientSums):
    """Sums as 64-bit fixed-point numbers. Integer addition is associative, so any split gives the same bits.

    Each parameter has its own scale, set from its largest gradient entry in the step before: that entry
    gets about 40 bits, with room to grow by `_HEADROOM_BITS`. A step that outgrows the room is computed
    again at the right scale. Maxima do not depend on the split either, so neither do the scales.
    """

    _HEADROOM_BITS = 18

    def __init__(self, parameters: Sequence[nn.Parameter]) -> None:
        if any(parameter.is_complex() for parameter in parameters):
            raise ConfigError("deterministic=True does not support complex parameters. Store them as real pairs.")
        super().__init__(parameters, torch.int64)
        self.limits = [self._HEADROOM_BITS] * len(parameters)
        """For each parameter, the power of two below which a micro-batch's gradient fits."""
        self.next_limits = self.limits
        self._peaks = torch.zeros(len(parameters), dtype=torch.float64, device=parameters[0].device)

    def reset(self, micro_batches: int) -> None:
        super().reset(micro_batches)
        self._value_bits = 62 - micro_batches.bit_length()
        self._peaks.zero_()

    def peaks(self) -> Tensor:
        return self._peaks.nan_to_num_(math.inf, math.inf)

    def validate(self) -> bool:
        peaks = self._peaks.tolist()
        self._finite = math.inf not in peaks
        if not self._finite:
            self.next_limits = self.limits
            return True
        self.next_limits = [
            # The floor keeps the scale within float32.
            max(math.frexp(peak)[1] + self._HEADROOM_BITS, -60) if peak else limit
            for peak, limit in zip(peaks, self.limits, strict=True)
        ]
        if all(peak < 2.0**limit for peak, limit in zip(peaks, self.limits, strict=True)):
            return True
        self.limits = self.next_limits
        return False

    def result(self, index: int) -> Tensor:
        dtype = self.parameters[index].dtype
        unit = 2.0 ** (self.limits[index] - self._value_bits) if self._finite else math.nan
        return self._sums[index].to(torch.promote_types(dtype, torch.float32)).mul_(unit).to(dtype)

    def add(self, index: int, gradient: Tensor) -> None:
        if gradient.numel():
            low, high = torch.aminmax(gradient)
            peak = self._peaks[index]
            torch.maximum(peak, torch.maximum(-low, high).to(peak), out=peak)
        wide = gradient.to(torch.promote_types(gradient.dtype, torch.float32))
        super().add(index, wide.mul(2.0 ** (self._value_bits - self.limits[index])).round_().long())
