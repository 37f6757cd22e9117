"""What a trial's process and its sweep say to each other."""

from typing import Any

import msgspec

from shoal._runs import FileServerAddress, StagedFiles
from shoal._supervision import Raised


class Message(msgspec.Struct, tag=True):
    pass


class Question(Message, kw_only=True):
    asked: int = 0
    """The number that its `Answer` will carry. With 0, none is wanted."""


# From a trial.


class Hello(Question):
    """The answer is a `Job`."""


class Job(msgspec.Struct):
    function: bytes
    """Pickled, together with whether it takes the config."""
    config: bytes
    trial_id: str
    sweep_name: str
    folder: str
    staging: str
    file_server: FileServerAddress | None
    checkpoint: str | None
    reports: int
    """How many the history has already."""
    forwarded: dict[str, int]
    """How many of those are each trainer's, by its run."""
    may_be_pruned: bool
    """If so, each report waits for the sweep, since it may be the trial's last."""
    threads: int
    host: str
    encrypts_bulk: bool


class Beat(Message):
    pass


class Report(Question):
    serial: int
    metrics: dict[str, Any]
    files: StagedFiles | None
    name: str | None
    forwarded: dict[str, int] = {}
    """With files: how many reports of each trainer's came before."""


class ClaimRun(Question):
    """A trainer is to keep its run there. The answer is the id of the trial that owns that run."""

    run: str


class DropReports(Message):
    """A trainer will make these reports again."""

    serials: list[int]


class TrainerCheckpoint(Message):
    """The latest checkpoint of one of the trial's trainers."""

    path: str


class Warn(Message):
    event: str
    text: str


class Ended(Question):
    error: Raised | None
    interrupted: bool
    loaded: list[str]
    """Slow modules that the next trial will want too."""


class ClusterCall(Question):
    """A call on the trial's `Runtime`, or on one of its `Claim`s, for `Broker.serve` to carry out.

    Trainers, claims and slots are given by number. The trial numbers the first two, and the sweep numbers the slots.
    """

    method: str
    arguments: tuple[Any, ...]


# To a trial.


class Answer(Message):
    asked: int
    value: msgspec.Raw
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


ToSweep = Hello | Beat | Report | DropReports | ClaimRun | TrainerCheckpoint | Warn | Ended | ClusterCall
ToTrial = Answer | Offer | WorkerEvent | Stop
