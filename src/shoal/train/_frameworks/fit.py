"""One call of a framework's `train` or `fit`: what stays the same when it is made again, and where it resumes."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from shoal._base import decode_versioned, write_json
from shoal._runs import Checkpoint
from shoal.train._messages import Warn
from shoal.train._worker import current_call, get_checkpoint, get_context, report, send_to_controller

_RECORD = "shoal-fit.json"
_FORMAT = 1


class _Start(msgspec.Struct):
    """How a loader began, before any worker came or went."""

    workers: int
    batch_size: int  # of all the workers together
    seed: int
    micro_batch: int = 0  # in transformers


class _Record(msgspec.Struct):
    """It is in each checkpoint that a fit can resume from."""

    number: int
    starts: dict[str, _Start]
    stopped_early: bool
    format: int = _FORMAT


@dataclass
class Fit:
    number: int  # how many fits the function has made before this one
    checkpoint: Path | None = None  # the folder of the run's checkpoint, if that is this fit's
    starts: dict[str, _Start] = field(default_factory=dict)  # by the loader's name
    stopped_early: bool = False  # by the time of that checkpoint

    def settle(self, loader: str, batch_size: int, seed: int, micro_batch: int = 0) -> _Start:
        """How that loader began. If it has not begun before, it begins with this worker's batch size and seed."""
        if loader not in self.starts:
            workers = get_context().get_world_size()
            offer = msgspec.json.encode(_Start(workers, batch_size * workers, seed, micro_batch))
            agreed = offer if (call := current_call()) is None else call.agree(f"fit/{self.number}/{loader}", offer)
            self.starts[loader] = msgspec.json.decode(agreed, type=_Start)
        return self.starts[loader]

    def warn_if_changed(self, start: _Start, batch_size: int) -> None:
        """On as many workers as at the start, another batch size means that the user has changed it."""
        context = get_context()
        is_changed = context.get_world_size() == start.workers and batch_size * start.workers != start.batch_size
        if is_changed and context.get_world_rank() == 0:
            text = (
                f"The run keeps the global batch of {start.batch_size} that it began with, although the settings now "
                f"give {batch_size * start.workers}. To change it, start a new run from this one's checkpoint."
            )
            send_to_controller(Warn("batch_kept", text))

    def warn_if_resized(self, why: str) -> None:
        """For data that Shoal cannot divide anew."""
        context, first = get_context(), self.settle("undivided", 1, 0).workers
        if context.get_world_size() != first and context.get_world_rank() == 0:
            text = (
                f"The run began on {first} workers and now has {context.get_world_size()}, so its global batch "
                "changes, and the rest of this epoch may repeat or miss samples. Shoal cannot prevent that, since "
                f"{why}. To keep the batch, give num_workers one number."
            )
            send_to_controller(Warn("batch_changed", text))


def begin_fit() -> Fit:
    if (call := current_call()) is None:
        return Fit(0)
    fit = call.fit = Fit(0 if call.fit is None else call.fit.number + 1)
    if (checkpoint := get_checkpoint()) is not None and (path := Path(checkpoint.path, _RECORD)).exists():
        record = decode_versioned(path, path.read_bytes(), _Record, _FORMAT)
        if record.number == fit.number:
            fit.checkpoint, fit.starts, fit.stopped_early = path.parent, record.starts, record.stopped_early
    return fit


def current_fit() -> Fit | None:
    return None if (call := current_call()) is None else call.fit


def report_folder(metrics: dict[str, Any], folder: Path, *, resumable: bool = True, stopped_early: bool) -> None:
    """Report this rank's files, if it has any, as its part of the current fit's checkpoint."""
    if resumable and (fit := current_fit()) is not None and get_context().get_world_rank() == 0:
        write_json(folder / _RECORD, _Record(fit.number, fit.starts, stopped_early))
    report(metrics, Checkpoint.from_directory(folder) if any(folder.iterdir()) else None)
