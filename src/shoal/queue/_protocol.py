"""The messages between clients, the controller and the shards.

Snapshot files hold `Reserve` and `Seal` messages. So the names of those two classes, and the order of the fields in
them and in all that they contain, are a stored format.
"""

import array
import itertools
import math
import os
from collections.abc import Sequence
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from shoal._base import MAX_DEPTH
from shoal.wire import Address, Connection

PAGE = 4096
DISK = 1 << 60  # offsets from here on are in a shard's spill file
MAPPED_BYTES = 1 << 20  # fewer bytes than this are quicker to copy than to map
MAX_ROWS = 1 << 20  # in one call
MAX_DIMS = 63  # of one row: with the dimension for rows, that is the most that torch can work on
REBUILDER = -1  # the client number under which lost copies are rebuilt
SET_ASIDE = "set aside"  # how the text of an `EndOfPartition` mentions such rows

Field = tuple[str, ...]  # a column's name, which has several parts in a nested TensorDict
Tags = dict[str, str | int | float | bool | tuple[bytes] | None]  # any other object is encoded, and alone in a tuple
Size = Annotated[int, Meta(ge=0)]
Count = Annotated[int, Meta(ge=1, le=1 << 62)]
Seconds = Annotated[float, Meta(ge=0)]
Shape = tuple[Size, ...]
Location = tuple[int, int]  # a shard's id, and an offset in it
Extent = tuple[Size, Size]  # an offset and a size


def format_field(name: Field) -> str:
    return repr(name[0] if len(name) == 1 else name)


class Record(msgspec.Struct, array_like=True):
    """A part of a message, or an answer whose type the receiver already knows."""


class Message(msgspec.Struct, array_like=True, tag=True):
    """It is sent with its class's name."""


class Settings(Record):
    shards: int
    capacity: int
    replicas: int
    spill_dir: str | None
    lease_timeout_s: float
    heartbeat_timeout_s: float
    max_attempts: int
    nodes: list[str] = []  # the node on which each shard starts
    encrypt_bulk: bool = True
    max_rows: int | None = None

    @property
    def arena_bytes(self) -> int:
        """The size of a shard's address space. Only the pages in use take memory."""
        return (4 * self.capacity + (1 << 30)) // PAGE * PAGE

    @property
    def copies_apart(self) -> bool:
        """Whether a value's copies must all be on different nodes, as they can be when the queue starts."""
        return len(set(self.nodes)) >= self.replicas

    def number_of(self, shard: int) -> int:
        """Return the shard's place in `QueueStats.shards`. Its replacement has the same number and a new id."""
        return shard % self.shards

    def replacement_of(self, shard: int) -> int:
        return shard + self.shards


class ShardAddress(Record):
    host: str
    port: int
    local: str  # the name of the Unix socket over which it hands out its memory
    node: str
    node_bytes: int  # all the memory that its machine has


class Boot(Record):
    """What a shard or the controller is started with."""

    owner: Address
    name: str
    host: str
    node: str
    secret: str
    settings: Settings
    shards: list[ShardAddress] = []

    def announce(self, port: int, local: str = "") -> None:
        """Tell the process that started the queue where this one listens."""
        with Connection[ShardAddress](self.owner, ShardAddress, self.name) as connection:
            memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
            connection.send(ShardAddress(self.host, port, local, self.node, memory))
            while not connection.receive(1):  # wait for the owner's echo, because closing could drop the message
                pass


class Kind(msgspec.Struct, array_like=True, frozen=True):
    """The type of a column's rows. A Python object is stored as msgpack, and so like a vector of bytes."""

    layout: Literal["dense", "jagged", "strided", "object"]
    dtype: str
    itemsize: Count
    dims: Annotated[int, Meta(ge=0, le=MAX_DIMS)]  # of one row
    shape: Shape | None = None  # of every row, if the layout is dense
    ragged: Count = 1  # a jagged tensor's ragged dimension, which is stored first


class Column(Record):
    field: Annotated[Field, Meta(min_length=1, max_length=MAX_DEPTH)]
    kind: Kind
    shapes: list[Shape] | None  # of each row, unless the layout is dense

    def row_starts(self, rows: int) -> Sequence[int]:
        """Return the offset of each row in the column's bytes, followed by the end of the last."""
        itemsize = self.kind.itemsize
        if self.shapes is not None:
            return array.array("q", [0, *itertools.accumulate(math.prod(shape) * itemsize for shape in self.shapes)])
        size = math.prod(self.kind.shape or ()) * itemsize
        return range(0, size * rows + 1, size) if size else [0] * (rows + 1)


