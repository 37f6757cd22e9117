"""Running a `Peer` in the driver: in threads of its own, with a listener for the run's workers."""

import asyncio
import contextlib
import threading
import traceback
from collections.abc import Coroutine
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from shoal._base import decode_versioned, write_atomically
from shoal.errors import RunDirectoryError
from shoal.swarm._addresses import free_port, host_address
from shoal.swarm._diloco import worker_messages as m
from shoal.swarm._diloco.links import Links, LogEvent
from shoal.swarm._diloco.peer import Peer, RoundConfig
from shoal.wire import Listener

_FORMAT = 1
_Result = TypeVar("_Result")


class _PeersFile(msgspec.Struct):
    """`peers.json`. With it, a run that is started again is found where it was, and finds the others."""

    format: int = _FORMAT
    port: int = 0
    peers: dict[str, list[str]] = {}


def _read_peers_file(folder: Path) -> _PeersFile:
    with contextlib.suppress(OSError, ValueError):  # without the file, the user only has to give an address again
        return decode_versioned(file := folder / "peers.json", file.read_bytes(), _PeersFile, _FORMAT)
    return _PeersFile()


def has_met_peers(folder: Path) -> bool:
    return bool(_read_peers_file(folder).peers)


class _EventLoop(asyncio.SelectorEventLoop):
    async def subprocess_exec(self, *arguments: Any, **options: Any) -> Any:
        """Ctrl-C must not end the daemon while the run is saving. It ends when this process does."""
        return await super().subprocess_exec(*arguments, **options, start_new_session=True)


class PeerService(contextlib.AbstractContextManager["PeerService"]):
    """Within its context, call `open`, `reach` and `enter` before training, and `wait_for_other_peers` after."""

    def __init__(self, folder: Path, log_event: LogEvent, timeout: float, workers_host: str) -> None:
        self._folder, self._log_event, self._file = folder, log_event, folder / "peers.json"
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise RunDirectoryError(f"Cannot make {folder}: {error.strerror}.") from error
        self._stored = _read_peers_file(folder)
        self.links = Links(self._on_event, timeout)
        self._listener: Listener[m.Request] = Listener(m.Request, workers_host)
        self.address = self._listener.address
        self._loop, self._closing = _EventLoop(), threading.Event()
        self._threads = [threading.Thread(target=run, daemon=True) for run in (self._loop.run_forever, self._serve)]
        self.has_reached_any = False
        self._failure: str | None = None
        for thread in self._threads:
            thread.start()

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        self._listener.wake()
        self._threads[1].join()
        self._wait(self._close())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._threads[0].join()
        self._loop.close()
        self._listener.close()

    def open(self, secret: str, listen: tuple[str, int], announce: tuple[str, int] | None) -> None:
        host, port = free_port(*listen, self._stored.port)
        public = announce and host_address(announce[0], announce[1] or port)
        self._wait(self.links.open(secret, self._folder / "key", host_address(host, port), public))
        self._stored.port = port

    def reach(self, addresses: list[str]) -> list[str]:
        """Connect to these, and to the peers of last time. Returns those of `addresses` that do not answer."""
        peers = {name: list(known) for name, known in self._stored.peers.items()}
        for address in addresses:
            peers.setdefault(address.rpartition("/")[2], []).append(address)
        reached = self._wait(self.links.reach(peers))
        self.has_reached_any = bool(reached)
        return [address for address in addresses if address.rpartition("/")[2] not in reached]

    def enter(self, plan: RoundConfig, facts: dict[str, Any], *, needs_company: bool) -> None:
        self.peer = Peer(self.links, plan, self._log_event)
        self._wait(self.links.enter(facts, needs_company=needs_company))
        self._loop.call_soon_threadsafe(self._write_peers_file)
        with contextlib.suppress(OSError):
            write_atomically(self._folder / "address", f"{','.join(self.links.addresses)}\n".encode())
        # The event loop keeps only a weak reference to its tasks.
        self._running = asyncio.run_coroutine_threadsafe(self._catching_errors(self.peer.run()), self._loop)

    def wait_for_other_peers(self) -> None:
        self._wait(self.peer.wait_for_other_peers())

    def _wait(self, call: Coroutine[Any, Any, _Result]) -> _Result:
        return asyncio.run_coroutine_threadsafe(call, self._loop).result()

    def _serve(self) -> None:
        while not self._closing.is_set():
            for worker, request in self._listener.receive(60):
                asyncio.run_coroutine_threadsafe(self._answer(worker, request), self._loop)

    async def _answer(self, worker: str, request: m.Request) -> None:
        if not self.links.is_open:
            self._failure = "This peer's libp2p daemon has died. The same command resumes the run."
        reply = None if self._failure else await self._catching_errors(self.peer.answer(request))
        reply = reply or m.Failed(self._failure or "")
        reply.number = request.number
        self._listener.send(worker, reply)

    async def _catching_errors(self, call: Coroutine[Any, Any, _Result]) -> _Result | None:
        """An error here must reach the workers, which would otherwise wait for ever. They save, and fail with it."""
        try:
            return await call
        except MemoryError:
            self._failure = "The driver has no memory for the swarm's state. Make room, or use --lora."
        except Exception:
            self._failure = f"This peer's part in the swarm failed:\n{traceback.format_exc()}"
        return None

    async def _close(self) -> None:
        self.links.others.clear()  # or each would be reported as lost
        await self.links.close()
        while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def _on_event(self, event: str, text: str, warning: bool) -> None:
        if event == "peer_joined":
            self._write_peers_file()
        self._log_event(event, text, warning)

    def _write_peers_file(self) -> None:
        self._stored.peers = self.links.known
        with contextlib.suppress(OSError):
            write_atomically(self._file, msgspec.json.format(msgspec.json.encode(self._stored)))
