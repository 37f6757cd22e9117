"""The driver's handle on its fork servers: one for each process environment, kept warm between runs."""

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

from shoal.cluster._environment import read_early
from shoal.cluster._fork_server import server
from shoal.cluster._runtime import Exited, ProcessSpec, Started

_BOOT = (
    "import sys; sys.path[:] = sys.argv[3:]; "
    "from shoal.cluster._fork_server.server import main; main(int(sys.argv[1]), int(sys.argv[2]))"
)
# When a Ray worker ends, Ray kills its children. Behind a shell, the server lives to kill its workers' children.
_SHELL = ("/bin/sh", "-c", '"$@"; exit $?', "sh")
_MAX_SERVERS = 3

_Notify = Callable[[Started | Exited], None]


class Spawner:
    """One fork server. No call waits for it, since it may be busy importing."""

    def __init__(self, environment: dict[str, str]) -> None:
        self._lock = threading.Lock()
        self._keys = itertools.count()
        self._watchers: dict[int, _Notify] = {}
        self._pids: dict[int, int] = {}
        self._outbox: queue.SimpleQueue[msgspec.Struct | None] = queue.SimpleQueue()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 - lives as long as the server
        self.alive = True
        ours, theirs = socket.socketpair()
        shell = _SHELL if "RAY_RAYLET_PID" in os.environ else ()
        with theirs:
            self._process = subprocess.Popen(
                [*shell, sys.executable, "-u", "-c", _BOOT, str(theirs.fileno()), str(os.getpid()), *_import_path()],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                env=environment,
                start_new_session=True,
            )
        self._link = Connection(ours.detach())
        self._writer = threading.Thread(target=self._write, name="shoal-spawner-write", daemon=True)
        self._reader = threading.Thread(target=self._read, name="shoal-spawner-read", daemon=True)
        self._writer.start()
        self._reader.start()

    @property
    def idle(self) -> bool:
        return not self._watchers

    def preload(self, modules: tuple[str, ...]) -> None:
        self._outbox.put(server.Preload(modules))

    def spawn(self, spec: ProcessSpec, environment: dict[str, str], notify: _Notify) -> Callable[[], None]:
        """Fork a process. Returns the function that kills it."""
        key = next(self._keys)
        request = server.Spawn(
            key=key,
            entry=spec.entry,
            payload=spec.payload,
            log=str(spec.log),
            preload=spec.preload,
            environment={os.fsencode(name): os.fsencode(value) for name, value in environment.items()},
            cwd=str(Path.cwd()),
            path=_import_path(),
        )
        with self._lock:
            if accepted := self.alive:
                self._watchers[key] = notify
                self._outbox.put(request)
        if not accepted:
            notify(Exited("node_lost", detail="its fork server died"))
        return lambda: self._outbox.put(server.Kill(key))

    def close(self) -> None:
        if self.alive:
            server.kill_group(self._process.pid)  # with its shell, if it has one
        self._reader.join()

    def _write(self) -> None:
        with contextlib.suppress(OSError):  # the reader deals with a dead server
            while (request := self._outbox.get()) is not None:
                self._link.send_bytes(msgspec.msgpack.encode(request))

    def _read(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                match msgspec.msgpack.decode(self._link.recv_bytes(), type=server.Forked | server.Reaped):
                    case server.Forked(key, pid):
                        self._pids[key] = pid
                        self._watchers[key](Started(pid))
                    case server.Reaped(key, code, out_of_memory):
                        del self._pids[key]
                        self._watchers.pop(key)(Exited("out_of_memory" if out_of_memory else "exit", code))
        self._bury()

    def _bury(self) -> None:
        with self._lock:
            self.alive = False
        for pid in self._pids.values():
            server.kill_group(pid)
        code = self._process.wait()
        self._outbox.put(None)
        self._writer.join()
        self._link.close()
        with self._output:
            self._output.seek(0)
            output = self._output.read()[-4000:].decode(errors="replace")
        for key, notify in self._watchers.items():
            if key in self._pids or code in (-signal.SIGKILL, 128 + signal.SIGKILL):
                notify(Exited("node_lost", code, "its fork server died"))
            else:
                notify(Exited("cannot_start", code, f"The fork server ended with status {code}.\n{output}"))
        self._watchers.clear()


def _import_path() -> list[str]:
    return [str(Path(entry).absolute()) for entry in sys.path]


class _Spawners:
    """This process's fork servers, the least recently used first."""

    def __init__(self) -> None:
        self._forget()
        atexit.register(self._close)
        os.register_at_fork(after_in_child=self._forget)

    def get(self, environment: dict[str, str]) -> Spawner:
        key = read_early(environment)
        with self._lock:
            spawner = self._by_environment.pop(key, None)
            for other, old in list(self._by_environment.items()):
                if len(self._by_environment) >= _MAX_SERVERS and old.idle:
                    self._by_environment.pop(other).close()
            if spawner is None or not spawner.alive:
                spawner = Spawner(environment)
            self._by_environment[key] = spawner
            return spawner

    def _forget(self) -> None:
        self._lock = threading.Lock()
        self._by_environment: dict[frozenset[tuple[str, str]], Spawner] = {}

    def _close(self) -> None:
        for spawner in list(self._by_environment.values()):
            spawner.close()


spawner_for = _Spawners().get
