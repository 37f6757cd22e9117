"""The built-in sampler, which runs a transformers model in the calling process."""

import collections
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from shoal._lm import Decoder, Decoders, Precision, named_parameters, streaming_weights, unwrap
from shoal.rollouts._episodes import Episode, Request, Weights


@dataclass
class _Row:
    index: int
    request: Request
    episode: Episode
    stream: np.random.RandomState


class ModelSampler:
    """Draws from the plain tempered distribution, whatever the model's own generation defaults say.

    Args:
        rows: How many episodes it works on at once. When a group's worth have ended, another group starts.
        prompt_tokens: How many tokens of prompts it computes at once.
    """

    def __init__(
        self, model: nn.Module, dtype: Precision, stop_ids: Collection[int], rows: int, prompt_tokens: int
    ) -> None:
        self._model = unwrap(model)
        self._dtype, self._stop_ids, self._rows, self._prompt_tokens = dtype, frozenset(stop_ids), rows, prompt_tokens
        self._device = next(model.parameters()).device
        self._decoders = Decoders(self._model)

    @torch.no_grad()
    def load(self, weights: Weights) -> None:
        parameters = named_parameters(self._model)
        for chunk in weights:
            for name, values in chunk.items():
                if values.data_ptr() != parameters[name].data_ptr():  # It may be sampling with the model in training.
                    parameters[name].copy_(values.view(parameters[name].shape))

    @torch.no_grad()
    def sample(
        self, requests: Sequence[Request], deliver: Callable[[int, list[Episode]], None], check: Callable[[], None]
    ) -> None:
        copies = max(request.count for request in requests)
        decoder = self._decoders.make(
            rows=min(max(self._rows, copies), sum(request.count for request in requests)),
            length=max(len(request.prompt) + request.max_new_tokens for request in requests),
            copies=copies,
        )
        episodes = [[Episode() for _ in range(request.count)] for request in requests]
        unfinished = [request.count for request in requests]
        waiting, rows = collections.deque(enumerate(requests)), list[_Row]()
        # Within one block, autocast converts each weight only once.
        autocast = torch.autocast(self._device.type, torch.bfloat16, enabled=self._dtype == "bfloat16")
        with autocast, streaming_weights(self._model):
            while rows or waiting:
                check()
                logits = [decoder.advance([row.episode.tokens[-1] for row in rows])] if rows else []
                while admitted := self._admit(waiting, decoder):
                    check()
                    logits.append(decoder.start([(request.prompt, request.count) for _, request in admitted]))
                    rows += [
                        _Row(index, request, episode, np.random.RandomState([*request.seed, number]))
                        for index, request in admitted
                        for number, episode in enumerate(episodes[index])
                    ]
                _extend(rows, torch.cat(logits) if len(logits) > 1 else logits[0])
                ended = [self._has_ended(row) for row in rows]
                for row in (row for row, has_ended in zip(rows, ended, strict=True) if has_ended):
                    unfinished[row.index] -= 1
                    if not unfinished[row.index]:
                        deliver(row.index, episodes[row.index])
                decoder.keep(kept := _compacted(ended))
                rows = [rows[index] for index in kept]

    def _admit(self, waiting: collections.deque[tuple[int, Request]], decoder: Decoder) -> list[tuple[int, Request]]:
        admitted: list[tuple[int, Request]] = []
        room, tokens = decoder.room(), self._prompt_tokens if decoder.packs else 0
        while waiting and (request := waiting[0][1]).count <= room and (len(request.prompt) <= tokens or not admitted):
            admitted.append(waiting.popleft())
            room, tokens = room - request.count, tokens - len(request.prompt)
        return admitted

    def _has_ended(self, row: _Row) -> bool:
        episode = row.episode
        stopped = episode.tokens[-1] in self._stop_ids
        episode.truncated = not stopped and len(episode.tokens) == row.request.max_new_tokens
        return stopped or episode.truncated


def _extend(rows: list[_Row], logits: Tensor) -> None:
    """Draws the next token of each row."""
    temperatures = logits.new_tensor([[row.request.temperature] for row in rows], dtype=torch.float32)
    logprobs = (logits.float() / temperatures.where(temperatures > 0, 1)).log_softmax(1)
    probabilities = logprobs.exp()
    tokens = draw(probabilities, [row.stream for row in rows])
    if not all(row.request.temperature for row in rows):
        tokens = tokens.where(temperatures > 0, logprobs.argmax(1, keepdim=True))
    figures = torch.cat([logprobs.gather(1, tokens), probabilities.mul_(logprobs).nansum(1, keepdim=True)], 1)
    for row, (token,), (logprob, negentropy) in zip(rows, tokens.tolist(), figures.tolist(), strict=True):
        row.episode.tokens.append(token)
        row.episode.loss_mask.append(True)
        row.episode.logprobs.append(logprob)
        row.episode.entropy -= negentropy


def draw(probabilities: Tensor, streams: Sequence[np.random.RandomState]) -> Tensor:
    """A token for each row, as (rows, 1). It draws a block of the vocabulary, and then a token in that block.

    Each draw takes the largest ratio of a probability to an exponential variate, as in the Gumbel-max trick. Unlike
    with a cumulative sum, rounding matters only in a near tie, so the token hardly depends on the batch. Two rounds
    need far fewer variates than one.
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


def _compacted(ended: list[bool]) -> list[int]:
    """The rows that go on, with the last ones moved into the places of those that have ended."""
    count = ended.count(False)
    movers = (index for index in range(count, len(ended)) if not ended[index])
    return [next(movers) if ended[index] else index for index in range(count)]
