"""The manifest in a checkpoint's folder, which lists the checkpoint's files with their checksums."""

from pathlib import Path
from typing import Any

import msgspec
import xxhash

from shoal._base import FileSum, decode_json, decode_versioned

MANIFEST = ".shoal-checkpoint.json"
UNFINISHED = ".shoal-uploading"
"""At a URL, it marks a folder whose files are coming or going."""
STUB = ".shoal-elsewhere"
"""In the local copy of a run at a URL, it marks a folder whose files have not been fetched."""
_FORMAT = 1


class Manifest(msgspec.Struct):
    sequence: int
    """Its place in the order of publication."""
    step: int | None
    """The steps committed, if `ElasticLoop` wrote it; None if it was reported."""
    history_rows: int
    """How much of the history a replay from it keeps."""
    ranks: int
    """How many ranks gave files."""
    metrics: dict[str, Any]
    files: dict[str, FileSum]
    troubled: bool = False
    """The run was failing or skipping steps. The weights are finite, but may have diverged."""


class _Envelope(msgspec.Struct):
    format: int
    xxh3: str = ""
    manifest: msgspec.Raw = msgspec.Raw(b"null")


def encode_manifest(manifest: Manifest) -> bytes:
    body = msgspec.json.encode(manifest)
    return msgspec.json.encode(_Envelope(_FORMAT, xxhash.xxh3_128_hexdigest(body), msgspec.Raw(body)))


def read_manifest(folder: Path) -> Manifest:
    """Raises `OSError` if the folder has no manifest, and `ValueError` if its manifest is damaged."""
    envelope = decode_versioned(folder, (folder / MANIFEST).read_bytes(), _Envelope, _FORMAT)
    if xxhash.xxh3_128_hexdigest(envelope.manifest) != envelope.xxh3:
        raise ValueError("the checksum differs")
    return decode_json(envelope.manifest, Manifest)


class _Listing(msgspec.Struct):
    files: list[str] | dict[str, Any] | None = None
    sequence: int = 0
    manifest: "_Listing | None" = None


def listed_files(seal: bytes) -> set[str] | None:
    """None if the seal is unreadable, or is that of tokenized rows, which lists nothing."""
    return None if (files := parse_listing(seal).files) is None else set(files)


def parse_listing(seal: bytes) -> _Listing:
    try:
        listing = decode_json(seal, _Listing)
    except ValueError:
        return _Listing()
    return listing.manifest or listing
