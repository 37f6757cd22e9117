"""The output head and the log-probabilities of labels, a chunk of tokens at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

# Logits held at once. A GPU needs larger chunks to stay busy.
_CHUNK_ELEMENTS = {"cpu": 1 << 24, "cuda": 1 << 27}
# Each chunk reads the whole head and its gradient, which fewer tokens than this do not repay.
_MIN_CHUNK_TOKENS = 128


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
        inputs = hidden, self.weight, self.bias, labels, self
        if summed:
            return cast(Tensor, _CrossEntropy.apply(*inputs, torch.is_grad_enabled()))
        return cast(Tensor, _LogProbabilities.apply(*inputs))


class _CrossEntropy(torch.autograd.Function):
    """Takes each chunk's gradients while its logits exist, so they are neither kept nor computed twice."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, head: Head, differentiate: bool
    ) -> Tensor:
        needed = ctx.needs_input_grad if differentiate else ()
        scores, ctx.gradients = _score_in_chunks(head, hidden, labels, needed, -1.0)
        return -scores.sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        # Giving up our reference lets autograd adopt the head's gradient instead of copying it.
        gradients, ctx.gradients = ctx.gradients, None
        if gradients is None:
            raise RuntimeError("This loss can be differentiated only once. Compute it again.")
        return *(None if grad is None else grad.mul_(scale) for grad in gradients), None, None, None


class _LogProbabilities(torch.autograd.Function):
    """Each token's gradient is unknown until the backward pass, which therefore computes the logits again."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, head: Head) -> Tensor:
        ctx.save_for_backward(hidden, labels)
        ctx.head = head
        return _score_in_chunks(head, hidden, labels, (), 0.0)[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, labels = ctx.saved_tensors
        return *_score_in_chunks(ctx.head, hidden, labels, ctx.needs_input_grad, upstream[:, None])[1], None, None


def _score_in_chunks(
    head: Head, hidden: Tensor, labels: Tensor, needed: Sequence[bool], upstream: Tensor | float
) -> tuple[Tensor, list[Tensor | None]]:
    """The labels' log-probabilities and, given the gradient of those, that of the hidden states, weight and bias."""
    gradients = hidden_grad, weight_grad, bias_grad = [
        torch.zeros_like(tensor) if tensor is not None and any(needed[index : index + 1]) else None
        for index, tensor in enumerate((hidden, head.weight, head.bias))
    ]
    dtype, part = head.dtype, head.slice
    hidden, weight = hidden.to(dtype), head.weight.to(dtype)
    bias = None if head.bias is None else head.bias.to(dtype)
    scores = hidden.new_empty(len(labels), dtype=torch.float32)

    for chunk in _chunks(len(labels), len(weight) if part is None else part.width, hidden.device):
        states, label = hidden[chunk], labels[chunk, None] - (0 if part is None else part.first)
        here, label = (label >= 0) & (label < len(weight)), label.clamp(0, len(weight) - 1)
        logits = head.transform.apply_(nn.functional.linear(states, weight, bias).float())
        slope = head.transform.slope(logits)
        peak = logits.amax(1, keepdim=True)
        if part is not None:
            dist.all_reduce(peak, dist.ReduceOp.MAX, part.group)
        chosen = logits.sub_(peak).gather(1, label).where(here, 0)
        total, chosen = sums = torch.stack([logits.exp_().sum(1, keepdim=True), chosen])
        if part is not None:
            dist.all_reduce(sums, group=part.group)
        scores[chunk] = (chosen - total.log())[:, 0]
        if any(needed):
            factor = -(upstream[chunk] if isinstance(upstream, Tensor) else upstream) / total
            logits.scatter_(1, label, logits.gather(1, label) - total * here)
            grad = logits.mul_(slope * factor).to(dtype)
            if hidden_grad is not None:
                hidden_grad[chunk] = grad @ weight
            if weight_grad is not None and weight_grad.dtype == dtype:
                weight_grad.addmm_(grad.T, states)
            elif weight_grad is not None:
                weight_grad.add_(grad.T @ states)
            if bias_grad is not None:
                bias_grad += grad.sum(0, dtype=torch.float32)
            del grad
        del logits, slope  # Or two chunks would be alive at once.
    return scores, gradients


def _chunks(tokens: int, vocabulary: int, device: torch.device) -> list[slice]:
    """Chunks of nearly equal size."""
    limit = max(_MIN_CHUNK_TOKENS, _CHUNK_ELEMENTS.get(device.type, _CHUNK_ELEMENTS["cpu"]) // vocabulary)
    count = -(-tokens // limit)
    return [slice(i * tokens // count, (i + 1) * tokens // count) for i in range(count)]
