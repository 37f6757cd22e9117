"""Encodes JSON-like values as msgpack, and refuses any value that would be decoded as another type."""

from typing import Any

import msgspec
from msgspec.msgpack import Ext

from shoal._base.stored_json import MAX_DEPTH
from shoal.errors import DataError

_TUPLE, _LONG, _SURROGATES = 1, 2, 3
_SCALARS = (type(None), bool, float, bytes)


def encode_value(value: Any) -> bytes:
    return msgspec.msgpack.encode(_plain(value, 0))


def decode_value(data: bytes | memoryview) -> Any:
    return _decoder.decode(data)


def _plain(value: Any, depth: int) -> Any:
    kind = type(value)
    if kind in _SCALARS:
        return value
    if kind is str:
        try:
            value.encode()
        except UnicodeEncodeError:
            return Ext(_SURROGATES, value.encode(errors="surrogatepass"))
        return value
    if kind is int:
        return value if -(2**63) <= value < 2**64 else Ext(_LONG, hex(value).encode())
    if depth == MAX_DEPTH:
        raise DataError(f"an object is nested over the limit of {MAX_DEPTH} deep, or holds itself.")
    if kind in (list, tuple):
        items = [_plain(item, depth + 1) for item in value]
        return items if kind is list else Ext(_TUPLE, msgspec.msgpack.encode(items))
    if isinstance(value, dict) and all(type(key) in (str, int) for key in value):
        if any(_plain(key, depth) is not key for key in value):
            raise DataError("a dict has a key that is not valid Unicode, or is a number of over 64 bits.")
        return {key: _plain(item, depth + 1) for key, item in value.items()}
    raise DataError(
        f"it holds a {kind.__name__}, which could only be sent by pickling. Use tensors, nested tensors for rows "
        "of differing lengths, or None, numbers, strings, bytes, lists, tuples and dicts with string keys."
    )


def _extension(code: int, data: memoryview) -> Any:
    if code == _TUPLE:
        return tuple(decode_value(data))
    return int(bytes(data), 16) if code == _LONG else bytes(data).decode(errors="surrogatepass")


_decoder = msgspec.msgpack.Decoder(ext_hook=_extension)
