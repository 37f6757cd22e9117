"""Which of a run's folders must appear whole, and which of the files in them are Shoal's.

Each such folder has a *seal*: the manifest or record that Shoal writes into it, and that lists its files. At a URL the
seal is written last and removed first, and a folder without one does not count.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import TypeVar

from shoal._base import KEPT, RECORD
from shoal._runs.checkpoint_manifest import MANIFEST, STUB, UNFINISHED, listed_files, parse_listing

_SEALS = {
    "checkpoints/[^./][^/]*": MANIFEST,
    "model": RECORD,
    f"{KEPT}/[^/]+": RECORD,
    r"\.tokens/\w+/rows-\w{32}": "manifest.json",
}
GLOBS = ("checkpoints/*/", "model/", ".tokens/*/rows-*/")
"""Those that the local copy has too. Earlier exports are only at the URL."""
INCOMING = ".incoming/"
"""A folder that replaces another is first stored whole under this prefix."""

Seals = dict[str, bytes]
"""By folder. It is empty for a folder that has none."""

_Value = TypeVar("_Value")


def seal_name(folder: str) -> str:
    return next(seal for pattern, seal in _SEALS.items() if re.fullmatch(pattern, folder.removeprefix(INCOMING)))


def split(name: str) -> tuple[str, str] | None:
    """A file's sealed folder, and its name within that."""
    match = re.fullmatch(f"((?:{re.escape(INCOMING)})?(?:{'|'.join(_SEALS)}))/(.*)", name, re.DOTALL)
    return None if match is None else (match[1], match[2])


def by_folder(files: Mapping[str, _Value]) -> dict[str, dict[str, _Value]]:
    """Those of these files that are in sealed folders."""
    folders: dict[str, dict[str, _Value]] = defaultdict(dict)
    for name, value in files.items():
        if parts := split(name):
            folders[parts[0]][parts[1]] = value
    return dict(folders)


def newest(seals: Seals) -> int:
    """The number of the latest checkpoint among these folders, or 0."""
    return max((parse_listing(seal).sequence for seal in seals.values()), default=0)


def own_files(folder: str, seal: bytes, present: Iterable[str]) -> set[str]:
    """Those that the seal lists, or all of them if it has no list. The seal and Shoal's markers are left out."""
    names, listed = set(present) - {seal_name(folder), UNFINISHED, STUB}, listed_files(seal)
    return names if listed is None else names & listed


def is_whole(folder: str, seal: bytes, present: Collection[str]) -> bool:
    return seal_name(folder) in present and all(name in present for name in listed_files(seal) or ())
