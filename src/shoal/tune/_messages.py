"""What a trial's process and its sweep say to each other."""

from typing import Any

import msgspec

from shoal._runs import FileServerAddress, StagedFiles
from shoal._supervision import Raised
from shoal.cluster import Exited, Node


class Message(msgspec.Struct, tag=True):
    pass


class Question(Message, kw_only=True):
    asked: int = 0
    """The number that its `Answer` will carry. With 0, none is wanted."""


# From a trial, about itself.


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


# From a trial, about the cluster. It numbers its trainers and their claims, and the sweep numbers the slots.


class Nodes(Question):
    pass


class GpusWithoutBfloat16(Question):
    pass


class Want(Question):
    claim: int
    trainer: int
    resources: dict[str, float]
    minimum: int
    more: int
    unit: int


class Reserve(Question):
    """The answer to this, and to `Place`, is a list of `Granted`."""

    claim: int
    at_least: int
    at_most: int


class Place(Question):
    nodes: list[Node | None]


class Granted(msgspec.Struct):
    slot: int
    node: Node
    gpu: tuple[int, ...]
    host: str


class Close(Message):
    claim: int


class Start(Message):
    slot: int
    entry: str
    payload: bytes
    log: str
    preload: tuple[str, ...]


class Kill(Message):
    slot: int


class Threads(Question):
    slot: int


class WarmUp(Message):
    modules: tuple[str, ...]


# To a trial.


class Answer(Message):
    asked: int
    value: msgspec.Raw
    error: str | None = None


class Offer(Message):
    claim: int
    room: int
    refusal: str | None = None


class WorkerStarted(Message):
    slot: int
    pid: int


class WorkerDraining(Message):
    slot: int
    seconds: float


class WorkerExited(Message):
    slot: int
    exited: Exited


class Stop(Message):
    save: bool
    """Whether its trainers should save first."""


ClusterRequest = Nodes | GpusWithoutBfloat16 | Want | Reserve | Place | Close | Start | Kill | Threads | WarmUp
ToSweep = Hello | Beat | Report | DropReports | ClaimRun | TrainerCheckpoint | Warn | Ended | ClusterRequest
ToTrial = Answer | Offer | WorkerStarted | WorkerDraining | WorkerExited | Stop
