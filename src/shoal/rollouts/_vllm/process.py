"""The processes of one vLLM server. They form a group, which ends when the process that started them does."""

import collections
import contextlib
import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence

import psutil

# A second process waits on a pipe. However the owner ends, that closes, and the process then kills its whole group.
_GUARD = 'exec 3<&0; (trap "" TERM INT HUP; read -r _ <&3; kill -KILL 0) >/dev/null 2>&1 & exec "$@" </dev/null 3<&-'
_LOOK_S, _FROZEN_S, _END_S = 1.0, 5.0, 30.0
_ERROR = re.compile(r"\w*(Error|Exception): |\berror: |Value error")
_LAST_LINES, _ERROR_LINES, _LINE_LENGTH = 6, 6, 400


class ServerProcess:
    """Its output is copied to this process's, and so to the run's logs."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        self._process = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD, "sh", *command],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self._root, self._members = psutil.Process(self._process.pid), set[psutil.Process]()
        self._look_at = self._running_at = time.monotonic()
        self._was_stopped = False
        self._last = collections.deque[str](maxlen=_LAST_LINES)
        self._errors = collections.deque[str](maxlen=_ERROR_LINES)
        self._copier = threading.Thread(target=self._copy_output, name="shoal-vllm-output", daemon=True)
        self._copier.start()

    @property
    def exit_code(self) -> int | None:
        return self._process.poll()

    def fault(self) -> str | None:
        """What has become of the server, if it has ended or any of its processes is frozen."""
        if (code := self.exit_code) is not None:
            return f"was ended by signal {-code}" if code < 0 else f"exited with status {code}"
        if (now := time.monotonic()) >= self._look_at:
            is_stopped = any(_status(one) == psutil.STATUS_STOPPED for one in self._find_members())
            if not (is_stopped and self._was_stopped):
                self._running_at = now
            self._look_at, self._was_stopped = now + _LOOK_S, is_stopped
            if now - self._running_at >= _FROZEN_S:
                return "is frozen"
        return None

    def kill(self) -> None:
        """Returns once the processes are gone, and with them their hold on the GPU."""
        members, deadline = self._find_members(), time.monotonic() + _END_S
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        for one in members:  # A wrapper may have put some in another group.
            with contextlib.suppress(psutil.NoSuchProcess):
                one.kill()
        while any(_status(one) != psutil.STATUS_ZOMBIE for one in members) and time.monotonic() < deadline:
            time.sleep(0.02)
        self._process.poll()
        assert self._process.stdin is not None
        self._process.stdin.close()
        self._copier.join(_LOOK_S)

    def last_words(self) -> str:
        """The end of its output. The engine's own error comes long before that, so lines with errors are added."""
        last = list(self._last)
        return "\n".join([*(line for line in list(self._errors) if line not in last), *last])

    def _find_members(self) -> set[psutil.Process]:
        """Those that were found earlier are kept, since the engine is no child of ours once the API has died."""
        with contextlib.suppress(psutil.NoSuchProcess):
            self._members |= {self._root, *self._root.children(recursive=True)}
        return self._members

    def _copy_output(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as output:
            for data in output:
                if line := data.decode(errors="replace").rstrip():
                    print(f"[vllm] {line}", file=sys.stderr, flush=True)
                    self._last.append(line[:_LINE_LENGTH])
                    if _ERROR.search(line):
                        self._errors.append(line[:_LINE_LENGTH])


def _status(process: psutil.Process) -> str:
    with contextlib.suppress(psutil.NoSuchProcess):
        if process.is_running():
            return process.status()
    return psutil.STATUS_ZOMBIE
