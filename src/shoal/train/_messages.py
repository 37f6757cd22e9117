"""What workers and the controller say to each other.

A *generation* is one group of workers with fixed ranks. It begins with `Enter` or `Plan`.
"""

from typing import Any, Literal

import msgspec

from shoal._runs import FileServerAddress, StagedFiles
from shoal._supervision import Pulse, Raised

LASTING = "lasting/"  # In the controller's store, a key that begins so keeps its first value while the driver lives.


class Message(msgspec.Struct, tag=True):
    pass


class Placement(msgspec.Struct):
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_world_size: int = 1
    node_rank: int = 0


class Schedule(msgspec.Struct):
    """What the controller needs to know of an `ElasticLoop`."""

    total_steps: int
    checkpoint_every: int | None
    checkpoint_minutes: float | None
    unit: int | None = None  # if the state is sharded, what the number of workers must be a multiple of
    exact: bool = False  # whether every worker must have the very same bits


class HeldShards(msgspec.Struct):
    """The shards of a loop's state that a worker holds: those in `held`, out of `of`. By default, all the state."""

    layout: int = 0  # the generation in which the state was cut into these shards
    held: list[int] = msgspec.field(default_factory=lambda: [0])
    of: int = 1
    copies: list[int] = []  # other workers' shards, which this one keeps in host memory in case they are lost


# From a worker.


class Hello(Message):
    """The worker has started, and waits for its `Job`."""


class Beat(Message):
    pulse: Pulse


class Alive(Message):
    """The answer to a `Probe`."""

    probe: int


class Notice(Message):
    """The worker got SIGTERM."""


class Staging(Message):
    """The worker's next report has files. It says so before it copies them, in case it dies while copying."""


class Report(Message):
    metrics: dict[str, Any]
    step: int | None  # the loop step in whose body it was made
    files: StagedFiles | None
    name: str | None
    resumed: bool = False  # Whether the function has taken the checkpoint that it was called with.

    @property
    def waits(self) -> bool:
        """Whether the worker waits for `Proceed`. In a loop's body it need not, unless it gave files."""
        return self.step is None or self.files is not None


class Ready(Message):
    """The worker is between two steps, and waits for a `Plan`."""

    holds: int | None  # how many steps its state has had; None for a newcomer
    schedule: Schedule
    error: str | None = None  # how its group broke, if it did
    shards: HeldShards = msgspec.field(default_factory=HeldShards)


class Joined(Message):
    """The worker has the state that its `Plan` called for."""

    shards: HeldShards = msgspec.field(default_factory=HeldShards)


class Resharded(Message):
    """The worker has its new shards. It keeps its old ones until it gets `DropOldShards`."""


class Copies(Message):
    """The worker's `HeldShards.copies` have changed to these."""

    shards: list[int]


class Checksum(msgspec.Struct, omit_defaults=True):
    """Of the state that a worker holds. Those who hold the same shard are replicas."""

    value: int
    shard: int = 0
    self_written: bool = False  # The model's own forward pass has written to its weights.
    # The rest is slower to compute, and is only sent after a `Measure`.
    not_finite: int = 0  # how many values
    sums: list[tuple[float, float]] | None = None  # each tensor's, and how far rounding alone could move it


class Vote(Message):
    """The worker has this step's reduced gradients. A vote past the last step asks to end the loop."""

    step: int
    checksum: Checksum | None = None  # of the weights that it has computed them with, if they have replicas
    kept: int = 0  # how many of the step's micro-batches had been finished in an earlier group


class Compare(Message):
    """Before a save or an evaluation: the worker waits until its whole state is known to agree with its replicas'."""

    checksum: Checksum


class ComputedNaN(Message):
    """Other workers have computed this one's micro-batches again, in that time, and have got finite gradients."""

    lost_s: float
    lasts: bool = False  # It has then got a NaN from other micro-batches too, so the step cannot end with it.


class Slow(Message):
    """For several steps, the worker has taken this many times as long as the usual one."""

    pace: float
    lost_s: float  # for how long the others have waited for it in those steps


class Left(Message):
    """The worker has left the loop before its end."""


class Finish(Message):
    """The loop is to end for good after this many steps. The controller passes it on to every member."""

    steps: int


class Finishing(Message):
    """The worker has come to the end that `Finish` named, and waits until all have."""


class Saved(Message):
    step: int
    files: StagedFiles | None
    error: str | None = None
    shards: HeldShards = msgspec.field(default_factory=HeldShards)
    final: bool = False
    """No later save will make up for this one. If it failed, trying again has not helped, or cannot."""
    troubled: bool = False  # The worker had raised, or was skipping steps.
    not_finite: bool = False  # The weights were not written, because one of them is not finite.


