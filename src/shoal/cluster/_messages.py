"""The messages between a driver, its agents and their fork servers. A `key` names one process."""

import msgspec

from shoal.cluster._resources import Node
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


class Look(Message):
    """Does the agent's node have this file, with this content?"""

    path: str
    content: bytes


class Seen(Message):
    found: bool


class Introduction(Message):
    """The first message of an agent that the driver did not launch itself."""

    job: str
    node: Node
    devices: tuple[str, ...]
    cards_without_bfloat16: tuple[str, ...]


class Leaving(Message):
    """It and `Lost` name their agent, since they may come from the process that launched it."""

    agent: str
    seconds: float


class Lost(Message):
    agent: str


ToAgent = Start | Preload | Kill | Quit | Look
FromAgent = Heartbeat | Event | Output | Seen | Introduction | Leaving | Lost
ToForkServer = Fork | Preload | Kill
