"""What a driver and its agents say to each other. A `key` names one process."""

import msgspec

from shoal.cluster._runtime import ExitCause
from shoal.wire import Address

BEAT_S = 0.5


class Boot(msgspec.Struct):
    driver: Address
    name: str
    interface: str | None


class Message(msgspec.Struct, tag=True):
    pass


class Warm(Message):
    modules: tuple[str, ...]


class Start(Message):
    key: int
    entry: str
    payload: bytes
    preload: tuple[str, ...]
    devices: tuple[str, ...]


class Kill(Message):
    key: int


class Quit(Message):
    pass


class Beat(Message):
    host: str
    cores: int


class Forked(Message):
    key: int
    pid: int


class Output(Message):
    key: int
    data: bytes


class Reaped(Message):
    key: int
    cause: ExitCause
    code: int
    detail: str


ToAgent = Warm | Start | Kill | Quit
ToDriver = Beat | Forked | Output | Reaped
