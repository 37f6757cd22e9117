"""The offers and parts of a round: holding them for other peers to read, copying theirs, and averaging a part."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from shoal.swarm._diloco import outer_optimizer as outer
from shoal.swarm._diloco.links import PEER_ERRORS, Links, LogEvent, peer_label
from shoal.swarm._diloco.outer_optimizer import Floats, Packed
from shoal.swarm._diloco.rounds import Source, Split, Status

TOO_SLOW = "it is silent, or the link is too slow for --swarm-timeout"
_RETRY_S = 0.25


@dataclass(frozen=True)
class _Remainder:
    """What rounding took off a part of the mean. It goes into the next mean, if this peer averages the same `part`."""

    part: slice
    values: Floats


class Exchange:
    """
    Attributes:
        held: The offers and parts that this peer's status lists, by name.
    """

    def __init__(self, links: Links, log_event: LogEvent) -> None:
        self.held: dict[str, Packed] = {}
        self._links, self._log_event = links, log_event
        self._fetching: dict[str, tuple[str, asyncio.Task[None]]] = {}  # each with the peer that it is read from
        self._carried: _Remainder | None = None
        self._remainder: _Remainder | None = None  # this round's, which is carried only if the split finishes

    def choose(self, own: Status, split: Split | None) -> None:
        """Join a split, or with none turn to whole offers."""
        if split is None:
            self._stop_fetching()
            own.copies_whole = True
        else:
            own.split = split
        self._links.announce()

    def fetch_offers(self, own: Status, offers: dict[str, tuple[str, int]]) -> None:
        for key, (peer, tokens) in offers.items():
            self._start(own, key, peer, partial(self._fetch_offer, own, key, peer, tokens))

    def fetch_parts(self, own: Status, split: Split, parts: dict[str, Source]) -> None:
        for name, source in parts.items():
            self._start(own, name, source.peer, partial(self._fetch_part, own, split, name, source))

    async def average(self, own: Status, split: Split, index: int) -> None:
        part, inputs = outer.part(own.size, index, len(split.offers)), split.input_names()
        self.held[inputs[index]] = self.held[split.offers[index].digest][part]
        changes = [(offer.tokens, self.held.pop(name)) for offer, name in zip(split.offers, inputs, strict=True)]
        carried = self._carried.values if self._carried and self._carried.part == part else None
        mean, lost = await asyncio.to_thread(outer.packed_mean, changes, carried)
        if own is self._links.own:
            self._remainder = _Remainder(part, lost)
            self._keep_mean(own, split.mean_names()[index], mean)
            self._links.announce()

    def changes(self, used: dict[str, int] | Split) -> list[tuple[int, Packed]]:
        """What the outer step takes the mean of, each with its tokens."""
        if isinstance(used, Split):
            tokens = sum(offer.tokens for offer in used.offers)
            return [(tokens, np.concatenate([self.held[name] for name in used.mean_names()]))]
        return [(used[key], self.held[key]) for key in sorted(used)]

    def end_round(self, status: Status) -> None:
        """Keep only what made this new status's version, from which slower peers catch up."""
        self._stop_fetching()
        kept = status.used.mean_names() if isinstance(status.used, Split) else status.used
        self.held = {name: self.held[name] for name in kept}
        if isinstance(status.used, Split) and status.used == self._links.own.split:
            self._carried = self._remainder
        elif status.parent is None:
            self._carried = None
        self._remainder = None

    def _start(self, own: Status, name: str, peer: str, fetch: Callable[[], Awaitable[None]]) -> None:
        if name in self._fetching:
            source, task = self._fetching[name]
            if source in self._links.others:
                return
            task.cancel()  # a read from a frozen peer would wait out a second timeout

        async def run() -> None:
            try:
                await fetch()
            except PEER_ERRORS as error:
                own.fetching = None
                if isinstance(error, TimeoutError):
                    self._log_event("fetching", f"Cannot fetch a change from {peer_label(peer)}: {TOO_SLOW}.", True)
                await asyncio.sleep(_RETRY_S)  # time to learn that the peer has gone
            del self._fetching[name]
            self._links.announce()

        self._fetching[name] = peer, asyncio.create_task(run())

    def _stop_fetching(self) -> None:
        for _, task in self._fetching.values():
            task.cancel()
        self._fetching = {}

    async def _fetch_offer(self, own: Status, key: str, peer: str, tokens: int) -> None:
        packed = await self._links.read(peer, key, outer.packed_size(own.size))
        if not outer.is_finite(packed):
            text = f"A change that came from {peer_label(peer)} is not finite, and is left out."
            self._log_event("not_finite", text, True)
            tokens = 0
        self.held[key], own.offers[key] = packed, tokens

    async def _fetch_part(self, own: Status, split: Split, name: str, source: Source) -> None:
        part = outer.part(own.size, source.index, len(split.offers))
        try:
            if source.offer is None:
                self._keep_mean(own, name, await self._links.read(source.peer, name, part.stop - part.start))
            else:
                self.held[name] = await self._links.read(source.peer, source.offer, part.stop - part.start, part.start)
                own.parts.add(name)
        except TimeoutError:  # A split needs every link. Whole offers can come by way of a third peer.
            own.copies_whole = True
            raise

    def _keep_mean(self, own: Status, name: str, mean: Packed) -> None:
        if outer.is_finite(mean):
            self.held[name] = mean
            own.parts.add(name)
        else:  # whole offers show which of them is to blame, and it is then left out
            own.copies_whole = True
