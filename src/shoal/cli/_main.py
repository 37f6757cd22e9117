"""Runs a command, and turns its errors and signals into an exit status."""

import contextlib
import io
import os
import pkgutil
import re
import signal
import sys
import threading
from collections.abc import Iterator, Sequence

from shoal import errors
from shoal._base import never_fail_to_print, reader_has_gone, visible
from shoal.cli._flags import parse
from shoal.errors import ShoalError, TrainingFailedError


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. Returns 0, 1 if training failed, 2 for bad input, 130 after Ctrl-C or 141 for a closed pipe.

    Raises:
        SystemExit: With 128 plus the signal's number, after SIGTERM or SIGHUP.
    """
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # users' text must print in any locale
    module, arguments = parse(argv)
    if module in ("_train", "_tune"):
        never_fail_to_print()
    try:
        with _unwinding_signals():
            pkgutil.resolve_name(f"shoal.cli.{module}:run")(**arguments)  # imported only now, so that --help is quick
        sys.stdout.flush()
    except ShoalError as error:
        text, status = _explain(error)
        print(f"error: {visible(text)}", file=sys.stderr)
        return status
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 141 if reader_has_gone() else 0


def _explain(error: ShoalError) -> tuple[str, int]:
    """The text and exit status of an error. A worker's traceback is shown only if Shoal did not foresee it."""
    if not isinstance(error, TrainingFailedError):
        return str(error), 2
    if error.error_type not in errors.__all__:
        return str(error), 1
    advice = re.findall(r"^(?:The worker ran out of memory|Step \d+ is saved).*", str(error), re.MULTILINE)
    bad_input = error.error_type in errors.BAD_INPUT_NAMES
    return "\n".join([error.error_message, *advice]), 2 if bad_input else 1


@contextlib.contextmanager
def _unwinding_signals() -> Iterator[None]:
    """Make SIGTERM and SIGHUP raise, so that the run directory is left in order. `nohup` is respected."""

    def leave(number: int, _: object) -> None:
        raise SystemExit(128 + number)

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(number) is signal.SIG_DFL:
                    stack.callback(signal.signal, number, signal.signal(number, leave))
        yield
