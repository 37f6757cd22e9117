"""A trial's process: it calls the trial's function once, and is the driver of that function's trainers."""

import contextlib
import functools
import inspect
import itertools
import logging
import numbers
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from shoal._base import catch_sigterm, this_process
from shoal._runs import MANIFEST, Checkpoint, FileClient, Result, RunDirectory, WriteRetrier
from shoal._supervision import Boot, describe_error, reseed, unpickled, warm_modules
from shoal.errors import ConfigError, TrainingFailedError, UsageError
from shoal.train import report
from shoal.tune import _messages as m
from shoal.tune._config import RETURNED
from shoal.tune._trials.trial_cluster import AWAITS_TURN, SweepLink, TrialCluster

_FILE_CLOCK_LAG_S = 1.0  # Some file systems keep times in whole seconds.


class Stopped(BaseException):
    """Unwinds the function. It is no `Exception`, so that users' handlers let it pass."""


class Forwarded(NamedTuple):
    serial: int
    metrics: dict[str, Any]


class RunningTrial:
    """This process's `this_process.trial`, through which `report`, the trainers and the cluster find the sweep."""

    def __init__(self, boot: Boot) -> None:
        self._stops = 0  # 1 to save and stop, and 2 to stop at once, as a trainer counts them
        self._trainers: dict[Callable[[], None], int] = {}  # how to stop each, and how often that has been done
        self._lock = threading.RLock()  # re-entrant, since the signal's handler takes it
        self._inside = self._unwinding = False
        catch_sigterm(self._on_sigterm)
        link = self.link = SweepLink(boot, self._on_stop)
        job: m.Job = link.call("job", returns=m.Job)
        self.job, self.cluster = job, TrialCluster(link, job)
        self._file_client = FileClient(job.file_server, RunDirectory(job.folder).staging, "trial", link.mark_progress)
        self._retrier = WriteRetrier(lambda text: link.tell("warn", "checkpoint_failed", text))
        self.forwarded: dict[str, list[Forwarded | None]] = {
            run: [None] * count for run, count in job.forwarded.items()
        }
        """The reports of each trainer's run. None is one from before the trial's checkpoint."""
        self._pid, self._reported_at, self.name = os.getpid(), time.monotonic(), job.trial_id
        self._started_at = time.time() - _FILE_CLOCK_LAG_S
        self._serials, self._runs = itertools.count(job.reports), itertools.count(1)

    def run(self) -> m.Ended:
        error = None
        try:
            try:
                self._inside = True
                self._raise_if_stopped()
                function, takes_config = unpickled(self.job.function)
                arguments = [pickle.loads(self.job.config)] if takes_config else []
                self.name = f"{getattr(getattr(function, 'func', function), '__name__', 'trial')}_{self.job.trial_id}"
                os.environ["TUNE_ORIG_WORKING_DIR"] = str(Path.cwd())  # Ray Tune's scripts find their files by it.
                if self.job.own_directory:
                    (folder := Path(self.job.folder, "files")).mkdir(parents=True, exist_ok=True)
                    sys.path[:] = [str(Path(path).absolute()) for path in sys.path]
                    os.chdir(folder)
                self._reported_at = time.monotonic()
                returned = function(*arguments)
                for value in returned if inspect.isgenerator(returned) else [returned]:
                    self._report_returned(value)
            finally:
                self._inside = False
        except BaseException as raised:
            if not (self._unwinding or (isinstance(raised, SystemExit) and not raised.code)):
                traceback.print_exc()
                error = describe_error(raised)
                if isinstance(raised, TrainingFailedError):  # What matters is the exception of the trainer's worker.
                    error.type, error.message = raised.error_type or error.type, raised.error_message
        self._file_client.close()
        return m.Ended(error, self._unwinding, warm_modules())

    def _report_returned(self, value: Any) -> None:
        if isinstance(value, Mapping):
            if value:
                report(value)
        elif isinstance(value, numbers.Real) or getattr(value, "shape", None) in ((), (1,)):
            report({RETURNED: value})
        elif not isinstance(value, Result | None):
            text = f"Trial {self.job.trial_id} returned a {type(value).__name__}, which is not recorded. Return a dict."
            self.link.tell("warn", "return_value", text)

    @functools.cached_property
    def checkpoint(self) -> Checkpoint | None:
        if (folder := self.job.checkpoint) is None:
            return None
        self.link.tell("resumed")
        return Checkpoint(str(self._file_client.fetch(Path(folder), lambda: None)))

    def report(
        self, metrics: dict[str, Any], checkpoint: Checkpoint | None, name: str | None, *, is_repeat: bool = False
    ) -> int:
        """Returns the number by which the report can be taken back."""
        if os.getpid() != self._pid:
            raise UsageError("A trial's child process cannot report. Return the values, and report them in the trial.")
        report = m.Report(next(self._serials), metrics, None, name, is_repeat=is_repeat)
        report.seconds = time.monotonic() - self._reported_at
        self.link.mark_progress()
        if checkpoint is not None:
            with checkpoint.as_directory() as folder:

                def copy() -> None:
                    report.files = self._file_client.send(Path(folder))

                self._retrier.run(copy)
                if not Path(folder, MANIFEST).exists() and _has_changed(Path(folder), self._started_at):
                    report.folder = os.fsencode(Path(folder).resolve())
            report.forwarded = {run: len(reports) for run, reports in self.forwarded.items()}
        if checkpoint is not None or self.job.may_be_last or metrics.get("done") is True:
            self.link.ask(report)
        else:
            self.link.send(report)
        self._reported_at = time.monotonic()
        self._raise_if_stopped()
        return report.serial

    def locate_run(self, storage_path: str | None) -> str:
        suffix = "" if (number := next(self._runs)) == 1 else f"-{number}"
        if self.job.in_population and self.job.checkpoint:  # The earlier runs had other weights, and another config.
            suffix = f"-after-{Path(self.job.checkpoint).name}{suffix}"
        if storage_path is not None:
            return f"{storage_path.rstrip('/')}/run-{self.job.trial_id}{suffix}"
        if not self._file_client.shares_disk:
            text = (
                f"The node of trial {self.job.trial_id} cannot see the sweep's folder, so its trainer's run is kept "
                "on that node alone. Use storage that the nodes share, or with_resources(function, {})."
            )
            self.link.tell("warn", "unshared_storage", text)
        return f"{self.job.folder}/run{suffix}"

    def adopt_run(self, location: str) -> None:
        if (owner := self.link.call("claim_run", location, returns=str)) != self.job.trial_id:
            raise ConfigError(
                f"{location} is the run of trial {owner}, which this trial's trainer would resume. Leave out the "
                "trainer's name, or put tune.get_context().get_trial_id() in it."
            )

    @contextlib.contextmanager
    def deferring(self, stop: Callable[[], None]) -> Iterator[None]:
        with self._lock:
            self._trainers[stop] = 0
            self._stop_trainers()
        try:
            yield
        finally:
            with self._lock:
                del self._trainers[stop]
        self._interrupt()
        self._raise_if_stopped()

    def _on_stop(self, stop: m.Stop) -> None:
        self._stops = max(self._stops, 1 if stop.save else 2)
        self._stop_trainers()
        self._interrupt()

    def _on_sigterm(self, *_: object) -> None:
        self._stops = max(self._stops, 1)
        self._stop_trainers()
        if not self._unwinding:
            self._raise_if_stopped()

    def _stop_trainers(self) -> None:
        with self._lock:
            for stop, done in self._trainers.items():
                self._trainers[stop] = self._stops
                for _ in range(done, self._stops):
                    stop()

    def _interrupt(self) -> None:
        """A signal makes the main thread raise `Stopped`, whatever it is waiting for."""
        if self._stops and not self._trainers:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    def _raise_if_stopped(self) -> None:
        if self._stops and self._inside and not self._trainers:
            self._unwinding |= threading.current_thread() is threading.main_thread()
            raise Stopped


def _has_changed(folder: Path, since: float) -> bool:
    """Trials may all report a folder that none of them writes."""
    try:
        return any(path.stat().st_ctime >= since for path in folder.rglob("*"))
    except OSError:  # A file has just gone.
        return True


def main(payload: bytes) -> None:
    trial = this_process.trial = RunningTrial(msgspec.msgpack.decode(payload, type=Boot))
    reseed()
    if "OMP_NUM_THREADS" not in os.environ:  # Each trial would otherwise use every core.
        os.environ["OMP_NUM_THREADS"] = str(trial.job.threads)
        if (torch := sys.modules.get("torch")) is not None:
            torch.set_num_threads(trial.job.threads)
    # It is normal for a trial's trainer to wait for its turn. The sweep warns if waiting will not be enough.
    logging.getLogger("shoal").addFilter(lambda record: AWAITS_TURN not in record.getMessage())
    trial.link.ask(trial.run())
