"""Ways to write files so that a crash or a full disk leaves the old or the new, never a mixture."""

import contextlib
import ctypes
import errno
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import msgspec

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_REPLACED = ".replaced-"


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary path to write a file at. If the block succeeds, that file is renamed to `path`."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, data: bytes, mode: int = 0o666) -> None:
    with replacing(path) as partial, open(partial, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        file.write(data)


def link_or_copy(source: str | Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # The file system may have no hard links. If the source is missing, the copy fails too.
        shutil.copy2(source, target)


def write_json(path: Path, value: object) -> None:
    """Writes JSON atomically, indented for people to read."""
    write_atomically(path, msgspec.json.format(msgspec.json.encode(value)) + b"\n")


def exchange(first: Path, second: Path) -> bool:
    """Swaps two folders by one rename. Returns False if the file system cannot do that, as on NFS."""
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    return renameat2 is not None and not renameat2(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE)


def move_into_place(source: Path, target: Path) -> None:
    """Rename a folder. If `target` exists, it ends up at `source`, for the caller to delete."""
    finish_interrupted_move(target)
    if not target.exists():
        source.rename(target)
    elif not exchange(source, target):
        # After a crash among these, `finish_interrupted_move` restores the old one.
        old = target.rename(target.with_name(_REPLACED + target.name))
        source.rename(target)
        old.rename(source)


def last_whole(target: Path) -> Path:
    """Returns `target`, or the earlier version of it if a crash interrupted `move_into_place`."""
    old = target.parent / (_REPLACED + target.name)
    return old if not target.exists() and os.path.isdir(old) else target  # noqa: PTH112


def finish_interrupted_move(target: Path) -> None:
    if os.path.isdir(old := target.parent / (_REPLACED + target.name)):  # noqa: PTH112 - the name may be too long
        shutil.rmtree(old) if target.exists() else old.rename(target)


def finish_interrupted_moves(folder: Path) -> None:
    for old in folder.glob(_REPLACED + "*"):
        finish_interrupted_move(old.with_name(old.name.removeprefix(_REPLACED)))


def flush_to_disk(paths: list[Path]) -> None:
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some file systems cannot flush a folder.
                    raise
            finally:
                os.close(descriptor)
