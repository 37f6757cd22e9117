"""A peer's links to the others, through hivemind's libp2p daemon: who is there, what they say, and copying from them.

Each peer watches every other with a request that is answered at the next change, or after a second. Answers name the
peers that their sender knows, so one address leads to all. No clocks are compared, and no peer is special.
"""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np
from google.protobuf.wrappers_pb2 import BytesValue
from hivemind.p2p import P2P, P2PContext, P2PDaemonError, P2PHandlerError, PeerID
from hivemind.p2p.p2p_daemon_bindings.utils import ControlFailure, DispatchFailure
from hivemind.utils.multiaddr import Multiaddr

from shoal.errors import ClusterError, ConfigError
from shoal.swarm._diloco.outer import Packed
from shoal.swarm._diloco.rounds import Status
from shoal.swarm._facts import differences
from shoal.swarm._guard import OtherSecret, guarded_p2p
from shoal.swarm._network import QUIET, beyond_loopback

_WATCH, _READ = "shoal.watch.1", "shoal.read.1"
_REACH_S, _BEAT_S = 5.0, 1.0
_RETRY_S = (0, 1, 2, 5, 10, 30)
_CHUNK_BYTES, _IN_FLIGHT = 1 << 19, 8
_MOST_KNOWN = 256

BROKEN = (P2PDaemonError, P2PHandlerError, ControlFailure, DispatchFailure, OSError, EOFError, msgspec.DecodeError)
"""What a call raises if the other peer has gone. `OSError` includes a timeout."""

Tell = Callable[[str, str, bool], None]
_Result = TypeVar("_Result")
_log = logging.getLogger("shoal")


class _Watch(msgspec.Struct):
    facts: dict[str, Any]
    addresses: list[str]
    seen: int


class _News(msgspec.Struct):
    facts: dict[str, Any]
    number: int
    status: Status
    peers: dict[str, list[str]]


class _Read(msgspec.Struct):
    name: str
    start: int
    stop: int


def short(name: str) -> str:
    return f"peer {name[-6:]}"


