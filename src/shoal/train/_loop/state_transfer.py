"""A loop's state, and handing it to other workers without running code."""

import copy
import io
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from shoal._base import fault_point
from shoal._step import Group
from shoal.errors import ConfigError

State = dict[str, Any]

_PLACEHOLDER = "shoal tensor"
_PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size)


def map_tensors(state: State, convert: Callable[[Tensor], Any]) -> State:
    """A copy of `state` with each tensor converted: once, if it is there twice, as tied weights are."""
    converted: dict[object, Any] = {}

    def once(tensor: Tensor) -> Any:
        key = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        if key not in converted:
            converted[key] = convert(tensor.detach())
        return converted[key]

    return cast(State, _visit(state, "state", once))


# Not nested in `map_tensors`: a recursive closure is a reference cycle, which would keep every copy alive.
def _visit(value: Any, where: str, convert: Callable[[Tensor], Any]) -> Any:
    if isinstance(value, Tensor):
        return convert(value)
    if isinstance(value, np.generic):  # a schedule written with NumPy leaves these as learning rates
        return value.item()
    if type(value) in _PLAIN:
        return value
    if isinstance(value, dict):
        result = copy.copy(value) if type(value) in (OrderedDict, Counter) else {}
        for name, item in value.items():
            result.pop(name, None)
            result[_visit(name, where, convert)] = _visit(item, f"{where}[{name!r}]", convert)
        return result
    if type(value) in (list, tuple, set):
        return type(value)(_visit(item, f"{where}[{index}]", convert) for index, item in enumerate(value))
    raise ConfigError(
        f"{where} is a {type(value).__name__}, which cannot be saved without pickling. "
        "Make state_dict() return tensors, numbers, strings, lists and dicts."
    )


def send(state: State, group: Group) -> None:
    """Broadcast this worker's state. Every other member calls `receive`."""
    tensors: list[Tensor] = []

    def set_aside(tensor: Tensor) -> tuple[str, int]:
        tensors.append(tensor if tensor.is_contiguous() else tensor.clone())  # a clone has no gaps
        return _PLACEHOLDER, len(tensors) - 1

    skeleton = map_tensors(state, set_aside)
    layouts = [(tuple(t.shape), t.stride(), t.dtype, t.device.type != "cpu") for t in tensors]
    header = io.BytesIO()
    torch.save((skeleton, layouts), header)
    size = torch.tensor([header.tell()])
    _broadcast(size, group, group.rank)
    _broadcast(torch.frombuffer(header.getbuffer(), dtype=torch.uint8), group, group.rank)
    for tensor in tensors:
        _broadcast(tensor, group, group.rank)
        fault_point("giving")


def receive(group: Group, donor: int, device: torch.device, *, keep: bool) -> State | None:
    """The donor's state, in new tensors: a broken transfer changes nothing. Without `keep`, only relay it."""
    size = _broadcast(torch.zeros(1, dtype=torch.int64), group, donor)
    header = _broadcast(torch.empty(int(size), dtype=torch.uint8), group, donor)
    skeleton, layouts = torch.load(io.BytesIO(header.numpy().tobytes()), weights_only=True)
    tensors = []
    for shape, stride, dtype, on_device in layouts:
        tensor = torch.empty_strided(shape, stride, dtype=dtype, device=device if on_device else "cpu")
        _broadcast(tensor, group, donor)
        fault_point("taking")
        if keep:
            tensors.append(tensor)
    return cast(State, _fill(skeleton, tensors)) if keep else None


def _broadcast(tensor: Tensor, group: Group, source: int) -> Tensor:
    if tensor.numel():
        group.broadcast(tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8), source)
        group.wait()
    return tensor


def _fill(value: Any, tensors: list[Tensor]) -> Any:
    if type(value) is tuple and value[:1] == (_PLACEHOLDER,):
        return tensors[value[1]]
    if isinstance(value, dict):
        for name, item in value.items():
            value[name] = _fill(item, tensors)
    elif type(value) in (list, tuple):
        return type(value)(_fill(item, tensors) for item in value)
    return value
