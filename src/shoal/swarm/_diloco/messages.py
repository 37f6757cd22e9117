"""Between a run's first worker and the `Peer` in its driver. Each request gets one reply."""

from typing import Any

import msgspec

from shoal.swarm._diloco.rounds import Version

CHUNK = 1 << 22
"""The most weights in one message."""


class Message(msgspec.Struct, tag=True):
    pass


class Progress(msgspec.Struct, frozen=True):
    """What a loop's weights are. It is saved and handed over with them."""

    base: str = ""
    """The digest of the swarm's state that they come from. It is empty while that is unknown."""
    base_tokens: int = 0
    tokens: int = 0
    """Trained since then."""


class AskForOrder(Message):
    """What now?"""

    step: int
    progress: Progress
    size: int
    to_train: bool
    """If not, the workers only want to evaluate."""


class PutChunk(Message):
    offset: int
    weights: bytes


class GetChunk(Message):
    digest: str
    offset: int
    count: int


class Train(Message):
    step: int
    figures: dict[str, Any]


class SendWeights(Message):
    """PutChunk all the weights, in order."""


class LoadWeights(Message):
    """GetChunk these weights."""

    version: Version


class AskAgain(Message):
    """SendWeights up what you were doing, and ask again."""


class Failed(Message):
    text: str


class Done(Message):
    weights: bytes = b""


Order = Train | SendWeights | LoadWeights | AskAgain | Failed


class Request(msgspec.Struct):
    number: int
    body: AskForOrder | PutChunk | GetChunk


class Reply(msgspec.Struct):
    number: int
    body: Order | Done
