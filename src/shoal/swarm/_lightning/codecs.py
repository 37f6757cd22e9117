"""Trying a codec before the swarm uses it. If one fails in a round, hivemind goes on with wrong values."""

from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

import torch
from hivemind.compression import CompressionBase, CompressionInfo, deserialize_torch_tensor, quantization
from hivemind.compression.adaptive import AdaptiveCompressionBase

from shoal.errors import ConfigError

_VALUES = 1024
_MAX_ERROR = 0.2  # as a share of the norm. A working 8-bit codec loses under a quarter of that.


def check_codec(name: str, codec: object) -> None:
    """Before the model is known: try it, or each of those that it chooses among, on 32-bit numbers."""
    if not isinstance(codec, CompressionBase):
        raise ConfigError(f"{name} must be one of hivemind's codecs, such as Float16Compression(), not {codec!r}.")
    for one in _choices(codec):
        try_codec(name, one, [CompressionInfo.from_tensor(torch.empty(_VALUES, dtype=torch.float32))])


def try_codec(name: str, codec: CompressionBase, tensors: Iterable[CompressionInfo], *, flat: bool = False) -> None:
    """Send a small sample for each of these tensors, and read it as another peer would."""
    # Threads left in hivemind's own pool would be missing from the averagers, which fork from this process.
    with ThreadPoolExecutor(1) as pool, mock.patch.object(quantization, "EXECUTOR", pool):
        for info in tensors:
            sent = torch.linspace(-1, 2, _VALUES, dtype=torch.float32).to(info.descriptor.dtype)
            sent = sent if flat or info.descriptor.size else sent[-1]
            try:
                received = deserialize_torch_tensor(codec.compress(sent.clone(), info)).reshape(sent.shape)
                if (received.float() - sent.float()).norm() <= _MAX_ERROR * sent.float().norm():
                    continue
                problem = "other values come back"
            except Exception as error:
                problem = f"{type(error).__name__}: {error}"
            kind = f"{sent.dtype} {'values' if sent.dim() else 'scalars'}"
            instead = "use Float16Compression()" if sent.dtype == torch.float32 else "train in float32"
            raise ConfigError(
                f"{name}: {type(codec).__name__} cannot carry {kind} here ({problem}). Leave it out, or {instead}."
            )


def _choices(part: Any) -> Iterator[CompressionBase]:
    if isinstance(part, AdaptiveCompressionBase):
        yield from _choices(vars(part))
    elif isinstance(part, CompressionBase):
        yield part
    elif isinstance(part, Mapping | list | tuple):
        for inner in part.values() if isinstance(part, Mapping) else part:
            yield from _choices(inner)
