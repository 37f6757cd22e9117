"""Copies of remote data files, in this machine's cache. A download that is interrupted goes on where it stopped."""

import contextlib
import fcntl
import glob
import logging
import re
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO
from urllib.parse import unquote, urlsplit

import fsspec
import httpx2
import xxhash

from shoal._base import cache_folder, cause_of, decode_json, install_line, try_lock, write_json
from shoal._data.sources.source import Source
from shoal.errors import ConfigError, DataError

_LISTING = ".files.json"
_TIMEOUT_S = 30.0
_ATTEMPTS = 3  # in a row that bring no further byte
_SAY_EVERY_S = 10.0

Say = Callable[[str], None]
Fetched = tuple[list[Path], str]
"""A source's files, and its revision."""

_log = logging.getLogger("shoal")


class UnreachableError(ConfigError):
    """The server gave no answer, so an earlier copy may stand in."""


def cached(source: Source, identity: str, revision: str | None, say: Say, fetch: Callable[[Path], Fetched]) -> Fetched:
    """The copy of `revision` if there is one. Otherwise `fetch` puts a revision in its subfolder of a folder."""
    slug = re.sub(r"[^\w.-]+", "-", source.name)[:60].strip(".-")
    home = cache_folder() / "data" / f"{slug}-{xxhash.xxh3_128_hexdigest(identity.encode(errors='replace'))}"
    if revision is not None and (files := _listed(home / revision)):
        return files, revision
    try:
        home.mkdir(parents=True, exist_ok=True)
        home.chmod(0o700)  # The data may be gated or private.
        with (home / ".lock").open("a") as lock:
            if not try_lock(lock):
                say(f"Waiting for another process to download {source.shown}.")
                fcntl.flock(lock, fcntl.LOCK_EX)
            files, found = fetch(home)
            (home / found).mkdir(exist_ok=True)
            write_json(home / found / _LISTING, [*map(str, files)])
            return files, found
    except UnreachableError as error:
        copies = sorted(home.glob(f"*/{_LISTING}"), key=lambda path: path.stat().st_mtime)
        if revision is not None or not (copies and (files := _listed(copies[-1].parent))):
            raise
        _log.warning("Using the last copy of %s, which may be out of date. %s", source.shown, error)
        return files, copies[-1].parent.name
    except OSError as error:
        raise DataError(
            f"Cannot download {source.shown} into {home}: {error.strerror or error}. Make room, or set XDG_CACHE_HOME."
        ) from error


def fetch_url(source: Source, revision: str | None, say: Say) -> Fetched:
    fetch = _fetch_by_http if re.match("https?://", source.location, re.IGNORECASE) else _fetch_by_fsspec
    return cached(source, source.location, revision, say, lambda home: fetch(source, home, say))


def download(source: Source, url: str, target: Path, say: Say, headers: Mapping[str, str] | None = None) -> None:
    """`target` must stand for one version of the file, since any part that an earlier attempt left is continued."""
    failures = 0
    while not target.exists():
        with _partial(target) as file:
            start, progress = file.tell(), _progress(target.name, say)
            try:
                with _get(source, url, {**(headers or {}), **({"Range": f"bytes={start}-"} if start else {})}) as reply:
                    if reply.status_code != httpx2.codes.PARTIAL_CONTENT:
                        file.truncate(file.seek(0))
                    if reply.status_code == httpx2.codes.RANGE_NOT_SATISFIABLE:
                        continue
                    for chunk in reply.iter_bytes():
                        file.write(chunk)
                        progress(file.tell())
            except UnreachableError:
                if (failures := 0 if file.tell() > start else failures + 1) >= _ATTEMPTS:
                    raise
                continue
        Path(file.name).rename(target)


def _fetch_by_http(source: Source, home: Path, say: Say) -> Fetched:
    with _get(source, source.location, {}) as reply:  # A signed URL may allow no HEAD.
        marks = [reply.headers.get(name) for name in ("ETag", "Last-Modified", "Content-Length")]
        if reply.headers.get("Content-Type", "").startswith("text/html"):
            raise ConfigError(f"{source.shown} is a web page. Give the URL that downloads the file itself.")
    # If the server does not say which version it has, no earlier download can be known to be of the same.
    revision = xxhash.xxh3_64_hexdigest(repr(marks).encode()) if any(marks[:2]) else uuid.uuid4().hex
    name = re.sub(r"[^\w.-]+", "-", unquote(PurePosixPath(urlsplit(source.location).path).name))[-100:].lstrip(".")
    target, check = home / revision / (name or "data"), marks[0] if marks[0] and marks[0][0] == '"' else marks[1]
    download(source, source.location, target, say, {"If-Range": check} if check else {})
    return [target], revision


