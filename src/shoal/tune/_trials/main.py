"""A trial's process: it calls the trial's function once, and is the driver of that function's trainers."""

import contextlib
import functools
import itertools
import logging
import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from shoal._base import catch_sigterm, this_process
from shoal._runs import Checkpoint, FileClient, RunDirectory, WriteRetrier
from shoal._supervision import Boot, describe_error, reseed, unpickled, warm_modules
from shoal.errors import ConfigError, TrainingFailedError, UsageError
from shoal.train import report
from shoal.tune import _messages as m
from shoal.tune._trials.trial_cluster import AWAITS_TURN, SweepLink, TrialCluster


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
        self._pid = os.getpid()
        self._serials, self._runs = itertools.count(job.reports), itertools.count(1)

    def run(self) -> m.Ended:
        error = None
        try:
            try:
                self._inside = True
                self._raise_if_stopped()
                function, takes_config = unpickled(self.job.function)
                arguments = [pickle.loads(self.job.config)] if takes_config else []
                if isinstance(returned := function(*arguments), Mapping):
                    report(returned)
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
        self.link.mark_progress()
        if checkpoint is not None:
            with checkpoint.as_directory() as folder:

                def copy() -> None:
                    report.files = self._file_client.send(Path(folder))

                self._retrier.run(copy)
            report.forwarded = {run: len(reports) for run, reports in self.forwarded.items()}
        if checkpoint is not None or self.job.may_be_pruned:
            self.link.ask(report)
        else:
            self.link.send(report)
        self._raise_if_stopped()
        return report.serial

    def locate_run(self, storage_path: str | None) -> str:
        suffix = "" if (number := next(self._runs)) == 1 else f"-{number}"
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
