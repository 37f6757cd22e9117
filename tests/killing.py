"""Kills a process with SIGKILL just before its Nth write to a folder."""

import functools
import itertools
import json
import os
import queue
import signal
import subprocess
import sys
import traceback
from pathlib import Path
from types import SimpleNamespace

from shoal._base import atomic_writes
from shoal._base import earlier_exports as kept_exports
from shoal.cluster._environment import worker_environment
from shoal.cluster._fork_server import server as _forkserver
from shoal.cluster._fork_server.handle import fork_server_for
from shoal.cluster._runtime import Exited, ProcessSpec
from tests.support import ROOT

_CHANGES = {"os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.link", "os.symlink", "os.chmod", "os.utime"}


def arm(folder, number, *, nfs=False, trace=None):
    """From now on, count this process's writes. With `nfs`, no two folders can be exchanged."""
    pid, count, exchange = os.getpid(), itertools.count(), atomic_writes.exchange

    def on_write(event, path):
        # A name without a folder is relative to one that `rmtree` has open.
        if os.getpid() == pid and (str(path).startswith(str(folder)) or "/" not in str(path)):
            if trace is not None:
                os.write(trace, f"{event} {path}\n".encode())
            if next(count) == number:
                os.kill(pid, signal.SIGKILL)

    def hook(event, arguments):
        if event in _CHANGES:
            on_write(event, arguments[1] if event in ("os.rename", "os.link", "os.symlink") else arguments[0])
        elif event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR) and not isinstance(arguments[0], int):
            on_write(event, arguments[0])

    def audited_exchange(first, second):
        on_write("exchange", first)
        return not nfs and exchange(first, second)

    atomic_writes.exchange = kept_exports.exchange = audited_exchange
    sys.addaudithook(hook)


def killed_at(folder, number, action, *, nfs=False):
    """Call `action`, which must not need torch, in a fork. False if it made too few writes to be killed."""
    if (pid := os.fork()) == 0:
        try:
            arm(folder, number, nfs=nfs)
            action()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert code in (0, -signal.SIGKILL)
    return code != 0


def in_a_small_process(test):
    """Run a test in a new interpreter, which forks far faster than one that has imported torch."""

    @functools.wraps(test)
    def run(**arguments):
        imports = f"import os; from pathlib import PosixPath; from {test.__module__} import {test.__name__} as test"
        # A flush takes most of the time, and makes no difference to what a kill leaves.
        call = f"{imports}; os.fsync = lambda _: None; test.__wrapped__(**{arguments})"
        done = subprocess.run([sys.executable, "-c", call], cwd=ROOT, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stderr[-4000:]

    return run


def command_killed_at(folder, number, words):
    """Run `shoal` in a fork of the warm fork server. Returns whether it was killed, and the writes that it came to."""
    log, trace, events = folder.with_suffix(".log"), folder.with_suffix(".writes"), queue.SimpleQueue()
    payload = json.dumps([str(folder), number, str(trace), list(map(str, words))]).encode()
    spec = ProcessSpec(entry="tests.killing:_command", payload=payload, log=log, preload=_DRIVER_MODULES)
    fork_server_for(environment := worker_environment()).spawn(spec, environment, events.put)
    while not isinstance(event := events.get(timeout=240), Exited):
        pass
    assert event.code in (0, -signal.SIGKILL), log.read_text()
    return event.code != 0, trace.read_text().splitlines()


_DRIVER_MODULES = (
    "shoal.cli._train",
    "shoal.recipes._run.launching",
    "shoal.recipes._run.learner",
    "transformers.models.llama.modeling_llama",
)


def _command(payload):
    from shoal.cli import main
    from shoal.cluster._fork_server import handle as _spawner

    folder, number, trace, words = json.loads(payload)
    _spawner.subprocess = SimpleNamespace(**vars(subprocess) | {"Popen": _fork_the_fork_server})
    arm(folder, number, trace=os.open(trace, os.O_WRONLY | os.O_CREAT | os.O_TRUNC))
    assert main(words) == 0


def _fork_the_fork_server(command, *, pass_fds, **_):
    """In place of a new interpreter, which would import torch again for each kill."""
    owner = os.getpid()
    if (pid := os.fork()) == 0:
        os.setsid()
        # The run's lock is among them.
        for descriptor in {int(path.name) for path in Path("/proc/self/fd").iterdir()} - {0, 1, 2, *pass_fds}:
            os.dup2(0, descriptor)
        _forkserver.main(pass_fds[0], owner)
    return SimpleNamespace(pid=pid, wait=functools.cache(lambda: os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])))
