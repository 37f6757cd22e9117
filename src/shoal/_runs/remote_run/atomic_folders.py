"""Makes a folder appear or disappear as a whole, on a store that cannot rename.

Before it changes a folder, a driver writes its plan into the folder's marker file. The next driver finishes any plan
that can be finished, and removes the files of any other. So if a request of the earlier driver arrives late, its work
has been done already, and it changes nothing.

A manifest is first written as a draft, and then copied into place. The next driver removes all drafts, so a late
request to copy one has nothing to copy.
"""

import itertools
import logging
import uuid
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

import msgspec
from xxhash import xxh3_128_hexdigest as _hash

from shoal._base import EXPORTS_FOLDER, ExportRecord, decode_json, files_in, is_loaded, listed, parse_record
from shoal._runs.buckets import UNKNOWN, Bucket, Entry, in_parallel
from shoal._runs.checkpoint_manifest import UNFINISHED
from shoal._runs.remote_run.folder_manifests import (
    INCOMING,
    Files,
    by_folder,
    is_whole,
    manifest_name,
    own_files,
    split_path,
)
from shoal._runs.remote_run.lease import ConditionalBucket
from shoal.errors import StorageError

_DRAFT = f"{INCOMING}seal-"

_log = logging.getLogger("shoal")


class _Plan(msgspec.Struct, kw_only=True):
    id: str = msgspec.field(default_factory=lambda: uuid.uuid4().hex)
    """It makes each marker a new version, which no late request for an earlier one matches."""
    files: dict[str, int] = {}
    """The files that are being added or removed, with their sizes."""
    manifest: bytes = msgspec.field(default=b"", name="seal")
    """The manifest to write once all the files are there."""
    replaces: str = msgspec.field(default="", name="unseals")
    """The hash of the manifest that is being removed."""


