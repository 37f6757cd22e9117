"""A peer's links to the others, through hivemind's libp2p daemon: finding them, sharing status, and copying data.

Each peer watches every other with a request that is answered at the next change, or after a second. Answers name the
peers that their sender knows, so one address leads to all. No clocks are compared, and no peer is special.
"""

# hivemind's P2P has no public way to connect to a peer, to disconnect, or to see whether its daemon lives.
# ruff: noqa: SLF001

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from google.protobuf.wrappers_pb2 import BytesValue
from hivemind.p2p import P2P, P2PContext, P2PDaemonError, P2PHandlerError, PeerID
from hivemind.p2p.p2p_daemon_bindings.utils import ControlFailure, DispatchFailure
from hivemind.utils.multiaddr import Multiaddr

from shoal.errors import ClusterError, ConfigError
from shoal.swarm._addresses import P2P_DEFAULTS, beyond_loopback
from shoal.swarm._compare_settings import differences
from shoal.swarm._diloco.outer_optimizer import Packed
from shoal.swarm._diloco.rounds import Status
from shoal.swarm._secret import OtherSecret, p2p_with_secret

_WATCH, _READ = "shoal.watch.1", "shoal.read.1"
# The protocol is compared with the settings, since every release does that. Earlier ones have none, and show this text.
_PROTOCOL_FACT, _PROTOCOL = "Shoal's swarm protocol", "2 (all peers need the same release of Shoal)"
_REACH_S, _HEARTBEAT_S = 5.0, 1.0
_RETRY_S = (0, 1, 2, 5, 10, 30)
_CHUNK_BYTES, _IN_FLIGHT = 1 << 19, 8
_MAX_KNOWN_PEERS = 256

PEER_ERRORS = (P2PDaemonError, P2PHandlerError, ControlFailure, DispatchFailure, OSError, EOFError, msgspec.DecodeError)
"""What a call raises if the other peer has gone. `OSError` includes a timeout."""

LogEvent = Callable[[str, str, bool], None]
"""Takes an event's name, its text, and whether it is a warning."""
_log = logging.getLogger("shoal")


class _Watch(msgspec.Struct):
    facts: dict[str, Any]
    """The settings that all peers must share."""
    addresses: list[str]
    seen: int


class _Update(msgspec.Struct):
    facts: dict[str, Any]
    number: int
    status: Status
    peers: dict[str, list[str]]


class _Read(msgspec.Struct):
    name: str
    start: int
    stop: int


def peer_label(name: str) -> str:
    return f"peer {name[-6:]}"