@contextlib.contextmanager
def _get(source: Source, url: str, headers: Mapping[str, str]) -> Iterator[httpx2.Response]:
    plain = {"Accept-Encoding": "identity", **headers}  # so that a range counts the file's own bytes
    try:
        with httpx2.stream("GET", url, headers=plain, follow_redirects=True, timeout=_TIMEOUT_S) as reply:
            if reply.is_error and not ("Range" in headers and reply.status_code == httpx2.codes.RANGE_NOT_SATISFIABLE):
                raise (UnreachableError if reply.is_server_error else ConfigError)(
                    f"Cannot download {source.shown}: the server answers {reply.status_code} {reply.reason_phrase}. "
                    "Check the address, and that you may read it."
                )
            yield reply
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        raise UnreachableError(
            f"Cannot download {source.shown} ({cause_of(error)}). Check the address and the network. "
            "The same command goes on from what has arrived."
        ) from None  # The error holds the whole URL.


def _fetch_by_fsspec(source: Source, home: Path, say: Say) -> Fetched:
    """A file, a glob or a folder in an object store, or anywhere else that fsspec reaches."""
    with _storage_errors(source):
        storage, path = fsspec.core.url_to_fs(source.location, skip_instance_cache=True)
        is_folder = not glob.has_magic(path) and storage.isdir(path)
        found = (storage.glob if glob.has_magic(path) else storage.find)(path, detail=True)
    if not (infos := {name: info for name, info in sorted(found.items()) if info["type"] == "file"}):
        raise ConfigError(f"There is no file at {source.shown}. Check the address, and this machine's credentials.")
    revision = xxhash.xxh3_64_hexdigest(repr([(name, _version(info)) for name, info in infos.items()]).encode())
    base = path if is_folder else re.split(r"[*?\[]", path)[0].rpartition("/")[0]
    targets = [home / revision / within(name.removeprefix(base)) for name in infos]
    for name, target in zip(infos, targets, strict=True):
        if not target.exists():
            with _partial(target) as file, _storage_errors(source), storage.open(name) as remote:
                remote.seek(file.tell())
                progress = _progress(target.name, say)
                while chunk := remote.read(1 << 20):
                    file.write(chunk)
                    progress(file.tell())
            Path(file.name).rename(target)
    if is_folder:
        from shoal._data.sources.folders import files_in_folder

        return files_in_folder(source, home / revision), revision
    return targets, revision


def within(name: str) -> Path:
    """A relative path for a name that a server gave, which must not lead out of the cache."""
    return Path(*(part for part in name.split("/") if part not in ("", "..")))


def _version(info: Mapping[str, Any]) -> list[str]:
    return [str(info.get(key)) for key in ("size", "ETag", "etag", "blob_id", "generation", "LastModified", "mtime")]


@contextlib.contextmanager
def _storage_errors(source: Source) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise ConfigError(install_line("s3") if source.location.startswith("s3") else f"{error}.") from error
    except Exception as error:  # Each storage has errors of its own.
        raise UnreachableError(
            f"Cannot download {source.shown} ({cause_of(error)}). Check the address, and this machine's credentials."
        ) from error


def _partial(target: Path) -> BinaryIO:
    target.parent.mkdir(parents=True, exist_ok=True)
    return target.with_name(f".{target.name}.part").open("ab")


def _progress(name: str, say: Say) -> Callable[[int], None]:
    said_at = time.monotonic()

    def tell(size: int) -> None:
        nonlocal said_at
        if time.monotonic() - said_at >= _SAY_EVERY_S:
            said_at = time.monotonic()
            say(f"Downloading {name}: {size / 1e6:,.0f} MB so far.")

    return tell


def _listed(folder: Path) -> list[Path]:
    """The files of a copy, if it is whole."""
    try:
        files = [*map(Path, decode_json((folder / _LISTING).read_bytes(), list[str]))]
    except (OSError, ValueError):
        return []
    return files if all(map(Path.is_file, files)) else []
