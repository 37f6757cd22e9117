"""A `RunDirectory` whose true home is a URL."""

import contextlib
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import xxhash

from shoal._base.files import cache_folder, files_in
from shoal.errors import RunDirectoryError, StorageError
from shoal.train._checkpoint import MANIFEST, STUB, Checkpoint
from shoal.train._directory import RunDirectory, parse_status
from shoal.train._store import scan
from shoal.train._stored import uploader
from shoal.train._stored.bucket import Bucket, url_of
from shoal.train._stored.lease import Lease
from shoal.train._stored.mirror import Mirror

_UNSENT = ".unsent"


def directory_at(location: str | os.PathLike[str]) -> RunDirectory:
    """For a run's writer, and for those who would reach it on its machine."""
    url = url_of(location)
    return RunDirectory(os.fspath(location).removeprefix("file://")) if url is None else StoredDirectory(url)


@contextlib.contextmanager
def reading(location: str | os.PathLike[str]) -> Iterator[RunDirectory]:
    """For readers anywhere. A URL's small files are copied for the length of the block."""
    if (url := url_of(location)) is None:
        yield directory_at(location)
        return
    with tempfile.TemporaryDirectory(prefix="shoal-") as folder:
        yield _Copy(url, Path(folder))


class _AtUrl(RunDirectory):
    def __init__(self, url: str, path: Path) -> None:
        super().__init__(path)
        self.location, self._bucket = url, Bucket(url)

    def checkpoint_at(self, path: Path) -> Checkpoint:
        return Checkpoint(self.locate(path), str(path))


class _Copy(_AtUrl):
    def __init__(self, url: str, path: Path) -> None:
        super().__init__(url, path)
        here = _local_copy(url)
        lease = Lease(self._bucket, here / ".lease")
        try:
            self._live = RunDirectory(here).is_live() if lease.was_ours() else lease.seems_live()
            Mirror(self._bucket, path, lease.check).pull(repair=False)
        except StorageError as error:
            raise RunDirectoryError(f"Cannot read {url}: {error}.") from error

    def is_live(self) -> bool:
        return self._live

    def listing(self, folder: Path) -> list[Path]:
        return [self.path / name for name in sorted(self._bucket.sizes(str(folder.relative_to(self.path))))]

    def fetch(self, path: Path) -> None:
        path.parent.mkdir(exist_ok=True)
        self._bucket.download(str(path.relative_to(self.path)), path)


class StoredDirectory(_AtUrl):
    """Its local copy is removed once the URL has all of it. One that is left is the next run's head start."""

    def __init__(self, url: str) -> None:
        super().__init__(url, _local_copy(url))
        self._uploader: uploader.Uploader | None = None
        self._given_up = False
        self._mirror = Mirror(self._bucket, self.path, self._fence)

    @property
    def storing(self) -> bool:
        return self._uploader is not None and self._uploader.busy

    def check(self) -> None:
        if self._uploader is not None:
            if self._uploader.ousted is not None:
                raise self._uploader.ousted
            self._uploader.look()

    def store_soon(self) -> None:
        if self._uploader is not None:
            self._uploader.ask()

    def store(self) -> None:
        if self._uploader is not None and (problem := self._uploader.flush()) is not None:
            with contextlib.suppress(OSError):
                (self.path / _UNSENT).touch()
            raise StorageError(
                f"Cannot write {self.location}: {problem}. What it lacks is kept in {self.path}, and the same run "
                "on this machine uploads it."
            )

    def give_up(self) -> None:
        self._given_up = True
        if self._uploader is not None:
            self._uploader.give_up()

    def fetch(self, path: Path) -> None:
        started = None
        while (path / STUB).exists():
            try:
                self._mirror.folders.fill_stub(str(path.relative_to(self.path)))
            except StorageError as error:
                text = f"Cannot read {self.locate(path)}: {error}."
                if started is None:
                    started = time.monotonic()
                    self.tell_now("waiting", f"{text} Trying again for {uploader.PATIENCE_S:g} s.", True)
                if self._given_up or time.monotonic() - started > uploader.PATIENCE_S:
                    raise StorageError(f"{text} Run again when it is back.") from error
                time.sleep(1)

    def release(self, checkpoint: Path) -> bool:
        name = str(checkpoint.relative_to(self.path))
        with contextlib.suppress(OSError):
            if (
                not (checkpoint / STUB).exists()
                and self._mirror.stored.get(name) == (checkpoint / MANIFEST).read_bytes()
            ):
                self._mirror.folders.make_stub(name, b"", files_in(checkpoint))
                return True
        return False

    def discard(self, folder: Path) -> None:
        self._mirror.discard(str(folder.relative_to(self.path)))

    def _open(self) -> None:
        self._lease = Lease(self._bucket, self.path / ".lease")
        try:
            is_run = parse_status(self.location, self._bucket.read("status.json") or b"") is not None
            if ours := self._lease.was_ours():
                self._lease.write()
                self._mirror.pull(repair=True, is_sound=self._is_sound)
                (self.path / _UNSENT).unlink(missing_ok=True)
                return
            if ours is None and not is_run:
                present = {name.partition("/")[0] for name in self._bucket.sizes()}
                self._refuse_to_overwrite(lambda path: path.name in present)
            self._lease.take_over()
            self._rescue_unsent()
            self._empty()
            self._mirror.pull(repair=True)
            self._lease.remember()
        except StorageError as error:
            self._remove_copy(unless_remembered=True)
            raise RunDirectoryError(
                f"Cannot write the run directory {self.location}: {error}. Check that the place exists, and this "
                "machine's credentials for it."
            ) from error

    def _opened(self) -> None:
        self._uploader = uploader.Uploader(self.location, self._mirror, self._lease, lambda *news: self.tell(*news))

    def _close(self) -> None:
        assert self._uploader is not None
        stored = False
        try:
            self.store()
            stored = True
        finally:
            self._uploader.close(release=stored)
        self._remove_copy()

    def _is_sound(self, folder: str) -> bool:
        if not folder.startswith("checkpoints/"):
            return False  # a model or tokens are quickly made again
        return any(one.path == self.path / folder and not one.damage() for one in scan(self.checkpoints)[0])

    def _rescue_unsent(self) -> None:
        if (self.path / _UNSENT).exists():
            kept = Path(tempfile.mkdtemp(prefix="unsent-", dir=self.path.parent))
            for path in filter(Path.exists, (self.checkpoints, self.model, self.metrics, self.events)):
                path.rename(kept / path.name)
            text = f"{self.location} has had another writer since an upload from here failed. That is now in {kept}."
            self.tell_now("storage_failed", text, True)

    def _fence(self) -> None:
        self._lease.check() if self._uploader is None else self._uploader.fence()

    def _empty(self) -> None:
        (self.path / ".lease").unlink(missing_ok=True)  # first, so that what is left is never taken for the run
        for path in self.path.iterdir():
            if path != self._lock_path:
                shutil.rmtree(path) if path.is_dir() else path.unlink()

    def _remove_copy(self, *, unless_remembered: bool = False) -> None:
        if not (unless_remembered and (self.path / ".lease").exists()):
            with contextlib.suppress(OSError):
                self._empty()
                shutil.rmtree(self.path)


def _local_copy(url: str) -> Path:
    return cache_folder() / "runs" / xxhash.xxh3_128_hexdigest(url.encode())
