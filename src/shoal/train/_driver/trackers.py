"""Callbacks that send a run's numbers to TensorBoard, or to Weights & Biases. Neither can stop or slow the run."""

import functools
import inspect
import io
import logging
import os
import socket
import time
import uuid
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import msgspec
import xxhash

from shoal._base import expand, require
from shoal._runs import Callback, Checkpoint, Result, flattened, url_of
from shoal.errors import ConfigError
from shoal.train._driver.tracker_thread import TrackerThread

_RUN = ""  # in place of a trial's id
_WANDB_TIMEOUT_S = 20.0  # less than the thread is waited for at the end of a run


class _Point(NamedTuple):
    step: int
    numbers: dict[str, float]
    time: float
    counted: bool
    """The report named no step, so its count stands for one."""
    restarted: bool
    """The function has been entered, or the loop has gone back, since the last report."""


class _Tracker(Callback):
    """It keeps one *stream* for the run, or one for each trial of a sweep. Only its thread writes to them."""

    _title: ClassVar[str]

    def on_start(self, path: str) -> None:
        """Start the thread that writes to the tracker."""
        self._path, self._in_sweep = path, True
        self._thread = TrackerThread(self._title)
        self._streams: dict[str, _EventFile | _WandbRun] = {}
        self._reports: dict[str, int] = {}  # how many each stream has had
        self._first: dict[str, dict[str, Any]] = {}  # each stream's first report
        self._configs: dict[str, dict[str, Any]] = {}
        self._restarted: set[str] = set()

    def on_history(self, path: str, rows: list[dict[str, Any]], kept: Any) -> None:
        """Count the reports that a resumed or replayed run keeps."""
        self._in_sweep = False
        self._recall(_RUN, rows)

    def on_event(self, event: dict[str, Any]) -> None:
        """Note each start of a function, since its reports may then repeat earlier steps."""
        match event["event"]:
            case "trial_started":
                self._configs[event["trial_id"]] = event["config"]
                self._restarted.add(event["trial_id"])
            case "group_started":
                self._restarted.add(_RUN)
            case "sweep_ended":
                self._thread.close()

    def on_report(self, metrics: dict[str, Any], checkpoint: Checkpoint | None) -> None:
        """Send the report's numbers, without waiting for the tracker."""
        name = metrics["trial_id"] if self._in_sweep else _RUN
        if name not in self._reports:  # the trial's history ends with this report
            self._recall(name, Result.from_path(Path(self._path, "trials", name)).history[:-1])
        self._reports[name] += 1
        self._first.setdefault(name, {key: metrics[key] for key in metrics if key != "trial_id"})
        if name not in self._streams:
            self._streams[name] = self._new_stream(name)
        counted = type(metrics.get("step")) is not int
        numbers = {key: value for key, value in flattened(metrics).items() if isinstance(value, int | float)}
        numbers.pop("step", None)
        step = self._reports[name] if counted else metrics["step"]
        point = _Point(step, numbers, time.time(), counted, name in self._restarted)
        self._restarted.discard(name)
        self._thread.put(functools.partial(self._streams[name].write, point), is_report=True)

    def on_end(self, result: Result) -> None:
        """Close the stream. At the end of a run, wait up to about 30 s for the reports that are left."""
        self._reports.pop(name := getattr(result, "trial_id", _RUN), None)
        if (stream := self._streams.pop(name, None)) is not None:
            self._thread.put(functools.partial(stream.close, failed=result.error is not None), is_report=False)
        if not self._in_sweep:
            self._thread.close()

    def _recall(self, name: str, rows: list[dict[str, Any]]) -> None:
        self._reports[name] = len(rows)
        self._restarted.add(name)
        if rows:
            self._first[name] = rows[0]

    def _new_stream(self, name: str) -> "_EventFile | _WandbRun":
        """It must not touch the disk or the network yet."""
        raise NotImplementedError


class TensorBoardCallback(_Tracker):
    """Writes each number that is reported, at its `step` or else at the report's count. A replay replaces its steps.

    Args:
        log_dir: By default `tensorboard` in the run's directory. In a sweep, each trial has a folder in it.
    """

    _title = "TensorBoard"

    def __init__(self, log_dir: str | os.PathLike[str] | None = None) -> None:
        require("tensorboard", "tensorboard")
        if log_dir is not None:
            if not isinstance(log_dir, str | os.PathLike) or url_of(log_dir):
                raise ConfigError(f"TensorBoard's log_dir must be a folder on this machine, not {log_dir!r}.")
            folder = expand(Path(log_dir))
            if file := next((path for path in (folder, *folder.parents) if os.path.isfile(path)), None):  # noqa: PTH113
                raise ConfigError(f"TensorBoard's log_dir cannot be {folder}, since {file} is a file. Choose another.")
        self._log_dir = log_dir

    def on_start(self, path: str) -> None:
        """Start the thread that writes the files. A run at a URL is refused unless there is a `log_dir`."""
        if self._log_dir is None and url_of(path):
            raise ConfigError(f"TensorBoard's files need a folder on this machine, not {path}. Give it a log_dir.")
        super().on_start(path)

    def _new_stream(self, name: str) -> "_EventFile":
        return _EventFile(expand(Path(self._log_dir or Path(self._path, "tensorboard"))).absolute() / name)