class Links:
    """
    Attributes:
        own: What the others are told. Call `announce` after a change that they should hear of at once.
        others: The live peers.
        known: The addresses of every peer that has been heard of.
        find_data: Finds the state, the offer or the part that another peer asks to `read`, by its name.
        bytes: The size of the states, offers and parts that have been sent and received.
    """

    def __init__(self, log_event: LogEvent, timeout: float) -> None:
        self.own, self.others, self.known = Status(), dict[str, Status](), dict[str, list[str]]()
        self.name, self.addresses, self.bytes = "", list[str](), 0
        self.find_data: Callable[[str], Packed | None] = lambda name: None
        self._log_event, self._timeout = log_event, timeout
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
            self._p2p = await p2p_with_secret(secret).create(**P2P_DEFAULTS, **options)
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
                if update := await self._connect(name, {}):  # it may have left by the time that this peer enters
                    self._met |= update.peers
            except OtherSecret:
                fix = "Copy the founder's, with --swarm-secret-file or SHOAL_SWARM_SECRET."
                raise ConfigError(f"The swarm at {self.known[name][0]} has another secret. {fix}") from None
            except PEER_ERRORS:
                return False
            self._met[name] = self.known[name]
            return True

        self.known |= {name: addresses for name, addresses in peers.items() if name != self.name}
        answered = await asyncio.gather(*map(answers, names := list(self.known)))
        self._met.pop(self.name, None)
        self.known = self._met | self.known
        return list(itertools.compress(names, answered))

    async def enter(self, facts: dict[str, Any], *, needs_company: bool) -> None:
        """Become a member, with `needs_company` only once another is. Raises if a peer trains something else."""
        facts = {_PROTOCOL_FACT: _PROTOCOL, **facts}

        async def greet(name: str) -> bool:
            """Returns whether it is there, and is not a member yet."""
            with contextlib.suppress(*PEER_ERRORS):
                if (update := await self._connect(name, facts)) is None:
                    return True
                if found := _other_protocol(update.facts, name):
                    raise ConfigError(found)
                if found := differences(facts, update.facts, peer_label(name)):
                    raise ConfigError(f"{found}\nMake these the same, as in the line that its peers print.")
                self._on_update(name, update)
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
            await asyncio.sleep(_HEARTBEAT_S)
        self._facts = facts
        for name, addresses in list(self.known.items()):
            self._start_watching(name, addresses)

    def announce(self) -> None:
        self._number += 1
        self._wake()

    def _wake(self) -> None:
        self._change.set()
        self._change = asyncio.Event()

    async def change(self, timeout: float) -> None:
        """Wait until the status of any peer changes, this one's included."""
        await _wait_for(self._change, timeout)

    async def read(self, peer: str, name: str, size: int, offset: int = 0) -> Packed:
        """Copy bytes of a peer's data. Several chunks are in flight at once, so that a link's delay costs little."""
        result, starts = np.empty(size, np.uint8), iter(range(0, size, _CHUNK_BYTES))

        async def copy_chunks() -> None:
            for start in starts:
                stop = min(start + _CHUNK_BYTES, size)
                data = await self._call(peer, _READ, _Read(name, offset + start, offset + stop))
                if len(data) != stop - start:
                    raise EOFError(f"{peer_label(peer)} no longer has it")
                result[start:stop] = np.frombuffer(data, np.uint8)
                self.bytes += len(data)

        tasks = [asyncio.create_task(copy_chunks()) for _ in range(_IN_FLIGHT)]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
        return result

    def _start_watching(self, name: str, addresses: list[str], *, now: bool = False) -> None:
        if name == self.name or (name not in self.known and len(self.known) >= _MAX_KNOWN_PEERS):
            return
        self.known[name] = addresses
        if name not in self._watchers:
            retry_now = asyncio.Event()
            self._watchers[name] = asyncio.create_task(self._watch(name, retry_now)), retry_now
        elif now:
            self._watchers[name][1].set()

    async def _watch(self, name: str, retry_now: asyncio.Event) -> None:
        """Follow a peer's status. This never ends, since a peer that was cut off or stopped may come back."""
        failures, reported = 0, None
        while True:
            retry_now.clear()
            try:
                update = await self._connect(name, self._facts)
                while update and update.facts == self._facts:
                    failures = 0
                    self._on_update(name, update)
                    update = await self._ask(name, update.number, self._facts)
                if update and reported != (reported := self._differences(name, update.facts)):
                    self._log_event("peer_differs", f"{reported}\nThese two train apart until that is the same.", True)
            except TimeoutError:
                failures = max(failures, 1)
                with contextlib.suppress(*PEER_ERRORS):  # or the next attempt would use the same dead connection
                    await self._p2p._client.disconnect(PeerID.from_base58(name))
            except PEER_ERRORS:
                pass
            if failures and name in self.others:  # one failed call does not show that it has gone
                del self.others[name]
                self._log_event("peer_left", f"The swarm has lost {peer_label(name)}, and has {self._count()}.", False)
                self.announce()
            await _wait_for(retry_now, _RETRY_S[min(failures, len(_RETRY_S) - 1)])
            failures += 1

    def _differences(self, name: str, facts: dict[str, Any]) -> str | None:
        return _other_protocol(facts, name) or differences(self._facts, facts, peer_label(name))

    def _on_update(self, name: str, update: _Update) -> None:
        new, self.others[name] = name not in self.others, update.status
        if new:
            self._log_event("peer_joined", f"The swarm has found {peer_label(name)}, and has {self._count()}.", False)
            self.announce()
        if self._facts:
            for other, addresses in update.peers.items():
                self._start_watching(other, addresses)
        self._wake()

    def _count(self) -> str:
        return f"{len(self.others) + 1} peers" if self.others else "only this one"

    async def _connect(self, name: str, facts: dict[str, Any]) -> _Update | None:
        peer = PeerID.from_base58(name)
        async with asyncio.timeout(_REACH_S):
            await self._p2p._client.connect(peer, [Multiaddr(one.rpartition("/p2p/")[0]) for one in self.known[name]])
            await self._p2p.check(peer)
        return await self._ask(name, -1, facts)

    async def _ask(self, name: str, seen: int, facts: dict[str, Any]) -> _Update | None:
        """The peer's status, once it is newer than number `seen` or after a second. None if it is not a member yet."""
        data = await self._call(name, _WATCH, _Watch(facts, self.addresses, seen))
        return msgspec.msgpack.decode(data, type=_Update) if data else None

    async def _call(self, name: str, handler: str, request: msgspec.Struct) -> bytes:
        message = BytesValue(value=msgspec.msgpack.encode(request))
        async with asyncio.timeout(self._timeout + _HEARTBEAT_S):
            reply = await self._p2p.call_protobuf_handler(PeerID.from_base58(name), handler, message, BytesValue)
        return bytes(reply.value)

    async def _on_watch(self, request: BytesValue, context: P2PContext) -> BytesValue:
        if not self._facts:
            return BytesValue()
        watch, name = msgspec.msgpack.decode(request.value, type=_Watch), str(context.remote_id)
        if watch.facts == self._facts:
            self._start_watching(name, watch.addresses, now=name not in self.others)
        until = time.monotonic() + _HEARTBEAT_S
        while watch.seen == self._number and time.monotonic() < until:
            await self.change(until - time.monotonic())
        status = self.own if watch.facts == self._facts else Status()  # which a peer of any protocol can decode
        update = _Update(self._facts, self._number, status, {peer: self.known[peer] for peer in self.others})
        return BytesValue(value=msgspec.msgpack.encode(update))

    async def _on_read(self, request: BytesValue, context: P2PContext) -> BytesValue:
        read = msgspec.msgpack.decode(request.value, type=_Read)
        found = self.find_data(read.name)
        data = b"" if found is None else found[read.start : read.stop][:_CHUNK_BYTES].tobytes()
        self.bytes += len(data)
        return BytesValue(value=data)


def _other_protocol(facts: Mapping[str, Any], name: str) -> str | None:
    ours, theirs = (str(one).partition(" ")[0] for one in (_PROTOCOL, facts.get(_PROTOCOL_FACT, 1)))
    if ours == theirs:
        return None
    found = f"This peer speaks version {ours} of the swarm's protocol, and {peer_label(name)} version {theirs}."
    return f"{found} Install the same release of Shoal on every peer."


async def _wait_for(event: asyncio.Event, timeout: float) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            await event.wait()
