"""Sending a worker's gradient sums to the other workers, while its last backward pass is still running."""

from shoal._step.gradient_sums import GradientSums
from shoal._step.protocol import Group
from shoal.errors import UsageError


class GradientSender:
    """Starts the all-reduce of each bucket once it is complete. All workers send their buckets in the same order.

    The buckets are reduced in place, which saves a copy of the gradients. So after a send has begun, the sums no
    longer say what this worker computed.
    """

    def __init__(self, sums: GradientSums, group: Group) -> None:
        self._sums, self._group = sums, group
        self._sent = 0  # buckets
        self._awaited: list[set[int]] | None = None  # in the last backward pass, the parameters that each bucket lacks

    def expect_last_backward(self) -> None:
        if self._group.size > 1:
            self._awaited = [set(members) for members in self._sums.members]

    def on_gradient(self, index: int) -> None:
        """Call this after the parameter's gradient has been added to its sum."""
        if (bucket := self._sums.bucket_of[index]) < self._sent:
            raise UsageError(
                "A parameter got a second gradient in one backward pass, after its first was sent. "
                "Pass use_reentrant=False to torch.utils.checkpoint, and leave backward() to the loop."
            )
        if self._awaited is not None:
            self._awaited[bucket].discard(index)
            while self._sent < len(self._awaited) and not self._awaited[self._sent]:
                self._send_next()

    def send_rest(self) -> None:
        """Start to send everything that the backward pass did not."""
        while self._sent < len(self._sums.buckets):
            self._send_next()
        if (peaks := self._sums.peaks()) is not None:
            self._group.all_reduce(peaks, maximum=True)

    def _send_next(self) -> None:
        self._sent += 1
        self._group.all_reduce(self._sums.finished_bucket(self._sent - 1))