class Rows(Record):
    """The rows that a `BatchMeta` refers to. `queue` is empty if the meta was made by hand."""

    queue: str
    partition: str
    task: str | None
    ids: list[int]
    leases: list[int]  # for each row, the lease under which it was taken, or 0


class Query(Record):
    """Which rows a consumer can use."""

    partition: str
    task: str
    fields: list[Field]
    group_size: Count = 1
    group_tag: str = ""
    version_tag: str = ""
    least_version: float | None = None


class Progress(Record):
    """How far a task has got with one row."""

    outcome: Literal["open", "done", "stale", "set_aside"]
    attempts: int = 0
    reason: str = ""


class SavedRow(Record):
    """What a snapshot keeps of a row, apart from its values, key and tags."""

    id: int
    position: int
    tasks: dict[str, Progress]


class Note(Record):
    """Bytes that the controller keeps for its clients, and never looks into. Each change raises the version by one."""

    name: str
    version: int
    value: bytes


# Requests to the controller. A request's number also names the reservation, lease, pins or snapshot that it makes.


class Reserve(Message):
    """Make room for a put. Its rows appear only at its `Commit`."""

    partition: str
    rows: Annotated[int, Meta(ge=0, le=MAX_ROWS)]
    columns: list[Column]
    timeout: Seconds | None = None
    target: Rows | None = None  # the existing rows that get these columns
    keys: list[str | None] | None = None
    tags: list[Tags] | None = None
    saved: list[SavedRow] | None = None  # only in a restore
    replaces_tags: bool = False  # the rows lose the tags that this put does not name
    mixes: bool = False  # its columns may differ in kind from those that other rows have


class Commit(Message):
    reservation: int


class WaitForRows(Message):
    query: Query
    count: Count
    timeout: Seconds | None


class Take(WaitForRows):
    """Lease the next batch."""


class Peek(WaitForRows):
    """List the rows that could be leased, once the partition has changed since version `seen`."""

    seen: int


class TakeChosen(Message):
    """Lease these rows, if all of them are still free. With a `note`, either both that and `SetNote` happen or none."""

    query: Query
    ids: list[int]
    note: Note | None = None


class GetNote(Message):
    name: str


class SetNote(Message):
    """Store the note's value, unless it has changed since the version that is given. The answer is whether it was."""

    note: Note


class Describe(Message):
    """Describe the rows of these ids or keys, or else all rows. Those that do not exist are left out."""

    partition: str
    fields: list[Field] | None  # None means the fields that all those rows have
    ids: list[int] | None = None
    keys: list[str] | None = None


class GetFlags(Message):
    """Say for each row whether the task has taken it, and whether it has each of the fields."""

    partition: str
    task: str
    fields: list[Field]


class FindKeys(Message):
    partition: str
    keys: list[str]


class DeleteKeys(Message):
    partition: str
    keys: list[str]


class ListKeys(Message):
    partition: str
    tags: Tags


class Locate(Message):
    """Say where the rows' values are, and pin them so that their memory is not reused while they are read."""

    rows: Rows
    fields: list[Field] | None
    borrow: bool  # the reader would like to map the memory, and keep the pins for as long as its tensors live


class Ack(Message):
    rows: Rows
    lenient: bool = False  # skip the rows that are gone or whose lease is over


class Release(Message):
    rows: Rows
    failed: bool


class Clear(Message):
    rows: Rows
    lenient: bool = False  # skip the rows that are gone, and take no notice of leases


class ClearDropped(Message):
    partition: str
    task: str


class ClearPartition(Message):
    partition: str


class Seal(Message):
    """Seal a partition. A restore also sends one for each partition, sealed or not, with its remaining state."""

    partition: str
    positions: int = 0  # how many rows the partition has ever had
    sealed: bool = True
    writes: dict[str, list[Field]] = {}  # the fields that each task has put


class Reset(Message):
    partition: str
    task: str | None  # None means every task
    only_set_aside: bool


class ListPartitions(Message):
    pass


class GetStatus(Message):
    partition: str
    task: str


class GetStats(Message):
    pass


class BeginSnapshot(Message):
    """Record the table as it is now, and pin all its values."""

    leased_as_done: bool = False


