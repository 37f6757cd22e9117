"""The manifest in a checkpoint's folder, which lists the checkpoint's files with their checksums."""

from pathlib import Path
from typing import Any

import msgspec
import xxhash

from shoal._base import FileSum, decode_json, decode_versioned

MANIFEST = ".shoal-checkpoint.json"
UNFINISHED = ".shoal-uploading"
"""A file that marks a folder at a URL while its files are being uploaded or removed."""
PLACEHOLDER = ".shoal-elsewhere"
"""A file that marks a folder in the local copy of a run, if its real files are only at the URL."""
_FORMAT = 1


class Manifest(msgspec.Struct):
    sequence: int
    """Its place in the order of publication."""
    step: int | None
    """The steps committed, if `ElasticLoop` wrote it; None if it was reported."""
    history_rows: int
    """How many rows of `metrics.jsonl` are kept by a run that restarts from it."""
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
    """The fields that a checkpoint's manifest and an export's record have in common."""

    files: list[str] | dict[str, Any] | None = None
    """None if the manifest is unreadable, or is a token cache's, which lists none."""
    sequence: int = 0
    manifest: "_Listing | None" = None


def parse_listing(manifest: bytes) -> _Listing:
    try:
        listing = decode_json(manifest, _Listing)
    except ValueError:
        return _Listing()
    return listing.manifest or listing