class Links:
    """
    Attributes:
        own: What the others are told. Call `announce` after a change that they should hear of at once.
        others: The live peers.
        known: The addresses of every peer that has been heard of.
        lend: Finds what another peer asks to `read`.
        bytes: How many of those have been sent and received.
    """

    def __init__(self, tell: Tell, timeout: float) -> None:
        self.own, self.others, self.known = Status(), dict[str, Status](), dict[str, list[str]]()
        self.name, self.addresses, self.bytes = "", list[str](), 0
        self.lend: Callable[[str], Packed | None] = lambda name: None
        self._tell, self._timeout = tell, timeout
        self._facts: dict[str, Any] = {}
        self._met: dict[str, list[str]] = {}  # the peers that were reached, and those that they knew
        self._p2p: Any = None
        self._number, self._change = 0, asyncio.Event()
        self._watchers: dict[str, tuple[asyncio.Task[None], asyncio.Event]] = {}

    async def open(self, secret: str, key: Path, listen: str, announce: str | None) -> None:
        options = {"host_maddrs": [listen], "announce_maddrs": announce and [announce], "identity_path": str(key)}
        try:
            if not key.exists():  # hivemind would log it, and could leave half a file
                (partial := key.with_suffix(".partial")).unlink(missing_ok=True)
                P2P.generate_identity(str(partial))
                partial.rename(key)
            self._p2p = await guarded_p2p(secret).create(**QUIET, **options)
        except (P2PDaemonError, OSError) as error:
            raise ClusterError(f"Cannot listen on {listen} with the key {key}: {error}") from error
        self.name = str(self._p2p.peer_id)
        visible = sorted(map(str, await self._p2p.get_visible_maddrs()))
        self.addresses = [one for one in visible if beyond_loopback([one])] or visible
        await self._p2p.add_protobuf_handler(_WATCH, self._on_watch, BytesValue)
        await self._p2p.add_protobuf_handler(_READ, self._on_read, BytesValue)

    async def close(self) -> None:
        if self._p2p is not None:
            await self._p2p.shutdown()

    @property
    def is_open(self) -> bool:
        return self._p2p._child.returncode is None

    async def reach(self, peers: Mapping[str, list[str]]) -> list[str]:
        """Connect to these peers. Returns those that answer."""

        async def answers(name: str) -> bool:
            try:
                await self._within(_REACH_S, self._connect(name))
                if news := await self._ask(name, -1, {}):  # it may have left by the time that this peer enters
                    self._met |= news.peers
            except OtherSecret:
                fix = "Copy the founder's, with --swarm-secret-file or SHOAL_SWARM_SECRET."
                raise ConfigError(f"The swarm at {self.known[name][0]} has another secret. {fix}") from None
            except BROKEN:
                return False
            self._met[name] = self.known[name]
            return True

        self.known |= {name: addresses for name, addresses in peers.items() if name != self.name}
        answered = await asyncio.gather(*map(answers, names := list(self.known)))
        self._met.pop(self.name, None)
        self.known = self._met | self.known
        return list(itertools.compress(names, answered))

    async def enter(self, facts: dict[str, Any], *, needs_company: bool) -> None:
        """Become a member. Raises if a peer that was reached trains something else."""

        async def greet(name: str) -> bool:
            """Returns whether it is there, and is not a member yet."""
            with contextlib.suppress(*BROKEN):
                await self._within(_REACH_S, self._connect(name))
                if (news := await self._ask(name, -1, facts)) is None:
                    return True
                if found := differences(facts, news.facts, short(name)):
                    raise ConfigError(f"{found}\nMake these the same, as in the line that its peers print.")
                self._hear(name, news)
            return False

        for attempt in itertools.count():
            loading = any(await asyncio.gather(*map(greet, self._met)))
            if self.others or not needs_company:
                break
            if not loading:
                raise ClusterError(
                    "The swarm's peers went away while this one was loading. Run it again, with the address of one "
                    "that is still training."
                )
            if attempt % 60 == 5:
                _log.warning("Waiting for the swarm's peers to load their model and their data.")
            await asyncio.sleep(_BEAT_S)
        self._facts = facts
        for name, addresses in list(self.known.items()):
            self._follow(name, addresses)

    def announce(self) -> None:
        self._number += 1
        self.wake()

    def wake(self) -> None:
        self._change.set()
        self._change = asyncio.Event()

    async def change(self, timeout: float) -> None:
        """Wait for news of any peer, this one included."""
        change = self._change
        with contextlib.suppress(TimeoutError):
            await self._within(timeout, change.wait())

    async def read(self, peer: str, name: str, size: int) -> Packed:
        """Copy what a peer lends under this name. Several parts are in flight, to fill a long link."""
        result, starts = np.empty(size, np.uint8), iter(range(0, size, _CHUNK_BYTES))

        async def lane() -> None:
            for start in starts:
                stop = min(start + _CHUNK_BYTES, size)
                if len(data := await self._call(peer, _READ, _Read(name, start, stop))) != stop - start:
                    raise EOFError(f"{short(peer)} no longer has it")
                result[start:stop] = np.frombuffer(data, np.uint8)
                self.bytes += len(data)

        lanes = [asyncio.create_task(lane()) for _ in range(_IN_FLIGHT)]
        try:
            await asyncio.gather(*lanes)
        finally:
            for task in lanes:
                task.cancel()
        return result

    def _follow(self, name: str, addresses: list[str], *, now: bool = False) -> None:
        if name == self.name or (name not in self.known and len(self.known) >= _MOST_KNOWN):
            return
        self.known[name] = addresses
        if name not in self._watchers:
            hurry = asyncio.Event()
            self._watchers[name] = asyncio.create_task(self._watch(name, hurry)), hurry
        elif now:
            self._watchers[name][1].set()

    async def _watch(self, name: str, hurry: asyncio.Event) -> None:
        """For ever, since a peer that was cut off or stopped may come back."""
        failures, unlike = 0, None
        while True:
            hurry.clear()
            try:
                await self._within(_REACH_S, self._connect(name))
                news = await self._ask(name, -1, self._facts)
                while news and news.facts == self._facts:
                    failures = 0
                    self._hear(name, news)
                    news = await self._ask(name, news.number, self._facts)
                if news and unlike != (unlike := differences(self._facts, news.facts, short(name))):
                    self._tell("peer_differs", f"{unlike}\nThese two train apart until that is the same.", True)
            except TimeoutError:
                failures = max(failures, 1)
                with contextlib.suppress(*BROKEN):  # or the next attempt would use the same dead connection
                    await self._p2p._client.disconnect(PeerID.from_base58(name))
            except BROKEN:
                pass
            if failures and name in self.others:  # one broken call is no proof
                del self.others[name]
                self._tell("peer_left", f"The swarm has lost {short(name)}, and has {self._count()}.", False)
                self.announce()
            with contextlib.suppress(TimeoutError):
                await self._within(_RETRY_S[min(failures, len(_RETRY_S) - 1)], hurry.wait())
            failures += 1

    def _hear(self, name: str, news: _News) -> None:
        new, self.others[name] = name not in self.others, news.status
        if new:
            self._tell("peer_joined", f"The swarm has found {short(name)}, and has {self._count()}.", False)
            self.announce()
        if self._facts:
            for other, addresses in news.peers.items():
                self._follow(other, addresses)
        self.wake()

    def _count(self) -> str:
        return f"{len(self.others) + 1} peers" if self.others else "only this one"

    async def _connect(self, name: str) -> None:
        peer = PeerID.from_base58(name)
        await self._p2p._client.connect(peer, [Multiaddr(one.rpartition("/p2p/")[0]) for one in self.known[name]])
        await self._p2p.check(peer)

    async def _ask(self, name: str, seen: int, facts: dict[str, Any]) -> _News | None:
        """None if it is not a member yet."""
        data = await self._call(name, _WATCH, _Watch(facts, self.addresses, seen))
        return msgspec.msgpack.decode(data, type=_News) if data else None

    async def _call(self, name: str, handler: str, request: msgspec.Struct) -> bytes:
        message = BytesValue(value=msgspec.msgpack.encode(request))
        call = self._p2p.call_protobuf_handler(PeerID.from_base58(name), handler, message, BytesValue)
        return bytes((await self._within(self._timeout + _BEAT_S, call)).value)

    async def _on_watch(self, request: BytesValue, context: P2PContext) -> BytesValue:
        if not self._facts:
            return BytesValue()
        watch, name = msgspec.msgpack.decode(request.value, type=_Watch), str(context.remote_id)
        if watch.facts == self._facts:
            self._follow(name, watch.addresses, now=name not in self.others)
        until = time.monotonic() + _BEAT_S
        while watch.seen == self._number and time.monotonic() < until:
            await self.change(until - time.monotonic())
        news = _News(self._facts, self._number, self.own, {peer: self.known[peer] for peer in self.others})
        return BytesValue(value=msgspec.msgpack.encode(news))

    async def _on_read(self, request: BytesValue, context: P2PContext) -> BytesValue:
        read = msgspec.msgpack.decode(request.value, type=_Read)
        lent = self.lend(read.name)
        data = b"" if lent is None else lent[read.start : read.stop][:_CHUNK_BYTES].tobytes()
        self.bytes += len(data)
        return BytesValue(value=data)

    @staticmethod
    async def _within(seconds: float, call: Awaitable[_Result]) -> _Result:
        async with asyncio.timeout(seconds):
            return await call
