"""The messages between a run's rank 0 and the `Peer` in its driver. Each request gets one reply."""

from typing import Any

import msgspec

from shoal.swarm._diloco.rounds import Version

CHUNK = 1 << 22
"""The most weights in one message."""


class Message(msgspec.Struct, tag=True, kw_only=True):
    number: int = 0
    """A reply has the number of its request."""


class Progress(msgspec.Struct, frozen=True):
    """Where a loop's weights come from. It is saved with them, and sent to workers that join."""

    base: str = ""
    """The digest of the swarm's state that they come from. It is empty while that is unknown."""
    base_tokens: int = 0
    tokens: int = 0
    """The tokens that this peer has trained since that state."""


class AskForOrder(Message):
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
    """Send all the weights, in order, as `PutChunk` requests."""


class LoadWeights(Message):
    """Fetch this version of the swarm's weights, with `GetChunk` requests, and load it."""

    version: Version


class AskAgain(Message):
    """Give up what you were doing, and ask again."""


class Failed(Message):
    text: str


class Done(Message):
    weights: bytes = b""


Request = AskForOrder | PutChunk | GetChunk
Order = Train | SendWeights | LoadWeights | AskAgain | Failed
Reply = Order | Done
