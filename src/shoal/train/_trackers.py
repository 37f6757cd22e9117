"""Callbacks that send a run's numbers to TensorBoard, or to Weights & Biases."""

import os
from pathlib import Path
from typing import Any

import msgspec
import xxhash

from shoal._base.extras import require
from shoal._base.paths import expand
from shoal.errors import ConfigError
from shoal.train._callback import Callback
from shoal.train._checkpoint import Checkpoint
from shoal.train._metrics import flattened
from shoal.train._result import Result
from shoal.train._stored.bucket import url_of

_RUN = ""  # in place of a trial's id


class _Tracker(Callback):
    """It has a stream for the run, or for each of a sweep's trials, which opens at the first report."""

    def on_start(self, path: str) -> None:
        self._path, self._in_sweep = path, True
        self._streams: dict[str, Any] = {}
        self._reports: dict[str, int] = {}
        self._first: dict[str, dict[str, Any]] = {}
        self._configs: dict[str, dict[str, Any]] = {}

    def _on_history(self, path: str, rows: list[dict[str, Any]], kept: Any) -> None:
        self._in_sweep = False
        self._recall(_RUN, rows)

    def on_event(self, event: dict[str, Any]) -> None:
        if event["event"] == "trial_started":
            self._configs[event["trial_id"]] = event["config"]

    def on_report(self, metrics: dict[str, Any], checkpoint: Checkpoint | None) -> None:
        name = metrics["trial_id"] if self._in_sweep else _RUN
        if name not in self._reports:  # the trial's history ends with this report
            self._recall(name, Result.from_path(Path(self._path, "trials", name))._history[:-1])
        self._reports[name] += 1
        self._first.setdefault(name, {key: metrics[key] for key in metrics if key != "trial_id"})
        step = metrics["step"] if type(metrics.get("step")) is int else self._reports[name]
        numbers = {key: value for key, value in flattened(metrics).items() if isinstance(value, int | float)}
        self._write(name, step, {key: value for key, value in numbers.items() if key != "step"})

    def on_end(self, result: Result) -> None:
        self._reports.pop(name := getattr(result, "trial_id", _RUN), None)
        if (stream := self._streams.pop(name, None)) is not None:
            self._close(stream, failed=result.error is not None)

    def _recall(self, name: str, rows: list[dict[str, Any]]) -> None:
        self._reports[name] = len(rows)
        if rows:
            self._first[name] = rows[0]

    def _write(self, name: str, step: int, numbers: dict[str, float]) -> None:
        raise NotImplementedError

    def _close(self, stream: Any, *, failed: bool) -> None:
        raise NotImplementedError


class TensorBoardCallback(_Tracker):
    """Writes each number that is reported, at its `step` or else at the report's count. A replay replaces its steps.

    Args:
        log_dir: By default `tensorboard` in the run's directory. In a sweep, each trial has a folder in it.
    """

    def __init__(self, log_dir: str | os.PathLike[str] | None = None) -> None:
        require("tensorboard", "tensorboard")
        self._log_dir, self._written = log_dir, dict[str, int]()

    def on_start(self, path: str) -> None:
        if self._log_dir is None and url_of(path):
            raise ConfigError(f"TensorBoard's files need a folder on this machine, not {path}. Give it a log_dir.")
        super().on_start(path)

    def _write(self, name: str, step: int, numbers: dict[str, float]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from torch.utils.tensorboard import SummaryWriter

        if is_new := name not in self._streams:
            folder = expand(Path(self._log_dir or Path(self._path, "tensorboard"))) / name
            self._streams[name] = SummaryWriter(str(folder), purge_step=step, flush_secs=10)
        writer = self._streams[name]
        if not is_new and step <= self._written[name]:
            writer.file_writer.add_event(Event(session_log=SessionLog(status=SessionLog.START)), step)
        self._written[name] = step
        for key, value in numbers.items():
            writer.add_scalar(key, value, step)

    def _close(self, stream: Any, *, failed: bool) -> None:
        stream.close()


class WandbCallback(_Tracker):
    """Logs each number that is reported, against `step`. A resumed run goes on in the same run of Weights & Biases.

    Args:
        **options: For `wandb.init`, such as `project`, `config` or `mode`. A sweep's trials are runs in one group.
    """

    def __init__(self, **options: Any) -> None:
        require("wandb", "wandb")
        self._options = options

    def _write(self, name: str, step: int, numbers: dict[str, float]) -> None:
        if name not in self._streams:
            self._streams[name] = self._open(name)
        self._streams[name].log(numbers | {"step": step})  # as a metric, since a replay goes back

    def _open(self, name: str) -> Any:
        import wandb

        # A folder that is emptied and used again is another run, and its first report is all that tells.
        identity = xxhash.xxh3_64_hexdigest(msgspec.json.encode([self._path, name, self._first[name]]))
        title = self._path.rpartition("/")[2]
        ours: dict[str, Any] = {
            "id": identity,
            "name": name or title,
            "group": title if name else None,
            "resume": "allow",
        }
        ours |= {"config": self._configs.get(name), "dir": None if url_of(self._path) else self._path}
        ours |= {"reinit": "create_new", "settings": {"console": "off"}}
        try:
            run = wandb.init(**ours | self._options)
        except wandb.Error as error:
            fix = "Run `wandb login`, or set WANDB_MODE=offline."
            raise ConfigError(f"Cannot start a run of Weights & Biases: {error} {fix}") from error
        run.define_metric("*", step_metric="step")
        return run

    def _close(self, stream: Any, *, failed: bool) -> None:
        stream.finish(exit_code=int(failed))
