"""Converts a TensorDict's columns to bytes, and back."""

# ruff: noqa: SLF001 - the public ways to take nested tensors apart and build them are too slow

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict, TensorDictBase, is_non_tensor
from torch import Tensor
from torch.nested._internal.nested_tensor import NestedTensor

from shoal._base import MAX_DEPTH
from shoal.errors import DataError
from shoal.queue._checks import path_of
from shoal.queue._client.memory_mapping import Bytes
from shoal.queue._client.objects import decode_object, encode_object, tensor_bytes
from shoal.queue._protocol import MAX_DIMS, MAX_ROWS, Column, Field, Kind, Segment, Shape, format_field

_OBJECTS = Kind("object", "uint8", 1, 1)

Offsets = dict[tuple[int, ...], Tensor]
"""Offsets by row lengths. Jagged tensors can only be added or multiplied if they share one tensor of offsets."""


def encode(data: Any, *, by_rows: bool = False) -> tuple[int, list[Column], list[Bytes]]:
    """Return the number of rows, the columns, and their bytes. A contiguous CPU tensor's bytes are not copied.

    With `by_rows`, a jagged tensor does not keep which dimension is ragged, since torch chooses that by its rows.
    """
    if not isinstance(data, Mapping | TensorDictBase):
        raise DataError(f"put takes a TensorDict or a dict of columns, not a {type(data).__name__}.")
    counts, columns, buffers = {}, [], []
    for name, value in _leaves(data, ()):
        try:
            counts[name], kind, shapes, buffer = _encode_column(value, by_rows)
        except DataError as error:
            raise type(error)(f"Cannot put the field {format_field(name)}: {error}") from None
        columns.append(Column(path_of(name), kind, shapes))
        buffers.append(buffer)
    if not columns:
        raise DataError("This put has no fields.")
    if len(set(counts.values())) > 1:
        each = ", ".join(f"{format_field(name)} has {count}" for name, count in counts.items())
        raise DataError(f"Every field of a put needs the same number of rows, but {each}.")
    if (rows := counts[columns[0].field]) > MAX_ROWS:
        raise DataError(f"This put has {rows:,} rows, over the limit of {MAX_ROWS:,}. Split it.")
    return rows, columns, buffers


def decode(
    rows: int, fields: list[Field], segments: list[list[Segment]], buffers: list[Bytes], *, jagged: bool = False
) -> TensorDict:
    """With `jagged`, rows that are tensors come as a jagged tensor wherever they can, whichever way they were put."""
    result, offsets = TensorDict(batch_size=[rows]), Offsets()
    for name, column, buffer in zip(fields, segments, buffers, strict=True):
        try:
            value = _decode_column(column, buffer, offsets, jagged)
        except (AttributeError, TypeError, ValueError, IndexError, RuntimeError, msgspec.DecodeError) as error:
            cause = "Its writer may have another version of torch or of Shoal."
            raise DataError(
                f"The field {format_field(name)} cannot be read as {column[0].kind.dtype}: {error}. {cause}"
            ) from error
        if len(name) == 1 and isinstance(value, Tensor):  # `set` would check its shape, which is slow
            result._set_str(name[0], value, inplace=False, validated=True)
        else:
            result.set(name, value)
    return result


def _leaves(data: Any, path: Field) -> Iterator[tuple[Field, Any]]:
    if len(path) == MAX_DEPTH:
        raise DataError(
            f"The field {format_field(path[:4])} is nested over the limit of {MAX_DEPTH} deep, or holds itself."
        )
    for key, value in data.items():
        if not isinstance(key, str):
            raise DataError(f"A field's name must be a string, not {key!r}. Nest dicts for nested keys.")
        if isinstance(value, Mapping | TensorDictBase) and not is_non_tensor(value):
            yield from _leaves(value, (*path, key))
        else:
            yield (*path, key), value


