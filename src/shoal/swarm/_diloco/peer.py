"""One peer's part in the rounds. It holds the swarm's state, so that the state outlives any of the run's workers."""

import asyncio
import math
import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from shoal._base import counted, fault_point
from shoal.swarm._diloco import outer_optimizer as outer
from shoal.swarm._diloco import rounds
from shoal.swarm._diloco import worker_messages as m
from shoal.swarm._diloco.exchange import TOO_SLOW, Exchange
from shoal.swarm._diloco.links import PEER_ERRORS, Links, LogEvent, peer_label
from shoal.swarm._diloco.outer_optimizer import Floats, Packed
from shoal.swarm._diloco.rounds import Split, Status, Version, decide, greatest, lagging

_TICK_S = 0.25
_PATIENCE_S, _REMINDER_S = 15.0, 60.0
_NOT_THE_SWARMS = "The model that this peer exports is not the swarm's last. Take that from another peer's model/."


@dataclass(frozen=True)
class RoundConfig:
    """The settings of the rounds. `lr` and `momentum` are those of the outer step."""

    total_steps: int
    local_steps: int
    lr: float
    momentum: float
    min_peers: int
    wait: float
    """After the first offer, slower peers have this long to finish their steps."""
    timeout: float
    """And this long again to offer what they have. It is also how long a peer may be silent."""

    def end_of_round(self, start: int) -> int:
        return min((start // self.local_steps + 1) * self.local_steps, self.total_steps)


@dataclass
class _Upload:
    """Weights that are arriving from this run's workers. They become the first state, or else this peer's offer."""

    ask: m.AskForOrder
    values: Floats
    received: int = 0


class Peer:
    def __init__(self, links: Links, plan: RoundConfig, log_event: LogEvent) -> None:
        self.links, self.plan, self._log_event = links, plan, log_event
        links.find_data = self._find_data
        self._state: Floats | None = None
        self._exchange = Exchange(links, log_event)
        self._served: dict[str, tuple[Floats, float]] = {}  # states that others download, with when they last did
        self._rounding_error: Floats | None = None  # what rounding took off this peer's last offer
        self._upload: _Upload | None = None
        self._busy = asyncio.Lock()  # held while arrays are computed in a thread
        self._first_offer_at = math.inf
        self._skip_to, self._is_late = 0, True  # workers that are late skip to the step that the others have reached
        self._trained_from = ""  # the digest of the state that the workers last went on from
        self._awaited: str | None = None  # what the peer is waiting for, in words
        self._warn_at = math.inf

    @property
    def _is_founding(self) -> bool:
        """Whether this peer's workers are sending it a first state, which is ahead of the other peers'."""
        return self._upload is not None and self._state is None

    # With the other peers.

    async def run(self) -> None:
        links, plan = self.links, self.plan
        while True:
            now, own = time.monotonic(), self.links.own
            self._served = {name: kept for name, kept in self._served.items() if now - kept[1] < plan.timeout}
            if any(one.offers for one in (own, *links.others.values()) if one.version == own.version):
                self._first_offer_at = min(self._first_offer_at, now)
            match decide(links.name, own, links.others, overdue=now > self._first_offer_at + plan.wait + plan.timeout):
                case rounds.Apply(used, expected):
                    await self._apply(own, used, expected)
                    continue
                case rounds.Download(peer) if not self._is_founding:
                    await self._download(peer)
                    continue
                case rounds.Choose(split):
                    self._exchange.choose(own, split)
                    continue
                case rounds.Average(split, index):
                    await self._exchange.average(own, split, index)
                    continue
                case rounds.Fetch(offers):
                    self._awaited = f"the changes of {_names([peer for peer, _ in offers.values()])} to arrive"
                    self._exchange.fetch_offers(own, offers)
                case rounds.FetchParts(split, parts):
                    self._awaited = f"the changes of {_names([one.peer for one in parts.values()])} to arrive"
                    self._exchange.fetch_parts(own, split, parts)
                case rounds.Wait(peers):
                    fetching = any(links.others[peer].fetching for peer in peers)
                    task = "fetch the swarm's state" if fetching else "finish the round"
                    self._awaited = f"{_names(peers)} to {task}" if peers else None
            await links.change(_TICK_S)

    async def wait_for_other_peers(self) -> None:
        """Wait until the other peers have the last state."""
        self._warn_at = math.inf
        while behind := lagging(self.links.own, self.links.others):
            self._warn_waiting(f"{_names(behind)} to get the last weights. This peer's own are saved", _PATIENCE_S)
            await self.links.change(_TICK_S)
        best = greatest({**self.links.others, "": self.links.own})
        if best is not None and best.digest != self._trained_from:  # the last round was closed in two ways
            self._warn("digest_differs", _NOT_THE_SWARMS)

    def _find_data(self, name: str) -> Packed | None:
        if self._state is not None and self.links.own.version and name == self.links.own.version.digest:
            self._served[name] = self._state, 0
        if name not in self._served:
            return self._exchange.held.get(name)
        self._served[name] = (state := self._served[name][0]), time.monotonic()
        return state.reshape(-1).view(np.uint8)

    async def _apply(self, own: Status, used: dict[str, int] | Split, expected: Version | None) -> None:
        async with self._busy:
            if own is not self.links.own:
                return
            assert own.version is not None and self._state is not None
            changes = self._exchange.changes(used)
            state = await asyncio.to_thread(outer.outer_step, self._state, changes, self.plan.lr, self.plan.momentum)
            fault_point("swarm.outer_step", state)
            step, tokens = self.plan.end_of_round(own.version.step), sum(tokens for tokens, _ in changes)
            version = Version(own.version.tokens + tokens, step, await asyncio.to_thread(outer.digest, state, step))
            if expected not in (None, version):
                self._warn("digest_differs", "This peer's weights differ from the swarm's. It fetches those.")
                self._set_state(None, Status())
                return
            status = Status(version, own.size, parent=own.version, used=used)
            offers = [offer.digest for offer in used.offers] if isinstance(used, Split) else list(used)
            self._set_state(state, status, took_part=own.offered in offers)
        peers = counted(len(offers), "peer")
        text = f"The round to step {step} averaged {tokens:,} tokens from {peers}. The digest is {version.digest[:8]}."
        self._log_event("round", text, False)

    async def _download(self, peer: str) -> None:
        version, size = self.links.others[peer].version, self.links.others[peer].size
        assert version is not None
        self._awaited = f"the swarm's weights to arrive from {peer_label(peer)}"
        text = f"Fetching the swarm's state at step {version.step}: {8 * size / 1e6:,.1f} MB."
        self._log_event("fetching", text, False)
        self.links.own.fetching = version
        self.links.announce()
        try:
            state = (await self.links.read(peer, version.digest, 8 * size)).view(np.float32).reshape(2, -1)
            if await asyncio.to_thread(outer.digest, state, version.step) != version.digest:
                raise EOFError("it does not match its digest")
        except PEER_ERRORS as error:
            self._warn("fetching", f"Cannot fetch the state from {peer_label(peer)}: {str(error) or TOO_SLOW}.")
            self.links.own.fetching = None
            self.links.announce()
            await asyncio.sleep(1)
            return
        async with self._busy:
            if not self._is_founding and (self.links.own.version is None or version > self.links.own.version):
                self._set_state(state, Status(version, size, fetching=version))
            else:
                self.links.own.fetching = None

    def _set_state(self, state: Floats | None, status: Status, *, took_part: bool = False) -> None:
        self._exchange.end_round(status)
        status.step = self.links.own.step
        self._state, self.links.own, self._upload, self._first_offer_at = state, status, None, math.inf
        if not took_part:
            self._rounding_error, self._is_late = None, True
        self.links.announce()

    # With this run's workers.

    async def answer(self, request: m.Request) -> m.Reply:
        match request:
            case m.PutChunk(offset, weights):
                return await self._put(offset, np.frombuffer(weights, np.float32))
            case m.GetChunk(digest, offset, count):
                if self._state is None or self.links.own.version is None or self.links.own.version.digest != digest:
                    return m.AskAgain()
                view: Any = self._state[0, offset : offset + count].data
                return m.Done(view)
        for _ in range(2):
            if not self._busy.locked() and (order := self._order(request)):
                self._warn_at = math.inf
                return order
            await self.links.change(_TICK_S)
        return m.AskAgain()

    def _order(self, ask: m.AskForOrder) -> m.Order | None:
        """What the workers should do next. None means that they should wait."""
        own, others, plan, progress = self.links.own, self.links.others, self.plan, ask.progress
        version, best, self._upload = own.version, greatest({**others, "": own}), None
        if best is None or (version is None and best.step == 0) or self._is_furthest(ask, best):
            self._set_state(None, Status())
            self._upload = _Upload(ask, np.zeros((2, outer.padded(ask.size)), np.float32))
            return m.SendWeights()
        if version != best or own.offered is not None:
            self._warn_waiting(self._awaited, _PATIENCE_S)
            return None
        if own.size != outer.padded(ask.size):
            sizes = f"The swarm trains {own.size:,} weights, and this peer {ask.size:,}."
            return m.Failed(f"{sizes} Compare your versions.")
        is_over = best.step >= plan.total_steps
        if progress.base != best.digest or (is_over and progress.tokens):
            self._skip_to = max(self._skip_to, own.step or 0, best.step)  # steps of lost workers are not done again
            return m.LoadWeights(best)

        end = plan.end_of_round(best.step)
        if self._is_late:
            reached = (min(one.step or 0, end) for one in others.values() if one.version == best)
            self._skip_to, self._is_late = max([self._skip_to, *reached]), False
        # Every peer computes the last step, even in vain, since a loop ends with one.
        step, was = max(ask.step, min(self._skip_to, plan.total_steps - 1)), own.step
        own.step = step
        if was is None:
            self.links.announce()
        if not is_over and (step >= end or time.monotonic() > self._first_offer_at + plan.wait):
            return self._begin_offer(ask)
        ready = 1 + sum(one.step is not None for one in others.values())
        if not is_over and ask.to_train and ready < plan.min_peers:
            self._warn_waiting(f"peers: {ready} of --swarm-min-peers {plan.min_peers} are ready", _PATIENCE_S / 5)
            return None
        figures = {"swarm_peers": 1 + len(others), "swarm_tokens": best.tokens, "swarm_bytes": self.links.bytes}
        self._trained_from = best.digest
        return m.Train(step, figures)

    def _is_furthest(self, ask: m.AskForOrder, best: Version) -> bool:
        """Whether this run's workers have trained further than the swarm's state, as after every peer has stopped."""
        progress, peers = ask.progress, (self.links.own, *self.links.others.values())
        if progress.base_tokens != best.tokens:
            return progress.base_tokens > best.tokens
        reached = max(best.step, *(one.step or 0 for one in peers))
        return progress.base != best.digest and progress.tokens > 0 and ask.step > reached

    def _begin_offer(self, ask: m.AskForOrder) -> m.SendWeights | None:
        change, self._rounding_error = self._rounding_error, None
        if not ask.progress.tokens:
            self.links.own.offered = ""
            self.links.announce()
            return None
        self._upload = _Upload(ask, np.zeros(self.links.own.size, np.float32) if change is None else change)
        return m.SendWeights()

    async def _put(self, offset: int, weights: Floats) -> m.AskAgain | m.Done:
        if (upload := self._upload) is None or upload.received != offset:
            return m.AskAgain()
        span, upload.received = slice(offset, offset + len(weights)), offset + len(weights)
        if self._state is None:
            upload.values[0, span] = weights
        else:
            with np.errstate(invalid="ignore", over="ignore"):
                upload.values[span] += self._state[0, span] - weights
        if upload.received == upload.ask.size:
            async with self._busy:
                if upload is self._upload:
                    await (self._set_first_state(upload) if self._state is None else self._offer(upload))
        return m.Done()

    async def _set_first_state(self, upload: _Upload) -> None:
        step, state = upload.ask.step, upload.values
        version = Version(upload.ask.progress.base_tokens, step, await asyncio.to_thread(outer.digest, state, step))
        self._set_state(state, Status(version, state.shape[1]))
        if step >= self.plan.total_steps and upload.ask.progress.tokens:
            self._warn("digest_differs", f"The run was stopped in the last round. {_NOT_THE_SWARMS}")

    async def _offer(self, upload: _Upload) -> None:
        fault_point("swarm.offering", self.plan, upload.ask.step, upload.values)
        own, packed, self._upload = self.links.own, await asyncio.to_thread(outer.pack, upload.values), None
        if outer.is_finite(packed):
            key = await asyncio.to_thread(outer.digest, packed, upload.ask.step)
            self._exchange.held[key], self._rounding_error = packed, upload.values
            own.offered, own.offers[key] = key, upload.ask.progress.tokens
        else:
            self._warn("not_finite", "This peer's change is not finite, and is left out. Lower --lr.")
            own.offered = ""
        self.links.announce()

    def _warn(self, event: str, text: str) -> None:
        self._log_event(event, text, True)

    def _warn_waiting(self, awaited: str | None, patience: float) -> None:
        """Warn once the wait has lasted for `patience` seconds, and then every minute."""
        now = time.monotonic()
        if self._warn_at == math.inf:
            self._warn_at = now + patience
        if awaited and now >= self._warn_at:
            self._warn_at = now + _REMINDER_S
            self._warn("waiting", f"Waiting for {awaited}.")


def _names(peers: list[str]) -> str:
    return ", ".join(map(peer_label, sorted(set(peers))))
