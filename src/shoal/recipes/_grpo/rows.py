"""From scored groups to the rows that are trained, in pieces that each compute their prompt once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shoal._lm import PackedRows, pack
from shoal._step import split_by_tokens
from shoal.recipes._grpo.groups import Completion, Group


@dataclass(frozen=True)
class Row:
    """
    Attributes:
        key: Its group's place in the batch, and its own in the group.
        weight: Its tokens, and its share of those whose loss is known to be 0 and that are not computed.
    """

    key: tuple[int, int]
    prompt: list[int]
    completion: Completion
    advantage: float
    weight: float
    proximal: list[float] | None


class Pieces(list[list[Row]]):
    """A step's batch, as the loop takes it."""

    @property
    def lengths(self) -> list[int]:
        return [len(piece[0].prompt) + sum(len(row.completion.tokens) for row in piece) for piece in self]


def to_train(
    groups: Sequence[Group], advantages: Sequence[Sequence[float | None]], budget: int, *, penalised: bool
) -> Pieces:
    """Samples with no advantage are left out. So are those with one of 0, unless a KL penalty gives them a loss."""
    lengths = [[len(one.tokens) for one in group.samples.completions] for group in groups]
    scored = [[n for n, advantage in enumerate(group) if advantage is not None] for group in advantages]
    trained = [[n for n in numbers if penalised or advantages[place][n]] for place, numbers in enumerate(scored)]
    total, computed = (sum(lengths[g][n] for g, some in enumerate(rows) for n in some) for rows in (scored, trained))

    def row(place: int, number: int) -> Row:
        group, weight = groups[place], lengths[place][number] * total / computed
        completion, advantage = group.samples.completions[number], advantages[place][number] or 0.0
        return Row((place, number), group.request.prompt, completion, advantage, weight, group.proximal.get(number))

    return Pieces(
        [row(place, numbers[index]) for index in piece]
        for place, numbers in enumerate(trained)
        for piece in pieces(len(groups[place].request.prompt), [lengths[place][n] for n in numbers], budget)
    )


def pieces(prompt: int, completions: Sequence[int], budget: int) -> list[list[int]]:
    """Each piece repeats the prompt, so a long one may take them over the budget, by at most a half."""
    return split_by_tokens(completions, max(budget - prompt, budget // 2, 1))


def example(prompt: Sequence[int], completion: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    ids = np.array([*prompt, *completion], np.int64)
    return ids, np.arange(len(ids)) >= len(prompt)


def as_pack(chosen: list[list[Row]], *, whole: bool = False) -> tuple[PackedRows, list[Row]]:
    rows = [row for piece in chosen for row in piece]
    return pack([example(row.prompt, row.completion.tokens) for row in rows], whole=whole), rows


def as_columns(chosen: list[list[Row]]) -> dict[str, Any]:
    rows = [row for piece in chosen for row in piece]
    ids, masks = zip(*(example(row.prompt, row.completion.tokens) for row in rows), strict=True)
    return {"input_ids": ids, "loss_mask": masks, "row": rows}
