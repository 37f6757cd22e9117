"""A mixture of experts' balancing loss, with the value that transformers gives for a step's rows as one batch.

For E experts it is `E * sum(f * p)`, where `f` is the share of tokens that go to each expert and `p` is each expert's
mean probability. That is not a sum over micro-batches. But `f` has no gradient, so a first pass over the step counts
it, and the rest is then a sum over tokens. So the result depends neither on the workers nor on how the step is cut.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from shoal._base import copy_to_device
from shoal._lm.packing import PackedRows
from shoal._lm.source import balancing_coefficient
from shoal.errors import ConfigError


class Balancing:
    """In a step's first pass, add up the `counts` and call `set_step_totals`. In the second, add each `loss`."""

    def __init__(self, model: Any) -> None:
        """Checks the formula against the model's own, on a few tokens. Call it without gradients or dropout."""
        text = model.config.get_text_config()
        ids = text.vocab_size // 4 + torch.arange(6, device=model.get_input_embeddings().weight.device)
        output = model(input_ids=ids[None], use_cache=False, return_dict=True, output_router_logits=True)
        refusal = (
            f"The config.json of this {text.model_type} model asks for a balancing loss, with output_router_logits, "
            "but {}. To train without one, set output_router_logits to false there."
        )
        if not isinstance(own := output.get("aux_loss"), Tensor):
            raise ConfigError(refusal.format("transformers has none for it"))
        self._coefficient = balancing_coefficient(model.config)
        self._top_k = getattr(model, "num_experts_per_tok", None) or getattr(text, "num_experts_per_tok", 1)
        self.experts: int = output.router_logits[0].shape[-1]
        self._routed = [(logits, torch.ones_like(ids)) for logits in output.router_logits]
        """Each layer's router logits, and for each token the number of rows that share it."""
        try:
            self.set_step_totals(self.counts(), 1 / self._coefficient)
            agrees = torch.allclose(self.loss(), own.float(), rtol=1e-2)
        except RuntimeError:  # its logits are not one for each token and expert
            agrees = False
        if not agrees:
            raise ConfigError(refusal.format("Shoal cannot compute this family's"))

    def reset(self) -> None:
        """Call this before each micro-batch."""
        self._routed = []

    @contextlib.contextmanager
    def recording(self, model: nn.Module, rows: PackedRows) -> Iterator[None]:
        """A context for the forward pass over a pack, which keeps the routers' logits."""

        def ask(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            return args, kwargs | {"output_router_logits": True}

        def keep(_: nn.Module, __: Any, output: Any) -> None:
            runs = [run for prefix, tails in rows.prefix_groups for run in ((prefix, len(tails)), (sum(tails), 1))]
            copies = torch.cat([torch.full((length,), count) for length, count in runs])
            copies = copy_to_device(copies, rows.input_ids.device)
            self._routed += [(logits, copies) for logits in output.router_logits]

        with model.register_forward_pre_hook(ask, with_kwargs=True), model.register_forward_hook(keep):
            yield

    def counts(self) -> Tensor:
        """How often each expert was chosen, over the micro-batch's tokens and the layers. They are on its device."""
        total = torch.zeros(self.experts, dtype=torch.int64, device=self._routed[0][1].device)
        for probabilities, copies in self._probabilities():
            chosen = probabilities.topk(self._top_k).indices
            total.index_add_(0, chosen.flatten(), copies[:, None].expand_as(chosen).flatten())
        return total

    def set_step_totals(self, counts: Tensor, weight: float) -> None:
        """Takes the counts of the whole step, and the weight that its summed loss will be divided by."""
        routed = max(float(counts.sum()) / self._top_k, 1.0)
        self._slopes = (counts.double() * (weight * self._coefficient * self.experts / routed**2)).float()

    def loss(self) -> Tensor:
        """The micro-batch's part, to add to its summed loss."""
        totals = torch.stack([(one.float() * copies[:, None]).sum(0) for one, copies in self._probabilities()]).sum(0)
        self.reset()
        return (totals * copy_to_device(self._slopes, totals.device)).sum()

    def _probabilities(self) -> Iterator[tuple[Tensor, Tensor]]:
        return ((logits.reshape(len(copies), self.experts).softmax(1), copies) for logits, copies in self._routed)


class BalancedLoss:
    """Adds the balancing loss to a loop's loss function. Evaluation leaves it out."""

    def __init__(self, loss_fn: Callable[[nn.Module, Any], tuple[Any, ...]], balancing: Balancing) -> None:
        self._loss_fn, self._balancing = loss_fn, balancing

    def __call__(self, model: nn.Module, batch: Any) -> tuple[Any, ...]:
        loss, *rest = self._loss_fn(model, batch)
        return loss + self._balancing.loss() if torch.is_grad_enabled() else loss, *rest

    def survey(self, measure_step: Callable[[Callable[[], Tensor], int], Tensor]) -> None:
        """The loop calls this before each step, as it does for any `StepwideLoss`."""
        table = measure_step(self._balancing.counts, self._balancing.experts)
        self._balancing.set_step_totals(table[:, 2:].sum(0), sum(table[:, 1].tolist()))
