"""The groups in the sample queue: a row for each, whose columns are written once, each by its stage.

A row stays until the step that trains it has committed, so the death of any process loses only the work in its hands.
"""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from shoal.errors import QueueTimeoutError, StaleMetaError
from shoal.queue import BatchMeta, QueueClient
from shoal.recipes._grpo.groups import Group, Proximal, Request, Samples, Score

_GROUPS, _TIME = "groups", "time"
_TYPES = {"request": Request, "samples": Samples, "scores": list[Score], "proximal": Proximal}
_EVERY_ROW = 1 << 18
_ROWS_A_PAUSE, _PAUSE_S = 512, 0.1

Tags = Mapping[str, Any]
Choose = Callable[[list[Tags]], Sequence[int] | None]
"""Picks from the tags of the rows that are ready."""


@dataclass(frozen=True)
class Batch:
    name: str
    size: int
    last_step: int
    """Once this step has committed, nobody needs it."""


def held_out_name(step: int) -> str:
    return f"eval-{step:08d}"


class Lease:
    """Rows in one process's hands. If they are dropped or taken from it meanwhile, its reads and writes raise."""

    def __init__(self, client: QueueClient, meta: BatchMeta) -> None:
        self._client, self._meta, self.tags = client, meta, meta.tags

    def raw(self, column: str) -> list[bytes]:
        return list(self._client.get_data(self._meta, [column]).get(column).tolist())

    def read(self, column: str) -> list[Any]:
        return [_decode(column, data) for data in self.raw(column)]

    def has(self, row: int, column: str) -> bool:
        """Whether a process wrote it, and died before it could say so."""
        return column in self.tags[row]

    def write(self, row: int, column: str, value: object) -> None:
        if not self.has(row, column):
            self._client.put({column: [msgspec.msgpack.encode(value)]}, metadata=self._meta[row], tags={column: 1})

    def write_all(self, column: str, values: Sequence[object]) -> None:
        """For all the rows, or for none."""
        if not self.has(0, column):
            self._client.put({column: [*map(msgspec.msgpack.encode, values)]}, metadata=self._meta, tags={column: 1})

    def ack(self) -> None:
        with contextlib.suppress(StaleMetaError):
            self._client.ack(self._meta)

    def release(self) -> None:
        with contextlib.suppress(StaleMetaError):
            self._client.release(self._meta, failed=False)


class Board:
    def __init__(self, client: QueueClient) -> None:
        self._client = client

    def begin(self, step: int) -> int:
        """Note that weights of this step exist. After a replay, later ones do not, and so no rows are kept.

        Returns the number of replays so far.
        """
        last = self._client.kv_list(_TIME).get(_TIME, {"step": 0, "era": 0})
        if replayed := last["step"] > step:
            self._delete(lambda tags: True)
        era: int = last["era"] + replayed
        self._client.kv_put(_TIME, {"mark": [None]}, _TIME, tags={"step": step, "era": era})
        return era

    def request(self, batch: Batch, make: Callable[[int], Request]) -> None:
        """Add those of a batch's groups that are not there."""
        present = self._client.kv_list(_GROUPS, {"batch": batch.name})
        if places := [place for place in range(batch.size) if _key(batch, place) not in present]:
            tags = [{"batch": batch.name, "size": batch.size, "until": batch.last_step, "place": p} for p in places]
            requests = [msgspec.msgpack.encode(make(place)) for place in places]
            self._client.kv_put([_key(batch, place) for place in places], {"request": requests}, _GROUPS, tags=tags)

    def lacking(self, batch: Batch, column: str) -> int:
        return batch.size - len(self._client.kv_list(_GROUPS, {"batch": batch.name, column: 1}))

    def lease(self, task: str, column: str, choose: Choose, timeout: float, most: int = _EVERY_ROW) -> Lease | None:
        """Rows that have `column`, or None if `choose` wants none in time. It is first shown a few times `most`."""
        try:
            meta = self._client.get_meta(
                [column], most, _GROUPS, task, timeout, sampler=lambda ready, _: choose(ready.tags)
            )
        except QueueTimeoutError:
            return None
        return Lease(self._client, meta[sorted(range(len(meta)), key=lambda row: meta.tags[row]["place"])])

    @contextlib.contextmanager
    def working(self, lease: Lease) -> Iterator[None]:
        """Finish the rows after the block, or offer them again if it raises."""
        try:
            yield
        except StaleMetaError:
            lease.release()
        except BaseException:
            lease.release()
            raise
        else:
            lease.ack()

    def drop(self, batch: Batch, places: Sequence[int]) -> None:
        self._client.kv_delete([_key(batch, place) for place in places], _GROUPS)

    def committed(self, step: int) -> None:
        self._delete(lambda tags: tags["until"] <= step)

    def _delete(self, doomed: Callable[[Tags], bool]) -> None:
        if keys := [key for key, tags in self._client.kv_list(_GROUPS).items() if doomed(tags)]:
            self._client.kv_delete(keys, _GROUPS)


def pause(batch: Batch, check: Callable[[], None]) -> None:
    """Between looks at a whole batch, which cost the queue in proportion to its size."""
    check()
    for _ in range(batch.size // _ROWS_A_PAUSE):
        time.sleep(_PAUSE_S)
        check()


def pack_groups(lease: Lease) -> list[list[bytes]]:
    """A scored batch's columns, as one worker sends them to the others."""
    return [lease.raw(column) for column in _TYPES if column != "proximal" or lease.has(0, column)]


def unpack_groups(columns: list[list[bytes]]) -> list[Group]:
    return [Group(*map(_decode, _TYPES, row)) for row in zip(*columns, strict=True)]


def all_of(batch: Batch) -> Choose:
    def choose(ready: list[Tags]) -> list[int] | None:
        rows = [row for row, tags in enumerate(ready) if tags["batch"] == batch.name]
        return rows if len(rows) == batch.size else None

    return choose


def most_urgent(count: Callable[[Tags], int], *, aligned: bool = False, within: Batch | None = None) -> Choose:
    """Up to `count` rows of the batch that is needed first. If `aligned`, always the same rows go together."""

    def choose(ready: list[Tags]) -> list[int] | None:
        rows = [row for row, tags in enumerate(ready) if within is None or tags["batch"] == within.name]
        if not rows:
            return None
        rows.sort(key=lambda row: (ready[row]["until"], ready[row]["batch"], ready[row]["place"]))
        first, most = ready[rows[0]], count(ready[rows[0]])
        end = (first["place"] // most + 1) * most if aligned else math.inf
        return [row for row in rows[:most] if ready[row]["batch"] == first["batch"] and ready[row]["place"] < end]

    return choose


def _decode(column: str, data: bytes) -> Any:
    return msgspec.msgpack.decode(data, type=_TYPES[column])


def _key(batch: Batch, place: int) -> str:
    return f"{batch.name}/{place}"
