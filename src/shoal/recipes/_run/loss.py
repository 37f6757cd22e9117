"""What a recipe's loss takes and returns. The driver imports this too, so it does without torch."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor

Loss = Callable[..., tuple[Any, ...]]
"""`loss(logprobs, rows)`, as `Recipe` describes it."""


class Row(NamedTuple):
    """One sequence of tokens. A recipe that makes its own rows may use any object that has these two attributes.

    Attributes:
        input_ids: The tokens, as an array of int64.
        loss_mask: An array of bool, which is true at each target token. The first token is never a target.
    """

    input_ids: "np.ndarray"
    loss_mask: "np.ndarray"


def cross_entropy(logprobs: "Sequence[Tensor]", rows: Sequence[Row]) -> "tuple[Any, int]":
    """The loss of `sft`: the negative log-probability of the target tokens, weighted by their number.

    As a recipe's whole loss, it is computed together with its gradient, which saves one product with the output head.
    """
    return -sum(row.sum() for row in logprobs), sum(map(len, logprobs))
