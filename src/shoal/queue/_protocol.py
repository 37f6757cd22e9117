"""What clients, the controller and the shards say to each other."""

from typing import Annotated, Literal

import msgspec

from shoal.wire import Address

Field = tuple[str, ...]
"""A column's key. It has several parts in a nested TensorDict."""
Tags = dict[str, str | int | float | bool | None]
Size = Annotated[int, msgspec.Meta(ge=0)]
Count = Annotated[int, msgspec.Meta(ge=1)]
Seconds = Annotated[float, msgspec.Meta(ge=0)]
Shape = tuple[Size, ...]
Place = tuple[int, int]
"""A shard, and an offset in it."""

PAGE = 4096
DISK = 1 << 60
"""Offsets from here on are in a shard's spill file."""
MAPPED_BYTES = 1 << 20
"""A shorter run of bytes is quicker to copy than to map."""
MAX_ROWS = 1 << 20
"""In one call."""


class Record(msgspec.Struct, array_like=True):
    pass


class Message(msgspec.Struct, array_like=True, tag=True):
    pass


class Settings(Record):
    shards: int
    capacity: int
    replicas: int
    spill_dir: str | None
    lease_timeout_s: float
    heartbeat_timeout_s: float
    max_attempts: int
    nodes: list[str] = []
    """Each shard's."""
    encrypt_bulk: bool = True

    @property
    def arena_bytes(self) -> int:
        """A shard's address space. Only the pages in use take memory."""
        return (4 * self.capacity + (1 << 30)) // PAGE * PAGE


class ShardAddress(Record):
    host: str
    port: int
    local: str
    """Its Unix socket, which hands out its memory."""
    pid: int


class Kind(msgspec.Struct, array_like=True, frozen=True):
    """What a column's rows are. An object is stored as msgpack, like a vector of bytes."""

    layout: Literal["dense", "jagged", "strided", "object"]
    dtype: str
    itemsize: Count
    dims: Size
    """Of one row."""
    shape: Shape | None = None
    """Of every row, if dense."""
    ragged: int = 1
    """A jagged tensor's ragged dimension. It is stored with that one first."""


class Column(Record):
    field: Field
    kind: Kind
    shapes: list[Shape] | None
    """Of each row, unless dense."""


class Rows(Record):
    """What a `meta` refers to."""

    queue: str
    partition: str
    task: str | None
    ids: list[int]
    leases: list[int]
    """For each row, the lease under which it was taken, or 0."""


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
    """Where a row stands in a task, as a snapshot keeps it."""

    outcome: Literal["open", "done", "stale", "set_aside"]
    attempts: int = 0
    reason: str = ""


class Origin(Record):
    """What a restored row was."""

    id: int
    position: int
    tasks: dict[str, Progress]


# Requests to the controller. A request's number also names the reservation, lease or pins that it makes.


class Reserve(Message):
    """Make room for a put, whose rows appear at its `Commit`."""

    partition: str
    rows: Annotated[int, msgspec.Meta(ge=0, le=MAX_ROWS)]
    columns: list[Column]
    timeout: Seconds | None = None
    target: Rows | None = None
    keys: list[str | None] | None = None
    tags: list[Tags] | None = None
    origins: list[Origin] | None = None


class Commit(Message):
    reservation: int


class Take(Message):
    """Lease a batch."""

    query: Query
    count: Count
    timeout: Seconds | None


class Peek(Message):
    """Show rows that could be leased, once the partition has changed since version `seen`."""

    query: Query
    count: Count
    timeout: Seconds | None
    seen: int


class Claim(Message):
    """Lease these rows, if all of them still can be."""

    query: Query
    ids: list[int]


class Find(Message):
    partition: str
    keys: list[str]


class Delete(Message):
    partition: str
    keys: list[str]


class Locate(Message):
    """Pin rows, and say where they are. To `borrow` is to keep the pins for as long as a tensor lives."""

    rows: Rows
    fields: list[Field] | None
    borrow: bool


class Ack(Message):
    rows: Rows


class Release(Message):
    rows: Rows
    failed: bool


class Clear(Message):
    rows: Rows


class ClearDropped(Message):
    partition: str
    task: str


class Drop(Message):
    partition: str


class Seal(Message):
    partition: str
    positions: int = 0
    """For a restore: how many rows the partition has ever had."""
    sealed: bool = True
    writes: dict[str, list[Field]] = {}
    """For a restore: the names that each task has put."""


class Reset(Message):
    partition: str
    task: str
    only_set_aside: bool


class ListPartitions(Message):
    pass


class ListKeys(Message):
    partition: str
    tags: Tags


class GetStatus(Message):
    partition: str
    task: str


class GetStats(Message):
    pass


class Freeze(Message):
    """Pin everything, for a snapshot."""


class Thaw(Message):
    """The next piece of what was frozen."""

    frozen: int


class Bye(Message):
    failed: bool


# These get no reply.


class Cancel(Message):
    """Undo a request: its wait, reservation, lease or pins."""

    request: int


class Unpin(Message):
    request: int
    columns: list[int]


class Beat(Message):
    pass


Body = (
    Reserve | Commit | Take | Peek | Claim | Find | Delete | Locate | Ack | Release | Clear | Drop | Seal
    | Reset | ListPartitions | ListKeys | GetStatus | GetStats | Freeze | Thaw | Bye | Cancel | Unpin | Beat
    | ClearDropped
)  # fmt: skip


class Request(Record):
    number: int
    body: Body


# What the controller answers.


class Piece(Record):
    """Where bytes `start` to `start + size` of a put's column go."""

    column: int
    start: int
    size: int
    copies: list[Place]


class Batch(Record):
    rows: Rows
    tags: list[Tags | None]
    lengths: list[list[int]]
    """For each field asked for, each row's first dimension."""
    notes: list[str] = []


class Offer(Record):
    batch: Batch
    version: int
    final: bool
    """No other row will become ready."""


class Run(Record):
    """Rows of one column that lie side by side."""

    kind: Kind
    rows: int
    shapes: list[Shape] | None
    size: int
    copies: list[Place]


class Located(Record):
    fields: list[Field]
    runs: list[list[Run]]
    lent: bool


class Frozen(Record):
    """A piece of a snapshot: rows to put and where they are, or a partition's last word."""

    request: Reserve | Seal
    located: Located | None = None


class Welcome(Message):
    client: int
    settings: Settings
    shards: list[ShardAddress]
    lost: list[int]


class Reply(Message):
    number: int
    value: msgspec.Raw


class Refusal(Message):
    number: int
    error: str
    """A name in `shoal.errors`."""
    text: str
    row_ids: list[int] = []


class ShardLost(Message):
    shard: int


ToClient = Welcome | Reply | Refusal | ShardLost | Beat


# To a shard, which answers each with `Done`.

Extent = tuple[Size, Size]
"""An offset and a size."""


class Hello(Message):
    """The first message. Over a Unix socket, the answer is followed by the shard's memory."""

    client: int | None
    """None for the controller."""


class Write(Message):
    """The bytes follow this."""

    extents: list[Extent]


class Read(Message):
    """The bytes follow the answer."""

    extents: list[Extent]


class Fence(Message):
    """Answer once nothing more that this client sent can be written."""

    client: int


class Trim(Message):
    """Give these back to the system."""

    extents: list[Extent]


class Done(Record):
    error: str | None = None
    resident: int = 0


ToShard = Hello | Write | Read | Fence | Trim | Beat


class Boot(Record):
    """What a shard or the controller is started with."""

    owner: Address
    name: str
    host: str
    secret: str
    settings: Settings
    shards: list[ShardAddress] = []
