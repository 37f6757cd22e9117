"""The output head and its cross-entropy, a chunk of tokens at a time."""

from dataclasses import dataclass
from typing import Any

import torch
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

    def apply_(self, logits: Tensor) -> Tensor:
        if self.cap is not None:
            return logits.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return logits if self.scale == 1.0 else logits.mul_(self.scale)

    def slope(self, transformed: Tensor) -> Tensor | float:
        if self.cap is None:
            return self.scale
        return transformed.square().mul_(-self.scale / self.cap**2).add_(self.scale)


def head_cross_entropy(
    hidden: Tensor, labels: Tensor, head: nn.Linear, transform: LogitTransform, dtype: torch.dtype
) -> Tensor:
    """The summed cross-entropy of `transform(head(hidden))`, with matrix products in `dtype`."""
    loss: Tensor = _HeadCrossEntropy.apply(
        hidden, head.weight, head.bias, labels, transform, dtype, torch.is_grad_enabled()
    )
    return loss


class _HeadCrossEntropy(torch.autograd.Function):
    """Takes each chunk's gradients while its logits exist, so they are neither kept nor computed twice."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        transform: LogitTransform,
        dtype: torch.dtype,
        differentiate: bool,
    ) -> Tensor:
        ctx.gradients = hidden_grad, weight_grad, bias_grad = [
            torch.zeros_like(tensor) if differentiate and tensor is not None and needed else None
            for tensor, needed in zip((hidden, weight, bias), ctx.needs_input_grad, strict=False)
        ]
        hidden, weight = hidden.to(dtype), weight.to(dtype)
        bias = None if bias is None else bias.to(dtype)
        loss = hidden.new_zeros((), dtype=torch.float32)

        for chunk in _chunks(len(labels), len(weight), hidden.device):
            states, label = hidden[chunk], labels[chunk, None]
            logits = transform.apply_(nn.functional.linear(states, weight, bias).float())
            slope = transform.slope(logits)
            chosen = logits.sub_(logits.amax(1, keepdim=True)).gather(1, label)
            total = logits.exp_().sum(1, keepdim=True)
            loss += (total.log() - chosen).sum()
            if differentiate:
                grad = logits.scatter_(1, label, chosen.exp() - total).mul_(slope / total).to(dtype)
                if hidden_grad is not None:
                    hidden_grad[chunk] = grad @ weight
                if weight_grad is not None:
                    _add_product_(weight_grad, grad.T, states)
                if bias_grad is not None:
                    bias_grad += grad.sum(0, dtype=torch.float32)
                del grad
            del logits, slope  # Or two chunks would be alive at once.
        return loss

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        # Giving up our reference lets autograd adopt the head's gradient instead of copying it.
        gradients, ctx.gradients = ctx.gradients, None
        if gradients is None:
            raise RuntimeError("This loss can be differentiated only once. Compute it again.")
        return *(None if grad is None else grad.mul_(scale) for grad in gradients), None, None, None, None


def _chunks(tokens: int, vocabulary: int, device: torch.device) -> list[slice]:
    """Chunks of nearly equal size."""
    limit = max(_MIN_CHUNK_TOKENS, _CHUNK_ELEMENTS.get(device.type, _CHUNK_ELEMENTS["cpu"]) // vocabulary)
    count = -(-tokens // limit)
    return [slice(i * tokens // count, (i + 1) * tokens // count) for i in range(count)]


def _add_product_(total: Tensor, left: Tensor, right: Tensor) -> None:
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    else:
        total.add_(left @ right)
