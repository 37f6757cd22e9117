"""The controller's process. It passes requests to the ledger, sends its answers, and watches clients and shards."""

import asyncio
import contextlib
import dataclasses
import gc
import itertools
import os
import time
import uuid
from collections.abc import Callable
from typing import Any

import msgspec

from shoal._base import allow_many_open
from shoal.errors import ShoalError, UsageError
from shoal.queue import _protocol as p
from shoal.queue._server.callers import Call, Client
from shoal.queue._server.ledger import Ledger
from shoal.queue._stats import QueueStats, ShardStats
from shoal.wire import AsyncStream, Stream

_TICK_S = 0.25
_NOT_ANSWERED = (p.Cancel, p.Heartbeat)
_REQUESTS = msgspec.msgpack.Decoder(p.Request)
_DONE = msgspec.msgpack.Decoder(p.Done)


def main(payload: bytes) -> None:
    # A full collection would walk every row, and rows form no cycles.
    gc.set_threshold(*gc.get_threshold()[:2], 1 << 30)
    allow_many_open()
    asyncio.run(_Controller(msgspec.msgpack.decode(payload, type=p.Boot)).run())


@dataclasses.dataclass
class _Peer:
    stream: AsyncStream
    silent_s: float = 0.0  # counted in ticks, so that the controller's own delays do not look like silence


@dataclasses.dataclass
class _Shard(_Peer):
    lock: asyncio.Lock = dataclasses.field(default_factory=asyncio.Lock)
    resident: int = 0


class _Controller:
    def __init__(self, boot: p.Boot) -> None:
        self._boot, self._settings = boot, boot.settings
        self._ledger = Ledger(boot.settings, uuid.uuid4().hex[:16])
        self._clients: dict[Client, _Peer] = {}
        self._shards: list[_Shard] = []
        self._timers: dict[Call, asyncio.TimerHandle] = {}
        # An error in any task ends the process, because the ledger may be half updated and must serve nobody.
        self._tasks = asyncio.TaskGroup()

    async def run(self) -> None:
        async with self._tasks:
            for index, shard in enumerate(self._boot.shards):
                stream = Stream.connect((shard.host, shard.port), self._boot.secret)
                self._shards.append(_Shard(await AsyncStream.adopt(stream)))
                await self._ask(index, p.Hello(None))
                self._tasks.create_task(self._watch(index))
            server = await asyncio.start_server(
                lambda *ends: self._tasks.create_task(self._serve(AsyncStream(*ends))), self._boot.host, backlog=1024
            )
            self._boot.announce(server.sockets[0].getsockname()[1])
            for tick in itertools.count():
                await asyncio.sleep(_TICK_S)
                self._tick(tick)

    async def _serve(self, stream: AsyncStream) -> None:
        try:
            await stream.accept(self._boot.secret)
        except OSError:
            stream.close()
            return
        client = self._ledger.connect()
        peer = self._clients[client] = _Peer(stream)
        stream.send(p.Welcome(client.id, self._settings, self._boot.shards, sorted(self._ledger.storage.lost)))
        with contextlib.suppress(OSError):
            while not client.finished:
                request = await stream.receive(_REQUESTS)
                peer.silent_s = 0
                call = self._apply(self._ledger.request, client, request.number, request.body)
                if call and (timeout := call.body.timeout) is not None:
                    expire = self._ledger.expire
                    self._timers[call] = asyncio.get_running_loop().call_later(timeout, self._apply, expire, call)
        stream.close()
        del self._clients[client]
        self._apply(self._ledger.disconnect, client)
        if client.reservations:
            await asyncio.gather(*(self._ask(shard, p.Fence(client.id)) for shard in range(len(self._shards))))
            self._apply(self._ledger.fenced, client)

    def _apply(self, event: Callable[..., Any], *arguments: object) -> Any:
        """Call one of the ledger's events. Then send its answers, and have the shards trim what it no longer needs."""
        self._ledger.now = time.monotonic()
        result = event(*arguments)
        answers, self._ledger.answers = self._ledger.answers, []
        for call, answer in answers:
            if timer := self._timers.pop(call, None):
                timer.cancel()
            if call.client in self._clients and not isinstance(call.body, _NOT_ANSWERED):
                stream = self._clients[call.client].stream
                try:
                    stream.send(self._reply(call.number, answer))
                except UsageError as error:  # the answer is too long to send
                    stream.send(self._reply(call.number, error))
        for (shard, on_disk), extents in self._ledger.storage.take_trimmable().items():
            self._tasks.create_task(self._trim(shard, on_disk, extents))
        return result

    def _reply(self, number: int, answer: object) -> p.Reply | p.ErrorReply:
        if isinstance(answer, ShoalError):
            return p.ErrorReply(number, type(answer).__name__, str(answer), getattr(answer, "row_ids", []))
        if isinstance(answer, QueueStats):
            storage = self._ledger.storage
            answer.controller_pid = os.getpid()
            answer.shards = [
                ShardStats(address.pid, n not in storage.lost, storage.memory[n].used, self._shards[n].resident, node)
                for n, (address, node) in enumerate(zip(self._boot.shards, self._settings.nodes, strict=True))
            ]
        return p.Reply(number, msgspec.Raw(msgspec.msgpack.encode(answer)))

    def _tick(self, tick: int) -> None:
        for client, peer in self._clients.items():
            peer.silent_s += _TICK_S
            if peer.silent_s > self._settings.lease_timeout_s and not client.frozen:
                self._apply(self._ledger.freeze, client)
            if not client.frozen and tick % 2:
                peer.stream.send(p.Heartbeat())
        for index, shard in enumerate(self._shards):
            shard.silent_s += _TICK_S
            if shard.silent_s > self._settings.heartbeat_timeout_s:
                self._lose(index)

    async def _watch(self, index: int) -> None:
        while index not in self._ledger.storage.lost:
            await self._ask(index, p.Heartbeat())
            await asyncio.sleep(_TICK_S)

    async def _trim(self, shard: int, on_disk: bool, extents: list[p.Extent]) -> None:
        await self._ask(shard, p.Trim(extents))
        self._apply(self._ledger.trimmed, shard, on_disk, extents)

    async def _ask(self, index: int, message: p.Message) -> None:
        """Send a request to a shard, and wait until the shard has answered or is lost."""
        shard = self._shards[index]
        async with shard.lock:
            try:
                shard.stream.send(message)
                shard.resident, shard.silent_s = (await shard.stream.receive(_DONE)).resident, 0
            except OSError:
                self._lose(index)

    def _lose(self, index: int) -> None:
        if index not in self._ledger.storage.lost:
            self._shards[index].stream.close()  # a frozen shard that wakes up sees this, and exits
            self._shards[index].resident = 0
            for peer in self._clients.values():
                peer.stream.send(p.ShardLost(index))
            self._apply(self._ledger.lose_shard, index)
