"""The sampler: what the recipe asks of one, and the one that runs a transformers model in its own process."""

import collections
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn

from shoal._lm import Decoder, Decoders, Precision, find_shortcuts, named_parameters, streaming_weights, unwrap
from shoal.recipes._grpo.groups import Completion, Request
from shoal.recipes._run import Weights

Deliver = Callable[[int, list[Completion]], None]
"""Takes a request's place, and its completions."""


class Sampler(Protocol):
    def load(self, weights: Weights) -> None:
        """Replace the trained weights. Their tensors may come flattened."""

    def sample(self, requests: Sequence[Request], deliver: Deliver, check: Callable[[], None]) -> None:
        """Deliver each request once it is complete. `check` is called often, and raises to end the work."""


@dataclass
class _Row:
    place: int
    request: Request
    completion: Completion
    stream: np.random.RandomState


class ModelSampler:
    """Draws from the plain tempered distribution, whatever the model's own generation defaults say.

    Args:
        rows: How many completions it works on at once. When a group's worth have ended, another takes their places.
        prompt_tokens: How many tokens of prompts it computes at once.
    """

    def __init__(
        self, model: nn.Module, dtype: Precision, stop_ids: Collection[int], rows: int, prompt_tokens: int
    ) -> None:
        self._model = unwrap(model)
        self._dtype, self._stop_ids, self._rows, self._prompt_tokens = dtype, frozenset(stop_ids), rows, prompt_tokens
        self._device = next(model.parameters()).device
        self._decoders = Decoders(self._model, find_shortcuts(self._model))

    @torch.no_grad()
    def load(self, weights: Weights) -> None:
        parameters = named_parameters(self._model)
        for chunk in weights:
            for name, values in chunk.items():
                parameters[name].copy_(values.view(parameters[name].shape))

    @torch.no_grad()
    def sample(self, requests: Sequence[Request], deliver: Deliver, check: Callable[[], None]) -> None:
        copies = max(request.count for request in requests)
        decoder = self._decoders.make(
            rows=min(max(self._rows, copies), sum(request.count for request in requests)),
            length=max(len(request.prompt) + request.max_new_tokens for request in requests),
            copies=copies,
        )
        completions = [[Completion() for _ in range(request.count)] for request in requests]
        unfinished = [request.count for request in requests]
        waiting, rows = collections.deque(enumerate(requests)), list[_Row]()
        # One block, so that autocast narrows each weight once.
        autocast = torch.autocast(self._device.type, torch.bfloat16, enabled=self._dtype == "bfloat16")
        with autocast, streaming_weights(self._model):
            while rows or waiting:
                check()
                logits = [decoder.advance([row.completion.tokens[-1] for row in rows])] if rows else []
                while admitted := self._admit(waiting, decoder):
                    check()
                    logits.append(decoder.start([(request.prompt, request.count) for _, request in admitted]))
                    rows += [
                        _Row(place, request, completion, np.random.RandomState([*request.seed, number]))
                        for place, request in admitted
                        for number, completion in enumerate(completions[place])
                    ]
                _extend(rows, torch.cat(logits) if len(logits) > 1 else logits[0])
                ended = [self._has_ended(row) for row in rows]
                for row in (row for row, has_ended in zip(rows, ended, strict=True) if has_ended):
                    unfinished[row.place] -= 1
                    if not unfinished[row.place]:
                        deliver(row.place, completions[row.place])
                decoder.keep(kept := _closing_gaps(ended))
                rows = [rows[index] for index in kept]

    def _admit(self, waiting: collections.deque[tuple[int, Request]], decoder: Decoder) -> list[tuple[int, Request]]:
        admitted: list[tuple[int, Request]] = []
        room, tokens = decoder.room(), self._prompt_tokens if decoder.packs else 0
        while waiting and (request := waiting[0][1]).count <= room and (len(request.prompt) <= tokens or not admitted):
            admitted.append(waiting.popleft())
            room, tokens = room - request.count, tokens - len(request.prompt)
        return admitted

    def _has_ended(self, row: _Row) -> bool:
        completion = row.completion
        stopped = completion.tokens[-1] in self._stop_ids
        completion.truncated = not stopped and len(completion.tokens) == row.request.max_new_tokens
        return stopped or completion.truncated


def _extend(rows: list[_Row], logits: Tensor) -> None:
    temperatures = logits.new_tensor([[row.request.temperature] for row in rows], dtype=torch.float32)
    logprobs = (logits.float() / temperatures.where(temperatures > 0, 1)).log_softmax(1)
    probabilities = logprobs.exp()
    tokens = draw(probabilities, [row.stream for row in rows])
    if not all(row.request.temperature for row in rows):
        tokens = tokens.where(temperatures > 0, logprobs.argmax(1, keepdim=True))
    figures = torch.cat([logprobs.gather(1, tokens), probabilities.mul_(logprobs).nansum(1, keepdim=True)], 1)
    for row, (token,), (logprob, negentropy) in zip(rows, tokens.tolist(), figures.tolist(), strict=True):
        row.completion.tokens.append(token)
        row.completion.logprobs.append(logprob)
        row.completion.entropy -= negentropy


def draw(probabilities: Tensor, streams: Sequence[np.random.RandomState]) -> Tensor:
    """A token for each row, as (rows, 1): a block of the vocabulary, and then a token in it, each by a race.

    The winner of a race has the largest probability over an exponential variate. Unlike with a cumulative sum, rounding
    changes it only in a near tie, so it hardly depends on the batch. Two rounds need few variates.
    """
    count, vocabulary = probabilities.shape
    side = math.isqrt(vocabulary - 1) + 1
    blocks = nn.functional.pad(probabilities, (0, side * side - vocabulary)).view(count, side, side)
    variates = np.stack([stream.standard_exponential((2, side)) for stream in streams], 1)
    first, second = torch.from_numpy(variates).to(probabilities).clamp_min(1e-30)
    block = (blocks.sum(2) / first).argmax(1)
    within = (blocks[torch.arange(count, device=block.device), block] / second).argmax(1)
    tokens: Tensor = block * side + within
    return tokens[:, None]


def _closing_gaps(ended: list[bool]) -> list[int]:
    """The rows that go on, with the last ones moved into the places of those that have ended."""
    count = ended.count(False)
    movers = (index for index in range(count, len(ended)) if not ended[index])
    return [next(movers) if ended[index] else index for index in range(count)]
