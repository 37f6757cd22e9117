"""The messages between a worker's `FileClient` and the driver's `FileServer`."""

import msgspec

from shoal.wire import Stream

CHUNK = 4 << 20


class FileServerAddress(msgspec.Struct):
    """How a worker reaches the driver's `FileServer`."""

    host: str
    port: int
    secret: str
    encrypt_bulk: bool
    shared_disk_marker: str
    """A file in the staging area. A worker that sees it shares the driver's disk."""


class Request(msgspec.Struct, tag=True):
    pass


class List(Request):
    folder: str


class Get(Request):
    """Answered with the file's `Version`, and then its bytes."""

    folder: str
    name: str


class Put(Request):
    """Writes a file into a staged folder. Each `Chunk` and its bytes follow, and an empty one ends the file."""

    folder: str
    name: str


class Finish(Request):
    """With `keep`, flushes a staged folder to disk and gives it the name `rename`, if any. Otherwise deletes it."""

    folder: str
    keep: bool
    rename: str | None = None


class Chunk(msgspec.Struct):
    size: int


Version = tuple[int, int]
"""A file's size, and when it was last changed."""


class Answer(msgspec.Struct):
    files: dict[str, Version] = {}
    errno: int | None = None
    error: str | None = None


REQUESTS: msgspec.msgpack.Decoder[List | Get | Put | Finish] = msgspec.msgpack.Decoder(List | Get | Put | Finish)
CHUNKS = msgspec.msgpack.Decoder(Chunk)
_ANSWERS = msgspec.msgpack.Decoder(Answer)


def answer_from(stream: Stream) -> dict[str, Version]:
    answer = stream.receive(_ANSWERS)
    if answer.error is not None:
        raise OSError(answer.errno, f"{answer.error} (on the driver's machine)")
    return answer.files
