"""In a sampling process: gives each episode a process, sends it calls, and kills it if one takes too long."""

import contextlib
import multiprocessing
import os
import socket
import subprocess
import sys
import time
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import psutil

from shoal._base import allow_many_open, kill_tree, this_process
from shoal.errors import ConfigError
from shoal.rollouts._environments.messages import Call, Failed, Interface, ProcessLost
from shoal.rollouts._user_code import ENV, CodeSpec
from shoal.train import Warn, send_to_controller

_POLL_S, _REMINDER_S = 0.5, 60.0
# A fork hangs in OpenMP if the server has used its threads, as a product of tensors at the top of a file does.
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
_ENTRY = "import sys; sys.path[:] = sys.argv[2:]; from shoal.rollouts._environments.server import main; main()"


@dataclass
class _Process:
    pipe: Connection
    process: psutil.Process

    def kill(self) -> None:
        kill_tree(self.process)
        self.pipe.close()


class EnvironmentPool:
    """The processes are forks of one server, which has imported the user's code. Each serves one episode."""

    def __init__(self, specs: Sequence[CodeSpec], sources: Mapping[Path, bytes], config: Any) -> None:
        allow_many_open()
        self._specs, self._sources, self._timeout = specs, sources, config.env_timeout
        self._files = ", ".join(dict.fromkeys(spec.file or spec.name for spec in specs))
        self._environment = next((spec.name for spec in specs if spec.kind == ENV), "")
        self._of_episodes: dict[Hashable, _Process] = {}
        self._calls: dict[Connection, tuple[Hashable, Call, float]] = {}  # those under way, with their deadlines
        self._start_server()

    @property
    def is_busy(self) -> bool:
        return bool(self._calls)

    def describe(self) -> Interface:
        """A fork does this, since it may import transformers, which the server need not hold."""
        process = self._fork()
        try:
            process.pipe.send(Call("describe"))
            interface: Interface = self._wait_for(process.pipe)
        finally:
            process.kill()
        return interface

    def call(self, episode: Hashable, call: Call) -> None:
        if episode not in self._of_episodes:
            self._of_episodes[episode] = self._fork()
        pipe = self._of_episodes[episode].pipe
        with contextlib.suppress(OSError):  # If the process has ended, `answers` finds that out.
            pipe.send(call)
        self._calls[pipe] = episode, call, time.monotonic() + self._timeout

    def answers(self, timeout: float) -> list[tuple[Any, Any]]:
        """The episodes whose calls have ended, each with its answer or with a `Failed`."""
        ready, now, answers = set(wait(list(self._calls), timeout)), time.monotonic(), []
        for pipe, (episode, call, deadline) in list(self._calls.items()):
            if pipe not in ready and now < deadline:
                continue
            del self._calls[pipe]
            try:
                if pipe not in ready:
                    raise TimeoutError
                answer = pipe.recv()
            except (EOFError, OSError) as error:
                self._of_episodes.pop(episode).kill()
                answer = ProcessLost(f"the process of the episode ended twice, the second time at {self._name(call)}")
                if isinstance(error, TimeoutError):
                    answer = Failed(f"{self._name(call)} took over --env-timeout {self._timeout:g}")
            if isinstance(answer, ConfigError):
                raise answer
            answers.append((episode, answer))
        return answers

    def release(self, episode: Hashable) -> None:
        """The episode has ended. Its process cleans up, and exits."""
        if episode in self._of_episodes:
            self._of_episodes.pop(episode).pipe.close()

    def abandon(self) -> None:
        """Ends the episodes that are under way."""
        self._calls.clear()
        while self._of_episodes:
            self._of_episodes.popitem()[1].kill()

    def close(self) -> None:
        self.abandon()
        self._stop_server()

    def _name(self, call: Call) -> str:
        if call.method == "call_tool":
            return str(call.arguments[0])
        return f"{self._environment}.{call.method}" if call.method != "finish" else f"the end of {self._environment}"

    def _start_server(self) -> None:
        self._server_pipe, theirs = multiprocessing.Pipe()
        with theirs:  # A fork of this process would inherit its threads' locks and its hold on the GPU.
            command = [sys.executable, "-c", _ENTRY, str(theirs.fileno()), *sys.path]
            self._server = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, env=os.environ | _ONE_THREAD, pass_fds=[theirs.fileno()]
            )
        try:
            self._server_pipe.send((self._specs, self._sources))
            self._wait_for(self._server_pipe)
        except BaseException:
            self._stop_server()
            raise

    def _stop_server(self) -> None:
        self._server.kill()
        self._server.wait()
        self._server_pipe.close()

    def _fork(self) -> _Process:
        while True:
            ours, theirs = multiprocessing.Pipe()
            with contextlib.suppress(EOFError, OSError, psutil.NoSuchProcess):
                with theirs, socket.fromfd(self._server_pipe.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as link:
                    socket.send_fds(link, [b"+"], [theirs.fileno()])
                if ours.poll(_REMINDER_S):
                    return _Process(ours, psutil.Process(ours.recv()))
            ours.close()
            self._stop_server()  # It has been killed, or is frozen. The processes that it has forked go on.
            self._start_server()

    def _wait_for(self, pipe: Connection) -> Any:
        """Loading the user's code has no time limit, since that may fetch a model or build an index."""
        remind_at = time.monotonic() + _REMINDER_S
        while not pipe.poll(_POLL_S):
            this_process.mark_progress()
            if time.monotonic() >= remind_at:
                remind_at += _REMINDER_S
                send_to_controller(Warn("waiting", f"Waiting for {self._files} to be imported."))
        try:
            answer = pipe.recv()
        except (EOFError, OSError):  # It is no ConfigError, since the process may have been killed from outside.
            raise ChildProcessError(f"The process that was importing {self._files} has ended.") from None
        if isinstance(answer, Exception):
            raise ConfigError(str(answer))
        return answer
