"""The files under one fsspec URL, by their names within it. Every failure is a `StorageError`."""

import os
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

from shoal._base.extras import install_line
from shoal.errors import ConfigError, StorageError

_AT_ONCE = 4
_PAUSES_S = (0.2, 1.0)  # before each further attempt. More would hide an outage, which callers report.
# botocore makes the attempts itself, since it can repeat one part of a large file.
_OPTIONS = {"s3": {"config_kwargs": {"retries": {"total_max_attempts": len(_PAUSES_S) + 1, "mode": "standard"}}}}

_Result = TypeVar("_Result")


def url_of(location: str | os.PathLike[str]) -> str | None:
    """The URL that a location is, or None for a local path."""
    text = os.fspath(location)
    if "://" not in text or text.startswith("file://"):
        return None
    try:
        password = urlsplit(text).password
    except ValueError as error:
        raise ConfigError(f"The storage URL is malformed: {error}.") from None
    if password is not None:
        raise ConfigError("A URL with a password would be written into logs. Put it in fsspec's configuration.")
    if not text.partition("://")[2].strip("/"):
        raise ConfigError(f"The URL {text} names no place. Add one, as in s3://bucket/runs.")
    return text.rstrip("/")


class Bucket:
    def __init__(self, url: str) -> None:
        import fsspec
        from fsspec.asyn import AsyncFileSystem

        self.url, protocol = url, url.partition("://")[0]
        options = {} if protocol in fsspec.config.conf else _OPTIONS.get(protocol, {})
        try:
            self._fs, root = fsspec.url_to_fs(url, use_listings_cache=False, skip_instance_cache=True, **options)
        except ImportError as error:
            fix = install_line("s3") if protocol in ("s3", "s3a") else str(error)
            raise ConfigError(f"Nothing is installed that can open {url}. {fix}") from None
        except Exception as error:  # each file system checks its URL, and may connect, in its own way
            raise ConfigError(f"Cannot open {url}: {error}.") from error
        self._root = root.rstrip("/")
        self._flat = bool(self._fs.async_impl)  # an object store, which has no folders to make
        self._pauses = () if protocol in _OPTIONS else _PAUSES_S
        name, generic = ("_find", AsyncFileSystem) if self._flat else ("find", fsspec.AbstractFileSystem)
        # fsspec's own walk takes a folder that it could not list for an empty one.
        walks = getattr(type(self._fs), name, None) is getattr(generic, name)
        self._listing: dict[str, Any] = {"on_error": _raise_unless_missing} if walks else {}

    def sizes(self, folder: str = "") -> dict[str, int]:
        """Every file in a folder and below it."""
        found = self._unless_missing(lambda: self._fs.find(self._path(folder), detail=True, **self._listing)) or {}
        names = {path[len(self._root) + 1 :]: info["size"] for path, info in found.items()}
        # Consoles make folders as empty files. Nor may a key lead out of the local copy.
        return {name: size for name, size in names.items() if {"", ".", ".."}.isdisjoint(name.split("/"))}

    def read(self, name: str) -> bytes | None:
        return self._unless_missing(lambda: bytes(self._fs.cat_file(self._path(name))))

    def write(self, name: str, data: bytes) -> None:
        self._do(lambda: self._fs.pipe_file(self._target(name), data))

    def upload(self, source: Path, name: str) -> None:
        self._do(lambda: self._fs.put_file(str(source), self._target(name)))

    def download(self, name: str, target: Path) -> bool:
        """False if there is no such file."""

        def get() -> bool:
            target.parent.mkdir(parents=True, exist_ok=True)
            self._fs.get_file(self._path(name), str(target))
            return True

        return bool(self._unless_missing(get))

    def copy(self, source: str, name: str) -> None:
        self._do(lambda: self._fs.cp_file(self._path(source), self._target(name)))

    def remove(self, name: str) -> None:
        self._unless_missing(lambda: self._fs.rm_file(self._path(name)))

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}" if name else self._root

    def _target(self, name: str) -> str:
        if not self._flat:
            self._fs.makedirs(self._path(name).rpartition("/")[0], exist_ok=True)
        return self._path(name)

    def _unless_missing(self, call: Callable[[], _Result]) -> _Result | None:
        try:
            return self._do(call)
        except StorageError as error:
            if isinstance(error.__cause__, FileNotFoundError):
                return None
            raise

    def _do(self, call: Callable[[], _Result]) -> _Result:
        pauses = list(self._pauses)
        while True:
            try:
                return call()
            except Exception as error:  # the clients behind fsspec share no narrower base
                if not pauses or isinstance(error, FileNotFoundError | PermissionError):
                    raise StorageError(" ".join(str(error).split()).rstrip(".") or type(error).__name__) from error
                time.sleep(pauses.pop(0))


def each(work: Callable[[str], object], names: Sequence[str]) -> None:
    """Several at a time, since an object store is slow to answer. Unlike a pool's, the threads hold up no exit."""
    left, errors = iter(names), list[BaseException]()

    def work_through() -> None:
        try:
            while not errors and (name := next(left, None)) is not None:
                work(name)
        except Exception as error:
            errors.append(error)

    threads = [threading.Thread(target=work_through, name="shoal-storage", daemon=True) for _ in names[:_AT_ONCE]]
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    except BaseException as interruption:
        errors.insert(0, interruption)
    if errors:
        raise errors[0]


def _raise_unless_missing(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):
        raise error
