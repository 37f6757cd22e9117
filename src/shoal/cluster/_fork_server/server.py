"""The fork server's own process: it imports the slow modules once, then forks and reaps workers.

It has one thread and never computes, so a child inherits no lock, thread pool or CUDA context. It talks to the process
that started it over an inherited socket pair, and kills all its children when that process ends.
"""

import atexit
import contextlib
import ctypes
import gc
import importlib
import math
import os
import pkgutil
import select
import signal
import sys
import time
import traceback
import weakref
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

import msgspec

from shoal._base import never_fail_to_print
from shoal.cluster import _messages as m
from shoal.cluster._runtime import Exited, Started

_PR_SET_PDEATHSIG = 1
_IGNORED_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
# The kernel counts an out-of-memory kill when it sends it. A large process can take this long to die.
_OOM_WINDOW_S = 10.0


def kill_group(pid: int) -> None:
    """SIGKILL a worker and whatever it started."""
    for kill in (os.kill, os.killpg):  # a worker that has only just forked leads no group yet
        with contextlib.suppress(ProcessLookupError, PermissionError):
            kill(pid, signal.SIGKILL)


class _Server:
    def __init__(self, descriptor: int, owner: int) -> None:
        self._link = Connection(descriptor)
        self._owner, self._parent = owner, os.getppid()
        self._children: dict[int, int] = {}  # key to pid
        self._imported: set[str] = set()
        self._oom_kills = _count_oom_kills()
        self._last_oom = -math.inf
        self._signals = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)

    def serve(self) -> None:
        # A scheduler that signals every process of a job must not take the workers' parent away.
        for number in _IGNORED_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._signals[1], warn_on_full_buffer=False)
        poll = select.poll()
        poll.register(self._link, select.POLLIN)
        poll.register(self._signals[0], select.POLLIN)
        try:
            # Waiting for the socket to close is not enough, because a fork of the owner may hold it open.
            while os.getppid() == self._parent and Path(f"/proc/{self._owner}").exists():
                ready = dict(poll.poll(500))
                if self._signals[0] in ready:
                    os.read(self._signals[0], 4096)
                self._reap()
                if self._link.fileno() in ready:
                    self._handle(msgspec.msgpack.decode(self._link.recv_bytes(), type=m.ToForkServer))
        except (EOFError, ConnectionError):
            pass
        finally:
            for pid in self._children.values():
                kill_group(pid)
            for pid in self._children.values():
                os.waitpid(pid, 0)

    def _handle(self, request: m.ToForkServer) -> None:
        match request:
            case m.Preload(modules):
                self._preload(modules)
            case m.Kill(key) if key in self._children:
                kill_group(self._children[key])
            case m.Fork():
                self._preload((*request.preload, request.entry.partition(":")[0]))
                server = os.getpid()
                if (pid := os.fork()) == 0:
                    self._become_child(request, server)
                self._children[request.key] = pid
                self._link.send_bytes(msgspec.msgpack.encode(m.Event(request.key, Started(pid))))

    def _preload(self, modules: tuple[str, ...]) -> None:
        new = [name for name in modules if name not in self._imported]
        self._imported.update(new)
        gc.disable()  # its passes over the growing heap would take a fifth of the time, and find next to nothing
        for name in new:
            # A child that needs the module will get the same error, and can report it.
            with contextlib.suppress(Exception):
                importlib.import_module(name)
        if new:
            gc.freeze()  # a child's collector then leaves the shared pages untouched
            # torch unregisters its operators at exit, which would take each child a tenth of a second.
            for finalizer in getattr(weakref.finalize, "_registry", ()):
                finalizer.atexit = False
        gc.enable()

    def _reap(self) -> None:
        if (count := _count_oom_kills()) > self._oom_kills:
            self._oom_kills, self._last_oom = count, time.monotonic()
        while self._children and (dead := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)):
            kill_group(dead.si_pid)  # before the wait, while nothing else can have its number
            code = os.waitstatus_to_exitcode(os.waitpid(dead.si_pid, 0)[1])
            out_of_memory = code == -signal.SIGKILL and time.monotonic() - self._last_oom < _OOM_WINDOW_S
            exited = Exited("out_of_memory" if out_of_memory else "exit", code)
            for key in [key for key, pid in self._children.items() if pid == dead.si_pid]:
                del self._children[key]
                self._link.send_bytes(msgspec.msgpack.encode(m.Event(key, exited)))

    def _become_child(self, request: m.Fork, server: int) -> NoReturn:
        code = 1
        try:
            os.setsid()
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            if os.getppid() != server:
                os._exit(code)
            signal.set_wakeup_fd(-1)
            for number in (*_IGNORED_SIGNALS, signal.SIGCHLD):
                signal.signal(number, signal.SIG_DFL)
            self._link.close()
            for descriptor in self._signals:
                os.close(descriptor)
            _set_up_worker(request)
            pkgutil.resolve_name(request.entry)(request.payload)
            code = 0
        except BaseException:
            traceback.print_exc()
        finally:
            try:
                atexit._run_exitfuncs()  # noqa: SLF001
                sys.stdout.flush()
                sys.stderr.flush()
            finally:
                os._exit(code)


def _set_up_worker(request: m.Fork) -> None:
    """Redirect this process's output, and set its variables, working directory and import path."""
    try:
        log = os.open(request.log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    except OSError:  # a full disk may refuse even an empty file
        log = os.open(os.devnull, os.O_WRONLY)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.close(log)
    never_fail_to_print()
    os.environ.clear()
    os.environb.update(request.environment)
    os.chdir(request.cwd)
    sys.path[:] = request.path
    importlib.invalidate_caches()
    with contextlib.suppress(OSError):  # when memory runs out, the kernel should kill a worker, not the driver
        Path("/proc/self/oom_score_adj").write_text("800")


def _count_oom_kills() -> int:
    with contextlib.suppress(OSError):
        for line in Path("/proc/vmstat").read_text().splitlines():
            if line.startswith("oom_kill "):
                return int(line.split()[1])
    return 0


def main(descriptor: int, owner: int) -> NoReturn:
    _Server(descriptor, owner).serve()
    os._exit(0)  # finalising torch takes a second
