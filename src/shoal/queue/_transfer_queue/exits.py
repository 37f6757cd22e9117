"""Tells a consumer that has finished from one that has failed, so that only the first acknowledges its last rows."""

import multiprocessing.util
import sys
import traceback
from collections.abc import Callable


def is_failing() -> bool:
    """Return whether an exception is on its way out, as in a `finally` block that was reached by one."""
    error = sys.exc_info()[1]
    return error is not None and not (isinstance(error, SystemExit) and not error.code)


def at_exit(end: Callable[[bool], None]) -> Callable[[], None]:
    """When this process exits, call `end` with whether it may have failed. Return a function that cancels this."""

    def run() -> None:
        end(is_failing() or hasattr(sys, "last_value") or _child_has_failed())

    # Unlike `atexit`, this also runs in the children of `multiprocessing`.
    return multiprocessing.util.Finalize(None, run, exitpriority=0).cancel


def _child_has_failed() -> bool:
    """From Python 3.12 on, a child of `multiprocessing` has turned its exception into an exit code by now."""
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_qualname == "BaseProcess._bootstrap")
    return any(frame.f_locals.get("exitcode") for frame in frames)
