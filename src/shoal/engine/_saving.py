"""An engine's own `save` and `load`: every worker takes part, and if one fails, all do."""

import contextlib
import shutil
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

import msgspec

from shoal._base.files import FileSum, flush_to_disk, move_into_place, sum_file
from shoal.engine import _checkpoint
from shoal.engine._checkpoint import HEADER, INDEX, Header
from shoal.engine._link import gather, together
from shoal.engine._sharded import ShardedModel
from shoal.errors import CheckpointError


def save(model: ShardedModel, header: Header, folder: Path) -> None:
    mesh, link, folder = model.mesh, model.mesh.link, folder.resolve()
    together(link, lambda: _check_replaceable(folder))
    token = gather(link, uuid.uuid4().hex[:8], str)[0]
    partial = folder.with_name(f".{folder.name}.partial-{token}")
    written: list[str] = []

    @contextlib.contextmanager
    def create(name: str) -> Iterator[BinaryIO]:
        with (partial / name).open("wb") as file:
            yield file
        flush_to_disk([partial / name])
        written.append(name)

    @_explained(folder)
    def write() -> dict[str, FileSum]:
        if mesh.replica == 0:
            partial.mkdir(parents=True, exist_ok=True)
            _checkpoint.write_piece(create, mesh.piece, model.blocks(trained=True))
        return {name: sum_file(partial / name) for name in written if not name.endswith(INDEX)}

    @_explained(folder)
    def publish(files: dict[str, FileSum]) -> None:
        if link.rank == 0:
            if len(list(partial.glob(f"*{INDEX}"))) != mesh.pieces:
                raise CheckpointError(f"The workers do not all see the same {folder.parent}. Save on a shared disk.")
            _checkpoint.merge_indexes(partial, create)
            files[INDEX] = sum_file(partial / INDEX)
            _checkpoint.write_header(create, msgspec.structs.replace(header, files=files))
            move_into_place(partial, folder)
            flush_to_disk([folder, folder.parent])

    try:
        sums = together(link, write, dict[str, FileSum])
        together(link, lambda: publish({name: one for of_rank in sums for name, one in of_rank.items()}))
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def load(model: ShardedModel, shapes: Mapping[str, tuple[int, ...]], folder: Path) -> Header:
    """No worker's state changes until all have found the checkpoint to fit."""
    link, readers = model.mesh.link, []

    def check() -> Header:
        header = _checkpoint.read_header(folder)
        readers.append(_checkpoint.Reader(folder, shapes, model.blocks(trained=True, duplicates=True)))
        for name in sorted(header.files)[link.rank :: link.size]:
            if not (folder / name).is_file() or sum_file(folder / name) != header.files[name]:
                raise CheckpointError(f"The checkpoint {folder} is damaged: {name} does not match its checksum.")
        return header

    header = together(link, check, Header)[0]
    model.discard_gradients()
    together(link, readers[0].read)
    return header


def _check_replaceable(folder: Path) -> None:
    with _explained(folder):
        names = [path.name for path in folder.iterdir()] if folder.exists() else []
    if others := sorted(name for name in names if name != HEADER and not name.endswith((INDEX, ".distcp"))):
        raise CheckpointError(f"{folder} holds {others[0]}, which a save would replace. Give it a folder of its own.")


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
