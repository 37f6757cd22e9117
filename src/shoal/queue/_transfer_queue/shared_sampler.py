"""Runs a `BaseSampler` in each client, on one state that the controller keeps for all of them as a note."""

import contextlib
import pickle
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import cloudpickle

from shoal.errors import ConfigError, QueueTimeoutError, UsageError
from shoal.queue import _protocol as p
from shoal.queue._client import ControllerLink, decode_tags
from shoal.queue._transfer_queue.samplers import BaseSampler

_NOTE = "sampler"


class _ReadyRows:
    """What a sampler gets as `partition`."""

    def __init__(self, partition_id: str, tags: dict[int, p.Tags | None]) -> None:
        self.partition_id, self._tags = partition_id, tags

    def get_custom_meta(self, global_indices: Iterable[int]) -> dict[int, dict[str, Any]]:
        return {row: decode_tags(self._tags[row]) for row in global_indices if self._tags.get(row)}

    @property
    def custom_meta(self) -> dict[int, dict[str, Any]]:
        return self.get_custom_meta(self._tags)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise ConfigError(f"A sampler's partition does not support {name}. It has get_custom_meta, for the ready rows.")


def store_sampler(link: ControllerLink, sampler: BaseSampler) -> None:
    link.call(p.SetNote(p.Note(_NOTE, 0, cloudpickle.dumps(sampler))), bool)


def load_sampler(link: ControllerLink) -> tuple[BaseSampler, int]:
    """Return the sampler as it is now, and its version."""
    note: p.Note = link.call(p.GetNote(_NOTE), p.Note)
    return pickle.loads(note.value), note.version


def change_sampler(link: ControllerLink, change: Callable[[BaseSampler], object]) -> None:
    while True:
        sampler, version = load_sampler(link)
        change(sampler)
        if link.call(p.SetNote(p.Note(_NOTE, version, cloudpickle.dumps(sampler))), bool):
            return


def sample(
    link: ControllerLink, query: p.Query, count: int, config: Mapping[str, Any]
) -> tuple[list[int], p.Rows | None]:
    """Return the ids that the sampler chooses now, which may be none, and the rows that have been leased for it."""
    while True:
        # The rows are listed first. If another client takes some after that, the sampler has changed too.
        ready: dict[int, p.Tags | None] = {}
        with contextlib.suppress(QueueTimeoutError):
            batch = link.call(p.Peek(query, p.MAX_ROWS, 0, -1), p.Candidates).batch
            ready = dict(zip(batch.rows.ids, batch.tags, strict=True))
        sampler, version = load_sampler(link)
        if len(ready) < count and not sampler.has_cached_result(query.partition, query.task, dict(config)):
            return [], None
        try:
            chosen, consumed = sampler(list(ready), count, partition=_ReadyRows(query.partition, ready), **config)
        except Exception as error:
            if isinstance(error, ConfigError) and "does not support" in str(error):
                raise
            raise UsageError(f"{type(sampler).__name__} failed: {type(error).__name__}: {error}") from error
        ids, note = [*map(int, chosen)], p.Note(_NOTE, version, cloudpickle.dumps(sampler))
        if wanted := [row for row in dict.fromkeys(map(int, consumed)) if ids and row in ready]:
            if taken := link.call(p.TakeChosen(query, wanted, note), p.Batch | None):
                return ids, taken.rows
        elif link.call(p.SetNote(note), bool):
            return ids, None