class NextChunk(Message):
    snapshot: int


class LeaseFor(Message):
    """Become another client's helper: the rows that this one takes are leased to that one, and it closes with it."""

    holder: int


class ReleaseAll(Message):
    """End all of this client's leases without counting a failure. The answer is how many there were."""


class Goodbye(Message):
    """Close the client. The answer is how many rows it held that are now offered again."""

    failed: bool
    acks: bool = False  # first acknowledge all the rows that it holds


class Cancel(Message):
    """Undo a request: end its wait, or give up what it holds. This and `Heartbeat` get no reply."""

    request: int
    columns: list[int] | None = None  # of a `Locate`: unpin only these


class Heartbeat(Message):
    helpers_wait: bool = False  # to a client: one of its helpers is waiting for rows


Body = (
    Reserve | Commit | Take | Peek | TakeChosen | FindKeys | DeleteKeys | ListKeys | Locate | Ack | Release | Clear
    | ClearDropped | ClearPartition | Seal | Reset | ListPartitions | GetStatus | GetStats | BeginSnapshot | NextChunk
    | LeaseFor | ReleaseAll | Goodbye | Cancel | Heartbeat | GetNote | SetNote | Describe | GetFlags
)  # fmt: skip


class Request(Record):
    number: Size
    body: Body


# The controller's answers.


class Destination(Record):
    """Where to write bytes `start` to `start + size` of one of a put's columns."""

    column: int
    start: int
    size: int
    copies: list[Location]


class Batch(Record):
    rows: Rows
    tags: list[Tags | None]
    lengths: list[list[int]]  # for each field that was asked for, each row's first dimension
    warnings: list[str] = []


class Candidates(Record):
    batch: Batch
    version: int
    final: bool  # no other row will become ready


class Description(Record):
    batch: Batch
    keys: list[str | None]
    columns: list[Column]  # a row that lacks a field is given the shape of the first that has it
    ready: list[bool]  # whether each row has all those columns


class Flags(Record):
    ids: list[int]
    taken: list[bool]
    present: list[list[bool]]  # for each field
    positions: int  # how many rows the partition has ever had


class Segment(Record):
    """Rows of one column that are stored side by side."""

    kind: Kind
    rows: int
    shapes: list[Shape] | None
    size: int
    copies: list[Location]


class Located(Record):
    fields: list[Field]
    segments: list[list[Segment]]  # for each field
    lent: bool  # the reader may map the memory


class SnapshotChunk(Record):
    """The next request that a restore must make, and where its values are now."""

    request: Reserve | Seal
    segments: list[list[Segment]]  # for each column


class Welcome(Message):
    client: int
    settings: Settings
    shards: dict[int, ShardAddress]  # those that are not lost, by id


class Reply(Message):
    number: int
    value: msgspec.Raw


class ErrorReply(Message):
    number: int
    error: str  # the name of a class in `shoal.errors`
    text: str
    row_ids: list[int] = []


class ShardLost(Message):
    shard: int


class ShardReplaced(Message):
    """The queue's owner tells the controller of a new, empty shard, and the controller tells the clients."""

    shard: int
    address: ShardAddress | None  # None if the owner has given up on starting it


class Notice(Message):
    """Something for the queue's owner to log."""

    text: str


ToClient = Welcome | Reply | ErrorReply | ShardLost | ShardReplaced | Heartbeat
ToOwner = ShardLost | Notice | Heartbeat


# Requests to a shard, which answers each with `Done`.


class Hello(Message):
    """The first message. Over a Unix socket, the answer is followed by the file descriptor of the shard's memory."""

    client: int | None  # None for the controller


class Write(Message):
    extents: list[Extent]  # their bytes follow this message


class Read(Message):
    extents: list[Extent]  # their bytes follow the answer


class Pull(Message):
    """Copy values from another shard."""

    source: ShardAddress
    theirs: list[Extent]
    ours: list[Extent]


class Fence(Message):
    """Close a client's connections, and answer once nothing more that it sent can be written."""

    client: int


class Trim(Message):
    """Give this memory or disk space back to the operating system."""

    extents: list[Extent]


class Done(Record):
    error: str | None = None
    resident: int = 0  # the bytes of memory that the shard holds
    pid: int = 0


ToShard = Hello | Write | Read | Pull | Fence | Trim | Heartbeat
