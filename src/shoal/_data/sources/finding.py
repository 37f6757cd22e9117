"""Finds the files of a source, and fetches those that are elsewhere."""

import glob
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from shoal._base import join_first
from shoal._data.sources.source import DATA_FILE, Source, is_output
from shoal.errors import ConfigError


class Found(NamedTuple):
    files: list[Path]
    revision: str | None = None  # What names this version of a source that is not local.


def find_files(source: Source, revision: str | None = None, say: Callable[[str], None] = lambda _: None) -> Found:
    """`revision` is the one that the source had when it was first read. `say` tells of downloads."""
    if source.kind == "file":
        return Found([Path(source.location)])
    if source.kind == "glob":
        return Found(_matches(source.location))
    # These are imported only now, since they load `datasets` and the clients for the network.
    if source.kind == "folder":
        from shoal._data.sources.folders import files_in_folder

        return Found(files_in_folder(source, Path(source.location)))
    if source.kind == "url":
        from shoal._data.sources.downloads import fetch_url

        return Found(*fetch_url(source, revision, say))
    from shoal._data.sources.hub import fetch_dataset

    return Found(*fetch_dataset(source, revision, say))


def _matches(pattern: str) -> list[Path]:
    paths = {path for path in map(Path, glob.glob(pattern, recursive=True)) if not path.is_dir()}  # noqa: PTH207
    plain = re.sub(r"\[([*?[])]", r"\1", pattern)  # which undoes `glob.escape`
    folder = next(parent for parent in Path(plain).parents if parent.is_dir())
    runs = set(filter(is_output, {one for path in paths for one in path.parents} - {folder, *folder.parents}))
    if files := sorted(path for path in paths if runs.isdisjoint(path.parents)):
        return files
    names = sorted(path.name + "/" * path.is_dir() for path in folder.glob("[!.]*"))
    there = [name for name in names if DATA_FILE.fullmatch(name)] or names
    raise ConfigError(
        f"No file matches {plain}. {folder} has {join_first(10, there) or 'nothing'}. "
        "To look in its subfolders too, write ** for them."
    )
