"""How a run's `model/` is replaced, so that neither the earlier export nor a user's files are lost.

Each export has a lasting name, `exports/step-N`. That is a link to `model/` while the export is the current one, and
the export's own folder afterwards. So whatever refers to an export by that name never comes to mean other weights.
"""

import contextlib
import itertools
import logging
import os
import shutil
import stat
from pathlib import Path

from shoal._base.atomic_writes import exchange, flush_to_disk, link_or_copy
from shoal._base.export_record import EXPORT_RECORD, ExportRecord, is_as_written, is_loaded, read_record
from shoal._base.paths import files_in
from shoal._base.printing import listed

EXPORTS_FOLDER = "exports"
_LINK = Path("..", "model")
_INCOMING, _OUTGOING = ".model-incoming-", ".model-outgoing"

_log = logging.getLogger("shoal")


def is_runs_export(folder: Path) -> bool:
    """Whether it is the `model/` of a recipe's run, or an export that one has kept. The path must be resolved."""
    is_earlier = folder.parent.name == EXPORTS_FOLDER
    run = folder.parent.parent if is_earlier else folder.parent
    files = (run / "identity.json", run / "config.toml", folder / EXPORT_RECORD)
    return (is_earlier or folder.name == "model") and all(map(Path.is_file, files))


def kept_exports(folder: Path) -> list[Path]:
    """The earlier exports of the run whose `model/` this is or was, from the latest step to the earliest."""
    if (model := folder.resolve()).name != "model":
        return []
    paths = (path for path in (model.parent / EXPORTS_FOLDER).glob("*") if not path.is_symlink())
    steps = {path: record.step for path in paths if (record := read_record(path))}
    return sorted(steps, key=lambda path: (-steps[path], path))


def lasting_name(folder: Path) -> Path:
    """Returns a path that will always hold the weights that are in `folder` now.

    For a run's `model/`, that is its link in `exports/`. Any other folder is returned as it is.
    """
    model = folder.resolve()
    if model.name != "model" or not is_runs_export(model) or (record := read_record(model)) is None:
        return folder
    link = _free_name(model.parent, f"step-{record.step}")
    with contextlib.suppress(OSError):  # It is there already, or the run may only be read, or the disk has no links.
        link.parent.mkdir(exist_ok=True)
        link.symlink_to(_LINK, target_is_directory=True)
    return link if link.is_symlink() else folder


def replace_model(run: Path, new: Path) -> None:
    """Make a whole export, which has its record, the run's `model/`."""
    record = read_record(new)
    assert record is not None
    new.rename(run / f"{_INCOMING}{record.export}")
    finish_replacing(run)
    lasting_name(run / "model")


def finish_replacing(run: Path) -> None:
    """Completes a `replace_model`, also one that a crash interrupted. The caller must hold the run's lock."""
    model, outgoing = run / "model", run / _OUTGOING
    for incoming in run.glob(f"{_INCOMING}*"):
        record = read_record(incoming)
        if record is not None and incoming.name == _INCOMING + record.export:  # If not, the swap is done.
            _swap_in(incoming, model, outgoing)
        if incoming.exists():
            incoming.rename(outgoing)
        flush_to_disk([run])
    if outgoing.exists():
        _keep_earlier(outgoing, model)


def keep_aside(run: Path, folder: Path, name: str) -> Path:
    """Moves a folder into the run's `exports/`, under this name or the next free one, and returns its new path."""
    (run / EXPORTS_FOLDER).mkdir(exist_ok=True)
    if (kept := _free_name(run, name)).is_symlink():
        kept.unlink()
    with contextlib.suppress(OSError):  # A folder that has been made read-only cannot move to another parent.
        folder.chmod(folder.stat().st_mode | stat.S_IWUSR)
    folder.rename(kept)
    flush_to_disk([kept.parent, run])
    return kept


def _swap_in(incoming: Path, model: Path, outgoing: Path) -> None:
    if model.exists():
        _link_user_files(model, incoming)
    for link in filter(_is_our_link, (model.parent / EXPORTS_FOLDER).glob("*")):
        link.unlink()
    if model.exists():
        if exchange(incoming, model):
            return
        model.rename(outgoing)  # NFS cannot exchange
    incoming.rename(model)


