"""A client's connection to the controller, and the form of a queue's address."""

import asyncio
import contextlib
import functools
import itertools
import logging
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import urlsplit

import msgspec

from shoal import errors
from shoal._base import this_process
from shoal.queue import _protocol as p
from shoal.queue._client import memory_mapping
from shoal.queue._client.async_calls import on_cancel
from shoal.wire import Stream, frame

_MESSAGES: msgspec.msgpack.Decoder[p.ToClient] = msgspec.msgpack.Decoder(p.ToClient)
_HEARTBEAT = frame(p.Request(0, p.Heartbeat()))
_MARK_S = 0.25
_MARKS_PER_MINUTE = round(60 / _MARK_S)
_SHORT_BYTES = 4096
_decoder: Callable[[Any], msgspec.msgpack.Decoder[Any]] = functools.cache(msgspec.msgpack.Decoder)
_log = logging.getLogger("shoal")

_Answer = p.Reply | p.ErrorReply | BaseException


def format_address(host: str, port: int, secret: str) -> str:
    return f"shoal-queue://{host}:{port}/{secret}"


def parse_address(address: object) -> tuple[str, int, str]:
    """Return the controller's host and port, and the queue's secret."""
    with contextlib.suppress(ValueError):
        url = urlsplit(address.strip() if isinstance(address, str) else "")
        if url.scheme == "shoal-queue" and url.hostname and url.port and url.path[1:].isalnum():
            return url.hostname, url.port, url.path[1:]
    raise errors.ConfigError("That is not a queue's address. Pass the whole of `queue.address`.")


class ControllerLink:
    """Any thread may use it. After `Goodbye`, the controller keeps it open while a tensor maps the queue's memory."""

    def __init__(self, address: str) -> None:
        host, port, self.secret = parse_address(address)
        self.where = f"{host}:{port}"
        try:
            self._stream = Stream.connect((host, port), self.secret)
            welcome = self._stream.receive(_MESSAGES)
        except OSError as error:
            raise errors.QueueClosedError(
                f"Cannot connect to the queue at {self.where}: {error}. It has ended, or the address or its secret "
                "is wrong."
            ) from None
        assert isinstance(welcome, p.Welcome)
        self.client, self.settings, self.shards = welcome.client, welcome.settings, welcome.shards
        self.lost: set[int] = set()
        # This is called in the listening thread: with the id of a lost shard, or with None when the link ends.
        self.on_loss: Callable[[int | None], None] = lambda shard: None
        self.awaits_helpers = False  # while this is set, its helpers' waits for rows are this process's waits
        self._ended: str | None = None
        self._changed = threading.Condition()
        self._numbers = itertools.count(1)
        self._waiting: dict[int, queue.SimpleQueue[_Answer]] = {}
        self._outbox = _Outbox(self._stream, min(self.settings.lease_timeout_s / 4, 1))
        threading.Thread(target=self._listen, name="shoal-queue-listen", daemon=True).start()

    def post(self, body: p.Body, *, urgent: bool = True) -> None:
        """Send and expect no answer. This is safe in a finalizer. Unless `urgent`, wait for the next message."""
        if self._ended is None:
            (self._outbox.post if urgent else self._outbox.deferred.append)(frame(p.Request(0, body)))

    def call(self, body: p.Body, kind: Any = None, waiting_for: str = "the queue") -> Any:
        """Return the answer, decoded as `kind`. If the wait is interrupted, the request is undone."""
        return self.request(body, kind, waiting_for)[1]

    @contextlib.contextmanager
    def holding(self, body: p.Body) -> Iterator[int]:
        """Yield a request's number once it is answered. Whatever it still holds after the block is given up."""
        number, _ = self.request(body, None, "the queue")
        try:
            yield number
        finally:
            self.post(p.Cancel(number))

    def request(self, body: p.Body, kind: Any, waiting_for: str) -> tuple[int, Any]:
        number, inbox = next(self._numbers), queue.SimpleQueue[_Answer]()
        message = frame(p.Request(number, body))
        self._waiting[number] = inbox
        try:
            self.check()
            on_cancel(lambda: inbox.put(asyncio.CancelledError()))
            # Once a put is cancelled, its caller may write over the tensors that it was still copying.
            if inbox.empty() or not isinstance(body, p.Commit):
                self._outbox.send(message)
            if isinstance(body, (p.Take, p.TakeChosen)):  # its caller may be cancelled just after it has returned
                on_cancel(lambda: self.post(p.Cancel(number)))
            answer = _await(inbox, waiting_for, may_wait=isinstance(body, (p.Reserve, p.WaitForRows)))
            if isinstance(answer, p.ErrorReply):  # if the real answer was too long, its lease or pins must be undone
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
        """After a failed transfer, wait for the controller to report the shard as lost. Raise if it does not."""
        with self._changed:
            self._changed.wait_for(lambda: shard in self.lost or self._ended, self.settings.heartbeat_timeout_s + 1)
        self.check()
        if shard not in self.lost:
            where = f"{self.shards[shard].host}:{self.shards[shard].port}"
            number = self.settings.number_of(shard)
            raise errors.QueueClosedError(f"Shard {number} is alive, but cannot be used at {where}: {error}") from error

    def _listen(self) -> None:
        timeout, silent_s = self.settings.heartbeat_timeout_s, 0
        try:
            while silent_s < timeout:
                silent_s += 1  # count waits and not time, or a freeze of this process would look like silence
                if self._stream.wait(1):
                    self._dispatch(self._stream.receive(_MESSAGES))
                    silent_s = 0
            cause = f"its controller was silent for {timeout:g} s"
            memory_mapping.copy_borrowed_pages()  # if the controller wakes, it will reuse this client's pinned memory
        except OSError:
            cause = "it was closed, or its controller died"
        reason = f"The queue at {self.where} is gone: {cause}. Start a new one, with restore= if there is a snapshot."
        with self._changed:
            self._ended = reason
            self._changed.notify_all()
        for inbox in self._waiting.copy().values():
            inbox.put(errors.QueueClosedError(reason))
        self.on_loss(None)
        self._outbox.close()

    def _dispatch(self, message: p.ToClient) -> None:
        if isinstance(message, (p.Reply, p.ErrorReply)):
            if (inbox := self._waiting.get(message.number)) is not None:
                inbox.put(message)
        elif isinstance(message, p.Heartbeat):
            if message.helpers_wait and self.awaits_helpers:
                this_process.mark_progress()
        elif isinstance(message, p.ShardLost):
            with self._changed:
                self.lost.add(message.shard)
                self._changed.notify_all()
            self.on_loss(message.shard)
        elif isinstance(message, p.ShardReplaced) and message.address is not None:
            self.shards[message.shard] = message.address


