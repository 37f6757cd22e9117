"""`save_checkpoint` and `load_checkpoint`. A checkpoint is a folder with a snapshot and the sampler's state."""

import json
import os
import pickle
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import cloudpickle

from shoal._base import finish_interrupted_move, flush_to_disk, last_whole, move_into_place
from shoal.errors import CheckpointError, ConfigError
from shoal.queue._client import read_snapshot, restore_snapshot, save_snapshot
from shoal.queue._transfer_queue.client import link_of, setup_of, transport_of
from shoal.queue._transfer_queue.config import address_in
from shoal.queue._transfer_queue.session import get_client
from shoal.queue._transfer_queue.shared_sampler import change_sampler, load_sampler

_SNAPSHOT, _METADATA, _SAMPLER = "queue.snapshot", "metadata.json", "sampler.pkl"


class _NoCheckpointError(CheckpointError, FileNotFoundError):
    """TransferQueue reports a missing checkpoint as a `FileNotFoundError`."""


def save_checkpoint(
    checkpoint_dir: str | os.PathLike[str], *, include_storage: bool = True, metadata: Mapping[str, Any] | None = None
) -> None:
    """Write the queue of `init` into a folder, which replaces an earlier checkpoint there atomically.

    Rows that a task has taken are saved as consumed, whether or not they have been acknowledged.

    Args:
        include_storage: It must be True, since the values are nowhere else.
        metadata: Your own notes, which go into the folder's metadata.json as "user_metadata".
    """
    if not include_storage:
        raise ConfigError("save_checkpoint does not support include_storage=False: the values are only in memory.")
    client, folder = get_client(), Path(checkpoint_dir).expanduser().resolve()
    notes = json.dumps({"storage_saved": True, "user_metadata": dict(metadata or {})}, indent=2)
    finish_interrupted_move(folder)
    if folder.exists() and not (folder.is_dir() and {*os.listdir(folder)} <= {_SNAPSHOT, _METADATA, _SAMPLER}):  # noqa: PTH208
        raise ConfigError(f"{folder} holds other files than a checkpoint's, which would be lost. Give another folder.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    parent = Path(tempfile.mkdtemp(prefix=f".{folder.name}.", dir=folder.parent))
    try:
        save_snapshot(transport_of(client), (partial := parent / "new") / _SNAPSHOT, leased_as_done=True)
        (partial / _METADATA).write_text(notes)
        if (state := load_sampler(link_of(client))[0].save_checkpoint()) != {"_states": {}}:
            (partial / _SAMPLER).write_bytes(cloudpickle.dumps(state))
        flush_to_disk([*partial.iterdir(), partial])
        move_into_place(partial, folder)
    finally:
        shutil.rmtree(parent)


def load_checkpoint(checkpoint_dir: str | os.PathLike[str]) -> None:
    """Replace all that the queue of `init` holds with a checkpoint. No other client may be using it meanwhile.

    A sampler's state is a pickle, so load only checkpoints that you trust.
    """
    client, folder = get_client(), last_whole(Path(checkpoint_dir).expanduser().resolve())
    if (folder / "controller_state.pkl").exists():
        raise ConfigError(f"load_checkpoint does not support checkpoints that TransferQueue wrote, such as {folder}.")
    if missing := [name for name in (_METADATA, _SNAPSHOT) if not (folder / name).is_file()]:
        raise _NoCheckpointError(f"A checkpoint was not found: there is no {folder / missing[0]}.")
    for _ in read_snapshot(folder / _SNAPSHOT):  # A damaged file must be refused before anything is cleared.
        pass
    state = pickle.loads(path.read_bytes()) if (path := folder / _SAMPLER).exists() else {"_states": {}}
    for partition in client.get_partition_list():
        client.clear_partition(partition)
    restore_snapshot(address_in(setup_of(client).config), folder / _SNAPSHOT)
    change_sampler(link_of(client), lambda sampler: sampler.load_checkpoint(state))
