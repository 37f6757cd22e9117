"""Attention in blocks, against torch's on each row alone."""

from unittest import mock

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from shoal._lm._forward import RowLayout, cpu_attention
from shoal._lm.packing import PrefixGroup

GROUPS = st.builds(PrefixGroup, st.integers(0, 12), st.lists(st.integers(1, 12), min_size=1, max_size=5))


@settings(max_examples=100)
@given(
    groups=st.lists(GROUPS, min_size=1, max_size=3),
    block_tokens=st.integers(1, 20),
    heads=st.sampled_from([(1, 1), (4, 1), (6, 2)]),
    value_width=st.sampled_from([3, 4]),
    scale=st.sampled_from([None, 0.3]),
)
def test_any_pack_has_the_outputs_and_gradients_of_its_rows(groups, block_tokens, heads, value_width, scale):
    torch.manual_seed(0)
    tokens, layout = sum(prefix + sum(tails) for prefix, tails in groups), RowLayout(groups, torch.device("cpu"))
    shapes = (heads[0], 4), (heads[1], 4), (heads[1], value_width)
    states = [torch.randn(1, tokens, *shape, requires_grad=True).transpose(1, 2) for shape in shapes]
    options = {"is_causal": True, "enable_gqa": True, "scale": scale}
    rows = zip(*map(layout.split, states), strict=True)
    expected = layout.join([functional.scaled_dot_product_attention(*row, **options).transpose(1, 2) for row in rows])
    upstream = torch.randn_like(expected)

    with mock.patch.object(cpu_attention, "_BLOCK_TOKENS", block_tokens):
        blocks = cpu_attention.plan_blocks(groups)
    found = cpu_attention.attend_in_blocks(*states, blocks, scale)

    assert max(block.queries.stop - block.queries.start for block in blocks) <= block_tokens
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(one, states, upstream) for one in (found, expected)))
