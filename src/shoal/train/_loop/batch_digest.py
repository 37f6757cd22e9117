"""Telling whether a `BatchSource` has given the same batch a second time."""

import pickle
import types
from collections.abc import Sequence
from typing import Any

import torch
import xxhash


class _Pickler(pickle.Pickler):
    """torch pickles a tensor with its address, and with all the memory that it is a view of."""

    def reducer_override(self, value: object) -> Any:
        if type(value) is not torch.Tensor:
            return NotImplemented
        data = value.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().tobytes()
        return tuple, ([str(value.dtype), list(value.shape), data],)


def digest(batch: Sequence[Any]) -> int | None:
    """Batches with the same digest have the same samples. None if that cannot be told."""
    hashed = xxhash.xxh3_128()
    pickler = _Pickler(types.SimpleNamespace(write=hashed.update))
    try:
        pickler.dump([batch[index] for index in range(len(batch))])
    except Exception:  # Pickling runs the samples' own code, which may raise anything.
        return None
    return hashed.intdigest()
