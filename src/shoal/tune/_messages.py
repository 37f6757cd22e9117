"""What a trial's process and its sweep say to each other."""

from typing import Any

import msgspec

from shoal._runs import FileServerAddress, StagedFiles
from shoal._supervision import Pulse, Raised


class Message(msgspec.Struct, tag=True, kw_only=True):
    asked: int = 0
    """If the trial waits for an `Answer`, the number that the question and the answer both carry."""


class Call(Message):
    """`Sweep` serves those about the trial itself, and `Broker` those that mirror the methods of a cluster."""

    method: str
    arguments: tuple[Any, ...]


class Job(msgspec.Struct):
    function: bytes
    """Pickled, together with whether it takes the config."""
    config: bytes
    trial_id: str
    sweep_name: str
    folder: str
    file_server: FileServerAddress | None
    checkpoint: str | None
    reports: int
    """How many the history has already."""
    forwarded: dict[str, int]
    """How many of those are each trainer's, by its run."""
    may_be_last: bool
    """If so, each report waits for the sweep, since it may be the trial's last."""
    threads: int
    host: str
    encrypts_bulk: bool
    own_directory: bool
    in_population: bool
    """If so, its checkpoint may be a copy of another trial's."""


class Beat(Message):
    pulse: Pulse


class Report(Message):
    serial: int
    metrics: dict[str, Any]
    files: StagedFiles | None
    name: str | None
    forwarded: dict[str, int] = {}
    """With files: how many reports of each trainer's came before."""
    is_repeat: bool = False
    """Whether it comes from the history of a trainer that resumes, and so stands for no new work."""
    seconds: float = 0.0
    """Since the last report, or since the function was called."""
    folder: bytes | None = None
    """Where the files were copied from, if they were written while the trial ran and are no run's checkpoint."""


class Ended(Message):
    error: Raised | None
    interrupted: bool
    loaded: list[str]
    """Slow modules that the next trial will want too."""


class Answer(Message):
    value: Any
    error: str | None = None


class Offer(Message):
    claim: int
    room: int
    refusal: str | None = None


class WorkerEvent(Message):
    slot: int
    kind: str
    event: Any
    """A `ProcessEvent`, of the class that `kind` names."""


class Stop(Message):
    save: bool
    """Whether its trainers should save first."""


ToSweep = Call | Beat | Report | Ended
ToTrial = Answer | Offer | WorkerEvent | Stop
