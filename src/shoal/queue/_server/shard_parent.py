"""A shard's parent process, which starts the shard's process again if that is killed or freezes.

The parent holds the shard's files open and touches none of its memory, so the kernel has no reason to kill it.
"""

import os
import select
import signal
import threading
import traceback
from collections.abc import Callable
from typing import NoReturn

_BEAT_S = 0.25


def keep_running(serve: Callable[[], threading.Event], freeze_s: float) -> None:
    """Call `serve` in a child, which starts its threads and lives until the returned event is set."""
    while True:
        beats, beat = os.pipe()
        if not (child := os.fork()):
            os.close(beats)
            _run_child(serve, beat)
        os.close(beat)
        _wait_for_silence(beats, freeze_s)
        os.close(beats)
        os.kill(child, signal.SIGKILL)  # one that is already exiting keeps its status
        # The next child must not start while this one could still write to the memory.
        if (status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) >= 0:
            os._exit(status)


def _run_child(serve: Callable[[], threading.Event], beat: int) -> NoReturn:
    try:
        finished = serve()
        while not finished.wait(_BEAT_S):
            os.write(beat, b".")  # this fails once the parent has gone
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _wait_for_silence(beats: int, freeze_s: float) -> None:
    poll, silent_s = select.poll(), 0.0
    poll.register(beats, select.POLLIN)
    while silent_s < freeze_s:
        silent_s += _BEAT_S  # count waits and not time, or a freeze of the parent would look like silence
        if poll.poll(1000 * _BEAT_S):
            if not os.read(beats, 4096):
                return
            silent_s = 0
