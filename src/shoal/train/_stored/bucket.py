"""The files under one fsspec URL, by their names within it. Every failure is a `StorageError`."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

from shoal.errors import ConfigError, StorageError

_AT_ONCE = 4
# The mirror tries again by itself, and says so. The client's own attempts would hide an outage for minutes.
_OPTIONS = {"s3": {"config_kwargs": {"retries": {"total_max_attempts": 1}}}}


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

        self.url, protocol = url, url.partition("://")[0]
        options = {} if protocol in fsspec.config.conf else _OPTIONS.get(protocol, {})
        try:
            self._fs, root = fsspec.url_to_fs(url, use_listings_cache=False, skip_instance_cache=True, **options)
        except ImportError as error:
            fix = "Install Shoal with its `s3` extra: 'shoal[s3]'." if protocol in ("s3", "s3a") else str(error)
            raise ConfigError(f"Nothing is installed that can open {url}. {fix}") from None
        except Exception as error:  # each file system checks its URL, and may connect, in its own way
            raise ConfigError(f"Cannot open {url}: {error}.") from error
        self._root = root.rstrip("/")
        self._flat = bool(self._fs.async_impl)  # an object store, which has no folders to make

    def sizes(self, folder: str = "") -> dict[str, int]:
        """Every file in a folder and below it."""
        with self._translated(), contextlib.suppress(FileNotFoundError):
            found = self._fs.find(self._path(folder), detail=True)
            names = {path[len(self._root) + 1 :]: info["size"] for path, info in found.items()}
            # Consoles make folders as empty files. Nor may a key lead out of the local copy.
            return {name: size for name, size in names.items() if {"", ".", ".."}.isdisjoint(name.split("/"))}
        return {}

    def read(self, name: str) -> bytes | None:
        with self._translated(), contextlib.suppress(FileNotFoundError):
            return bytes(self._fs.cat_file(self._path(name)))
        return None

    def write(self, name: str, data: bytes) -> None:
        with self._translated():
            self._fs.pipe_file(self._target(name), data)

    def upload(self, source: Path, name: str) -> None:
        with self._translated():
            self._fs.put_file(str(source), self._target(name))

    def download(self, name: str, target: Path) -> bool:
        """False if there is no such file."""
        with self._translated(), contextlib.suppress(FileNotFoundError):
            target.parent.mkdir(parents=True, exist_ok=True)
            self._fs.get_file(self._path(name), str(target))
            return True
        return False

    def copy(self, source: str, name: str) -> None:
        with self._translated():
            self._fs.cp_file(self._path(source), self._target(name))

    def remove(self, name: str) -> None:
        with self._translated(), contextlib.suppress(FileNotFoundError):
            self._fs.rm_file(self._path(name))

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}" if name else self._root

    def _target(self, name: str) -> str:
        if not self._flat:
            self._fs.makedirs(self._path(name).rpartition("/")[0], exist_ok=True)
        return self._path(name)

    @contextlib.contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the clients behind fsspec share no narrower base
            raise StorageError(" ".join(str(error).split()).rstrip(".") or type(error).__name__) from error


def each(work: Callable[[str], object], names: Sequence[str]) -> None:
    """Several at a time, since an object store is slow to answer and quick to transfer."""
    with ThreadPoolExecutor(_AT_ONCE, "shoal-storage") as pool:
        list(pool.map(work, names))
