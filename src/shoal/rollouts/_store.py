"""The groups in the sample queue. Each is a row, and each of its columns is written once, by its own stage.

A row stays until the step that trains it has committed, so the death of a process loses only the work that it held.
"""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from shoal.errors import QueueTimeoutError, StaleMetaError
from shoal.queue import BatchMeta, QueueClient
from shoal.rollouts._episodes import Group, GroupRequest

_GROUPS, _PROGRESS = "groups", "progress"
_COLUMN_TYPES = {field.name: field.type for field in msgspec.structs.fields(Group)}
_EVERY_ROW = 1 << 18
_ROWS_PER_PAUSE, _PAUSE_S = 512, 0.1

Tags = Mapping[str, Any]
Choose = Callable[[list[Tags]], Sequence[int] | None]
"""Given the tags of the rows that are ready, returns the indices of those to take."""


class Batch(NamedTuple):
    """The groups that one step, or one evaluation, needs. Nobody needs them once `last_step` has committed."""

    name: str
    size: int
    group_size: int
    last_step: int
    make_request: Callable[[int], GroupRequest]

    def key(self, position: int) -> str:
        return f"{self.name}/{position}"

    def choose_all(self, ready: list[Tags]) -> list[int] | None:
        rows = [row for row, tags in enumerate(ready) if tags["batch"] == self.name]
        return rows if len(rows) == self.size else None

    def pause(self, check: Callable[[], None]) -> None:
        """Waits between two polls of the whole batch, since a poll costs the queue in proportion to its size."""
        check()
        for _ in range(self.size // _ROWS_PER_PAUSE):
            time.sleep(_PAUSE_S)
            check()


class Lease:
    """Rows that one process holds. If they are dropped or taken from it meanwhile, its reads and writes raise."""

    def __init__(self, client: QueueClient, meta: BatchMeta) -> None:
        self._client, self._meta, self.tags = client, meta, meta.tags

    def read(self, column: str) -> list[Any]:
        return [_decode(column, data) for data in self._read_bytes(column)]

    def encoded_groups(self) -> list[list[bytes]]:
        """The columns of a scored batch, for `decode_groups`. In this form, one worker sends them to the others."""
        return [self._read_bytes(column) for column in _COLUMN_TYPES if column == "request" or self.has(0, column)]

    def has(self, row: int, column: str) -> bool:
        """A row that is offered for work may have its result already, if a process died just after writing it."""
        return column in self.tags[row]

    def write(self, column: str, values: Sequence[object], first: int = 0) -> None:
        """Writes a value to each of the rows from `first` on, or to none of them."""
        if not self.has(first, column):
            rows = self._meta[first : first + len(values)]
            self._client.put({column: [*map(msgspec.msgpack.encode, values)]}, metadata=rows, tags={column: 1})

    def release(self) -> None:
        with contextlib.suppress(StaleMetaError):
            self._client.release(self._meta, failed=False)

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Marks the rows as done after the block, or offers them again if it raises."""
        try:
            yield
            self._client.ack(self._meta)
        except StaleMetaError:  # The rows were dropped, so their result is not needed.
            self.release()
        except BaseException:
            self.release()
            raise

    def _read_bytes(self, column: str) -> list[bytes]:
        return list(self._client.get_data(self._meta, [column]).get(column).tolist())


class RolloutStore:
    def __init__(self, client: QueueClient) -> None:
        self._client = client

    def begin_step(self, step: int) -> int:
        """Returns how often the run has restarted from an earlier step. A restart drops every row as too new."""
        last = self._client.kv_list(_PROGRESS).get(_PROGRESS, {"step": 0, "restarts": 0})
        if has_restarted := last["step"] > step:
            self.drop_until(math.inf)
        restart_count: int = last["restarts"] + has_restarted
        self._client.kv_put(_PROGRESS, {"mark": [None]}, _PROGRESS, tags={"step": step, "restarts": restart_count})
        return restart_count

    def request(self, batch: Batch) -> None:
        """Adds those of a batch's groups that are not there."""
        present = self._client.kv_list(_GROUPS, {"batch": batch.name})
        if positions := [position for position in range(batch.size) if batch.key(position) not in present]:
            common = {"batch": batch.name, "size": batch.size, "group": batch.group_size, "until": batch.last_step}
            tags = [{**common, "position": position} for position in positions]
            requests = [msgspec.msgpack.encode(batch.make_request(position)) for position in positions]
            self._client.kv_put([*map(batch.key, positions)], {"request": requests}, _GROUPS, tags=tags)

    def count_missing(self, batch: Batch, column: str) -> int:
        return batch.size - len(self._client.kv_list(_GROUPS, {"batch": batch.name, column: 1}))

    def lease(self, task: str, column: str, choose: Choose, timeout: float, most: int = _EVERY_ROW) -> Lease | None:
        """Up to `most` rows that have `column`, in their batch's order. None if `choose` takes none in time."""
        try:
            meta = self._client.get_meta(
                [column], most, _GROUPS, task, timeout, sampler=lambda ready, _: choose([*ready.tags])
            )
        except QueueTimeoutError:
            return None
        return Lease(self._client, meta[sorted(range(len(meta)), key=lambda row: meta.tags[row]["position"])])

    def drop(self, batch: Batch, positions: Sequence[int]) -> None:
        self._client.kv_delete([*map(batch.key, positions)], _GROUPS)

    def drop_until(self, step: float) -> None:
        """Drops the batches that no step after this one needs."""
        if keys := [key for key, tags in self._client.kv_list(_GROUPS).items() if tags["until"] <= step]:
            self._client.kv_delete(keys, _GROUPS)


def decode_groups(columns: list[list[bytes]]) -> list[Group]:
    return [Group(*map(_decode, _COLUMN_TYPES, row)) for row in zip(*columns, strict=True)]


def most_urgent(count: Callable[[Tags], int], *, aligned: bool = False, within: Batch | None = None) -> Choose:
    """Takes up to `count` rows of the batch that is needed first. If `aligned`, the same rows always go together."""

    def choose(ready: list[Tags]) -> list[int] | None:
        rows = [row for row, tags in enumerate(ready) if within is None or tags["batch"] == within.name]
        if not rows:
            return None
        rows.sort(key=lambda row: (ready[row]["until"], ready[row]["batch"], ready[row]["position"]))
        first, most = ready[rows[0]], count(ready[rows[0]])
        end = (first["position"] // most + 1) * most if aligned else math.inf
        return [row for row in rows[:most] if ready[row]["batch"] == first["batch"] and ready[row]["position"] < end]

    return choose


def _decode(column: str, data: bytes) -> Any:
    return msgspec.msgpack.decode(data, type=_COLUMN_TYPES[column])
