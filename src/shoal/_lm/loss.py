"""Cross-entropy over the target tokens of a pack."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from shoal._base import cause_of
from shoal._lm._forward import (
    Head,
    all_logits,
    compile_parts,
    evaluating,
    find_shortcuts,
    head_inputs,
    recompute_elementwise,
)
from shoal._lm._model import Precision, plain_head, unwrap
from shoal._lm.expert_balancing import BalancedLoss, Balancing
from shoal._lm.packing import PackedRows, pack, unpack
from shoal._lm.source import balancing_coefficient, context_of
from shoal.errors import ConfigError

LossFn = Callable[[nn.Module, Any], tuple[Any, ...]]

_WARM_UP_TOKENS = 200  # The compiler tunes its kernels for the first sizes that it sees.


class TargetLoss:
    """The loss that the model would give each row alone, summed over the rows' targets.

    Where the model allows it, the rows run as one sequence, and logits are made in chunks and only for
    targets. Otherwise rows run one at a time, or the model makes its own logits: see `shortcuts`. Under
    dropout, the rows of a pack share their prefix's mask.

    Attributes:
        balancing: If the config asks for a balancing loss, what computes it. `balanced` adds it to a loss.
    """

    def __init__(
        self, model: nn.Module, dtype: Precision = "float32", *, temperature: float = 1.0, recompute: bool = True
    ) -> None:
        self._temperature, self._dtype = temperature, getattr(torch, dtype)
        self.shortcuts = find_shortcuts(unwrap(model))
        self.balancing: Balancing | None = None
        if balancing_coefficient(unwrap(model).config):
            with evaluating(model):
                self.balancing = Balancing(unwrap(model))
        # A checkpointed layer gives up each saved tensor only once, and leaves little to recompute anyway.
        checkpointed = any(getattr(module, "gradient_checkpointing", False) for module in model.modules())
        self._saving = recompute_elementwise if recompute and not checkpointed else nullcontext

    def __call__(self, model: nn.Module, batch: PackedRows) -> tuple[Tensor, int]:
        """Returns the summed loss and the number of targets."""
        return self.score(model, batch, summed=True), len(batch.labels)

    def collate(self, examples: Sequence[tuple[np.ndarray, np.ndarray]]) -> PackedRows:
        return pack(examples, whole=self.balancing is not None)

    def balanced(self, loss_fn: LossFn) -> LossFn:
        """Add the balancing loss, if the model has one, to a loop's `loss_fn`, which must call `score` once."""
        return loss_fn if self.balancing is None else BalancedLoss(loss_fn, self.balancing)

    def compile(self, model: nn.Module) -> None:
        """Compile the model's parts now, so that no other worker waits for that in a step. Use `recompute=False`."""
        plain = unwrap(model)
        if not compile_parts(plain):
            raise ConfigError(f"--compile finds nothing to fuse in {type(plain).__name__}. Leave it out.")
        weight = plain.get_input_embeddings().weight
        length = min(_WARM_UP_TOKENS, context_of(plain.config) or _WARM_UP_TOKENS) - 2  # Some positions start at 2.
        row = len(weight) // 4 + np.arange(length) % 6, np.arange(length) == length - 1
        try:
            with torch.enable_grad(), torch.random.fork_rng(devices=[]):
                self(model, self.collate([row]).to(weight.device))[0].backward()
        except torch._dynamo.exc.TorchDynamoException as error:  # noqa: SLF001
            raise ConfigError(
                f"--compile failed on this worker. Leave it out, or check that every machine has a C++ compiler and "
                f"Python's headers. torch says: {cause_of(error)}"
            ) from error
        model.zero_grad()

    def sequences(self, batch: PackedRows) -> list[PackedRows]:
        """What the model is called on: the whole pack if it can take that, and otherwise each row."""
        return [batch] if len(batch.input_ids) <= self.shortcuts.pack_limit else list(unpack(batch))

    def score(self, model: nn.Module, batch: PackedRows, *, summed: bool) -> Tensor:
        """The summed loss, or else each target's log-probability."""
        if self.balancing is not None:
            self.balancing.reset()
        if self.shortcuts.transform is None:
            losses = self._run(model, batch, lambda row: _own_cross_entropy(model, row, self._temperature))
            return losses.sum() if summed else -losses
        linear: Any = unwrap(model).get_output_embeddings()
        hidden = self._run(model, batch, lambda rows: head_inputs(model, linear, rows)[rows.predictors])
        head = Head(linear.weight, plain_head(linear).bias, self.shortcuts.transform.at(self._temperature), self._dtype)
        return head.score(hidden, batch.labels, summed=summed)

    def _run(self, model: nn.Module, batch: PackedRows, compute: Callable[[PackedRows], Tensor]) -> Tensor:
        parts, device = [], batch.input_ids.device.type
        with torch.autocast(device, torch.bfloat16, enabled=self._dtype == torch.bfloat16), self._saving():
            for rows in self.sequences(batch):
                with self.balancing.recording(model, rows) if self.balancing else nullcontext():
                    parts.append(compute(rows))
            return torch.cat(parts)


def _own_cross_entropy(model: nn.Module, row: PackedRows, temperature: float) -> Tensor:
    logits = all_logits(model, row)[row.predictors]
    return nn.functional.cross_entropy(logits.float() / temperature, row.labels, reduction="none")
