"""Turns scored groups into the rows that a loss gets."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from shoal._step import split_by_tokens
from shoal.rollouts._episodes import Episode, Group

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, eq=False)
class EpisodeRow:
    """An episode, as a loss gets it.

    Attributes:
        input_ids: The tokens of the prompt, and then those of the episode.
        loss_mask: For each of those, whether it is trained.
        episode: What the sampler knows of it, such as its own log-probabilities.
        advantage: What the recipe's `advantages` gave it.
        weight: The number of its trained tokens, and its share of those in episodes that are not computed because
            their advantage is 0. Over a step, the weights add up to the tokens of all the scored episodes.
        proximal: In a batch's later steps, the log-probabilities that the loss got in the first. Otherwise None.
        key: The position of its group in the batch, and its own in the group.
        metrics: A loss may put sums over the row's tokens here. Each is reported as a mean over the computed tokens.
            A tensor stands for the sum of its values, and is read only after the step, which saves a wait for a GPU.
    """

    input_ids: np.ndarray
    loss_mask: np.ndarray
    episode: Episode
    advantage: float
    weight: float
    proximal: list[float] | None
    key: tuple[int, int]
    metrics: "dict[str, float | Tensor]" = field(default_factory=dict)


class Examples(list[list[EpisodeRow]]):
    """A step's batch. The rows of an example have the same prompt, which is computed once for all of them."""

    @property
    def lengths(self) -> list[int]:
        return [len(first.input_ids) + sum(len(row.episode.tokens) for row in others) for first, *others in self]


def make_examples(
    groups: Sequence[Group], advantages: Sequence[Sequence[float | None]], budget: int, *, keep_zeros: bool
) -> Examples:
    """Episodes whose advantage is None are left out. So are those with 0, unless `keep_zeros`, as for a KL penalty."""
    targets = [[len(episode.logprobs) for episode in group.episodes] for group in groups]
    scored = [[n for n, advantage in enumerate(group) if advantage is not None] for group in advantages]
    trained = [[n for n in numbers if keep_zeros or advantages[g][n]] for g, numbers in enumerate(scored)]
    total, computed = (sum(targets[g][n] for g, some in enumerate(rows) for n in some) for rows in (scored, trained))

    def row(g: int, n: int) -> EpisodeRow:
        group, weight = groups[g], targets[g][n] * total / computed
        ids, mask = with_prompt(group.episodes[n])
        return EpisodeRow(ids, mask, group.episodes[n], advantages[g][n] or 0.0, weight, group.proximal.get(n), (g, n))

    return Examples(
        [row(g, numbers[index]) for index in part]
        for g, numbers in enumerate(trained)
        for part in split_group([groups[g].episodes[n] for n in numbers], budget)
    )


def split_group(episodes: Sequence[Episode], budget: int) -> list[list[int]]:
    """The episodes' indices, in parts that have one prompt, and with it about `budget` tokens.

    The episodes get at least half of the budget. Their prompts differ if an environment has added to them.
    """
    parts = []
    by_prompt = sorted(range(len(episodes)), key=lambda index: episodes[index].prompt)
    for prompt, run in itertools.groupby(by_prompt, lambda index: episodes[index].prompt):
        indices, room = list(run), max(budget - len(prompt), budget // 2, 1)
        cuts = split_by_tokens([len(episodes[index].tokens) for index in indices], room)
        parts += [[indices[place] for place in places] for places in cuts]
    return parts


def with_prompt(episode: Episode) -> tuple[np.ndarray, np.ndarray]:
    """The token ids and the loss mask of the whole sequence."""
    ids = np.array([*episode.prompt, *episode.tokens], np.int64)
    return ids, np.array([False] * len(episode.prompt) + episode.loss_mask)
