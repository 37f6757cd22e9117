"""Opens the run directory at a path or a URL, for its one writer or for a reader."""

import contextlib
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Self

import xxhash

from shoal._base import cache_folder, files_in, is_as_written, move_into_place, read_record, this_process
from shoal._runs.buckets import open_bucket, url_of
from shoal._runs.checkpoint_manifest import MANIFEST, PLACEHOLDER
from shoal._runs.checkpoint_store import find_checkpoints
from shoal._runs.driver_lock import HEARTBEAT
from shoal._runs.remote_run import mirror, uploader
from shoal._runs.remote_run.atomic_folders import complete_folders, read_manifests
from shoal._runs.remote_run.folder_manifests import newest
from shoal._runs.remote_run.lease import LOCK, ConditionalBucket, Lease
from shoal._runs.run_directory import RunDirectory, parse_status
from shoal.errors import RunDirectoryError, StorageError

_TOKEN = ".lease"


def directory_at(location: str | os.PathLike[str]) -> RunDirectory:
    """Returns the directory for a run's writer, or for a process that wants to reach that writer on its machine."""
    url = url_of(location)
    return RunDirectory(os.fspath(location).removeprefix("file://")) if url is None else RemoteRunDirectory(url)


@contextlib.contextmanager
def open_for_reading(location: str | os.PathLike[str]) -> Iterator[RunDirectory]:
    """Yields the directory for a reader on any machine. From a URL, the small files are downloaded for the block."""
    if (url := url_of(location)) is None:
        yield directory_at(location)
        return
    with tempfile.TemporaryDirectory(prefix="shoal-") as folder:
        yield _ReadOnlyCopy(url, Path(folder))


class _ReadOnlyCopy(RunDirectory):
    def __init__(self, url: str, path: Path) -> None:
        super().__init__(path, url)
        self._bucket, here = open_bucket(url), _local_copy_of(url)
        lease = Lease(url, here / _TOKEN)
        try:
            self._drivers_copy = RunDirectory(here) if lease.was_taken_here() else None
            self._live, self._renewed_at = (self._drivers_copy.is_live(), None) if self._drivers_copy else lease.look()
            entries = self._bucket.entries()
            mirror.pull(self._bucket, path, entries, read_manifests(self._bucket, complete_folders(entries)))
        except StorageError as error:
            raise RunDirectoryError(f"Cannot read {url}: {error}.") from error

    def is_live(self) -> bool:
        return self._live

    def silent_since(self) -> float | None:
        if self._drivers_copy is not None:
            return self._drivers_copy.silent_since()
        return self._renewed_at if self.read_status().state == "killed" else None

    def listing(self, folder: Path) -> list[Path]:
        return [self.path / name for name in sorted(self._bucket.entries(str(folder.relative_to(self.path))))]

    def fetch(self, path: Path) -> None:
        path.parent.mkdir(exist_ok=True)
        self._bucket.download(str(path.relative_to(self.path)), path)


