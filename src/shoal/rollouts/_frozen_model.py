"""Scores episodes under a model that is not trained: a teacher, or the model that the run began with."""

import contextlib

import torch
from torch import nn

from shoal._base import this_process
from shoal._lm import Precision, TargetLoss, pack
from shoal.rollouts._episodes import Episode
from shoal.rollouts._rows import split_group, with_prompt
from shoal.train import get_device


class FrozenModel:
    """Any LoRA adapters are off while it computes, so it can share the model in training."""

    def __init__(self, model: nn.Module, dtype: Precision, temperature: float, micro_batch_tokens: int) -> None:
        self._model, self._budget = model, micro_batch_tokens
        self._loss = TargetLoss(model, dtype, temperature=temperature)

    @torch.no_grad()
    def logprobs(self, episodes: list[Episode]) -> list[list[float]]:
        """For each episode, the log-probabilities of the tokens in its loss mask."""
        drawn = [index for index, episode in enumerate(episodes) if any(episode.loss_mask)]
        found: dict[int, list[float]] = {}
        with getattr(self._model, "disable_adapter", contextlib.nullcontext)():
            for part in split_group([episodes[index] for index in drawn], self._budget):
                batch = pack([with_prompt(episodes[drawn[place]]) for place in part]).to(get_device())
                rows = self._loss.score(self._model, batch, summed=False).split(batch.counts)
                found |= {drawn[place]: row.tolist() for place, row in zip(part, rows, strict=True)}
                this_process.mark_progress()
        return [found.get(index, []) for index in range(len(episodes))]
