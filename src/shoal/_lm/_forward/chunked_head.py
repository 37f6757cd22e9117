"""The output head and the log-probabilities of labels, a chunk of tokens at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

# Logits held at once. A GPU needs larger chunks to stay busy.
_CHUNK_ELEMENTS = {"cpu": 1 << 24, "cuda": 1 << 27}
# Each chunk reads the whole head and its gradient, which fewer tokens than this do not repay.
_MIN_CHUNK_TOKENS = 128
_NONE_NEEDED = (False, False, False)


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its head's output `x`: `scale * x`, then `cap * tanh(x / cap)` if it has a cap."""

    scale: float = 1.0
    cap: float | None = None

    def at(self, temperature: float) -> "LogitTransform":
        """This, and then a division by the temperature."""
        return LogitTransform(self.scale / temperature, self.cap and self.cap / temperature)

    def apply_(self, logits: Tensor) -> Tensor:
        if self.cap is not None:
            return logits.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return logits if self.scale == 1.0 else logits.mul_(self.scale)

    def slope(self, transformed: Tensor) -> Tensor | float:
        if self.cap is None:
            return self.scale
        return transformed.square().mul_(-self.scale / self.cap**2).add_(self.scale)


@dataclass(frozen=True)
class VocabularySlice:
    """The rows of the head that this worker holds, `width` from `first` on. The rest of `group` hold the others."""

    first: int
    width: int
    group: dist.ProcessGroup


@dataclass(frozen=True)
class Head:
    """`transform(hidden @ weight.T + bias)`, with matrix products in `dtype`."""

    weight: Tensor
    bias: Tensor | None
    transform: LogitTransform
    dtype: torch.dtype
    slice: VocabularySlice | None = None

    def score(self, hidden: Tensor, labels: Tensor, *, summed: bool) -> Tensor:
        """The cross-entropy summed over the labels, or else each label's log-probability."""
        function = _CrossEntropy if summed else _LogProbabilities
        return cast(Tensor, function.apply(hidden, self.weight, self.bias, labels, self, torch.is_grad_enabled()))


class _CrossEntropy(torch.autograd.Function):
    """Takes each chunk's gradients while its logits exist, so they are neither kept nor computed twice."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, head: Head, differentiate: bool
    ) -> Tensor:
        work = _Pass(head, hidden, labels, ctx.needs_input_grad[:3] if differentiate else _NONE_NEEDED)
        for tokens in work.chunks:
            work.add_gradients(work.softmax(tokens), -1.0)
        ctx.gradients = work.gradients()
        return -work.scores.sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        # Giving up our reference lets autograd adopt the head's gradient instead of copying it.
        gradients, ctx.gradients = ctx.gradients, None
        if gradients is None:
            raise RuntimeError("This loss can be differentiated only once. Compute it again.")
        if not (scale.is_cpu and scale == 1):  # On a GPU, reading the scale would mean waiting for it.
            gradients = [None if grad is None else grad.mul_(scale) for grad in gradients]
        return *gradients, None, None, None


class _LogProbabilities(torch.autograd.Function):
    """Each token's gradient is unknown until the backward pass, which computes all chunks but the last again."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, head: Head, differentiate: bool
    ) -> Tensor:
        ctx.save_for_backward(hidden, labels)
        ctx.head, ctx.kept, work = head, [], _Pass(head, hidden, labels, _NONE_NEEDED)
        for tokens in work.chunks:
            ctx.kept.clear()  # Or two chunks would be alive at once.
            ctx.kept.append(work.softmax(tokens))
        if not differentiate:
            ctx.kept.clear()
        return work.scores

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, labels = ctx.saved_tensors
        work = _Pass(ctx.head, hidden, labels, ctx.needs_input_grad[:3])
        for tokens in reversed(work.chunks):
            work.add_gradients(ctx.kept.pop() if ctx.kept else work.softmax(tokens), upstream[tokens, None])
        return *work.gradients(), None, None, None