class _EventFile:
    """Writes TensorBoard's format directly. Its own writers use a thread, which a full disk ends for good."""

    def __init__(self, folder: Path) -> None:
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)  # TensorBoard reads a folder's files in order of name
        self._path = folder / f"events.out.tfevents.{seconds}.{nanoseconds:09d}.{socket.gethostname()}"
        self._size = 0
        self._last_steps: dict[str, int] = {}  # of each metric
        self._has_named_steps = self._restarted = False

    def write(self, point: _Point) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.compat.proto.summary_pb2 import Summary

        self._has_named_steps |= not point.counted
        self._restarted |= point.restarted
        steps = self._last_steps
        # A START event makes TensorBoard forget its step and all later ones. Among named steps, a count means nothing.
        comparable = not (point.counted and self._has_named_steps)
        replays = comparable and (self._restarted or any(steps.get(key, 0) > point.step for key in point.numbers))
        values = [Summary.Value(tag=key, simple_value=float(value)) for key, value in point.numbers.items()]
        events = [] if self._size else [Event(wall_time=point.time, file_version="brain.Event:2")]
        if replays:
            events.append(Event(wall_time=point.time, step=point.step, session_log=SessionLog(status=SessionLog.START)))
        self._append([*events, Event(wall_time=point.time, step=point.step, summary=Summary(value=values))])
        if replays:
            self._restarted, self._last_steps = False, {}
        if comparable:
            self._last_steps |= dict.fromkeys(point.numbers, point.step)

    def close(self, *, failed: bool) -> None:
        """The file is only open while it is written."""

    def _append(self, events: list[Any]) -> None:
        from tensorboard.summary.writer.record_writer import RecordWriter

        records = RecordWriter(data := io.BytesIO())
        for event in events:
            records.write(event.SerializeToString())
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("ab") as file:
            if file.tell() > self._size:  # what a failed write has left
                file.truncate(self._size)
            file.write(data.getvalue())
        self._size = self._path.stat().st_size


class WandbCallback(_Tracker):
    """Logs each number that is reported, against `step`. A resumed run goes on in the same run of Weights & Biases.

    Args:
        **options: For `wandb.init`, such as `project`, `config` or `mode`. A sweep's trials are runs in one group.
    """

    _title = "Weights & Biases"

    def __init__(self, **options: Any) -> None:
        require("wandb", "wandb")
        import wandb

        settings = options.get("settings")
        checked = {name: options[name] for name in ("mode", "project", "entity") if options.get(name) is not None}
        try:
            inspect.signature(wandb.init).bind(**options)
            wandb.Settings(**(settings if isinstance(settings, dict) else {}) | checked)
        except (TypeError, ValueError, wandb.Error) as error:
            raise ConfigError(f"WandbCallback takes the options of wandb.init, which refuses these: {error}") from error
        self._options = options

    def _new_stream(self, name: str) -> "_WandbRun":
        import wandb

        # A folder that is emptied and used again is another run, and its first report is all that tells.
        identity = xxhash.xxh3_64_hexdigest(msgspec.json.encode([self._path, name, self._first[name]]))
        title = self._path.rpartition("/")[2]
        settings: dict[str, Any] = {"console": "off"}
        if "finish_timeout" in wandb.Settings.model_fields:  # without it, an outage keeps the process from exiting
            settings["finish_timeout"] = _WANDB_TIMEOUT_S
        if not isinstance(given := self._options.get("settings") or {}, dict):
            given = given.model_dump(exclude_unset=True, include=set(type(given).model_fields))
        ours: dict[str, Any] = {"id": identity, "name": name or title, "group": title if name else None}
        ours |= {"config": self._configs.get(name), "dir": None if url_of(self._path) else self._path}
        ours |= {"resume": "allow", "reinit": "create_new"}
        return _WandbRun(ours | self._options | {"settings": settings | given})


class _WandbRun:
    """If the service cannot be reached at the start, the reports are stored offline. wandb bridges later outages."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options
        self._run: Any = None
        self._refused = False

    def write(self, point: _Point) -> None:
        if self._run is None:
            self._run = self._open()
        self._run.log(point.numbers | {"step": point.step})  # as a metric, since a replay goes back

    def close(self, *, failed: bool) -> None:
        if self._run is not None:
            self._run.finish(exit_code=int(failed))

    def _open(self) -> Any:
        import wandb

        if self._refused:  # wandb keeps the id of a start that failed, so this one needs another
            offline: dict[str, Any] = {"mode": "offline", "id": uuid.uuid4().hex}
            run = wandb.init(**self._options | offline)
            text = "The reports for Weights & Biases are stored offline. To send them, run: wandb sync --id %s %s"
            logging.getLogger("shoal").warning(text, self._options["id"], Path(run.dir).parent)
        else:
            self._refused = True
            run = wandb.init(**self._options)
        run.define_metric("*", step_metric="step")
        return run
