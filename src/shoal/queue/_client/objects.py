"""Converts one Python object to bytes, and back, without pickling. Such an object is a row of a list, or a tag."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from shoal._base import MAX_DEPTH, decode_value, encode_value
from shoal.errors import DataError
from shoal.queue import _protocol as p
from shoal.queue._checks import MAX_NAME, checked_name

# msgpack has no type that starts with this byte. It marks an object in which each tuple begins with a type's name.
_MARK = b"\xc1"
_SCALARS = (type(None), bool, int, float, str, bytes)
_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_MAX_TAG_BYTES = 1 << 16


class NeedsPickling(DataError):
    """An object's class is none of those that can be encoded."""


def encode_object(value: Any) -> bytes:
    try:
        return encode_value(value)
    except DataError:
        return _MARK + encode_value(_spelled_out(value, 0))


def decode_object(data: bytes | memoryview) -> Any:
    return _rebuilt(decode_value(data[1:])) if data[:1] == _MARK else decode_value(data)


def encode_tags(tags: Any) -> p.Tags:
    if not isinstance(tags, Mapping):
        raise DataError(f"tags takes a dict for all the rows, or a dict for each row, not {tags!r:.80}.")
    return {checked_name("A tag's name", name): _encode_tag(name, value) for name, value in tags.items()}


def decode_tags(tags: p.Tags | None) -> dict[str, Any]:
    if not tags or tuple not in map(type, tags.values()):
        return tags or {}
    return {name: decode_object(value[0]) if isinstance(value, tuple) else value for name, value in tags.items()}


def _encode_tag(name: str, value: Any) -> Any:
    """Numbers and short strings stay as they are, so that the controller can compare them."""
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    if value is None or type(value) in (bool, float) or (type(value) is int and abs(value) < 2**63):
        return value
    if type(value) is str and len(value) <= MAX_NAME:
        return checked_name(f"The tag {name!r}", value)
    try:
        data = encode_object(value)
    except DataError as error:
        raise type(error)(f"Cannot put the tag {name!r}: {error}") from None
    if len(data) > _MAX_TAG_BYTES:
        raise DataError(f"The tag {name!r} takes {len(data):,} bytes, over the limit of 64 KiB. Put that in a field.")
    return (data,)


def _spelled_out(value: Any, depth: int) -> Any:
    kind = type(value)
    if kind in _SCALARS:
        return value
    if depth == MAX_DEPTH:
        raise DataError(f"an object is nested over the limit of {MAX_DEPTH} deep, or holds itself.")
    if kind is list or kind in _COLLECTIONS.values():
        items = [_spelled_out(item, depth + 1) for item in value]
        return items if kind is list else (kind.__name__, *items)
    if isinstance(value, dict):
        if odd := [key for key in value if type(key) not in (str, int)]:
            raise DataError(f"a dict has the key {odd[0]!r:.80}, which is neither a string nor a whole number.")
        return {key: _spelled_out(item, depth + 1) for key, item in value.items()}
    if kind is np.ndarray and value.dtype.kind == "O":
        return "objects", list(value.shape), *(_spelled_out(item, depth + 1) for item in value.flat)
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufcSUMm" and value.itemsize:
        return "array" if kind is np.ndarray else "scalar", list(value.shape), value.dtype.str, value.tobytes()
    if (torch := sys.modules.get("torch")) is not None and isinstance(value, torch.Tensor):
        if value.is_nested or value.layout != torch.strided or value.is_quantized or value.is_meta:
            raise DataError("an object holds a nested, sparse, quantized or meta tensor. Make it dense.")
        data = tensor_bytes(value).tobytes()
        return "tensor", list(value.shape), str(value.dtype).removeprefix("torch."), data
    raise NeedsPickling(
        f"the queue does not support {kind.__name__} objects, which could only be sent by pickling. Use tensors, NumPy "
        "arrays, None, numbers, strings and bytes, or lists, tuples, sets and dicts of those."
    )


def tensor_bytes(tensor: Any) -> "np.ndarray[Any, np.dtype[np.uint8]]":
    """A contiguous CPU tensor's bytes are not copied."""
    torch = sys.modules["torch"]
    if tensor.is_cuda:
        torch.cuda.synchronize(tensor.device)  # an async put runs in a thread, and so on another stream
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().cpu()
    if not flat.numel():
        return np.empty(0, np.uint8)
    return np.asarray(flat.as_strided([flat.numel()], [1]).view(torch.uint8).numpy())


def _rebuilt(value: Any) -> Any:
    match value:
        case list():
            return [*map(_rebuilt, value)]
        case dict():
            return {key: _rebuilt(item) for key, item in value.items()}
        case ("objects", shape, *items):
            return np.fromiter(map(_rebuilt, items), object, len(items)).reshape(shape)
        case ("array", shape, dtype, data):
            return np.frombuffer(bytearray(data), dtype).reshape(shape)
        case ("scalar", _, dtype, data):
            return np.frombuffer(data, dtype)[0]
        case ("tensor", shape, name, data):
            import torch

            if not data:
                return torch.empty(shape, dtype=getattr(torch, name), device="cpu")
            return torch.frombuffer(bytearray(data), dtype=getattr(torch, name)).view(shape)
        case (name, *items) if name in _COLLECTIONS:
            return _COLLECTIONS[name](map(_rebuilt, items))
        case tuple():
            raise ValueError("it holds an object of an unknown type")
    return value
