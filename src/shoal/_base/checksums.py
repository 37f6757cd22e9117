"""The checksum by which Shoal tells whether a file is as it was written."""

import hashlib
from pathlib import Path

import msgspec
import xxhash


class FileSum(msgspec.Struct, frozen=True):
    size: int
    xxh3: str


def sum_file(path: Path) -> FileSum:
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, xxhash.xxh3_128)
        return FileSum(file.tell(), digest.hexdigest())
