"""Waiting, and looking at processes and run directories."""

import contextlib
import json
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parent.parent
GSM8K = ROOT.parent / "shared" / "data" / "gsm8k"


def wait_for(condition, what, timeout=240):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out after {timeout} s waiting for {what}"
        time.sleep(0.01)
    return value


def first_time(marker):
    """True for exactly one caller, among all processes."""
    try:
        os.close(os.open(marker, os.O_CREAT | os.O_EXCL))
    except FileExistsError:
        return False
    return True


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def send(number, victims):
    for pid in victims:
        with contextlib.suppress(ProcessLookupError):  # a frozen one may have been evicted
            os.kill(pid, number)
    return victims


def worker_processes():
    """The children of this process's fork servers."""
    found = []
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.NoSuchProcess):
            if "_fork_server" in " ".join(child.cmdline()):
                found += child.children(recursive=True)
    return found


def read_lines(path):
    """The whole lines of a JSON Lines file that may be growing, or absent."""
    text = Path(path).read_text() if Path(path).exists() else ""
    return [json.loads(line) for line in text.split("\n")[:-1]]


def events(run, kind=None):
    return [event for event in read_lines(Path(run, "events.jsonl")) if kind in (None, event["event"])]


def status(run):
    path = Path(run, "status.json")
    return json.loads(path.read_text()) if path.exists() else {"state": None, "step": 0, "workers": []}


def run_with_own_mounts(script, folder):
    """Runs Python code, given `folder`, where it may mount what no other process sees."""
    private = ["unshare", "--map-root-user", "--mount"]
    if subprocess.run([*private, "mount", "-t", "tmpfs", "tmpfs", folder], capture_output=True).returncode:
        pytest.skip("this user may not mount in a namespace")
    return subprocess.run([*private, sys.executable, "-c", script, folder], cwd=ROOT, capture_output=True, text=True)


@contextlib.contextmanager
def fitting(trainer):
    """`trainer.fit()` in a thread, as a future. The run is stopped if the block leaves it going."""
    future = Future()

    def fit():
        try:
            future.set_result(trainer.fit())
        except BaseException as error:
            future.set_exception(error)

    thread = threading.Thread(target=fit, daemon=True)
    thread.start()
    try:
        yield future
    finally:
        if not future.done():
            trainer.stop()
        thread.join(90)