def _encode_column(value: Any, by_rows: bool) -> tuple[int, Kind, list[Shape] | None, Bytes]:
    if isinstance(value, NestedTensor):  # first, since any other check on one takes tens of microseconds
        return _encode_rows(value.unbind()) if by_rows and value._ragged_idx != 1 else _encode_jagged(value)
    if is_non_tensor(value):
        if not value.batch_size:
            raise DataError("it is one object, not one for each row. Give the TensorDict a batch_size.")
        # A TensorDict keeps an array of strings or objects whole, as if all the rows shared it.
        whole = value.data if isinstance(value, NonTensorData) else None
        length = (len(whole),) if isinstance(whole, list) else whole.shape[:1] if isinstance(whole, np.ndarray) else ()
        value = whole if length == tuple(value.batch_size[:1]) else value.tolist()
    if isinstance(value, np.ndarray):
        value = _from_numpy(value) if value.dtype.kind in "biufc" else value.tolist()
    if isinstance(value, list | tuple):
        rows = [encode_object(row) for row in value]
        return len(rows), _OBJECTS, [(len(row),) for row in rows], np.frombuffer(b"".join(rows), np.uint8)
    if not isinstance(value, Tensor):
        raise DataError(f"it is a {type(value).__name__}. Give a tensor, or a list with an object for each row.")
    if value.layout != torch.strided or value.is_quantized or value.is_meta:
        raise DataError("it is a sparse, quantized or meta tensor. Make it dense.")
    if not value.dim():
        raise DataError("it has no dimension for rows.")
    if not value.is_nested:
        return (
            len(value),
            _kind("dense", value.dtype, value.dim() - 1, tuple(value.shape[1:])),
            None,
            tensor_bytes(value),
        )
    kind = _kind("strided", value.dtype, value.dim() - 1)
    shapes = [tuple(shape) for shape in value._nested_tensor_size().tolist()]
    value = value.detach()
    flat = value.values() if value.is_contiguous() else torch.cat([row.reshape(-1) for row in value.unbind()])
    return len(shapes), kind, shapes, tensor_bytes(flat[: sum(map(math.prod, shapes))])


def _from_numpy(array: np.ndarray[Any, Any]) -> Tensor:
    try:
        return torch.from_numpy(array.astype(array.dtype.newbyteorder("=")))
    except TypeError:
        raise DataError(f"torch has no dtype for NumPy's {array.dtype}. Convert it.") from None


def _kind(layout: Any, dtype: torch.dtype, dims: int, shape: Shape | None = None, ragged: int = 1) -> Kind:
    if dims > MAX_DIMS:
        raise DataError(f"its rows have {dims} dimensions, over the limit of {MAX_DIMS}.")
    return Kind(layout, str(dtype).removeprefix("torch."), dtype.itemsize, dims, shape, ragged)


def _encode_jagged(value: Any) -> tuple[int, Kind, list[Shape], Bytes]:
    ragged, offsets = value._ragged_idx, value.offsets().tolist()
    values = value._values.detach().transpose(0, ragged - 1)
    if value.lengths() is None:
        lengths, values = [end - start for start, end in itertools.pairwise(offsets)], values[offsets[0] : offsets[-1]]
    else:  # there are gaps between its rows
        lengths = value.lengths().tolist()
        values = torch.cat([values[start : start + length] for start, length in zip(offsets, lengths, strict=False)])
    rest = tuple(values.shape[1:])
    kind = _kind("jagged", values.dtype, values.dim(), ragged=ragged)
    return len(lengths), kind, [(length, *rest) for length in lengths], tensor_bytes(values)


def _encode_rows(rows: Sequence[Tensor]) -> tuple[int, Kind, list[Shape], Bytes]:
    flat, shapes = torch.cat([row.detach().reshape(-1) for row in rows]), [tuple(row.shape) for row in rows]
    return len(rows), _kind("strided", flat.dtype, len(shapes[0])), shapes, tensor_bytes(flat)


