"""Finds which shortcuts are right for a model, by trying them on a few fixed tokens.

The probes draw no random numbers, and their tolerances are far from both rounding and real differences, so
every worker comes to the same answer.
"""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from shoal._base import evaluation_mode
from shoal._lm._forward.chunked_head import LogitTransform
from shoal._lm._forward.logits import all_logits, head_inputs
from shoal._lm._forward.packed_attention import disable_row_attention, enable_row_attention
from shoal._lm._model import plain_head, text_decoder
from shoal._lm.packing import PackedRows, pack
from shoal.errors import ConfigError

logger = logging.getLogger(__name__)

# What model code raises when it is called in a way that it does not provide for.
UNSUPPORTED = (AttributeError, LookupError, RuntimeError, TypeError, ValueError)
_TINY, _HUGE = 2.0**-20, 2.0**40


@dataclass(frozen=True)
class Shortcuts:
    """Whether logits may be made in chunks, and whether rows may be packed.

    Attributes:
        transform: What follows the head, or None if the model must compute its own logits.
        pack_limit: The most tokens that may be run as one sequence of several rows. 0 for a row at a time.
    """

    transform: LogitTransform | None = None
    pack_limit: int = 0


def find_shortcuts(model: Any) -> Shortcuts:
    """Probes a transformers model, and leaves row attention enabled if packs may use it."""
    head = model.get_output_embeddings()
    if type(plain_head(head)) is not nn.Linear:
        return Shortcuts()
    with evaluating(model):
        try:
            transform, hidden = _probe_head(model, head)
        except UNSUPPORTED as error:
            _check_runs_on_text(model, head)
            logger.info("%s computes its own logits: %s", type(model).__name__, error)
            return Shortcuts()
        # A convolution or a recurrence carries state along the sequence, and so from row to row.
        mixes_rows = any(isinstance(module, nn.Conv1d) for module in text_decoder(model).modules())
        if mixes_rows or not enable_row_attention(model):
            return Shortcuts(transform)
        try:
            _probe_packing(model, head, hidden)
        except UNSUPPORTED as error:
            logger.info("%s runs one row at a time: %s", type(model).__name__, error)
            disable_row_attention(model)
            return Shortcuts(transform)
    return Shortcuts(transform, _length_invariant_up_to(model.config.get_text_config()))


def _check_runs_on_text(model: Any, head: nn.Linear) -> None:
    if model.config.sub_configs:
        try:
            all_logits(model, _probe_rows(head, copies=1))
        except (AttributeError, TypeError, ValueError) as error:
            raise ConfigError(
                f"{type(model).__name__} does not run on text alone, which is all that Shoal trains. It says: {error}"
            ) from error


def _probe_head(model: nn.Module, head: nn.Linear) -> tuple[LogitTransform, Tensor]:
    """Replaces the head's output with known values, and fits a transform to the logits that come out."""
    row = _probe_rows(head, copies=1)
    ramp = torch.linspace(-60, 60, plain_head(head).out_features, dtype=torch.float32, device=head.weight.device)
    known = torch.stack([ramp, torch.full_like(ramp, _TINY), torch.full_like(ramp, _HUGE)])
    seen: list[Tensor] = []
    with (
        head.register_forward_hook(lambda *_: known[None].clone()),
        model.register_forward_hook(lambda _, __, output: seen.append(output.logits[0])),
    ):
        hidden = head_inputs(model, head, row)
    (logits,) = seen
    scale, ceiling = logits[1, 0].item() / _TINY, logits[2, 0].item()
    transform = LogitTransform(scale, cap=ceiling if ceiling < scale * _HUGE / 2 else None)
    if hidden.shape != (len(row.input_ids), plain_head(head).in_features):
        raise ValueError("its head does not take one vector for each token")
    if logits.shape != known.shape or not torch.allclose(logits, transform.apply_(known), 1e-5, 1e-5):
        raise ValueError("its logits are not a scaled or capped copy of its head's output")
    return transform, hidden


def _probe_packing(model: nn.Module, head: nn.Linear, alone: Tensor) -> None:
    """Checks that two copies of a row, packed behind a shared prefix, each come out as the row does alone."""
    twins = _probe_rows(head, copies=2)
    expected = torch.cat([alone, alone[twins.prefix_groups[0].prefix :]]).float()
    difference = head_inputs(model, head, twins).float() - expected
    error = (difference.norm(dim=1) / expected.norm(dim=1)).max().item()
    if not error < (1e-4 if head.weight.dtype == torch.float32 else 5e-2):
        raise ValueError(f"packing changes its hidden states by {error:.1e}")


def _probe_rows(head: nn.Linear, copies: int) -> PackedRows:
    # Special tokens lie at either end of a vocabulary.
    ids = plain_head(head).out_features // 4 + np.arange(6)
    return pack([(ids, np.arange(6) > 3)] * copies).to(head.weight.device)


def _length_invariant_up_to(config: Any) -> int:
    """Some models change with the length of the sequence, past a threshold that no small probe reaches."""
    limits = [sys.maxsize]
    rope = getattr(config, "rope_parameters", None) or {}
    for parameters in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
        kind = parameters.get("rope_type", "")
        if kind == "longrope":
            limits.append(parameters["original_max_position_embeddings"])
        elif "dynamic" in kind:
            limits.append(config.max_position_embeddings)
    if getattr(config, "attn_temperature_tuning", False):
        limits.append(config.floor_scale - 1)
    return min(limits)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    # Layer drop draws a number even in evaluation.
    with evaluation_mode(model), torch.no_grad(), torch.random.fork_rng(devices=[]):
        yield
