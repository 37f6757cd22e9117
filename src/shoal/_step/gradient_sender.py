"""Sending a worker's gradient sums to the other workers, while its last backward pass is still running."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shoal._step.gradient_sums import GradientSums
from shoal._step.protocol import Group, GroupBroken
from shoal.errors import UsageError

_BUCKET_BYTES = 16 << 20


class GradientSender:
    """Copies the sums into flat buckets, and starts each one's all-reduce once it is complete, all in the same order.

    Attributes:
        totals: By parameter, the sums over all workers, once the group has been waited for.
        peaks: Likewise, the maximum of the sums' `peaks`.
    """

    def __init__(self, sums: GradientSums, group: Group) -> None:
        self._sums, self._group = sums, group
        self._buckets = _partition(sums.parameters) if group.size > 1 else []
        self._bucket_of = {index: number for number, members in enumerate(self._buckets) for index in members}
        self._sent = 0  # buckets
        self._awaited: list[set[int]] = []  # in the last backward pass, the parameters that each bucket lacks
        self._error: GroupBroken | None = None
        self.totals = {} if group.size > 1 else sums.by_parameter
        self.peaks: Tensor | None = None

    def expect_last_backward(self) -> None:
        self._awaited = [set(members) for members in self._buckets]

    def on_gradient(self, index: int) -> None:
        """Call this after the parameter's gradient has been added to its sum."""
        if not self._awaited:
            return
        if (bucket := self._bucket_of[index]) < self._sent:
            raise UsageError(
                "A parameter got a second gradient in one backward pass, after its first was sent. "
                "Pass use_reentrant=False to torch.utils.checkpoint, and leave backward() to the loop."
            )
        self._awaited[bucket].discard(index)
        try:
            while self._sent < len(self._awaited) and not self._awaited[self._sent]:
                self._send_next()
        except GroupBroken as error:  # The pass goes on, since the next group can use its gradients.
            self._awaited, self._error = [], error

    def send_rest(self) -> None:
        """Start to send everything that the backward pass did not."""
        if self._error is not None:
            raise GroupBroken(str(self._error))
        while self._sent < len(self._buckets):
            self._send_next()
        self.peaks = self._sums.peaks()
        if self.peaks is not None:
            self._group.all_reduce(self.peaks, maximum=True)

    def _send_next(self) -> None:
        """A bucket is new in each step, since an aborted collective may write to its own at any later time."""
        self._group.check()
        members, parameters = self._buckets[self._sent], self._sums.parameters
        # Each total starts on a multiple of 64 elements, as vectorised kernels like.
        sizes = [-(-parameters[index].numel() // 64) * 64 for index in members]
        bucket = torch.empty(sum(sizes), dtype=self._sums.dtype_of(members[0]), device=parameters[members[0]].device)
        totals, owns, gaps = [], [], []
        for index, memory in zip(members, bucket.split(sizes), strict=True):
            parameter, own = parameters[index], self._sums.by_parameter.get(index)
            # Fused optimizers need equal strides.
            layout = parameter if parameter.is_contiguous() else torch.empty_like(parameter, device="meta")
            self.totals[index] = total = memory.as_strided(layout.shape, layout.stride())
            if own is None or own.numel() < len(memory):
                gaps.append(memory[0 if own is None else own.numel() :])
            if own is not None:
                totals.append(total)
                owns.append(own)
        if gaps:
            torch._foreach_zero_(gaps)
        if totals:
            torch._foreach_copy_(totals, owns)
        self._sent += 1
        self._group.all_reduce(bucket)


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