class _Softmax(NamedTuple):
    """One chunk's, before the division by `total`. `here` says whether this worker's slice has the label."""

    tokens: slice
    exponentials: Tensor
    total: Tensor
    slope: Tensor | float
    label: Tensor
    here: Tensor


class _Pass:
    """One pass over the tokens. `needed` says which of the hidden states, the weight and the bias get gradients.

    Attributes:
        scores: The labels' log-probabilities, for the chunks that `softmax` has been given.
    """

    def __init__(self, head: Head, hidden: Tensor, labels: Tensor, needed: Sequence[bool]) -> None:
        self._head, self._labels, self._needed = head, labels, needed
        self._hidden, self._weight = hidden.to(head.dtype), head.weight.to(head.dtype)
        self._bias = None if head.bias is None else head.bias.to(head.dtype)
        self._hidden_grad = torch.empty_like(hidden) if needed[0] else None
        self._weight_grad: Tensor | None = None
        self._bias_grad = torch.zeros_like(head.bias) if needed[2] and head.bias is not None else None
        self.chunks = _chunks(len(labels), len(head.weight) if head.slice is None else head.slice.width, hidden.device)
        self.scores = hidden.new_empty(len(labels), dtype=torch.float32)

    def softmax(self, tokens: slice) -> _Softmax:
        transform, part, rows = self._head.transform, self._head.slice, len(self._weight)
        label = self._labels[tokens, None] - (0 if part is None else part.first)
        here, label = (label >= 0) & (label < rows), label.clamp(0, rows - 1)
        logits = transform.apply_(nn.functional.linear(self._hidden[tokens], self._weight, self._bias).float())
        slope = transform.slope(logits)
        peak = logits.amax(1, keepdim=True)
        if part is not None:
            dist.all_reduce(peak, dist.ReduceOp.MAX, part.group)
        chosen = logits.sub_(peak).gather(1, label).where(here, 0)
        total, chosen = sums = torch.stack([logits.exp_().sum(1, keepdim=True), chosen])
        if part is not None:
            dist.all_reduce(sums, group=part.group)
        self.scores[tokens] = (chosen - total.log())[:, 0]
        return _Softmax(tokens, logits, total, slope, label, here)

    def add_gradients(self, softmax: _Softmax, upstream: Tensor | float) -> None:
        """`upstream` is the gradient of the chunk's scores. This overwrites the softmax."""
        if not any(self._needed):
            return
        tokens, grad, total, slope, label, here = softmax
        grad.scatter_(1, label, grad.gather(1, label) - total * here)
        grad, states = grad.mul_(slope * (-upstream / total)).to(self._head.dtype), self._hidden[tokens]
        if self._hidden_grad is not None:
            self._hidden_grad[tokens] = grad @ self._weight
        if self._bias_grad is not None:
            self._bias_grad += grad.sum(0, dtype=torch.float32)
        if not self._needed[1]:
            return
        if self._weight_grad is None:
            self._weight_grad = (grad.T @ states).to(self._head.weight.dtype)
        elif self._weight_grad.dtype == grad.dtype:
            self._weight_grad.addmm_(grad.T, states)
        else:
            self._weight_grad.add_(grad.T @ states)

    def gradients(self) -> list[Tensor | None]:
        if self._needed[1] and not self.chunks:
            self._weight_grad = torch.zeros_like(self._head.weight)
        return [self._hidden_grad, self._weight_grad, self._bias_grad]


def _chunks(tokens: int, vocabulary: int, device: torch.device) -> list[slice]:
    """Chunks of nearly equal size."""
    limit = max(_MIN_CHUNK_TOKENS, _CHUNK_ELEMENTS.get(device.type, _CHUNK_ELEMENTS["cpu"]) // vocabulary)
    count = -(-tokens // limit)
    return [slice(i * tokens // count, (i + 1) * tokens // count) for i in range(count)]
