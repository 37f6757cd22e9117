"""Saving and loading with all the workers at once. If one of them fails, all raise the error."""

import contextlib
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from shoal._base import finish_interrupted_move, flush_to_disk, move_into_place
from shoal._lm import explain_write_errors
from shoal._runs import SummingWriter
from shoal._step import EngineGroup, gather, run_on_all_workers
from shoal.engine._state.checkpoint_format import (
    HEADER,
    INDEX,
    Header,
    Reader,
    merge_indexes,
    read_header,
    write_header,
    write_shard,
)
from shoal.engine._state.local_shards import LocalShards
from shoal.errors import CheckpointError, ConfigError


def save_checkpoint(local: LocalShards, header: Header, folder: Path) -> None:
    mesh, link, folder = local.mesh, local.mesh.link, folder.resolve()
    run_on_all_workers(link, lambda: _check_replaceable(folder) if link.rank == 0 else None)
    token = gather(link, uuid.uuid4().hex[:8], str)[0]
    partial = folder.with_name(f".{folder.name}.partial-{token}")

    @contextlib.contextmanager
    def create(name: str) -> Iterator[SummingWriter]:
        with (partial / name).open("wb") as file:
            writer = SummingWriter(file, lambda: None)
            try:
                yield writer
            finally:
                if writer.error is not None:  # which `torch.save` replaces with a vague one
                    raise writer.error
        flush_to_disk([partial / name])

    @_explained(folder)
    def write() -> None:
        if mesh.replica == 0:
            partial.mkdir(parents=True, exist_ok=True)
            write_shard(create, mesh.state_shard, local.blocks(trained=True))

    @_explained(folder)
    def publish() -> None:
        if link.rank == 0:
            if len(list(partial.glob(f"*{INDEX}"))) != mesh.state_shards:
                raise CheckpointError(f"The workers do not all see the same {folder.parent}. Save on a shared disk.")
            merge_indexes(partial, create)
            write_header(create, header)
            flush_to_disk([partial])
            _check_replaceable(folder)  # again, since a save may take minutes
            move_into_place(partial, folder)
            flush_to_disk([folder.parent])

    try:
        run_on_all_workers(link, write)
        run_on_all_workers(link, publish)
    except CheckpointError:  # which every worker has raised, so none is still at work there
        shutil.rmtree(partial, ignore_errors=True)
        raise
    finally:
        if link.rank == 0:
            shutil.rmtree(partial, ignore_errors=True)  # by now, the checkpoint that was replaced


def load_checkpoint(local: LocalShards, shapes: Mapping[str, tuple[int, ...]], progress: Header, folder: Path) -> None:
    """No worker's state changes, nor its `progress`, until all have found the checkpoint sound and fitting."""
    link, readers = local.mesh.link, []

    def check() -> Header:
        header = read_header(folder)
        if (tokens := header.scope.tokens) != progress.scope.tokens:
            raise ConfigError(f"The checkpoint {folder} was trained with lora_tokens={list(tokens)}. Use the same.")
        readers.append(Reader(folder, shapes, local.blocks(trained=True, duplicates=True)))
        if header.lora_alpha != progress.lora_alpha:
            raise ConfigError(f"The checkpoint {folder} was trained with lora_alpha={header.lora_alpha}. Use the same.")
        readers[0].verify(link.rank, link.size)
        return header

    header = run_on_all_workers(link, check, Header)[0]
    local.discard_gradients()
    run_on_all_workers(link, readers[0].read)
    progress.step, progress.updates = header.step, header.updates if readers[0].has_optimizer else 0


def write_on_rank_0(link: EngineGroup, folder: Path, action: Callable[..., None], *arguments: Any) -> None:
    """Have rank 0 write a part of the export in `folder`, while the others wait."""

    def attempt() -> None:
        with explain_write_errors(folder):
            if link.rank == 0:
                action(*arguments)

    with link.guarded():
        run_on_all_workers(link, attempt)


def _check_replaceable(folder: Path) -> None:
    with _explained(folder):
        finish_interrupted_move(folder)
        names = [path.name for path in folder.iterdir()] if folder.exists() else []
    if others := sorted(name for name in names if name != HEADER and not name.endswith((INDEX, ".distcp"))):
        raise CheckpointError(f"{folder} holds {others[0]}, which a save would replace. Give it a folder of its own.")
    if names:
        try:
            read_header(folder)
        except CheckpointError:  # torch's own checkpoints have files of the same names
            raise CheckpointError(
                f"{folder} holds {min(names)}, and no {HEADER} that this Shoal wrote. A save would replace its files. "
                "Give it a folder of its own."
            ) from None


@contextlib.contextmanager
def _explained(folder: Path) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except OSError as error:
        raise CheckpointError(
            f"Cannot save in {folder}: {error.strerror or error}. What was there is whole. Make room, or choose "
            "another folder."
        ) from error
