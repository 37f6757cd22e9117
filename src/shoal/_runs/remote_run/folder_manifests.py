"""Which of a run's folders must appear whole at a URL, and which of the files in them are Shoal's.

Each such folder has a manifest: a file that Shoal writes into it, and that lists its other files. An export's record
is one too. At a URL the manifest is written last and removed first, and a folder without one is ignored.
"""

import re
from collections.abc import Collection, Iterable

from shoal._base import EXPORT_RECORD, EXPORTS_FOLDER
from shoal._runs.buckets import Entry
from shoal._runs.checkpoint_manifest import MANIFEST, PLACEHOLDER, UNFINISHED, parse_listing

_MANIFEST_NAMES = {
    "checkpoints/[^./][^/]*": MANIFEST,
    "model": EXPORT_RECORD,
    f"{EXPORTS_FOLDER}/[^/]+": EXPORT_RECORD,
    r"\.tokens/\w+/rows-\w{32}": "manifest.json",
}
GLOBS = ("checkpoints/*/", "model/", ".tokens/*/rows-*/")
"""The folders that the local copy has too. Earlier exports are only at the URL."""
INCOMING = ".incoming/"
"""A folder that replaces another is first stored whole under this prefix."""

Files = dict[str, Entry]
"""A folder's files, by their names within it."""
Manifests = dict[str, bytes]
"""The bytes of each folder's manifest, which are empty if it has none."""


def manifest_name(folder: str) -> str:
    folder = folder.removeprefix(INCOMING)
    return next(manifest for pattern, manifest in _MANIFEST_NAMES.items() if re.fullmatch(pattern, folder))


def split_path(name: str) -> tuple[str, str] | None:
    """Splits a file's path into its folder and its name within that. None if it is in no folder with a manifest."""
    match = re.fullmatch(f"((?:{re.escape(INCOMING)})?(?:{'|'.join(_MANIFEST_NAMES)}))/(.*)", name, re.DOTALL)
    return None if match is None else (match[1], match[2])


def by_folder(entries: dict[str, Entry]) -> dict[str, Files]:
    """Groups files by their folder, and leaves out those that are in no folder with a manifest."""
    folders: dict[str, Files] = {}
    for name, entry in entries.items():
        if parts := split_path(name):
            folders.setdefault(parts[0], {})[parts[1]] = entry
    return folders


def newest(manifests: Manifests) -> int:
    """The number of the latest checkpoint among these folders, or 0."""
    return max((parse_listing(manifest).sequence for manifest in manifests.values()), default=0)


def own_files(folder: str, present: Iterable[str], manifest: bytes = b"") -> set[str]:
    """Returns the present files that the manifest lists, or all if it has no list, except Shoal's own markers."""
    names, listed = set(present) - {manifest_name(folder), UNFINISHED, PLACEHOLDER}, parse_listing(manifest).files
    return names if listed is None else names.intersection(listed)


def is_whole(folder: str, manifest: bytes, present: Collection[str]) -> bool:
    return manifest_name(folder) in present and all(name in present for name in parse_listing(manifest).files or ())
