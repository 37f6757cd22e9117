"""The built-in sampler, which runs a transformers model in the calling process."""

import collections
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from shoal._base import HostCopy, copy_to_device
from shoal._lm import Decoder, Decoders, Precision, named_parameters, streaming_weights, unwrap
from shoal.rollouts._sampler import Completion, Request, Requests, Sampler, Weights

_WAIT_S = 0.1
_FIRST_CANDIDATES = 256


@dataclass
class _Row:
    request: Request
    number: int
    completion: Completion
    stream: np.random.RandomState

    @property
    def has_ended(self) -> bool:
        tokens = self.completion.tokens
        return len(tokens) == self.request.max_new_tokens or self.request.stop.is_met(tokens)


class ModelSampler(Sampler):
    """Draws as each request says, whatever the model's own generation defaults are.

    Args:
        rows: How many completions it works on at once. When a request's worth have ended, another request starts.
        prompt_tokens: How many tokens of prompts it computes at once.
    """

    def __init__(self, model: nn.Module, dtype: Precision, rows: int, prompt_tokens: int) -> None:
        self._model = unwrap(model)
        self._dtype, self._rows, self._prompt_tokens = dtype, rows, prompt_tokens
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
    def sample(self, requests: Requests) -> None:
        waiting, rows = collections.deque[Request](), list[_Row]()
        decoder: Decoder | None = None
        # Within one block, autocast converts each weight only once.
        autocast = torch.autocast(self._device.type, torch.bfloat16, enabled=self._dtype == "bfloat16")
        with autocast, streaming_weights(self._model):
            while requests.unfinished:
                waiting += requests.take(0 if rows or waiting else _WAIT_S)
                if not rows and not waiting:
                    continue
                if decoder is None or (not rows and not _fits(waiting[0], decoder, decoder.room())):
                    decoder = None  # which frees its cache
                    copies = max(len(request.seeds) for request in waiting)
                    most = min(max(self._rows, copies), requests.unfinished)
                    decoder = self._decoders.make(most, max(request.length for request in waiting), copies)
                logits = [decoder.advance([row.completion.tokens[-1] for row in rows])] if rows else []
                while admitted := self._admit(waiting, decoder):
                    requests.check()
                    logits.append(decoder.start([(request.prompt, len(request.seeds)) for request in admitted]))
                    rows += [
                        _Row(request, number, Completion(), np.random.RandomState(seed))
                        for request in admitted
                        for number, seed in enumerate(request.seeds)
                    ]
                _extend(rows, torch.cat(logits) if len(logits) > 1 else logits[0])
                ended = [row.has_ended for row in rows]
                for row in itertools.compress(rows, ended):
                    requests.deliver(row.request, row.number, row.completion)
                decoder.keep(kept := _compacted(ended))
                rows = [rows[index] for index in kept]

    def _admit(self, waiting: collections.deque[Request], decoder: Decoder) -> list[Request]:
        admitted: list[Request] = []
        room, tokens = decoder.room(), self._prompt_tokens if decoder.packs else 0
        while waiting and (len(waiting[0].prompt) <= tokens or not admitted) and _fits(waiting[0], decoder, room):
            admitted.append(request := waiting.popleft())
            room, tokens = room - len(request.seeds), tokens - len(request.prompt)
        return admitted


def _fits(request: Request, decoder: Decoder, room: int) -> bool:
    return len(request.seeds) <= room and decoder.grow(request.length)


def _extend(rows: list[_Row], logits: Tensor) -> None:
    """Draws the next token of each row."""
    settings = torch.tensor([[row.request.temperature, row.request.top_p] for row in rows], dtype=torch.float32)
    temperatures, top_p = copy_to_device(settings, logits.device).split(1, 1)
    logprobs = (logits.float() / temperatures.where(temperatures > 0, 1)).log_softmax(1)
    if any(row.request.top_p < 1 for row in rows):
        logprobs = keep_top_p(logprobs, top_p)
    probabilities = logprobs.exp()
    tokens = draw(probabilities, [row.stream for row in rows])
    if not all(row.request.temperature for row in rows):
        tokens = tokens.where(temperatures > 0, logprobs.argmax(1, keepdim=True))
    figures = torch.cat([logprobs.gather(1, tokens), probabilities.mul_(logprobs).nansum(1, keepdim=True)], 1)
    tokens, figures = HostCopy([tokens, figures]).wait()
    for row, (token,), (logprob, negentropy) in zip(rows, tokens.tolist(), figures.tolist(), strict=True):
        row.completion.tokens.append(token)
        row.completion.logprobs.append(logprob)
        row.completion.entropy -= negentropy


def keep_top_p(logprobs: Tensor, top_p: Tensor) -> Tensor:
    """Renormalises each row over its likeliest tokens: the fewest whose probabilities add up to its `top_p`."""
    count = _FIRST_CANDIDATES
    while True:  # Sorting the whole vocabulary would take as long as a small model's forward pass.
        likeliest = logprobs.topk(min(count, logprobs.shape[1])).values
        is_short = likeliest.exp().cumsum(1) < top_p
        if count >= logprobs.shape[1] or not is_short[:, -1].any():
            break
        count *= 8
    least = likeliest.gather(1, is_short[:, :-1].sum(1, keepdim=True))
    return logprobs.where(logprobs >= least, -torch.inf).log_softmax(1)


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
    first, second = copy_to_device(torch.from_numpy(variates).to(probabilities.dtype).clamp_min(1e-30), blocks.device)
    block = (blocks.sum(2) / first).argmax(1)
    within = (blocks[torch.arange(count, device=block.device), block] / second).argmax(1)
    tokens: Tensor = block * side + within
    return tokens[:, None]


def _compacted(ended: list[bool]) -> list[int]:
    """The rows that go on, with the last ones moved into the places of those that have ended."""
    count = ended.count(False)
    movers = (index for index in range(count, len(ended)) if not ended[index])
    return [next(movers) if ended[index] else index for index in range(count)]
