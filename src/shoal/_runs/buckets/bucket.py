"""The files under one fsspec URL, by their names within it. Every failure is a `StorageError`."""

import random
import shutil
import threading
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlsplit

from shoal._base import install_line
from shoal.errors import ConfigError, StorageError

PAUSES_S = (0.2, 1.0)
"""The pause before each retry. R2 allows one write a second to a file, and more retries would hide an outage."""

S3_SCHEMES = ("s3", "s3a")
ABSENT = "absent"
"""The version of a file that does not exist."""
UNKNOWN = "unknown"
"""The version of every file, on a store that has no conditional writes."""

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class ConflictError(StorageError):
    """The store refused a write's condition, and changed nothing. Most often the file has another version."""


class Entry(NamedTuple):
    size: int
    version: str


class Contents(NamedTuple):
    data: bytes
    version: str
    age_s: float | None = None
    """The time since it was written, if the store tells. Only the store's own clock goes into it."""


class Bucket:
    """Any store that fsspec can open.

    A change can name the version of the file that it `expects`, and raises `ConflictError` if it finds another. Only
    `S3Bucket` does so: this class ignores the condition. A change returns the file's new version.
    """

    def __init__(self, url: str) -> None:
        import fsspec
        from fsspec.asyn import AsyncFileSystem

        self.url = url
        try:
            self._fs, root = fsspec.url_to_fs(url, use_listings_cache=False, skip_instance_cache=True)
        except ImportError as error:
            fix = install_line("s3") if urlsplit(url).scheme in S3_SCHEMES else str(error)
            raise ConfigError(f"Nothing is installed that can open {url}. {fix}") from None
        except Exception as error:  # each file system checks its URL, and may connect, in its own way
            raise ConfigError(f"Cannot open {url}: {error}.") from error
        self._root = root.rstrip("/")
        self._flat = bool(self._fs.async_impl)  # an object store, which has no folders to make
        name, generic = ("_find", AsyncFileSystem) if self._flat else ("find", fsspec.AbstractFileSystem)
        # fsspec's own walk takes a folder that it could not list for an empty one.
        walks = getattr(type(self._fs), name, None) is getattr(generic, name)
        self._listing: dict[str, Any] = {"on_error": _raise_unless_missing} if walks else {}

    def entries(self, folder: str = "") -> dict[str, Entry]:
        """Every file in a folder and below it, or the one file of that name."""
        # This leaves out the empty files that web consoles make for folders, and keys that contain `..`.
        return {name: entry for name, entry in self._list(folder).items() if is_safe_name(name)}

    def read(self, name: str) -> bytes | None:
        return None if (found := self.get(name)) is None else found.data

    def get(self, name: str) -> Contents | None:
        return self._unless_missing(lambda: Contents(bytes(self._fs.cat_file(self._path(name))), UNKNOWN))

    def download(self, name: str, target: Path) -> bool:
        """False if there is no such file."""

        def get() -> bool:
            target.parent.mkdir(parents=True, exist_ok=True)
            self._fs.get_file(self._path(name), str(target))
            return True

        return bool(self._unless_missing(get))

    def write(self, name: str, data: bytes, expects: str | None = None) -> str:
        self._with_retries(lambda: self._fs.pipe_file(self._target(name), data))
        return UNKNOWN

    def upload(self, source: Path, name: str, expects: str | None = None) -> str:
        self._with_retries(lambda: self._fs.put_file(str(source), self._target(name)))
        return UNKNOWN

    def copy(self, source: str, name: str, expects: str | None = None) -> str:
        def copy() -> None:
            try:
                self._fs.cp_file(self._path(source), self._target(name))
            except NotImplementedError:  # SFTP, for one
                with self._fs.open(self._path(source)) as old, self._fs.open(self._path(name), "wb") as new:
                    shutil.copyfileobj(old, new)

        self._with_retries(copy)
        return UNKNOWN

    def remove(self, name: str, expects: str | None = None) -> str:
        self._unless_missing(lambda: self._fs.rm_file(self._path(name)))
        return ABSENT

    def unfinished_uploads(self) -> list[tuple[str, str]]:
        """The name and the id of each upload that was begun in parts, as far as the store will tell."""
        return []

    def abort_upload(self, name: str, upload: str) -> None:
        """Drop its parts, if the store allows it."""

    def _list(self, folder: str) -> dict[str, Entry]:
        found = self._unless_missing(lambda: self._fs.find(self._path(folder), detail=True, **self._listing)) or {}
        return {path[len(self._root) + 1 :]: Entry(info["size"], UNKNOWN) for path, info in found.items()}

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}" if name else self._root

    def _target(self, name: str) -> str:
        if not self._flat:
            self._fs.makedirs(self._path(name).rpartition("/")[0], exist_ok=True)
        return self._path(name)

    def _unless_missing(self, call: Callable[[], _Result]) -> _Result | None:
        try:
            return self._with_retries(call)
        except StorageError as error:
            if isinstance(error.__cause__, FileNotFoundError):
                return None
            raise

    def _with_retries(self, call: Callable[[], _Result]) -> _Result:
        pauses = list(PAUSES_S)
        while True:
            try:
                return call()
            except ConflictError:
                raise
            except Exception as error:  # the clients behind fsspec share no narrower base
                if not pauses or isinstance(error, FileNotFoundError | PermissionError):
                    raise StorageError(" ".join(str(error).split()).rstrip(".") or type(error).__name__) from error
                # Two writers whose requests collided must not try again at the same moment.
                time.sleep(pauses.pop(0) * random.SystemRandom().uniform(1, 1.5))


def is_safe_name(name: str) -> bool:
    """Whether a file can have that name, inside the folder that it is relative to."""
    return all(part not in ("", ".", "..") and len(part.encode(errors="replace")) <= 255 for part in name.split("/"))


def in_parallel(work: Callable[[_Item], _Result], items: Collection[_Item], at_once: int = 4) -> dict[_Item, _Result]:
    """Returns `work`'s result for each item. Its threads are daemons, since a pool's would delay Python's exit."""
    left, results, errors = iter(items), dict[_Item, _Result](), list[BaseException]()

    def work_through() -> None:
        try:
            while not errors and (item := next(left, None)) is not None:
                results[item] = work(item)
        except Exception as error:
            errors.append(error)

    count = min(len(items), at_once)
    threads = [threading.Thread(target=work_through, name="shoal-storage", daemon=True) for _ in range(count)]
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    except BaseException as interruption:
        errors.insert(0, interruption)
    if errors:
        raise errors[0]
    return results


def _raise_unless_missing(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):
        raise error
