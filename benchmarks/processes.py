"""Runs one side of a benchmark, and leaves none of its processes behind."""

import ctypes
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parent.parent

_PR_SET_CHILD_SUBREAPER = 36
_TIMEOUT_S = 1800
_ENVIRONMENT = {
    "PYTHONPATH": f"{ROOT}:{ROOT / 'src'}",  # the peers' environment has no Shoal of its own
    "HF_HUB_OFFLINE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "RAY_USAGE_STATS_ENABLED": "0",
    "CUDA_VISIBLE_DEVICES": "",
}
_services: list[psutil.Process] = []


class TrialError(RuntimeError):
    """A side failed, or did not do what was to be measured."""


@dataclass(frozen=True)
class Trial:
    """A finished run. `started` is on the monotonic clock, which all processes share."""

    directory: Path
    started: float
    peak_bytes: int


@contextmanager
def run_trial(
    command: Sequence[object],
    environment: Mapping[str, str] | None = None,
    *,
    watch_memory: bool = False,
    timeout_s: float = _TIMEOUT_S,
) -> Iterator[Trial]:
    """Runs `command` to its end in a scratch directory, which lasts as long as the context."""
    # Orphans then become our children, so that they can be measured and killed.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    with tempfile.TemporaryDirectory(prefix="bench") as scratch:
        log = Path(scratch, "output.log")
        with log.open("wb") as output:
            started = time.monotonic()
            process = subprocess.Popen(
                [str(word) for word in command],
                cwd=scratch,
                env={**_environment(), **(environment or {})},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        try:
            peak = _wait(process, started + timeout_s, watch_memory)
            status = process.poll()
        finally:
            _kill_descendants()
            process.wait()
        if status != 0:
            outcome = "timed out" if status is None else f"exited with status {status}"
            raise TrialError(f"{outcome}:\n{log.read_text(errors='replace')[-3000:]}")
        yield Trial(Path(scratch), started, peak)


@contextmanager
def service(command: Sequence[object]) -> Iterator[str]:
    """Keeps `command` running through several trials. Gives the first line that it prints, once it is ready."""
    with tempfile.TemporaryDirectory(prefix="bench") as scratch:
        words = [str(word) for word in command]
        process = subprocess.Popen(words, cwd=scratch, env=_environment(), stdout=subprocess.PIPE, text=True)
        _services.append(psutil.Process(process.pid))
        try:
            assert process.stdout is not None
            if not (line := process.stdout.readline().strip()):
                raise TrialError(f"{words[-1]} did not start")
            yield line
        finally:
            _services.pop()
            _kill_descendants()


def _environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name != "GLIBC_TUNABLES"} | _ENVIRONMENT


def _wait(process: subprocess.Popen[bytes], deadline: float, watch_memory: bool) -> int:
    """Returns the peak proportional set size of all descendants, in which a shared page counts once."""
    peak = peak_rss = 0
    while process.poll() is None and time.monotonic() < deadline:
        time.sleep(0.2)
        if watch_memory:
            with suppress(psutil.Error):
                tree = psutil.Process().children(recursive=True)
                rss = sum(member.memory_info().rss for member in tree)
                # Reading PSS walks the page tables and slows the process, so it is read only at new highs.
                if rss > peak_rss * 1.005:
                    peak = max(peak, sum(member.memory_full_info().pss for member in tree))
                    peak_rss = rss
    return peak


def _kill_descendants() -> None:
    def doomed() -> list[psutil.Process]:
        roots = [child for child in psutil.Process().children() if child not in _services]
        with suppress(psutil.NoSuchProcess):
            return [member for root in roots for member in (root, *root.children(recursive=True))]
        return roots

    while descendants := doomed():
        for descendant in descendants:
            with suppress(psutil.NoSuchProcess):
                descendant.kill()
        psutil.wait_procs(descendants, timeout=5)
