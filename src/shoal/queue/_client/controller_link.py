"""A client's connection to the controller. Any thread may call, and a finalizer may post."""

import asyncio
import contextlib
import functools
import itertools
import logging
import queue
import re
import threading
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from shoal import errors
from shoal.queue import _protocol as p
from shoal.queue._client import pages as _pages
from shoal.queue._client.async_calls import on_cancel
from shoal.queue._client.outbox import Outbox
from shoal.wire import Stream, frame

_MESSAGES: msgspec.msgpack.Decoder[p.ToClient] = msgspec.msgpack.Decoder(p.ToClient)
_ADDRESS = re.compile(r"shoal-queue://(.+):(\d{1,5})/([0-9a-f]+)")
_REMINDER_S = 60.0
_log = logging.getLogger("shoal")

_Answer = p.Reply | p.Refusal | BaseException


def format_address(host: str, port: int, secret: str) -> str:
    return f"shoal-queue://{host}:{port}/{secret}"


class Link:
    """It stays open after `Bye` for as long as a tensor maps the queue's memory. The controller then ends it."""

    def __init__(self, address: str) -> None:
        if not (isinstance(address, str) and (match := _ADDRESS.fullmatch(address.strip()))):
            raise errors.ConfigError("That is not a queue's address. Pass the whole of `queue.address`.")
        self.where, self.secret = f"{match[1]}:{match[2]}", match[3]
        try:
            self._stream = Stream.connect((match[1], int(match[2])), self.secret)
            welcome = self._stream.receive(_MESSAGES)
        except (OSError, OverflowError) as error:
            raise errors.QueueClosedError(
                f"Cannot connect to the queue at {self.where}: {error}. It has ended, or the address or its secret "
                "is wrong."
            ) from None
        assert isinstance(welcome, p.Welcome)
        self.client, self.settings, self.shards = welcome.client, welcome.settings, welcome.shards
        self.lost = set(welcome.lost)
        self.on_loss: Callable[[int | None], None] = lambda shard: None
        """Called in the link's thread, with a lost shard, or with None when the link ends."""
        self._ended: str | None = None
        self._changed = threading.Condition()
        self._numbers = itertools.count(1)
        self._waiting: dict[int, queue.SimpleQueue[_Answer]] = {}
        self._outbox = Outbox(self._stream, frame(p.Request(0, p.Beat())), min(self.settings.lease_timeout_s / 4, 1))
        threading.Thread(target=self._listen, name="shoal-queue-listen", daemon=True).start()

    def post(self, body: p.Body, *, urgent: bool = True) -> None:
        if self._ended is None:
            (self._outbox.post if urgent else self._outbox.post_with_next)(frame(p.Request(0, body)))

    def call(self, body: p.Body, kind: Any = None, waiting_for: str = "the queue") -> Any:
        """The answer, decoded as `kind`. If the wait for it is broken off, the request is undone."""
        return self.request(body, kind, waiting_for)[1]

    @contextlib.contextmanager
    def holding(self, body: p.Body, kind: Any = None, waiting_for: str = "the queue") -> Iterator[tuple[int, Any]]:
        """A request's number and answer. What it holds at the end of the block is given up."""
        number, answer = self.request(body, kind, waiting_for)
        try:
            yield number, answer
        finally:
            self.post(p.Cancel(number))

    def request(self, body: p.Body, kind: Any, waiting_for: str) -> tuple[int, Any]:
        number, box = next(self._numbers), queue.SimpleQueue[_Answer]()
        message = frame(p.Request(number, body))
        self._waiting[number] = box
        try:
            self.check()
            on_cancel(lambda: box.put(asyncio.CancelledError()))
            # Once a put is cancelled, its caller may write over the tensors that it was still copying.
            if box.empty() or not isinstance(body, p.Commit):
                self._outbox.send(message)
            if isinstance(body, p.Take | p.Claim):  # its caller may be cancelled just after it has returned
                on_cancel(lambda: self.post(p.Cancel(number)))
            answer = _await(box, waiting_for)
            if isinstance(answer, p.Refusal):  # one for an answer that is too long leaves its lease or pins
                error = getattr(errors, answer.error)
                raise error(answer.text, answer.row_ids) if answer.row_ids else error(answer.text)
        except BaseException:
            self.post(p.Cancel(number))
            raise
        finally:
            del self._waiting[number]
        return number, _decoder(kind).decode(answer.value)

    def check(self) -> None:
        if self._ended is not None:
            raise errors.QueueClosedError(self._ended)

    def confirm_loss(self, shard: int, error: OSError) -> None:
        """After a transfer has failed: return once the controller knows that the shard is lost."""
        with self._changed:
            self._changed.wait_for(lambda: shard in self.lost or self._ended, self.settings.heartbeat_timeout_s + 1)
        self.check()
        if shard not in self.lost:
            where = f"{self.shards[shard].host}:{self.shards[shard].port}"
            raise errors.QueueClosedError(f"Shard {shard} is alive, but cannot be used at {where}: {error}") from error

    def _listen(self) -> None:
        timeout, silent_s = self.settings.heartbeat_timeout_s, 0
        try:
            while silent_s < timeout:
                silent_s += 1  # counted in waits, so that this process's own freeze is not held against it
                if self._stream.wait(1):
                    self._dispatch(self._stream.receive(_MESSAGES))
                    silent_s = 0
            cause = f"its controller was silent for {timeout:g} s"
            _pages.take_over_loans()  # if it wakes, it will take this client for dead and reuse its pinned memory
        except OSError:
            cause = "it was closed, or its controller died"
        self._end(f"The queue at {self.where} is gone: {cause}. Start a new one, with restore= if there is a snapshot.")

    def _dispatch(self, message: p.ToClient) -> None:
        if isinstance(message, p.Reply | p.Refusal):
            if (box := self._waiting.get(message.number)) is not None:
                box.put(message)
        elif isinstance(message, p.ShardLost):
            with self._changed:
                self.lost.add(message.shard)
                self._changed.notify_all()
            self.on_loss(message.shard)

    def _end(self, reason: str) -> None:
        with self._changed:
            self._ended = reason
            self._changed.notify_all()
        for box in self._waiting.copy().values():
            box.put(errors.QueueClosedError(reason))
        self.on_loss(None)
        self._outbox.close()


def _await(box: queue.SimpleQueue[_Answer], waiting_for: str) -> p.Reply | p.Refusal:
    for minutes in itertools.count(1):
        try:
            answer = box.get(timeout=_REMINDER_S)
            break
        except queue.Empty:
            _log.warning("Still waiting for %s, after %d min.", waiting_for, minutes)
    if isinstance(answer, BaseException):
        raise answer
    return answer


@functools.cache
def _decoder(kind: Any) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(kind)
