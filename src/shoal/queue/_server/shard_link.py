"""The controller's connection to one shard. It carries on when the shard's process is replaced."""

import asyncio
import contextlib
from collections.abc import Callable

import msgspec

from shoal.queue import _protocol as p
from shoal.wire import AsyncStream, Stream

_DONE = msgspec.msgpack.Decoder(p.Done)
_RECONNECT_S = 0.05


class ShardLink:
    def __init__(
        self, address: p.ShardAddress, secret: str, on_restart: Callable[[], None], on_loss: Callable[[], None]
    ) -> None:
        self.address, self.lost = address, False
        self.pid = self.resident = 0
        self.silent_s = 0.0  # the controller adds its ticks
        self._secret, self._on_restart, self._on_loss = secret, on_restart, on_loss
        self._lock = asyncio.Lock()
        self._stream: AsyncStream | None = None
        self._pulling: AsyncStream | None = None

    async def ask(self, message: p.Heartbeat | p.Fence | p.Trim) -> None:
        """Wait until the shard has answered or is lost. A new process is asked again."""
        async with self._lock:
            while not self.lost:
                try:
                    if self._stream is None:
                        self._stream = await self._connect()
                        pid, self.pid = self.pid, (await _exchange(self._stream, p.Hello(None))).pid
                        if pid:
                            self._on_restart()
                    self.resident, self.silent_s = (await _exchange(self._stream, message)).resident, 0
                    return
                except ConnectionRefusedError:  # its parent process would be listening, so that has gone too
                    self.lose()
                except OSError:
                    if self._stream is not None:
                        self._stream.close()
                    self._stream = None
                    await asyncio.sleep(_RECONNECT_S)

    async def pull(self, message: p.Pull) -> str | None:
        """Return what went wrong, if anything. Either way, the shard writes no more of it after this."""
        try:
            # It has a connection of its own, so that a slow copy does not look like silence.
            self._pulling = await self._connect()
            with contextlib.closing(self._pulling):
                await _exchange(self._pulling, p.Hello(p.REBUILDER))
                return (await _exchange(self._pulling, message)).error
        except OSError as error:
            await self.ask(p.Fence(p.REBUILDER))
            return f"The shard at {self.address.host}:{self.address.port} did not answer: {error}."

    def lose(self) -> None:
        if not self.lost:
            self.lost = True
            for stream in filter(None, (self._stream, self._pulling)):
                stream.close()  # a shard that was only cut off sees this, and exits
            self._on_loss()

    async def _connect(self) -> AsyncStream:
        endpoint = self.address.host, self.address.port
        stream = await AsyncStream.adopt(await asyncio.to_thread(Stream.connect, endpoint, self._secret))
        if self.lost:
            stream.close()
        return stream


async def _exchange(stream: AsyncStream, message: p.ToShard) -> p.Done:
    stream.send(message)
    return await stream.receive(_DONE)
