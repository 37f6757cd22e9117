"""Runs a model forward a token at a time, for rows that come and go. The rows of a prompt share its computation."""

import functools
import itertools
import logging
import weakref
from collections.abc import Sequence
from typing import Any, ClassVar, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from shoal._base import copy_to_device
from shoal._lm._forward import (
    UNSUPPORTED,
    AttentionCall,
    RowLayout,
    all_logits,
    evaluating,
    find_shortcuts,
    logits_under,
)
from shoal._lm.cuda_graphs import GraphedStep, GraphSwitch
from shoal._lm.packing import PackedRows, pack

logger = logging.getLogger(__name__)

# With graphs, the rows and the length are rounded up to at least these, so that few shapes occur.
_LEAST_ROWS, _LEAST_LENGTH = 16, 256
_GRAPHS_KEPT = 16

Prompt = tuple[Sequence[int], int]
"""Its tokens, and how many rows begin with them."""


class Decoder(Protocol):
    """A batch of unfinished rows. Logits are those of each row's next token."""

    packs: ClassVar[bool]
    """Whether it can start several prompts in one call."""

    def room(self) -> int:
        """How many more rows it takes now."""

    def grow(self, length: int) -> bool:
        """Make room for rows of this many tokens. False if that needs another kind of decoder."""

    def start(self, prompts: Sequence[Prompt]) -> Tensor:
        """Add rows after those that it has. Returns the logits of the new ones."""

    def keep(self, rows: Sequence[int]) -> None:
        """Go on with only these, in this order. It is cheapest if most stay in their places."""

    def advance(self, tokens: Sequence[int]) -> Tensor:
        """Add a token to each row."""


class Decoders:
    """Makes the fastest decoder that is right for a model, which it finds by trying each on a few fixed tokens."""

    def __init__(self, model: nn.Module) -> None:
        self._model, limit = model, find_shortcuts(model).pack_limit
        self._switch = GraphSwitch(next(model.parameters()).device)
        self._made = weakref.WeakSet[PreallocatedDecoder]()
        with evaluating(model):
            is_right = limit and _agrees(model, PreallocatedDecoder(model, 3, 8, 8, self._switch))
            self._preallocated_up_to = limit if is_right else 0
            self._cached = _agrees(model, FallbackDecoder(model, 3, cached=True))

    def make(self, rows: int, length: int, copies: int) -> Decoder:
        """One for up to `rows` at once, of up to `length` tokens each, and at most `copies` to a prompt."""
        for earlier in self._made:  # which a traceback may have kept alive
            earlier.drop_graphs()
        if length <= self._preallocated_up_to:
            self._made.add(
                made := PreallocatedDecoder(self._model, rows, length, self._preallocated_up_to, self._switch)
            )
            return made
        return FallbackDecoder(self._model, copies, cached=self._cached)


