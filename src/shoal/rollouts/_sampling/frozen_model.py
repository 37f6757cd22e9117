"""Scores episodes under a model that is not trained, such as the reference of a KL penalty."""

import contextlib

import torch
from torch import nn

from shoal._lm import Precision, TargetLoss, pack
from shoal.rollouts._episodes import Episode
from shoal.rollouts._rows import split_group, with_prompt
from shoal.train import get_device


class FrozenModel:
    """If the model has LoRA adapters, they are switched off while it scores. So it can be the model in training."""

    def __init__(self, model: nn.Module, dtype: Precision, temperature: float, micro_batch_tokens: int) -> None:
        self._model, self._budget = model, micro_batch_tokens
        self._loss = TargetLoss(model, dtype, temperature=temperature)

    @torch.no_grad()
    def logprobs(self, prompt: list[int], episodes: list[Episode]) -> list[list[float]]:
        """For each episode, the log-probabilities of the tokens in its loss mask."""
        found: dict[int, list[float]] = {}
        with getattr(self._model, "disable_adapter", contextlib.nullcontext)():
            for indices in split_group(prompt, episodes, self._budget):
                batch = pack([with_prompt(prompt, episodes[index]) for index in indices]).to(get_device())
                rows = self._loss.score(self._model, batch, summed=False).split(batch.counts)
                found |= {index: row.tolist() for index, row in zip(indices, rows, strict=True)}
        return [found[index] for index in range(len(episodes))]
