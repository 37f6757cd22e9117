"""What the coordinator asks the controller to do."""

from typing import Any, Literal

from msgspec import Struct

from shoal._supervision import Failure
from shoal.train._messages import Enter, Message, Plan


class Send(Struct):
    worker: str
    message: Message


class Kill(Struct):
    worker: str


class Acquire(Struct):
    """Reserve and start this many workers. Answer with the coordinator's `added` or `refused`."""

    at_least: int
    at_most: int


class Launch(Struct):
    """Have these workers call the function, with the latest reported checkpoint. A newcomer begins no generation."""

    messages: dict[str, Enter]
    of_newcomer: bool = False


class Regroup(Struct):
    """Begin a generation of a loop. With `restore`, no worker has the state, so give them the latest checkpoint."""

    messages: dict[str, Plan]
    restore: bool


class Close(Struct):
    """The generation will report nothing more. `lost` are the ranks that failed in it."""

    lost: frozenset[int]


class Reject(Struct):
    """The function missed a file in a checkpoint that may be incomplete. Set that checkpoint aside."""


class Log(Struct):
    event: str
    text: str
    warning: bool
    fields: dict[str, Any]


class End(Struct):
    state: Literal["finished", "stopped", "failed"]
    reason: str = ""
    failure: Failure | None = None
    saved: str = ""  # for a loop, a sentence that says which steps a resume keeps


Action = Send | Kill | Acquire | Launch | Regroup | Close | Reject | Log | End
