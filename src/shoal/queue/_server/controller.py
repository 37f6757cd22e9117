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
from shoal.queue._server.rebuilder import Copy
from shoal.queue._server.shard_link import ShardLink
from shoal.queue._stats import QueueStats, ShardStats
from shoal.wire import AsyncStream

_TICK_S, _RETRY_S = 0.25, 1.0
_NOT_ANSWERED = (p.Cancel, p.Heartbeat)
_REQUESTS = msgspec.msgpack.Decoder(p.Request)
_REPLACEMENTS = msgspec.msgpack.Decoder(p.ShardReplaced)


def main(payload: bytes) -> None:
    # A full collection would walk every row, and rows form no cycles.
    gc.set_threshold(*gc.get_threshold()[:2], 1 << 30)
    allow_many_open()
    asyncio.run(_Controller(msgspec.msgpack.decode(payload, type=p.Boot)).run())


@dataclasses.dataclass
class _Peer:
    stream: AsyncStream
    silent_s: float = 0.0  # counted in ticks, so that the controller's own delays do not look like silence


class _Controller:
    def __init__(self, boot: p.Boot) -> None:
        self._boot, self._settings = boot, boot.settings
        self._ledger = Ledger(boot.settings, uuid.uuid4().hex[:16])
        self._clients: dict[Client, _Peer] = {}
        self._owner: AsyncStream | None = None
        self._shards: dict[int, ShardLink] = {}  # by id; a lost one stays until it is replaced
        self._shard_restarts = 0
        self._timers: dict[Call, asyncio.TimerHandle] = {}
        # An error in any task ends the process, because the ledger may be half updated and must serve nobody.
        self._tasks = asyncio.TaskGroup()

    async def run(self) -> None:
        async with self._tasks:
            for shard, address in enumerate(self._boot.shards):
                await self._add_shard(shard, address).ask(p.Heartbeat())
            self._tasks.create_task(self._rebuild())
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
        if self._owner is None:  # it connects before it gives anyone the queue's address
            await self._serve_owner(stream)
            return
        client = self._ledger.connect()
        peer = self._clients[client] = _Peer(stream)
        shards = {shard: link.address for shard, link in self._shards.items() if not link.lost}
        stream.send(p.Welcome(client.id, self._settings, shards))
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
            await asyncio.gather(*(link.ask(p.Fence(client.id)) for link in self._shards.values()))
            self._apply(self._ledger.fenced, client)

    async def _serve_owner(self, stream: AsyncStream) -> None:
        """The process that started the queue hears of each lost shard, and starts another in its place."""
        self._owner = stream
        for message in (p.Heartbeat(), *map(p.ShardLost, self._ledger.storage.lost)):
            stream.send(message)
        with contextlib.suppress(OSError):
            while True:
                new = await stream.receive(_REPLACEMENTS)
                if new.address is not None:
                    number = self._settings.number_of
                    self._shards = {old: link for old, link in self._shards.items() if number(old) != number(new.shard)}
                    self._add_shard(new.shard, new.address)
                    self._tell_clients(new)
                self._apply(self._ledger.rebuilder.replace_shard, new.shard, new.address and new.address.node)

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
            self._tasks.create_task(self._trim(self._shards[shard], shard, on_disk, extents))
        return result

    def _reply(self, number: int, answer: object) -> p.Reply | p.ErrorReply:
        if isinstance(answer, ShoalError):
            return p.ErrorReply(number, type(answer).__name__, str(answer), getattr(answer, "row_ids", []))
        if isinstance(answer, QueueStats):
            answer.controller_pid, answer.shard_restarts_total = os.getpid(), self._shard_restarts
            memory = self._ledger.storage.memory
            for shard in sorted(self._shards, key=self._settings.number_of):
                link = self._shards[shard]
                used, resident = (0, 0) if link.lost else (memory[shard].used, link.resident)
                answer.shards.append(ShardStats(link.pid, not link.lost, used, resident, link.address.node))
        return p.Reply(number, msgspec.Raw(msgspec.msgpack.encode(answer)))

    def _tick(self, tick: int) -> None:
        for client, peer in self._clients.items():
            peer.silent_s += _TICK_S
            if peer.silent_s > self._settings.lease_timeout_s and not client.frozen:
                self._apply(self._ledger.freeze, client)
            if not client.frozen and tick % 2:
                peer.stream.send(p.Heartbeat(any(helper.calls for helper in client.helpers)))
        for link in self._shards.values():
            link.silent_s += _TICK_S
            if link.silent_s > self._settings.heartbeat_timeout_s:
                link.lose()

    def _add_shard(self, shard: int, address: p.ShardAddress) -> ShardLink:
        def on_restart() -> None:
            self._shard_restarts += 1
            name = f"shard {self._settings.number_of(shard)}"
            self._tell_owner(p.Notice(f"The process of the queue's {name} died or froze. A new one has all its rows."))

        def on_loss() -> None:
            self._tell_clients(p.ShardLost(shard))
            self._tell_owner(p.ShardLost(shard))
            self._apply(self._ledger.rebuilder.lose_shard, shard)

        link = self._shards[shard] = ShardLink(address, self._boot.secret, on_restart, on_loss)
        self._tasks.create_task(self._watch(link))
        return link

    async def _watch(self, link: ShardLink) -> None:
        while not link.lost:
            await link.ask(p.Heartbeat())
            await asyncio.sleep(_TICK_S)

    async def _trim(self, link: ShardLink, shard: int, on_disk: bool, extents: list[p.Extent]) -> None:
        await link.ask(p.Trim(extents))
        self._apply(self._ledger.trimmed, shard, on_disk, extents)

    async def _rebuild(self) -> None:
        """Have lost copies made again, one transfer at a time."""
        last_error = None
        while True:
            copies, error = self._ledger.rebuilder.begin_copies(), None
            for copy in copies:
                problem = await self._copy(copy)
                self._apply(self._ledger.rebuilder.end_copy, copy, problem is None)
                error = problem or error
            if error and error != last_error:
                self._tell_owner(p.Notice(f"The queue could not rebuild a lost copy, and will try again. {error}"))
            last_error = error
            await asyncio.sleep(_RETRY_S if error else 0 if copies else _TICK_S)

    async def _copy(self, copy: Copy) -> str | None:
        if not self._ledger.storage.lost.isdisjoint((copy.source, copy.target)):
            return "Another shard was lost."
        pull = p.Pull(self._shards[copy.source].address, copy.from_extents, copy.to_extents)
        return await self._shards[copy.target].pull(pull)

    def _tell_clients(self, message: p.ToClient) -> None:
        for peer in self._clients.values():
            peer.stream.send(message)

    def _tell_owner(self, message: p.ToOwner) -> None:
        if self._owner is not None:
            self._owner.send(message)