class AtomicFolders:
    def __init__(self, bucket: ConditionalBucket) -> None:
        self._bucket = bucket

    def repair(self) -> dict[str, Entry]:
        """Finish or undo what was interrupted. Returns all of the run's files."""
        entries = self._bucket.entries()
        drafts = [name for name in entries if name.startswith(_DRAFT)]
        in_parallel(self._bucket.remove, drafts)
        entries = self._bucket.entries() if drafts else entries
        folders = by_folder(entries)
        plans = {folder: self._plan_of(folder, files) for folder, files in folders.items() if UNFINISHED in files}

        def is_ours(name: str) -> bool:
            folder, file = split_path(name) or ("", "")
            if folder in plans:
                return file in plans[folder].files or not plans[folder].id
            return name.startswith((INCOMING, "damaged/", "samples/"))

        self._bucket.abort_uploads(is_ours)
        incoming = [folder for folder in folders if folder.startswith(INCOMING)]
        for folder, plan in plans.items():
            self._finish(folder, plan, folders[folder])
        for folder in incoming:
            self._swap_in(folder.removeprefix(INCOMING))
        return self._bucket.entries() if plans or incoming else entries

    def upload(self, source: Path, folder: str) -> None:
        replacing = bool(self.files(folder))
        target, manifest = INCOMING + folder if replacing else folder, manifest_name(folder)
        sizes = {name: (source / name).stat().st_size for name in files_in(source) if name != manifest}
        plan = _Plan(files=sizes, manifest=(source / manifest).read_bytes())
        self._fill(target, plan, lambda name: self._bucket.upload(source / name, f"{target}/{name}"))
        if replacing and not self._swap_in(folder):
            raise StorageError(f"{target} has lost a file")

    def remove(self, folder: str) -> None:
        manifest, files = self._manifest_of(folder), self.files(folder)
        own = own_files(folder, files, b"" if folder.startswith(INCOMING) else manifest)
        plan = _Plan(files=dict.fromkeys(own, 0), replaces=_hash(manifest))
        self._write_plan(folder, plan)
        self._clear(folder, plan, files)

    def files(self, folder: str) -> Files:
        return by_folder(self._bucket.entries(folder)).get(folder, {})

    def _finish(self, folder: str, plan: _Plan, files: Files) -> None:
        if manifest_name(folder) in files and plan.replaces != _hash(self._manifest_of(folder)):
            self._bucket.remove(f"{folder}/{UNFINISHED}")
        elif plan.manifest and not _missing(plan.files, files):
            self._complete(folder, plan.files, plan.manifest)
        else:
            self._clear(folder, plan, files)

    def _fill(self, folder: str, plan: _Plan, put: Callable[[str], None]) -> None:
        self._write_plan(folder, plan)
        in_parallel(put, plan.files)
        self._complete(folder, plan.files, plan.manifest)

    def _swap_in(self, folder: str) -> bool:
        """Replace a folder by its incoming version. False if that is not whole, and has been dropped."""
        source = INCOMING + folder
        manifest, files = self._manifest_of(source), self.files(source)
        if whole := is_whole(source, manifest, files):
            self._replace(folder, source, {name: files[name] for name in own_files(source, files)}, manifest)
        if files:
            self.remove(source)
        return whole

    def _replace(self, folder: str, source: str, new: Files, manifest: bytes) -> None:
        old_manifest, files = self._manifest_of(folder), self.files(folder)
        if old_manifest == manifest and is_whole(folder, manifest, files):
            return
        old = own_files(folder, files, old_manifest) if old_manifest else set()
        if folder == "model":
            old, users = self._keep_export(old_manifest, manifest, files)
            new = {name: entry for name, entry in new.items() if name not in users}
            in_the_way = set(filter(is_loaded, files)) - old
        else:
            in_the_way = (new.keys() & files.keys()) - old
        # A file that stays the same is not removed, since a late request to remove it would match the new one too.
        same = {name for name, entry in new.items() if entry == files.get(name) and entry.version != UNKNOWN}
        suffix = f"before-{uuid.uuid4().hex[:6]}"
        in_parallel(lambda name: self._bucket.copy(f"{folder}/{name}", f"{folder}/{name}.{suffix}"), in_the_way - same)
        going = old | in_the_way
        self._write_plan(folder, _Plan(files=dict.fromkeys(going | new.keys(), 0), replaces=_hash(old_manifest)))
        self._remove_files(folder, going - same, files)  # all first, so that the folder never mixes two versions
        in_parallel(lambda name: self._bucket.copy(f"{source}/{name}", f"{folder}/{name}"), new.keys() - same)
        self._complete(folder, {name: entry.size for name, entry in new.items()}, manifest)

    def _keep_export(self, manifest: bytes, new_manifest: bytes, files: Files) -> tuple[set[str], set[str]]:
        """Copy `model/` among the earlier exports. Returns its files that may go now, and the user's, which stay."""
        names, record = own_files("model", files), parse_record("model", manifest)
        users = {name for name in names if not is_loaded(name) and not self._is_as_exported(name, files, record)}
        if record is None:
            return set(), users
        new = parse_record("model", new_manifest)
        base = f"{EXPORTS_FOLDER}/step-{record.step}" + ("-replaced" if new and new.step == record.step else "")
        free = (base if number == 1 else f"{base}-{number}" for number in itertools.count(1))
        kept = next(one for one in free if self.files(one).keys() <= {UNFINISHED} or self._manifest_of(one) == manifest)
        if not is_whole(kept, manifest, self.files(kept)):
            copied = names - (users - {*record.files})
            plan = _Plan(files={name: files[name].size for name in copied}, manifest=manifest)
            self._fill(kept, plan, lambda name: self._bucket.copy(f"model/{name}", f"{kept}/{name}"))
        url = self._bucket.url
        _log.info("The earlier model is now in %s/%s. Delete it when no run or adapter needs it.", url, kept)
        if users:
            text = "These files of yours are still in %s/model, and were made for the earlier weights: %s."
            _log.warning(text, url, listed(sorted(users)))
        if moved := sorted(names - users - {*record.files}):
            text = "These files of yours could change what loads, so they are with the earlier model, in %s/%s: %s."
            _log.warning(text, url, kept, listed(moved))
        return names - users, users

    def _is_as_exported(self, name: str, files: Files, record: ExportRecord | None) -> bool:
        if record is None or name not in record.files:
            return False
        if (written := record.sums.get(name)) is None:
            return True
        return files[name].size == written.size and _hash(self._bucket.read(f"model/{name}") or b"") == written.xxh3

    def _complete(self, folder: str, sizes: dict[str, int], manifest: bytes) -> None:
        self._bucket.write(draft := _DRAFT + uuid.uuid4().hex, manifest)
        if missing := _missing(sizes, self.files(folder)):  # a listing also confirms the lease
            raise StorageError(f"{folder}/{missing[0]} was uploaded, but is missing or has another size")
        self._bucket.copy(draft, f"{folder}/{manifest_name(folder)}")
        in_parallel(self._bucket.remove, [draft, f"{folder}/{UNFINISHED}"])

    def _clear(self, folder: str, plan: _Plan, files: Files) -> None:
        self._remove_files(folder, plan.files, files)
        if not own_files(folder, files) - plan.files.keys():
            self._bucket.remove(f"{folder}/{UNFINISHED}")
        elif plan.files or plan.manifest:  # the marker stays, so that a user's files are not taken for a damaged folder
            self._write_plan(folder, _Plan())

    def _remove_files(self, folder: str, names: Iterable[str], files: Files) -> None:
        if manifest_name(folder) in files:
            self._bucket.remove(f"{folder}/{manifest_name(folder)}")
        in_parallel(lambda name: self._bucket.remove(f"{folder}/{name}"), [name for name in names if name in files])

    def _write_plan(self, folder: str, plan: _Plan) -> None:
        self._bucket.write(f"{folder}/{UNFINISHED}", msgspec.json.encode(plan))

    def _plan_of(self, folder: str, files: Files) -> _Plan:
        try:
            return decode_json(self._bucket.read(f"{folder}/{UNFINISHED}") or b"", _Plan)
        except ValueError:  # the first release's markers are empty, and list no files
            names = [name for name in own_files(folder, files) if folder != "model" or is_loaded(name)]
            return _Plan(id="", files=dict.fromkeys(names, 0))

    def _manifest_of(self, folder: str) -> bytes:
        return self._bucket.read(f"{folder}/{manifest_name(folder)}") or b""


def complete_folders(entries: dict[str, Entry]) -> dict[str, Files]:
    """Returns a run's complete folders, without its earlier exports and those that are being uploaded or removed."""
    return {
        folder: files
        for folder, files in by_folder(entries).items()
        if not folder.startswith((INCOMING, EXPORTS_FOLDER))
        and (manifest_name(folder) in files or UNFINISHED not in files)
    }


def read_manifests(bucket: Bucket | ConditionalBucket, folders: Collection[str]) -> dict[str, bytes]:
    return in_parallel(lambda folder: bucket.read(f"{folder}/{manifest_name(folder)}") or b"", folders)


def _missing(sizes: dict[str, int], files: Files) -> list[str]:
    return [name for name, size in sizes.items() if name not in files or files[name].size != size]
