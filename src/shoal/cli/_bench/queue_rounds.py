"""Timed rounds of put and get. The benchmarks run TransferQueue's client through the same code."""

import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict
from torch import Tensor

from shoal.cli._bench.queue_sizes import Size
from shoal.errors import DataError

_THREADED_BYTES = 4 << 20  # less is read sooner than a second thread wakes


class Round(NamedTuple):
    """In seconds."""

    put: float
    get: float


def make_payload(size: Size) -> TensorDict:
    """Random bits. Even fields are dense, and odd ones are jagged, with random lengths and the same total."""
    generator, total = torch.Generator().manual_seed(0), size.rows * size.length
    payload = TensorDict(batch_size=[size.rows])
    for field, (dtype, _) in enumerate(size.dtypes):
        values = torch.empty(total, dtype=getattr(torch, dtype))
        _words(values).random_(generator=generator)
        if field % 2:
            cuts = torch.randint(total - size.rows + 1, [size.rows - 1], generator=generator).sort().values
            starts = cuts + torch.arange(1, size.rows)  # so that no row is empty
            offsets = torch.cat([torch.tensor([0]), starts, torch.tensor([total])])
            payload[f"field_{field}"] = torch.nested.nested_tensor_from_jagged(values, offsets)
        else:
            payload[f"field_{field}"] = values.view(size.rows, size.length)
    return payload


def run_rounds(
    client: Any, payload: TensorDict, rounds: int, pause: Callable[[str], None] | None = None
) -> Iterator[Round]:
    """Put, get and clear the payload. The first round calls `pause` with each stage that it reaches, untimed."""
    for index in range(rounds):
        last = index == rounds - 1
        if last:  # or what earlier rounds left in the queue's memory would pass the check
            for column in payload.values():
                _words(column).bitwise_not_()
        reach = pause if pause and index == 0 else lambda stage: None
        yield _round(client, payload, f"{len(payload)}-rows-{index}", reach, check=index == 0 or last)


def read(column: Tensor) -> int:
    """Read every byte, since a mapped result has cost nothing until then."""
    words = _words(column)
    return int(words.sum() if words.nbytes >= _THREADED_BYTES else words.numpy().sum())


def _round(client: Any, payload: TensorDict, partition: str, reach: Callable[[str], None], *, check: bool) -> Round:
    fields, rows = list(payload.keys()), len(payload)
    reach("init_ready")
    started = time.perf_counter()
    client.put(data=payload, partition_id=partition)
    put = time.perf_counter() - started
    reach("put_done")

    reach("get_ready")
    started = time.perf_counter()
    meta = client.get_meta(data_fields=fields, batch_size=rows, partition_id=partition, task_name="bench")
    result = client.get_data(meta)
    for field in fields:
        read(result[field])
    get = time.perf_counter() - started

    if check and (wrong := [field for field in fields if not is_same(payload[field], result[field])]):
        raise DataError(f"What came out of the queue is not what went in: {', '.join(wrong)}. Please report this.")
    del result  # while it lives, the queue cannot reuse the memory that it maps
    client.clear_partition(partition_id=partition)
    return Round(put, get)


def _words(column: Any) -> Tensor:
    # A jagged tensor's `values()` takes longer than a small read.
    flat: Tensor = column._values if column.is_nested else column  # noqa: SLF001
    return flat.view(-1).view(torch.int64)


def _lengths(column: Any) -> list[int]:
    return list(column.offsets().diff().tolist()) if column.is_nested else [column.shape[1]] * len(column)


def is_same(ours: Tensor, theirs: Tensor) -> bool:
    alike = ours.dtype == theirs.dtype and _lengths(ours) == _lengths(theirs)
    return alike and torch.equal(_words(ours), _words(theirs))