class RemoteRunDirectory(RunDirectory):
    """The writer's directory at a URL. Its local copy is removed once all of it is uploaded, and is otherwise reused.

    Uploads to an existing run begin only when the controller starts, so a refused resume changes only the lease.
    """

    def __init__(self, url: str) -> None:
        super().__init__(_local_copy_of(url), url)
        self._bucket = open_bucket(url)
        self._has_copy = self._is_new = False

    def __enter__(self) -> Self:
        with contextlib.suppress(OSError):  # which making the copy then reports
            self.path.mkdir(parents=True, exist_ok=True)
            for folder in (self.path, self.path.parent):  # they hold weights and data that the URL may keep private
                folder.chmod(0o700)
        self.lease = Lease(self.location, self.path / _TOKEN)
        self._mirror = mirror.Mirror(ConditionalBucket(self._bucket, self.lease), self.path)
        self.uploader = uploader.Uploader(self.location, self._mirror, self.lease, lambda *event: self.tell(*event))
        try:
            super().__enter__()
            if self._is_new:
                self.uploader.request_upload()
        except BaseException:
            self.lease.release()
            raise
        return self

    @property
    def storing(self) -> bool:
        return self.uploader.busy

    def check(self) -> None:
        self.uploader.check()

    def store_soon(self) -> None:
        self.uploader.request_upload()

    def store(self) -> None:
        if (problem := self.uploader.flush()) is not None:
            raise StorageError(
                f"Cannot write {self.location}: {problem}. What it lacks is kept in {self.path}, and the same run "
                "on this machine uploads it."
            )

    def replace_model(self, new: Path) -> None:
        if self.model.exists() and not (self.model / PLACEHOLDER).exists():
            self.store()  # The earlier export is kept at the URL, so it must be there before it is removed here.
        move_into_place(new, self.model)
        shutil.rmtree(new, ignore_errors=True)

    def give_up(self) -> None:
        self.uploader.given_up = True

    def fetch(self, path: Path) -> None:
        if (path / PLACEHOLDER).exists():
            event = ("waiting", f"Waiting for the download of {self.locate(path)} to finish.", True)
            (timer := threading.Timer(uploader.SLOW_S, self.log_now, event)).start()
            try:
                self._download(path)
            finally:
                timer.cancel()

    def release(self, checkpoint: Path) -> bool:
        name = str(checkpoint.relative_to(self.path))
        with contextlib.suppress(OSError):
            is_here = not (checkpoint / PLACEHOLDER).exists()
            if is_here and self._mirror.holds(name, (checkpoint / MANIFEST).read_bytes()):
                mirror.make_placeholder(self.path, name, b"", files_in(checkpoint))
                return True
        return False

    def discard(self, folder: Path) -> None:
        self._mirror.discard(str(folder.relative_to(self.path)))

    def _open(self) -> None:
        try:
            self._check_url_is_free()
            was_last = self.lease.take()
            entries = self._mirror.repair_and_list()
            # A disk that was restored from a snapshot has the last driver's copy, but as it was some time ago.
            self._has_copy = was_last and newest(mirror.manifests_in(self.path)) >= newest(self._mirror.stored)
            self._is_new = "status.json" not in entries
            if not self._has_copy:
                self._empty()
            mirror.pull(self._bucket, self.path, entries, self._mirror.stored, keep=self._is_unsent)
            self.lease.remember()
        except (StorageError, RunDirectoryError) as error:
            if {path.name for path in self.path.iterdir()} <= {LOCK, HEARTBEAT}:
                shutil.rmtree(self.path, ignore_errors=True)
            if isinstance(error, RunDirectoryError):
                raise
            raise RunDirectoryError(
                f"Cannot write the run directory {self.location}: {error}. Check that the place exists, and this "
                "machine's credentials for it."
            ) from error

    def _close(self, error: BaseException | None) -> None:
        is_refused = error is not None and not self.uploader.has_begun
        try:
            if not is_refused:
                self.store()
        finally:
            self.uploader.close()
            self.lease.release()
        if not (is_refused and self._has_copy):  # or else it may still have what the URL lacks
            with contextlib.suppress(OSError):
                self._empty()
                shutil.rmtree(self.path)

    def _download(self, path: Path) -> None:
        started = None
        while (path / PLACEHOLDER).exists():
            try:
                mirror.fill_placeholder(self._bucket, self.path, str(path.relative_to(self.path)))
            except StorageError as error:
                text = f"Cannot read {self.locate(path)}: {error}."
                if started is None:
                    started = time.monotonic()
                    self.log_now("waiting", f"{text} Trying again for {uploader.PATIENCE_S:g} s.", True)
                if self.uploader.given_up or time.monotonic() - started > uploader.PATIENCE_S:
                    raise StorageError(f"{text} Run again when it is back.") from error
                this_process.mark_progress()
                time.sleep(1)

    def _check_folder_is_free(self) -> None:
        """The local copy is always Shoal's own folder. `_open` checks the URL."""

    def _check_url_is_free(self) -> None:
        if parse_status(self.location, self._bucket.read("status.json") or b"") is None:
            # Listed first: a driver that starts at the same moment writes the lease before any other file.
            names = self._bucket.entries()
            present = {name.partition("/")[0] for name in names}
            if present and self.lease.was_taken_here() is None:
                samples = (Path(name) for name in names if name.rpartition("/")[0] == "samples")
                self._refuse_to_overwrite(lambda path: path.name in present, LOCK in present, samples)

    def _is_unsent(self, folder: str) -> bool:
        """Whether the local copy has this checkpoint or model undamaged, and the URL has not."""
        path = self.path / folder
        if not mirror.has_files(path, folder) or self._mirror.holds(folder, mirror.manifest_of(path, folder)):
            return False
        if path == self.model:
            record = read_record(path)
            return record is not None and all(is_as_written(path, name, record) for name in record.files)
        return any(one.path == path and not one.damage() for one in find_checkpoints(self.checkpoints)[0])

    def _empty(self) -> None:
        """Weights that the URL lacks are first moved to a folder beside the local copy."""
        self.lease.forget()  # first, so that what is left is never taken for the run
        folders = [str(path.relative_to(self.path)) for path in (*self.checkpoints.glob("*/"), self.model)]
        unsent = [self.path / folder for folder in folders if self._is_unsent(folder)]
        if unsent := [*unsent, *self.exports.glob("*")]:  # an export that could not be completed is there
            kept = Path(tempfile.mkdtemp(prefix="unsent-", dir=self.path.parent))
            for path in filter(Path.exists, (self.metrics, self.events, self.identity, self.config, *unsent)):
                os.renames(path, kept / path.relative_to(self.path))
            text = f"This machine has weights that {self.location} lacks. They are now in {kept}."
            self.log_now("storage_failed", text, True)
        for path in self.path.iterdir():
            if path.name not in (LOCK, HEARTBEAT):
                shutil.rmtree(path) if path.is_dir() else path.unlink()


def _local_copy_of(url: str) -> Path:
    return cache_folder() / "runs" / xxhash.xxh3_128_hexdigest(url.encode())
