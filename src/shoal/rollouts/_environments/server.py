"""The process that imports the user's environment and tools, and forks a process for episodes whenever it is asked."""

import os
import signal
import socket
import sys
import traceback
from multiprocessing.connection import Connection

from shoal.errors import ConfigError
from shoal.rollouts._environments.host import EpisodeHost
from shoal.rollouts._environments.messages import Failed
from shoal.rollouts._user_code import pin_sources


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
            except (EOFError, ConnectionError):  # The sampling process has gone.
                pass
            except BaseException:
                traceback.print_exc()
            os._exit(0)
        os.close(descriptors[0])
    os._exit(0)  # The user's code may have left threads that would keep it alive.


def _serve(host: EpisodeHost, pipe: Connection) -> None:
    os.set_inheritable(pipe.fileno(), False)
    for number in (signal.SIGCHLD, signal.SIGTERM):  # A tool must be able to wait for a program, and to end it.
        signal.signal(number, signal.SIG_DFL)
    pipe.send(os.getpid())
    while True:
        method, arguments = pipe.recv()
        try:
            answer = getattr(host, method)(*arguments)
        except (Failed, ConfigError) as error:
            answer = error
        _flush()
        pipe.send(answer)


def _flush() -> None:
    for stream in filter(None, (sys.__stdout__, sys.__stderr__)):
        stream.flush()
