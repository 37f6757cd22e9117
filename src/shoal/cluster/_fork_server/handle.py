"""Starts fork servers and talks to them. There is one for each environment, and it is kept between runs."""

import atexit
import contextlib
import itertools
import os
import queue
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

import msgspec

from shoal.cluster import _messages as m
from shoal.cluster._environment import read_early
from shoal.cluster._fork_server.server import kill_group
from shoal.cluster._runtime import Exited, ProcessSpec, Started

_BOOT = (
    "import sys; sys.path[:] = sys.argv[3:]; "
    "from shoal.cluster._fork_server.server import main; main(int(sys.argv[1]), int(sys.argv[2]))"
)
# When a Ray worker ends, Ray kills its direct children. Behind a shell, the server survives to clean up its own.
_SHELL = ("/bin/sh", "-c", '"$@"; exit $?', "sh")
_MAX_SERVERS = 3

_Notify = Callable[[Started | Exited], None]
_lock = threading.Lock()
_servers: dict[frozenset[tuple[str, str]], "ForkServerHandle"] = {}  # the least recently used first


class ForkServerHandle:
    """One fork server. No call waits for the server, since it may be busy importing."""

    def __init__(self, environment: dict[str, str]) -> None:
        self._lock = threading.Lock()
        self._keys = itertools.count()
        self._notify_by_key: dict[int, _Notify] = {}
        self._pids: dict[int, int] = {}
        self._outbox: queue.SimpleQueue[m.ToForkServer | None] = queue.SimpleQueue()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 - lives as long as the server
        self.alive = True
        ours, theirs = socket.socketpair()
        shell = _SHELL if "RAY_RAYLET_PID" in os.environ else ()
        with theirs:
            self._process = subprocess.Popen(
                [*shell, sys.executable, "-u", "-c", _BOOT, str(theirs.fileno()), str(os.getpid()), *import_path()],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                env=environment,
                start_new_session=True,
            )
        self._link = Connection(ours.detach())
        self._writer = threading.Thread(target=self._write, name="shoal-fork-write", daemon=True)
        self._reader = threading.Thread(target=self._read, name="shoal-fork-read", daemon=True)
        self._writer.start()
        self._reader.start()

    @property
    def idle(self) -> bool:
        return not self._notify_by_key

    def preload(self, modules: tuple[str, ...]) -> None:
        self._outbox.put(m.Preload(modules))

    def spawn(self, spec: ProcessSpec, environment: dict[str, str], notify: _Notify) -> Callable[[], None]:
        """Fork a process. Return a function that kills it."""
        key = next(self._keys)
        variables = {os.fsencode(name): os.fsencode(value) for name, value in environment.items()}
        request = m.Fork(
            key, spec.entry, spec.payload, spec.preload, str(spec.log), variables, str(Path.cwd()), import_path()
        )
        with self._lock:
            if accepted := self.alive:
                self._notify_by_key[key] = notify
                self._outbox.put(request)
        if not accepted:
            notify(Exited("node_lost", detail="its fork server died"))
        return lambda: self._outbox.put(m.Kill(key))

    def close(self) -> None:
        if self.alive:
            kill_group(self._process.pid)  # with its shell, if it has one
        self._reader.join()

    def _write(self) -> None:
        with contextlib.suppress(OSError):  # the reader deals with a dead server
            while (request := self._outbox.get()) is not None:
                self._link.send_bytes(msgspec.msgpack.encode(request))

    def _read(self) -> None:
        """Pass on the server's events. When it has died, end its processes and report them."""
        with contextlib.suppress(EOFError, OSError):
            while True:
                message = msgspec.msgpack.decode(self._link.recv_bytes(), type=m.Event)
                if isinstance(message.event, Started):
                    self._pids[message.key] = message.event.pid
                    self._notify_by_key[message.key](message.event)
                else:
                    del self._pids[message.key]
                    self._notify_by_key.pop(message.key)(message.event)
        with self._lock:
            self.alive = False
        for pid in self._pids.values():
            kill_group(pid)
        code = self._process.wait()
        self._outbox.put(None)
        self._writer.join()
        self._link.close()
        with self._output:
            self._output.seek(0)
            output = self._output.read()[-4000:].decode(errors="replace")
        for key, notify in self._notify_by_key.items():
            if key in self._pids or code in (-signal.SIGKILL, 128 + signal.SIGKILL):
                notify(Exited("node_lost", code, "its fork server died"))
            else:
                notify(Exited("cannot_start", code, f"The fork server ended with status {code}.\n{output}"))
        self._notify_by_key.clear()


def import_path() -> list[str]:
    return [str(Path(entry).absolute()) for entry in sys.path]


def fork_server_for(environment: dict[str, str]) -> ForkServerHandle:
    """Return a running fork server for this environment. Idle ones for other environments may be closed."""
    key = read_early(environment)
    with _lock:
        server = _servers.pop(key, None)
        for other, old in list(_servers.items()):
            if len(_servers) >= _MAX_SERVERS and old.idle:
                _servers.pop(other).close()
        _servers[key] = server if server is not None and server.alive else ForkServerHandle(environment)
        return _servers[key]


def close_idle_fork_servers() -> None:
    """Close every fork server of this process that has no children. The next process to start gets a new one."""
    with _lock:
        for key in [key for key, server in _servers.items() if server.idle]:
            _servers.pop(key).close()


@atexit.register
def _close_servers() -> None:
    for server in list(_servers.values()):
        server.close()


def _forget_servers() -> None:
    global _lock
    _lock = threading.Lock()  # another thread may have held it at the fork
    _servers.clear()


os.register_at_fork(after_in_child=_forget_servers)
