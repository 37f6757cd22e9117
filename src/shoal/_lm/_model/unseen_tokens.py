"""Finds the tokens that a model cannot learn to write while its head is frozen.

A token's logit is the product of its row of the head with the hidden state. The most that any hidden state can put it
ahead of all others is in proportion to the distance from its row to the convex hull of theirs. That distance is near 0
for a token that pretraining never saw, whose row is like those of the reserved tokens, and for one that was added
later, whose row is a mean of others.
"""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from shoal._lm._model.architecture import empty_model
from shoal._lm._model.stored_tensors import StoredTensors
from shoal._lm.source import read_config

# As a share of a typical row's distance from the mean. In SmolLM2-135M, unseen tokens have 0.06 and words over 0.2.
_MARGIN = 0.1
_WIDTH = 128  # A random projection to this many dimensions keeps such distances well enough.
_ITERATIONS, _TOKENS_AT_ONCE, _ROWS_AT_ONCE = 50, 256, 8192


def unlearnable_tokens(folder: Path, tokens: Sequence[int]) -> tuple[int, ...]:
    """Those of `tokens` whose rows LoRA must train, for the model in that folder."""
    if (head := _read_head(folder)) is None:
        return ()
    rows = _normalized(head)
    wanted = torch.tensor(sorted({token for token in tokens if token < len(rows)}), dtype=torch.int64)
    return tuple(token for part in wanted.split(_TOKENS_AT_ONCE) for token in _without_margin(rows, part).tolist())


def _read_head(folder: Path) -> Tensor | None:
    """None if the files do not hold it as one tensor. Loading the model then says what is wrong, if anything is."""
    model, stored = empty_model(read_config(folder)), StoredTensors(folder)
    head = model.get_output_embeddings()
    if type(head) is not torch.nn.Linear:
        return None
    parameters = dict(model.named_parameters(remove_duplicate=False))
    names = {name: stored_name for stored_name, name in stored.renamed(model, parameters).items()}
    # The head comes after the embeddings that it may be tied to. If both are stored, its own values count.
    held = [stored[names[name]] for name, one in parameters.items() if one is head.weight and name in names]
    return held[-1] if held and held[-1].shape == head.weight.shape else None


def _normalized(head: Tensor) -> Tensor:
    """The rows in few dimensions, with a mean of 0 and a median length of 1."""
    width = head.shape[1]
    basis = torch.linalg.qr(torch.randn(width, min(width, _WIDTH), generator=torch.Generator().manual_seed(0)))[0]
    rows = torch.cat([part.float() @ basis for part in head.split(_ROWS_AT_ONCE)])
    rows -= rows.mean(0)
    return rows.div(rows.norm(dim=1).median().clamp_min(1e-30))


def _without_margin(rows: Tensor, tokens: Tensor) -> Tensor:
    """Gilbert's algorithm. A token drops out as soon as some direction puts it far enough ahead of the rest."""
    direction = rows[tokens]  # to each token's row, from the nearest point of the hull that is known so far
    for _ in range(_ITERATIONS):
        if not (direction.norm(dim=1) > _MARGIN).any():
            break
        scores = direction @ rows.T
        scores[torch.arange(len(tokens)), tokens] = -torch.inf
        to_rival = rows[tokens] - rows[scores.argmax(1)]
        behind = (to_rival * direction).sum(1) <= _MARGIN * direction.norm(dim=1)
        tokens, direction, step = tokens[behind], direction[behind], (to_rival - direction)[behind]
        fraction = -(direction * step).sum(1) / step.square().sum(1).clamp_min(1e-30)
        direction = direction + fraction.clamp(0, 1)[:, None] * step
    return tokens