class PreallocatedDecoder:
    """Each layer's cache of keys and values has a slot for each row. The first slots are in use."""

    packs: ClassVar[bool] = True

    def __init__(self, model: nn.Module, rows: int, length: int, most_length: int, switch: GraphSwitch) -> None:
        self._model, self._rows, self._length, self._most_length = model, rows, length, most_length
        self._device = next(model.parameters()).device
        self._caches: list[list[Tensor]] = []  # each layer's keys and values, as (rows, heads, length, width)
        self._lengths: list[int] = []
        self._switch = switch
        self._graphs: dict[tuple[int, int], GraphedStep] = {}  # by rows and length

    def room(self) -> int:
        return self._rows - len(self._lengths)

    def grow(self, length: int) -> bool:
        if self._length < length <= self._most_length:
            more = min(length + length // 4, self._most_length) - self._length  # so that it seldom grows again
            self.drop_graphs()  # They would go on using the old caches.
            for pair in self._caches:
                pair[:] = (nn.functional.pad(cache, (0, 0, 0, more)) for cache in pair)
            self._length += more
        return length <= self._length

    def start(self, prompts: Sequence[Prompt]) -> Tensor:
        batch = _ending_at_last_tokens([tokens for tokens, _ in prompts]).to(self._device)
        slots = []
        for tokens, copies in prompts:
            slots.append(slice(len(self._lengths), len(self._lengths) + copies))
            self._lengths += [len(tokens)] * copies
        layout, layers = RowLayout(batch.prefix_groups, self._device), itertools.count()

        def prefill(call: AttentionCall) -> Tensor:
            """Each prompt's keys and values go into the slots of all its rows."""
            layer, (_, key, value) = next(layers), call.states
            if layer == len(self._caches):
                sizes = [(self._rows, one.shape[1], self._length, one.shape[3]) for one in (key, value)]
                # Zeros, since a masked NaN still spoils a sum. Under autocast, only the values are sure to be narrow.
                self._caches.append([value.new_zeros(size) for size in sizes])
            for cache, packed in zip(self._caches[layer], (key, value), strict=True):
                for rows, prompt in zip(slots, layout.split(packed), strict=True):
                    cache[rows, :, : prompt.shape[2]] = prompt
            return layout.attend(call)

        head: Any = self._model.get_output_embeddings()  # type: ignore[operator]
        with head.register_forward_pre_hook(lambda _, inputs: inputs[0][:, batch.predictors]):
            logits = logits_under(self._model, batch.input_ids, batch.position_ids, prefill)
        return logits[self._tensor([index for index, (_, copies) in enumerate(prompts) for _ in range(copies)])]

    def keep(self, rows: Sequence[int]) -> None:
        self._lengths = [self._lengths[row] for row in rows]
        if moves := [(slot, row) for slot, row in enumerate(rows) if slot != row]:
            targets, sources = self._tensor(moves).T
            used = max(self._lengths[slot] for slot, _ in moves)
            for cache in (cache for pair in self._caches for cache in pair):
                cache[targets, :, :used] = cache[sources, :, :used]

    def advance(self, tokens: Sequence[int]) -> Tensor:
        count, longest = len(tokens), max(self._lengths) + 1
        rows = min(_rounded_up(count, _LEAST_ROWS), self._rows) if self._switch.is_on else count
        length = min(_rounded_up(longest, _LEAST_LENGTH), self._length) if self._switch.is_on else longest
        padding = [0] * (rows - count)  # These rows write into free slots, and `start` writes over that.
        inputs = self._tensor([[*tokens, *padding], [*self._lengths, *padding]])
        self._lengths = [one + 1 for one in self._lengths]
        # Inference mode makes each small operation cheaper, but autocast would then narrow the weights every time.
        with torch.no_grad() if torch.is_autocast_enabled(self._device.type) else torch.inference_mode():
            if not self._switch.is_on:
                self.drop_graphs()
                return self._step(length, inputs)
            if (rows, length) not in self._graphs:
                if len(self._graphs) == _GRAPHS_KEPT:
                    self.drop_graphs()
                self._graphs[rows, length] = GraphedStep(self._switch)
            return self._graphs[rows, length].run(functools.partial(self._step, length), inputs)[:count]

    def drop_graphs(self) -> None:
        """Graphs must go together, since torch frees the cuBLAS workspace that they share with the first to go."""
        self._graphs.clear()

    def _step(self, longest: int, inputs: Tensor) -> Tensor:
        """The logits after a token at a position in each slot. Only the device looks at those, so it can be a graph."""
        ids, positions = inputs
        layers, slots = iter(self._caches), torch.arange(len(ids), device=self._device)
        masks: dict[object, Tensor] = {}

        def attend(call: AttentionCall) -> Tensor:
            """To the model the new tokens are a sequence, and to attention a batch."""
            kernel, module, states, mask, options = call
            query, *news = (one[0].transpose(0, 1) for one in states)
            caches = next(layers)
            for cache, new in zip(caches, news, strict=True):
                cache[slots, :, positions] = new.to(cache.dtype)
            if mask not in masks:
                zero, keys = slots[0], torch.arange(longest, device=query.device)
                seen = mask.rule(zero, zero, positions[:, None], keys)[:, None, None]
                masks[mask] = torch.where(seen, 0.0, -torch.inf).to(caches[0].dtype)  # or each layer would convert it
            key, value = (cache[: len(query), :, :longest] for cache in caches)
            return kernel(module, query[:, :, None], key, value, masks[mask], **options)[0].transpose(0, 1)

        return logits_under(self._model, ids, positions, attend)

    def _tensor(self, values: Sequence[Any]) -> Tensor:
        return copy_to_device(torch.tensor(values), self._device)


class FallbackDecoder:
    """For models that mix tokens in ways of their own: one prompt at a time, with transformers' cache or none."""

    packs: ClassVar[bool] = False

    def __init__(self, model: nn.Module, copies: int, *, cached: bool) -> None:
        self._model, self._copies, self._cached = model, copies, cached
        self._tokens = torch.empty(0, 0, dtype=torch.int64, device=next(model.parameters()).device)
        self._cache: dict[str, Any] = {}

    def room(self) -> int:
        return 0 if len(self._tokens) else self._copies

    def grow(self, length: int) -> bool:
        return True

    def start(self, prompts: Sequence[Prompt]) -> Tensor:
        ((tokens, copies),) = prompts
        self._tokens, self._cache = self._tokens.new_tensor([list(tokens)]), {}
        logits = self._logits()
        self.keep([0] * copies)
        return logits.expand(copies, -1)

    def keep(self, rows: Sequence[int]) -> None:
        if list(rows) != list(range(len(self._tokens))):
            chosen = self._tokens.new_tensor(list(rows))
            self._tokens = self._tokens[chosen]
            for cache in self._cache.values():
                cache.reorder_cache(chosen)

    def advance(self, tokens: Sequence[int]) -> Tensor:
        self._tokens = torch.cat([self._tokens, self._tokens.new_tensor(list(tokens))[:, None]], 1)
        return self._logits()

    def _logits(self) -> Tensor:
        unseen = self._tokens[:, -1:] if self._cache else self._tokens
        output = self._model(input_ids=unseen, use_cache=self._cached, return_dict=True, **self._cache)
        if self._cached:
            self._cache = {"cache": output["cache"]} if "cache" in output else {}
        logits: Tensor = output.logits[:, -1]
        return logits


def _rounded_up(size: int, least: int) -> int:
    """To a multiple of `least` that is a power of two or halfway between two, so that few sizes occur."""
    unit = max(least, 1 << max(size.bit_length() - 2, 0))
    return -(-size // unit) * unit


def _ending_at_last_tokens(rows: Sequence[Sequence[int]]) -> PackedRows:
    """A pack whose predictors are each row's last token."""
    return pack([(np.array([*row, 0]), np.arange(len(row) + 1) == len(row)) for row in rows])


def _agrees(model: Any, decoder: Decoder) -> bool:
    """Whether a row that has shared a prompt, moved and grown has the logits that it has alone."""
    weight = model.get_input_embeddings().weight
    *prompt, first, second, other = (len(weight) // 4 + np.arange(7)).tolist()
    # It can be drawn like any other, and some models number their positions around it.
    if (pad := getattr(model.config.get_text_config(), "pad_token_id", None)) is not None and 0 <= pad < len(weight):
        prompt[1] = pad
    try:
        decoder.start([(prompt, 3)])
        decoder.advance([other, other, first])
        decoder.keep([2, 1])
        found = decoder.advance([second, other])[0].float()
        expected = all_logits(model, _ending_at_last_tokens([[*prompt, first, second]]).to(weight.device))[-1].float()
        if not (error := (found - expected).norm() / expected.norm()) < (1e-4 if weight.element_size() == 4 else 5e-2):
            raise ValueError(f"it changes the logits by {error:.1e}")
    except UNSUPPORTED as problem:
        logger.info("%s cannot be decoded with %s: %s", type(model).__name__, type(decoder).__name__, problem)
        return False
    return True
