"""The calls of a training function: its ranks, its checkpoint and its reports. Most also work outside a trainer."""

import contextlib
import shutil
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, cast

import msgspec

from shoal._base import MAX_DEPTH, is_too_deep, listed, refuses, this_process
from shoal._runs import Checkpoint, check_folder_name
from shoal.errors import ConfigError, UsageError
from shoal.train._messages import Message, Placement

if TYPE_CHECKING:
    from shoal.train._worker.function_call import FunctionCall

_COPIES = "report() copies the files before it returns, and leaves your folder as it is."


class Trial(Protocol):
    """A sweep's trial, as the code that runs in its process sees it."""

    @property
    def checkpoint(self) -> Checkpoint | None: ...

    def report(self, metrics: dict[str, Any], checkpoint: Checkpoint | None, name: str | None) -> object: ...

    def locate_run(self, storage_path: str | None) -> str:
        """Where the next trainer without a name keeps its run. It is the same when the trial starts again."""

    def adopt_run(self, location: str) -> None:
        """Raise if another trial has had a run there."""

    def deferring(self, stop: Callable[[], None]) -> AbstractContextManager[None]:
        """If the trial is stopped within the block, call `stop`, and unwind the function after the block."""


def current_call() -> "FunctionCall | None":
    """The call of the training function that this process is in."""
    return cast("FunctionCall | None", this_process.call)


def current_trial() -> Trial | None:
    return cast(Trial | None, this_process.trial)


class TrainContext:
    """This worker's ranks, and the size of its group. In an `ElasticLoop` they change as workers come and go."""

    def get_world_rank(self) -> int:
        """This worker's number among all workers, from 0."""
        return _placement().rank

    def get_world_size(self) -> int:
        """The number of workers."""
        return _placement().world_size

    def get_local_rank(self) -> int:
        """This worker's number among the workers on its node, from 0."""
        return _placement().local_rank

    def get_local_world_size(self) -> int:
        """The number of workers on this node."""
        return _placement().local_world_size

    def get_node_rank(self) -> int:
        """This node's number among the nodes that have workers, from 0."""
        return _placement().node_rank

    def get_experiment_name(self) -> str:
        """The run's name. It is empty outside a trainer."""
        return "" if (call := current_call()) is None else call.job.run_name

    def __getattr__(self, name: str) -> Any:
        if name in ("get_metadata", "get_storage") or name.startswith("get_trial_"):
            raise ConfigError(f"Shoal's TrainContext does not support {name}. Pass the value in train_loop_config.")
        raise AttributeError(name)


def get_context() -> TrainContext:
    """This worker's `TrainContext`. Outside a trainer, it describes rank 0 of a group of one."""
    return TrainContext()


def get_checkpoint() -> Checkpoint | None:
    """The latest reported checkpoint at the time that the function was called, if there was one."""
    return None if (caller := current_call() or current_trial()) is None else caller.checkpoint


@refuses(state_dict="A shard keeps no position. Save a checkpoint at the end of an epoch.")
def get_dataset_shard(dataset_name: str | None = None) -> Any:
    """This worker's rows of one of the trainer's `datasets`, as a `ray.data.DataIterator`.

    Args:
        dataset_name: Its key in `datasets`. It may be left out if there is only one.
    """
    call = current_call()
    names = list(call.datasets) if call else []
    name = names[0] if dataset_name is None and len(names) == 1 else dataset_name
    if call is None or name is None or name not in names:
        given = f"It has {listed(names)}." if names else "Give the trainer datasets={NAME: dataset}."
        raise UsageError(f"The trainer has no dataset {dataset_name!r}. {given}")
    from shoal.train._worker.dataset_shard import DatasetShard

    if not isinstance(shard := call.datasets[name], DatasetShard):
        shard = DatasetShard(name, shard, call.fetch(shard.folder), call.placement, call.device, call.controller.send)
        call.datasets = {**call.datasets, name: shard}
    return shard


@refuses(
    checkpoint_upload_mode=_COPIES,
    delete_local_checkpoint_after_upload=(False, _COPIES),
    checkpoint_upload_fn="Give RunConfig a storage_path that is a URL.",
    validation=(False, "Evaluate in the function, and report those metrics with the checkpoint."),
)
def report(
    metrics: Mapping[str, Any], checkpoint: Checkpoint | None = None, checkpoint_dir_name: str | None = None
) -> None:
    """Record metrics and, if given, a checkpoint. Any ranks, or a trial, may call this any number of times.

    Args:
        metrics: JSON-like values; tensors and arrays become numbers or lists. Rank 0's make the history.
        checkpoint: Its files are copied before this returns. Those of all ranks' n-th reports are merged.
            Reports without files that only rank 0 makes are not counted.
        checkpoint_dir_name: The checkpoint's folder in the run. A repeated name replaces the earlier one.
    """
    if not isinstance(metrics, Mapping):
        raise UsageError(f"report() takes a dict of metrics, not {type(metrics).__name__}.")
    if checkpoint is not None and not isinstance(checkpoint, Checkpoint):
        raise UsageError(f"report() takes checkpoint=Checkpoint.from_directory(path), not {checkpoint!r}.")
    if checkpoint_dir_name is not None:
        check_folder_name("checkpoint_dir_name", checkpoint_dir_name)
    plain = {str(name): _plain(name, value) for name, value in metrics.items()}
    if (caller := current_call() or current_trial()) is not None:
        caller.report(plain, checkpoint, checkpoint_dir_name)


def fetch_input_folder(folder: Path) -> Path:
    """For recipes: a local path to one of the trainer's input folders, which is copied here if necessary."""
    return folder if (call := current_call()) is None else call.fetch(folder)


def write_folder_to_driver(
    name: str | None, write: Callable[[Path], None], agree: Callable[[bool], bool] = lambda again: again
) -> None:
    """For recipes: have `write` make a folder at a path, and send that to the driver's staging area as `name`.

    A write that fails is tried again for a while. If all the workers take part in `write`, only one gives a name.
    `agree` must then take each worker's decision whether to try again, and return that one's to all.
    """
    call = current_call()
    assert call is not None

    def attempt() -> None:
        with contextlib.nullcontext(Path()) if name is None else call.file_client.delivery(name) as folder:
            try:
                write(folder)
            except BaseException:
                if name is not None:
                    shutil.rmtree(folder, ignore_errors=True)  # it takes up the room that the next attempt needs
                raise

    call.retry(attempt, agree=agree)


def send_to_controller(message: Message) -> None:
    """For recipes: send the controller a `Warn`, `Samples` or `Amend`."""
    if (call := current_call()) is not None:
        call.controller.send(message)


def stage_size() -> int:
    """For recipes: how many processes this one's stage has."""
    return 1 if (call := current_call()) is None else call.controller.stage_size


def _placement() -> Placement:
    return Placement() if (call := current_call()) is None else call.placement


def _plain(name: object, value: object) -> Any:
    try:
        if is_too_deep(plain := msgspec.to_builtins(value, str_keys=True, enc_hook=_convert)):
            raise RecursionError(f"it is nested over the limit of {MAX_DEPTH} deep")
        return plain
    except (TypeError, RecursionError) as error:
        raise UsageError(
            f"report() cannot store the metric {name!r}: {error}. Use numbers, strings, lists and dicts, "
            "and put other objects in a checkpoint."
        ) from None


def _convert(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "__fspath__"):
        return str(value)
    raise TypeError(f"it holds a {type(value).__name__}")
