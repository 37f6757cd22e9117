"""Runs a transformers model on a pack, with or without its head."""

import torch
from torch import Tensor, nn

from shoal._lm._forward.packed_attention import Attend, RowLayout, has_row_attention
from shoal._lm.packing import PackedRows


def all_logits(model: nn.Module, batch: PackedRows) -> Tensor:
    """Returns (tokens, vocabulary). A pack of several rows needs `enable_row_attention`."""
    # Given no layout, transformers looks for rows in the positions, which waits for a GPU.
    if len(batch.counts) > 1 or (batch.input_ids.is_cuda and has_row_attention(model)):
        layout = RowLayout(batch.prefix_groups, batch.labels.device)
        return logits_under(model, batch.input_ids, batch.position_ids, layout.attend)
    logits: Tensor = model(input_ids=batch.input_ids[None], use_cache=False, return_dict=True).logits[0]
    return logits


def logits_under(model: nn.Module, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
    logits: Tensor = model(
        input_ids=tokens[None],
        position_ids=positions[None],
        # Without a mask, transformers looks for rows in the positions and rewrites the mask's rule to suit.
        attention_mask=torch.ones_like(tokens[None], dtype=torch.bool),
        row_layout=attend,
        use_cache=False,
        return_dict=True,
    ).logits[0]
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
