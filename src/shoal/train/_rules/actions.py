"""What the coordinator asks the controller to do."""

from dataclasses import dataclass, field
from typing import Any, Literal

from shoal._supervision import Failure
from shoal.train._messages import Enter, Message, Plan


@dataclass(frozen=True)
class Send:
    worker: str
    message: Message


@dataclass(frozen=True)
class Kill:
    worker: str


@dataclass(frozen=True)
class Acquire:
    """Reserve and start this many workers. The answer is `added` for each, or `refused`."""

    at_least: int
    at_most: int


@dataclass(frozen=True)
class Launch:
    """Send these, with the latest reported checkpoint. They begin a generation unless they are for newcomers."""

    messages: dict[str, Enter]
    generation: int | None


@dataclass(frozen=True)
class Regroup:
    """Send these, which begin a generation. With `restore`, nobody has live state: give a checkpoint."""

    messages: dict[str, Plan]
    generation: int
    restore: bool


@dataclass(frozen=True)
class Close:
    """The generation will report nothing more. `lost` are the ranks that failed in it."""

    lost: frozenset[int]


@dataclass(frozen=True)
class Reject:
    """The function has failed on a doubted checkpoint: set that aside."""


@dataclass(frozen=True)
class Log:
    event: str
    text: str
    warning: bool = False
    fields: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class End:
    state: Literal["finished", "stopped", "failed"]
    reason: str = ""
    failure: Failure | None = None
    saved: str = ""
    """For a loop, a sentence on which steps a resume keeps."""


Action = Send | Kill | Acquire | Launch | Regroup | Close | Reject | Log | End