class Retrying(Message):
    """A write has failed that the worker cannot go on without. It is trying again, unless it `gave_up`."""

    text: str
    gave_up: bool = False


class Warn(Message):
    event: str
    text: str
    is_warning: bool = True


class Samples(Message):
    """A file for the run's `samples/`."""

    name: str
    data: bytes


class Amend(Message):
    """More metrics for a line of the history: the one whose `step` this is."""

    step: int
    metrics: dict[str, Any]


class Halt(Message):
    """The state is sound, but the run cannot go on: save, and then fail with this."""

    error: Raised


class Ended(Message):
    """The function has returned, raised or unwound."""

    error: Raised | None
    holds: int | None = None
    """If it raised and its loop's state is still whole, how many steps that has had. It then answers a `Save`."""
    shards: HeldShards = msgspec.field(default_factory=HeldShards)
    spoiled: bool = False
    """The function caught an error from its loop that left no healthy state to save, and returned."""


class StoreRequest(Message):
    """A call on the key-value store through which a generation's process groups find each other."""

    generation: int
    request: int
    operation: Literal["set", "get", "add", "check"]
    key: str
    value: bytes = b""


class Scale(Message):
    """From `shoal scale`, not from a worker."""

    minimum: int
    maximum: int
    role: str = ""  # The stage to resize. Empty for the workers.


# From the controller.


class Job(Message):
    function: bytes  # the user's function and config, pickled
    run_name: str
    staging: str
    cpus: float
    gpus: float
    file_server: FileServerAddress | None
    patience_s: float  # for how long to try a write again


class Enter(Message):
    """Call the function."""

    generation: int | None  # None for a newcomer, which is in no group until it gets a `Plan`
    placement: Placement
    threads: int = 1
    checkpoint: str | None = None


class Plan(Message):
    """Form a group, take the donor's state if need be, and step."""

    generation: int
    placement: Placement
    donor: int | None = None  # the rank whose state is sent; None if every member has it
    receives: bool = False
    receivers: list[int] | None = None  # The ranks that are sent live state, while the others already compute.
    threads: int = 1
    checkpoint: str | None = None
    """What the donor loads first, if nobody has live state. Of sharded state, every member loads its own shard."""
    layout: int | None = None  # For sharded state, the `HeldShards.layout` of the live shards to use.
    hand_overs: list[int] | None = None
    """If set, the group does not step. This worker takes these shards from others, and says `Ready` again."""


class Commit(Message):
    """Every member has voted: apply the step. It also answers a `Compare` or a `Finishing`."""

    save: bool = False
    regroup: bool = False
    compare: bool = False  # Some member is to save, so all first send a `Compare`.


class DropOldShards(Message):
    """Every member has said `Resharded`."""


class Measure(Message):
    """The checksums differ. Send that `Vote` or `Compare` again, with the sums."""


class Save(Message):
    """Write these shards of the last committed step now, even while computing the next, or after having `Ended`."""

    shards: list[int]


class Abort(Message):
    """Drop the step in flight and the group, and say `Ready`."""

    generation: int
    stopping: bool = False
    differs: bool = False  # The replicas differ, so their state must not be saved.


class Headcount(Message):
    """To a stage: how many processes share its work."""

    count: int


class EndLoop(Message):
    """Another member has broken out of the loop, so leave it too."""


class Interrupt(Message):
    """Unwind the function, and say `Ended`."""


class Exit(Message):
    """Unwind the function, and end the process."""


class Probe(Message):
    """Answer with `Alive` at once."""

    number: int


class Proceed(Message):
    """The answer to a `Report` or a `Scale`."""

    refusal: str = ""  # why a `Scale` was refused


class StoreReply(Message):
    request: int
    value: bytes


_SignsOfLife = Hello | Beat | Alive
_FromAnyProcess = _SignsOfLife | Notice | Staging | Report | Retrying | Warn | Samples | Amend | Ended | StoreRequest
_FromLoop = Ready | Joined | Resharded | Copies | Vote | Compare | ComputedNaN | Slow | Saved
_EndingLoop = Left | Finish | Finishing | Halt
ToController = _FromAnyProcess | _FromLoop | _EndingLoop | Scale
_ToLoop = Plan | DropOldShards | Commit | Measure | Save | Abort | EndLoop | Finish
ToWorker = Job | Enter | Headcount | Interrupt | Exit | Probe | Proceed | StoreReply | _ToLoop
