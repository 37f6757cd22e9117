"""Runs a transformers model on a pack, with or without its head."""

from typing import Any

import torch
from torch import Tensor, nn

from shoal.engine._lm.attention import RowLayout
from shoal.engine._lm.packing import PackedRows


def all_logits(model: nn.Module, batch: PackedRows) -> Tensor:
    """Returns (tokens, vocabulary). A pack of several rows needs `enable_row_attention`."""
    inputs: dict[str, Any] = {"input_ids": batch.input_ids[None], "use_cache": False, "return_dict": True}
    if len(batch.lengths) > 1:
        inputs["position_ids"] = batch.position_ids[None]
        inputs["row_layout"] = RowLayout(batch.prefix, batch.lengths, batch.input_ids.device)
        # Without a mask, transformers looks for rows in the positions and rewrites the mask's rule to suit.
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"], dtype=torch.bool)
    logits: Tensor = model(**inputs).logits[0]
    return logits


def head_inputs(model: nn.Module, head: nn.Module, batch: PackedRows) -> Tensor:
    """Returns (tokens, width): what the head would be given. No logits are computed.

    Models differ in what lies between their last layer and their head, so the whole model is called, and
    the head is handed no tokens.
    """
    captured: list[Tensor] = []

    def intercept(_: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
        captured.append(args[0])
        return args[0][:, :0]

    with head.register_forward_pre_hook(intercept):
        all_logits(model, batch)
    (hidden,) = captured
    return hidden.squeeze(0)
