"""Two ways to sum the gradients of a step's micro-batches across workers.

Both take each parameter's gradient as autograd finishes it, add it into a flat bucket, and start a bucket's
all-reduce as soon as the last backward pass has filled it.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from shoal._step.protocol import Group
from shoal.errors import ConfigError, UsageError

_BUCKET_BYTES = 16 << 20


class _Bucket:
    """Parameters of one dtype and device whose sums lie side by side."""

    def __init__(self, members: list[int], parameters: Sequence[Tensor], dtype: torch.dtype) -> None:
        self.members = members
        # Each sum starts on a multiple of 64 elements, as vectorised kernels like.
        sizes = [-(-parameters[index].numel() // 64) * 64 for index in members]
        self.flat = torch.zeros(sum(sizes), dtype=dtype, device=parameters[members[0]].device)
        self.views: dict[int, Tensor] = {}
        for index, piece in zip(members, self.flat.split(sizes), strict=True):
            layout = torch.empty_like(parameters[index], device="meta")  # fused optimizers need equal strides
            self.views[index] = piece.as_strided(layout.shape, layout.stride())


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


class Reducer:
    """Sums in each parameter's own dtype. The result depends, in its last bits, on who summed what."""

    _sum_dtype: torch.dtype | None = None

    def __init__(self, parameters: Sequence[nn.Parameter]) -> None:
        self.parameters = parameters
        self._buckets = [
            _Bucket(members, parameters, self._sum_dtype or parameters[members[0]].dtype)
            for members in _partition(parameters)
        ]
        self._sums = {index: view for bucket in self._buckets for index, view in bucket.views.items()}
        self._bucket_of = {index: at for at, bucket in enumerate(self._buckets) for index in bucket.members}

    def buffers(self) -> list[Tensor]:
        return [bucket.flat for bucket in self._buckets]

    def begin(self, group: Group, micro_batches: int) -> None:
        self._group = group
        self.used = [False] * len(self.parameters)
        self._launched = 0
        self._awaited: list[set[int]] | None = None
        for parameter in self.parameters:
            parameter.grad = None

    def expect_last_backward(self) -> None:
        if self._group.size > 1:
            self._awaited = [set(bucket.members) for bucket in self._buckets]

    def take(self, index: int, parameter: Tensor) -> None:
        """Move the gradient that autograd has just left on a parameter into its sum."""
        self._group.check()
        if (gradient := parameter.grad) is None:
            return
        at = self._bucket_of[index]
        if at < self._launched:
            raise UsageError(
                "A parameter got a second gradient in one backward pass, after its first was sent. "
                "Pass use_reentrant=False to torch.utils.checkpoint, and leave backward() to the loop."
            )
        parameter.grad = None
        self._add(index, gradient.detach().to_dense())
        self.used[index] = True
        if self._awaited is not None:
            self._awaited[at].discard(index)
            # In one fixed order, so that every worker's collectives match.
            while self._launched < len(self._buckets) and not self._awaited[self._launched]:
                self._launch()

    def flush(self) -> None:
        """Start the all-reduce of every bucket that the backward pass did not."""
        while self._launched < len(self._buckets):
            self._launch()

    def settle(self) -> bool:
        """Once the group has waited: whether the sums are good. If not, the step must be computed again."""
        return True

    def result(self, index: int) -> Tensor:
        return self._sums[index]

    def _add(self, index: int, gradient: Tensor) -> None:
        if self.used[index]:
            self._sums[index].add_(gradient)
        else:
            self._sums[index].copy_(gradient)

    def _launch(self) -> None:
        bucket = self._buckets[self._launched]
        self._launched += 1
        for index in bucket.members:
            if not self.used[index]:
                self._sums[index].zero_()
        self._group.all_reduce(bucket.flat)


class ExactReducer(Reducer):
    """Sums as 64-bit fixed-point numbers. Integer addition is associative, so any split gives the same bits.

    Each parameter has its own scale, set from its largest gradient entry in the step before: that entry
    gets about 40 bits, with room to grow by `_HEADROOM_BITS`. A step that outgrows the room is computed
    again at the right scale. Maxima do not depend on the split either, so neither do the scales.
    """

    _sum_dtype = torch.int64
    _HEADROOM_BITS = 18

    def __init__(self, parameters: Sequence[nn.Parameter]) -> None:
        if any(parameter.is_complex() for parameter in parameters):
            raise ConfigError("deterministic=True does not support complex parameters. Store them as real pairs.")
        super().__init__(parameters)
        self.limits = [self._HEADROOM_BITS] * len(parameters)
        """For each parameter, the power of two below which a micro-batch's gradient fits."""
        self.next_limits = self.limits
        self._peaks = torch.zeros(len(parameters), dtype=torch.float64, device=parameters[0].device)

    def begin(self, group: Group, micro_batches: int) -> None:
        super().begin(group, micro_batches)
        self._value_bits = 62 - micro_batches.bit_length()
        self._peaks.zero_()

    def flush(self) -> None:
        super().flush()
        self._group.all_reduce(self._peaks.nan_to_num_(math.inf, math.inf), maximum=True)

    def settle(self) -> bool:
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

    def _add(self, index: int, gradient: Tensor) -> None:
        if gradient.numel():
            low, high = torch.aminmax(gradient)
            peak = self._peaks[index]
            torch.maximum(peak, torch.maximum(-low, high).to(peak), out=peak)
        wide = gradient.to(torch.promote_types(gradient.dtype, torch.float32))
        super()._add(index, wide.mul(2.0 ** (self._value_bits - self.limits[index])).round_().long())