def _await(inbox: queue.SimpleQueue[_Answer], waiting_for: str, *, may_wait: bool) -> p.Reply | p.ErrorReply:
    """A process that waits for rows or room is not hung, whether it makes one long call or many short ones."""
    for turn in itertools.count(1):
        if may_wait:
            this_process.mark_progress()
        try:
            answer = inbox.get(timeout=_MARK_S)
            break
        except queue.Empty:
            if turn % _MARKS_PER_MINUTE == 0:
                _log.warning("Still waiting for %s, after %d min.", waiting_for, turn // _MARKS_PER_MINUTE)
    if isinstance(answer, BaseException):
        raise answer
    return answer


class _Outbox:
    """Sends messages in order, and heartbeats when there are none.

    A thread does the sending, so that neither a finalizer nor Ctrl-C can interrupt a message halfway. But waking that
    thread costs a tenth of a small call. So a message that fits one system call is sent directly, if none is queued.
    """

    def __init__(self, stream: Stream, heartbeat_s: float) -> None:
        self._stream, self._heartbeat_s = stream, heartbeat_s
        self._sending = threading.RLock()  # re-entrant, since a signal handler may make a call
        self._queued: deque[bytes] = deque()
        self.deferred: deque[bytes] = deque()  # short messages that go with the next message or heartbeat
        self._wakeups: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="shoal-queue-send", daemon=True)
        self._thread.start()

    def send(self, message: bytes) -> None:
        if len(message) <= _SHORT_BYTES and self._stream.tls is None and not self._queued:
            with self._sending, contextlib.suppress(OSError):  # the receiving thread reports a broken connection
                self._write(message)
        else:
            self.post(message)

    def post(self, message: bytes) -> None:
        """Have the thread send a message. This is safe in a finalizer."""
        self._queued.append(message)
        self._wakeups.put(True)

    def close(self) -> None:
        self._stream.interrupt()
        self._wakeups.put(False)
        self._thread.join()
        with self._sending:
            self._stream.close()

    def _work(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                try:
                    if not self._wakeups.get(timeout=self._heartbeat_s):
                        return
                except queue.Empty:
                    self._queued.append(_HEARTBEAT)
                with self._sending:
                    self._write(self._queued.popleft())

    def _write(self, message: bytes) -> None:
        deferred = [self.deferred.popleft() for _ in range(len(self.deferred))]
        self._stream.send_frame(b"".join([*deferred, message]))
