"""A batch as users give it: columns, each with an entry for every row."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shoal._lm import context_of
from shoal.errors import DataError

Batch = Mapping[str, Any]
_EXAMPLE = '{"input_ids": [tensor, ...], "loss_mask": [tensor, ...]}'


class Divisible(dict[str, list[Any]]):
    """A batch that may be too large for memory, and whose rows need not be computed together."""

    def __init__(self, batch: Batch) -> None:
        super().__init__(_columns_of(batch))


class Row(NamedTuple):
    """A row's tokens, which of them are targets, and its entry in each of the batch's columns."""

    ids: np.ndarray
    targets: np.ndarray
    entries: dict[str, Any]


def engine_collator(
    collate_fn: Callable[[list[Any]], Batch] | None, *, cut_by_tokens: bool
) -> Callable[[list[Any]], Batch]:
    """The function with which a loop turns a micro-batch's examples into a batch for an engine.

    A micro-batch that the loop has cut by tokens is computed as it is. One that was cut by a count of examples may
    have any size, so the engine's `micro_batch_tokens` still bounds its memory, unless that could part an example.
    """

    def collate(examples: list[Any]) -> Batch:
        columns = _columns_of((collate_fn or _as_columns)(examples))
        return columns if cut_by_tokens or len(columns["input_ids"]) != len(examples) else Divisible(columns)

    return collate


def _as_columns(examples: list[Any]) -> Batch:
    rows = [row for example in examples for row in (example if isinstance(example, list) else [example])]
    if not rows or not all(hasattr(row, "keys") and set(row.keys()) == set(rows[0].keys()) for row in rows):
        raise DataError(
            'For an engine, each item of the dataset is a dict with the same keys, such as {"input_ids": tensor, '
            '"loss_mask": tensor}, or a list of such rows. Or give a collate_fn that returns columns.'
        )
    return {name: [row[name] for row in rows] for name in rows[0].keys()}  # noqa: SIM118


def checked_rows(batch: Batch, config: Any, *, masked: bool) -> list[Row]:
    """Check a batch against a model's config. Without `masked`, every token is a target."""
    columns, rows = _columns_of(batch), []
    count = len(columns["input_ids"])
    for name, column in columns.items():
        if len(column) != count:
            raise DataError(f"The batch has {count} rows of input_ids and {len(column)} of {name}.")
    for index in range(count):
        ids = _tokens(columns, index, config.get_text_config())
        targets = _mask(columns, "loss_mask", index, len(ids)) if masked else np.ones(len(ids), bool)
        if not _mask(columns, "attention_mask", index, len(ids)).all():
            raise DataError(f"Row {index} is padded, by its attention_mask. Give each row at its own length.")
        rows.append(Row(ids, targets, {name: column[index] for name, column in columns.items()}))
    return rows


def _columns_of(batch: Batch) -> dict[str, list[Any]]:
    if not hasattr(batch, "keys") or "input_ids" not in batch.keys():  # noqa: SIM118
        raise DataError(f"A batch is a dict of columns, such as {_EXAMPLE}. This one has no input_ids.")
    return {name: _entries(name, column) for name, column in batch.items()}


def _entries(name: str, column: Any) -> list[Any]:
    if isinstance(column, Tensor) and column.ndim:
        return list(column.unbind())
    if not isinstance(column, str | bytes | Mapping):
        with contextlib.suppress(TypeError):
            return list(column)
    raise DataError(f"The batch's {name} must have an entry for each row, and is a {type(column).__name__}.")


def _array(columns: dict[str, list[Any]], name: str, index: int) -> np.ndarray:
    entry = columns[name][index]
    if isinstance(entry, Tensor):  # a copy, since torch never again resizes what NumPy has seen
        entry = entry.detach().to("cpu", torch.float32 if entry.is_floating_point() else None, copy=True).numpy()
    try:
        values = np.asarray(entry)
    except ValueError:
        values = np.asarray(None)
    if values.ndim != 1 or values.dtype.kind not in "biuf":
        raise DataError(f"Row {index} of {name} must be a sequence of numbers, one a token, as in {_EXAMPLE}.")
    return values


def _tokens(columns: dict[str, list[Any]], index: int, config: Any) -> np.ndarray:
    ids = _array(columns, "input_ids", index)
    if not len(ids):
        raise DataError(f"Row {index} of input_ids is empty. Leave it out.")
    if ids.dtype.kind not in "iu":
        raise DataError(f"Row {index} of input_ids has {ids.dtype} values. Token ids are whole numbers.")
    if ids.min() < 0 or ids.max() >= config.vocab_size:
        stray = ids.min() if ids.min() < 0 else ids.max()
        raise DataError(
            f"Row {index} of input_ids has the id {stray}, and the model's are 0 to {config.vocab_size - 1}. "
            "Use its own tokenizer, and loss_mask to leave tokens out."
        )
    if 0 < (context := context_of(config) or 0) < len(ids):
        raise DataError(f"Row {index} has {len(ids):,} tokens, and the model has {context:,} positions. Truncate it.")
    return ids.astype(np.int64)


def _mask(columns: dict[str, list[Any]], name: str, index: int, length: int) -> np.ndarray:
    if name not in columns:
        return np.ones(length, bool)
    mask = _array(columns, name, index)
    if len(mask) != length:
        raise DataError(f"Row {index} has {length} tokens and {len(mask)} entries of {name}. Give one for each token.")
    if ((mask != 0) & (mask != 1)).any():
        raise DataError(f"Row {index} of {name} has values other than 0 and 1. To weigh tokens, give a loss_fn.")
    return mask.astype(bool)
