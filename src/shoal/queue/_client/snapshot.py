"""Saves a queue to one file, and restores it. The file is a header, chunks with checksums, and an end mark."""

import contextlib
import os
import struct
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import msgspec
import numpy as np
import xxhash

from shoal._base import OutputKind, check_format, fault_point
from shoal.errors import CheckpointError, ConfigError, QueueClosedError, QueueTimeoutError
from shoal.queue import _protocol as p
from shoal.queue._checks import check_put
from shoal.queue._client.memory_mapping import Bytes
from shoal.queue._client.transport import ShardGone, Transport

_MAGIC, _FORMAT = b"shoal queue snapshot\n", 1
_SNAPSHOT = OutputKind("a queue's snapshot", _MAGIC)
_VERSION = struct.Struct("<I")
CHUNK_HEADER = struct.Struct("<QQ16s")  # the sizes of the description and of the values, and their XXH3
_DESCRIPTIONS: msgspec.msgpack.Decoder[p.Reserve | p.Seal | None] = msgspec.msgpack.Decoder(p.Reserve | p.Seal | None)


def save_snapshot(transport: Transport, path: Path, *, leased_as_done: bool = False) -> None:
    path = path.resolve()
    partial = path.parent / f".{path.name}.{uuid.uuid4().hex[:8]}.partial"
    try:
        _SNAPSHOT.check(path)
        if path.exists() and not (path.is_file() or path.is_dir()):
            raise ConfigError(f"{path} is a device or a pipe, which a snapshot would replace. Give a file.")
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            while not _write(transport, file, p.BeginSnapshot(leased_as_done)):
                file.seek(0)
                file.truncate()
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        if error.errno is None:  # one of the queue's own errors, not the disk's
            raise
        raise CheckpointError(
            f"Cannot write the snapshot {path}: {error.strerror}. Any earlier one there is unchanged."
        ) from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def restore_snapshot(address: str, path: Path) -> None:
    transport = Transport(address, local=True)
    try:
        for request, values in read_snapshot(path):
            if isinstance(request, p.Reserve):
                transport.put(request, values)
            else:
                transport.link.call(request)
    except QueueTimeoutError:
        raise ConfigError(f"The rows in {path} do not fit. Raise capacity_bytes, or give a spill_dir.") from None
    finally:
        with contextlib.suppress(QueueClosedError):
            transport.link.call(p.Goodbye(failed=False), int)


def read_snapshot(path: Path) -> Iterator[tuple[p.Reserve | p.Seal, list[Bytes]]]:
    """Yield the requests that build the queue again, each with its values."""
    try:
        with path.open("rb") as file:
            header = file.read(len(_MAGIC) + _VERSION.size)
            if header[: -_VERSION.size] != _MAGIC:
                raise CheckpointError(f"{path} is not a queue's snapshot.")
            check_format(path, _VERSION.unpack(header[len(_MAGIC) :])[0], _FORMAT, CheckpointError)
            while True:
                request, values = read_chunk(file, path)
                if request is None:
                    return
                yield request, values
    except OSError as error:
        if error.errno is None:
            raise
        raise CheckpointError(f"Cannot read the snapshot {path}: {error.strerror}.") from error


def _write(transport: Transport, file: BinaryIO, begin: p.BeginSnapshot) -> bool:
    """Write the whole snapshot. Return False if a shard was lost meanwhile, in which case it must be written again."""
    file.write(_MAGIC + _VERSION.pack(_FORMAT))
    with contextlib.suppress(ShardGone), transport.link.holding(begin) as number:
        while (chunk := transport.link.call(p.NextChunk(number), p.SnapshotChunk | None)) is not None:
            _write_chunk(file, chunk.request, transport.read(chunk.segments, False, lambda columns: None))
            fault_point("queue.snapshot_chunk_written")
        _write_chunk(file, None, [])
        return True
    return False


def _write_chunk(file: BinaryIO, request: p.Reserve | p.Seal | None, values: Sequence[Bytes]) -> None:
    description = msgspec.msgpack.encode(request)
    digest = xxhash.xxh3_128(description)
    for buffer in values:
        digest.update(buffer.data)
    file.write(CHUNK_HEADER.pack(len(description), sum(map(len, values)), digest.digest()) + description)
    file.writelines(buffer.data for buffer in values)


def read_chunk(file: BinaryIO, path: Path) -> tuple[p.Reserve | p.Seal | None, list[Bytes]]:
    at = file.tell()
    with contextlib.suppress(struct.error, ValueError, RecursionError, msgspec.DecodeError):
        description_size, values_size, digest = CHUNK_HEADER.unpack(file.read(CHUNK_HEADER.size))
        is_whole = description_size + values_size <= os.fstat(file.fileno()).st_size - file.tell()
        if is_whole and xxhash.xxh3_128_digest(data := file.read(description_size + values_size)) == digest:
            if not isinstance(request := _DESCRIPTIONS.decode(data[:description_size]), p.Reserve):
                return request, []
            check_put(request)
            if sum(sizes := [column.row_starts(request.rows)[-1] for column in request.columns]) == values_size:
                values = np.frombuffer(data, np.uint8)[description_size:]
                return request, np.split(values, np.cumsum(sizes[:-1], dtype=np.int64))
    raise CheckpointError(f"The snapshot {path} is damaged or cut short, at byte {at:,}. Restore another.")
