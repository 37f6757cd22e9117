"""The checkpoints, model and token caches in a run's local copy.

A folder whose files are only at the URL is a *placeholder*. It has its manifest, a marker file, and an empty file in
place of each other file.
"""

from collections.abc import Iterable
from pathlib import Path

from shoal._base import files_in
from shoal._runs.buckets import Bucket, in_parallel
from shoal._runs.checkpoint_manifest import PLACEHOLDER
from shoal._runs.object_storage.folder_manifests import GLOBS, Manifests, is_whole, manifest_name, own_files, split_path


def manifests_in(root: Path) -> Manifests:
    """Returns each folder's manifest. A folder that has none is left out, unless it is a placeholder."""
    folders = (str(path.relative_to(root)) for pattern in GLOBS for path in root.glob(pattern))
    manifests = {folder: manifest_of(root / folder, folder) for folder in folders if split_path(f"{folder}/")}
    return {
        folder: manifest for folder, manifest in manifests.items() if manifest or (root / folder / PLACEHOLDER).exists()
    }


def manifest_of(path: Path, folder: str) -> bytes:
    try:
        return (path / manifest_name(folder)).read_bytes()
    except FileNotFoundError:
        return b""


def has_files(path: Path, folder: str) -> bool:
    """Whether the folder has its manifest and every file that it lists, and is not a placeholder."""
    try:
        return not (path / PLACEHOLDER).exists() and is_whole(folder, manifest_of(path, folder), set(files_in(path)))
    except FileNotFoundError:  # it has just been pruned
        return False


def make_placeholder(root: Path, folder: str, manifest: bytes, names: Iterable[str]) -> None:
    path = root / folder
    path.mkdir(parents=True, exist_ok=True)
    (path / PLACEHOLDER).touch()
    own = own_files(folder, b"", names)
    parents = {str(parent) for name in own for parent in Path(name).parents}
    for name in own - parents:  # a bucket can have a file and a folder of the same name
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).unlink(missing_ok=True)  # not truncated: it may be open, or have another link
        (path / name).touch()
    if manifest and not (path / manifest_name(folder)).exists():
        (path / manifest_name(folder)).write_bytes(manifest)


def fill_placeholder(bucket: Bucket, root: Path, folder: str) -> None:
    """Downloads a placeholder's files. One that the URL lacks is removed here too, so that it counts as damage."""
    path = root / folder

    def fill(name: str) -> None:
        if not bucket.download(f"{folder}/{name}", path / name):
            (path / name).unlink(missing_ok=True)

    in_parallel(fill, list(own_files(folder, b"", files_in(path))))
    (path / PLACEHOLDER).unlink()
