"""What a worker asks of the driver's disk."""

import msgspec

from shoal.wire import Stream

CHUNK = 4 << 20


class FileServerAddress(msgspec.Struct):
    """Where to ask."""

    host: str
    port: int
    secret: str
    encrypt_bulk: bool
    beacon: str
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
    """Into a folder of the staging area. A `Chunk` and its bytes follow, until one is empty."""

    folder: str
    name: str


class Finish(Request):
    """Flush a staged folder to disk, and give it its lasting name if it has one. Or else drop it."""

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
