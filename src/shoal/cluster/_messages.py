"""The messages between a driver, its agents and their fork servers. A `key` names one process."""

import msgspec

from shoal.cluster._runtime import Exited, Started


class Message(msgspec.Struct, tag=True):
    pass


class Start(Message):
    key: int
    entry: str
    payload: bytes
    preload: tuple[str, ...]
    devices: tuple[str, ...]  # for CUDA_VISIBLE_DEVICES


class Fork(Message):
    key: int
    entry: str
    payload: bytes
    preload: tuple[str, ...]
    log: str
    environment: dict[bytes, bytes]
    cwd: str
    path: list[str]


class Preload(Message):
    modules: tuple[str, ...]


class Kill(Message):
    key: int


class Quit(Message):
    pass


class Heartbeat(Message):
    host: str
    cores: int


class Event(Message):
    key: int
    event: Started | Exited


class Output(Message):
    key: int
    data: bytes


ToAgent = Start | Preload | Kill | Quit
FromAgent = Heartbeat | Event | Output
ToForkServer = Fork | Preload | Kill