def _decode_column(segments: list[Segment], buffer: Bytes, offsets: Offsets, jagged: bool) -> Any:
    kind = segments[0].kind
    if len({(one.kind.layout == "object", one.kind.dtype, one.kind.dims, one.kind.ragged) for one in segments}) > 1:
        return _decode_mixed(segments, buffer)
    dtype = getattr(torch, kind.dtype)
    flat = torch.from_numpy(buffer).view(dtype) if len(buffer) else torch.empty(0, dtype=dtype, device="cpu")
    if kind.shape is not None and not (jagged and kind.dims) and all(segment.kind == kind for segment in segments):
        return flat.view(sum(segment.rows for segment in segments), *kind.shape)
    shapes = [shape for segment in segments for shape in segment.shapes or [segment.kind.shape or ()] * segment.rows]
    if not shapes:  # an empty chunk of a meta
        return NonTensorData(None, batch_size=[0]) if kind.layout == "object" else flat.view([0] * (kind.dims + 1))
    if kind.layout == "object":
        bounds = itertools.pairwise(itertools.accumulate((size for (size,) in shapes), initial=0))
        objects = [decode_object(buffer[a:b].data) for a, b in bounds]
        if jagged and (packed := _packed(objects, offsets)) is not None:
            return packed
        return NonTensorStack(*(NonTensorData(one, batch_size=[]) for one in objects))
    if jagged and kind.dims and kind.ragged == 1:
        return _nested(flat, shapes, offsets)
    # Dense puts whose rows differ in shape can only be read as nested.
    differ_in_length_alone = kind.dims == 1 or len({shape[1:] for shape in shapes}) == 1
    if differ_in_length_alone and all(segment.kind.layout != "strided" for segment in segments):
        return _jagged(flat, shapes, kind.ragged, offsets)
    return _strided(flat, shapes) if kind.ragged == 1 else _strided(flat, shapes).transpose(1, kind.ragged)


def _decode_mixed(segments: list[Segment], buffer: Bytes) -> Any:
    """Rows that one tensor cannot hold stay apart, each as it was put."""
    rows: list[Any] = []
    parts = np.split(buffer, np.cumsum([segment.size for segment in segments[:-1]]))
    for segment, part in zip(segments, parts, strict=True):
        value = _decode_column([segment], part.copy(), {}, jagged=False)  # A copy is aligned for its dtype.
        rows += value.unbind() if isinstance(value, Tensor) else value.tolist()
    if all(isinstance(row, Tensor) and not row.dim() for row in rows):
        return torch.stack(rows)
    return NonTensorStack(*(NonTensorData(row, batch_size=[]) for row in rows))


def _packed(objects: list[Any], offsets: Offsets) -> Tensor | None:
    """If the objects are tensors of one dtype and one number of dimensions, return them as the rows of one tensor."""
    if not all(isinstance(one, Tensor) for one in objects) or len({(one.dtype, one.dim()) for one in objects}) > 1:
        return None
    flat, shapes = torch.cat([one.reshape(-1) for one in objects]), [tuple(one.shape) for one in objects]
    return _nested(flat, shapes, offsets) if shapes[0] else flat


def _nested(flat: Tensor, shapes: Sequence[Shape], offsets: Offsets) -> Tensor:
    """The rows as a jagged tensor, unless they differ in more than one dimension."""
    ragged, *others = [dim for dim, sizes in enumerate(zip(*shapes, strict=True)) if len(set(sizes)) > 1] or [0]
    if others:
        return _strided(flat, shapes)
    if ragged:
        pieces = zip(flat.split([*map(math.prod, shapes)]), shapes, strict=True)
        rows = [piece.view(shape).transpose(0, ragged) for piece, shape in pieces]
        flat, shapes = torch.cat(rows).contiguous().view(-1), [tuple(row.shape) for row in rows]
    return _jagged(flat, shapes, ragged + 1, offsets)


def _jagged(flat: Tensor, shapes: Sequence[Shape], ragged: int, offsets: Offsets) -> Tensor:
    """Build a jagged tensor directly. `nested_tensor_from_jagged` is slow, and imports dynamo."""
    lengths = tuple([shape[0] for shape in shapes])
    if lengths not in offsets:
        offsets[lengths] = torch.from_numpy(np.fromiter(itertools.accumulate(lengths, initial=0), np.int64))
    values = flat.view(sum(lengths), *shapes[0][1:]).transpose(0, ragged - 1) if len(shapes[0]) > 1 else flat
    nested = NestedTensor(values, offsets[lengths], _ragged_idx=ragged)
    # Padding needs these, each as the size of an empty tensor.
    nested._metadata_cache.update(min_seqlen=torch.empty(min(lengths), 0), max_seqlen=torch.empty(max(lengths), 0))
    return nested


def _strided(flat: Tensor, shapes: Sequence[Shape]) -> Tensor:
    sizes = torch.tensor(shapes, dtype=torch.int64, device="cpu")
    strides, offsets = torch._nested_compute_contiguous_strides_offsets(sizes)
    return torch._nested_view_from_buffer(flat, sizes, strides, offsets)
