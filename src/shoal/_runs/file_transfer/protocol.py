"""The messages between a worker's `FileClient` and the driver's `FileServer`."""

import os

import msgspec

from shoal.wire import Stream

CHUNK = 4 << 20
Version = tuple[int, int]
"""A file's size, and when it was last changed."""


class FileServerAddress(msgspec.Struct):
    """How a worker reaches the driver's `FileServer`."""

    host: str
    port: int
    secret: str
    encrypt_bulk: bool
    shared_disk_marker: str
    """A file in the staging area. A worker that sees it shares the driver's disk."""

    def connect(self) -> Stream:
        return Stream.connect((self.host, self.port), self.secret, encrypt_bulk=self.encrypt_bulk)


class List(msgspec.Struct, tag=True):
    folder: str


class Get(msgspec.Struct, tag=True):
    """Answered with the file's `Version`, and then its bytes."""

    folder: str
    name: str


class Put(msgspec.Struct, tag=True):
    """Writes a file into a staged folder. Chunks follow, each after its size, and an empty one ends the file."""

    folder: str
    name: str


class Finish(msgspec.Struct, tag=True):
    """With `keep`, flushes a staged folder to disk and gives it the name `rename`, if any. Otherwise deletes it."""

    folder: str
    keep: bool
    rename: str | None = None


class Answer(msgspec.Struct):
    files: dict[str, Version] = {}
    errno: int | None = None
    error: str | None = None


REQUESTS: msgspec.msgpack.Decoder[List | Get | Put | Finish] = msgspec.msgpack.Decoder(List | Get | Put | Finish)
CHUNK_SIZES = msgspec.msgpack.Decoder(int)
_ANSWERS = msgspec.msgpack.Decoder(Answer)


def answer_from(stream: Stream) -> dict[str, Version]:
    answer = stream.receive(_ANSWERS)
    if answer.error is not None:
        raise OSError(answer.errno, f"{answer.error} (on the driver's machine)")
    return answer.files


def version_of(status: os.stat_result) -> Version:
    return status.st_size, status.st_mtime_ns
