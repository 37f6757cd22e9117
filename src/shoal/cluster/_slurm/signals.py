"""Slurm's warning that a job's time is nearly up: SIGUSR1, which the user asks for with `--signal=USR1@SECONDS`."""

import contextlib
import logging
import signal
import threading
from collections.abc import Callable, Iterator

from shoal.cluster._slurm.job import Job, ask
from shoal.errors import ClusterError

_log = logging.getLogger("shoal")
_warned = threading.Event()


@contextlib.contextmanager
def requeue_when_warned(job: Job, obstacle: Callable[[], str | None]) -> Iterator[None]:
    """Make the warning act as SIGTERM does. If it ends the block, requeue the job, unless `obstacle` says why not.

    Only the main thread can handle signals, and a handler of the user's own is left in place.
    """
    _warned.clear()
    try:
        with contextlib.ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for number, handler in ((signal.SIGUSR1, _on_warning), (signal.SIGTERM, _unwind)):
                    if signal.getsignal(number) is signal.SIG_DFL:
                        stack.callback(signal.signal, number, signal.signal(number, handler))
            yield
    except SystemExit:
        if _warned.is_set():
            _requeue(job, obstacle())
        raise


def pass_on_warning() -> None:
    """For an agent that has got the warning. Without `B:` in `--signal`, Slurm sends it only to job steps."""
    if signal.getsignal(signal.SIGUSR1) is _on_warning:
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR1)


def _on_warning(*_: object) -> None:
    if not _warned.is_set():
        _warned.set()
        signal.raise_signal(signal.SIGTERM)


def _unwind(number: int, _: object) -> None:
    raise SystemExit(128 + number)


def _requeue(job: Job, obstacle: str | None) -> None:
    if obstacle is None:
        try:
            _log.warning("The time of job %s is nearly up, so it goes back into the queue.", job.name)
            ask("scontrol", "requeue", job.name)
            return
        except ClusterError as error:
            obstacle = f"Slurm said: {str(error).rstrip('.')}. Submit it again, and next time give it --requeue."
    _log.warning("Job %s is not requeued. %s", job.name, obstacle)
