"""The process that imports the user's environment and tools, and forks a process for each episode."""

import contextlib
import ctypes
import os
import signal
import socket
import sys
import traceback
from multiprocessing.connection import Connection

import psutil

from shoal._base import kill_tree
from shoal.errors import ConfigError
from shoal.rollouts._environments.host import EpisodeHost
from shoal.rollouts._environments.messages import Failed
from shoal.rollouts._user_code import pin_sources

_PR_SET_CHILD_SUBREAPER = 36
_CLOSING_S = 30


def main() -> None:
    pipe = Connection(int(sys.argv[1]))
    os.set_inheritable(pipe.fileno(), False)
    del sys.argv[1:]
    specs, sources = pipe.recv()
    pin_sources(sources)
    try:
        host = EpisodeHost(specs)
    except ConfigError as error:
        pipe.send(error)
        return
    pipe.send(None)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that ended forks leave no zombies
    link = socket.fromfd(pipe.fileno(), socket.AF_UNIX, socket.SOCK_STREAM)
    while descriptors := socket.recv_fds(link, 1, 1)[1]:
        _flush()
        if os.fork() == 0:
            link.close()
            pipe.close()
            try:
                _serve(host, Connection(descriptors[0]))
            except BaseException:
                traceback.print_exc()
            finally:
                _flush()
                os._exit(0)
        os.close(descriptors[0])
    os._exit(0)  # The user's code may have left threads that would keep it alive.


def _serve(host: EpisodeHost, pipe: Connection) -> None:
    os.set_inheritable(pipe.fileno(), False)
    for number in (signal.SIGCHLD, signal.SIGTERM):  # A tool must be able to wait for a program, and to end it.
        signal.signal(number, signal.SIG_DFL)
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)  # A program that it starts in the background stays its child.
    with contextlib.suppress(EOFError, ConnectionError):  # The episode has ended, or the sampling process has.
        pipe.send(os.getpid())
        while True:
            method, arguments = pipe.recv()
            try:
                answer = getattr(host, method)(*arguments)
            except (Failed, ConfigError) as error:
                answer = error
            _flush()
            pipe.send(answer)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(_CLOSING_S)  # Nothing else watches this process any more.
    host.close()  # `finish` has done that, unless the episode failed.
    _flush()
    with contextlib.suppress(ChildProcessError):  # It seldom has children, and listing them reads all of /proc.
        os.waitpid(-1, os.WNOHANG)
        kill_tree(psutil.Process())


def _flush() -> None:
    for stream in filter(None, (sys.__stdout__, sys.__stderr__)):
        stream.flush()