def _link_user_files(earlier: Path, new: Path) -> None:
    """Links the user's files into the new export, so that they are in `model/` before and after the swap."""
    record = read_record(earlier)

    def left_behind(parent: str, entries: list[str]) -> list[str]:
        names = {entry: str(Path(parent, entry).relative_to(earlier)) for entry in entries}
        return [entry for entry, name in names.items() if not _stays_in_model(earlier, name, record)]

    def link(source: str, target: str) -> None:
        """The target may exist, as the new export's README does. A copy that fails must leave that file whole."""
        (partial := new / ".shoal-partial").unlink(missing_ok=True)
        try:
            link_or_copy(source, partial)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)

    with contextlib.suppress(shutil.Error):  # What can be neither linked nor copied goes with the earlier export.
        shutil.copytree(earlier, new, symlinks=True, ignore=left_behind, copy_function=link, dirs_exist_ok=True)


def _stays_in_model(folder: Path, name: str, record: ExportRecord | None) -> bool:
    """Whether an entry is the user's own, and cannot change which model loads from the folder."""
    if record is not None and name in record.files and not record.sums:
        return False  # Without checksums, a copy of the folder would look like an edit of each file.
    return name != EXPORT_RECORD and not is_loaded(name) and not is_as_written(folder, name, record)


def _keep_earlier(earlier: Path, model: Path) -> None:
    """Moves the replaced export into `exports/`, and tells the user where their own files are now."""
    record, new = read_record(earlier), read_record(model)
    stayed, left = _unlink_duplicates(earlier, model), list[str]()
    for name in files_in(earlier):
        # The export's own weights are not read again only to say whether they have been edited.
        is_weights = record is not None and name in record.files and name.endswith(".safetensors")
        if name != EXPORT_RECORD and not is_weights and not is_as_written(earlier, name, record):
            # On a disk without hard links, a user's file has been copied.
            is_copied = not is_loaded(name) and (model / name).exists() and not is_as_written(model, name, new)
            (stayed if is_copied else left).append(name)
    is_same_step = record is not None and new is not None and record.step == new.step
    if stayed and not is_same_step:
        text = "These files of yours are still in %s, and were made for the earlier weights: %s."
        _log.warning(text, model, listed(stayed))
    if all(path.name == EXPORT_RECORD for path in earlier.iterdir()):
        (earlier / EXPORT_RECORD).unlink(missing_ok=True)
        earlier.rmdir()
        return
    name = "replaced" if record is None else f"step-{record.step}"
    # If a step is exported again, its name must mean the export that is whole.
    kept = keep_aside(model.parent, earlier, f"{name}-replaced" if is_same_step else name)
    _log.info("The earlier model is now in %s. Delete it when no run or adapter needs it.", kept)
    if left:
        text = (
            "These files that you added or edited are with the earlier model, in %s: %s. In %s they could change what "
            "loads, or they could not be copied. Copy back any that the new model needs."
        )
        _log.warning(text, kept, listed(left), model)


def _unlink_duplicates(earlier: Path, model: Path) -> list[str]:
    """Finish the move that `_link_user_files` began. Returns the files that are now only in `model`."""
    moved = []
    for path in sorted(earlier.rglob("*"), reverse=True):  # a folder comes after its entries
        other = model / (name := path.relative_to(earlier))
        with contextlib.suppress(OSError):
            if path.is_dir() and not path.is_symlink():
                if other.is_dir():
                    path.rmdir()
            elif _is_same_file(path, other):
                path.unlink()
                moved.append(str(name))
    return moved


def _is_same_file(path: Path, other: Path) -> bool:
    """Whether `other` is a hard link to `path`, or both are the same symbolic link."""
    return path.readlink() == other.readlink() if path.is_symlink() else os.path.samestat(path.lstat(), other.lstat())


def _free_name(run: Path, name: str) -> Path:
    names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    return next(path for one in names if not os.path.lexists(path := run / EXPORTS_FOLDER / one) or _is_our_link(path))


def _is_our_link(path: Path) -> bool:
    return path.name.startswith("step-") and path.is_symlink() and path.readlink() == _LINK
