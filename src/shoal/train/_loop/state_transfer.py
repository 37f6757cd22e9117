"""Sending a replicated state to other workers, in a form that loads without running code."""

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

_BYTES_PER_S = 0.5e9
_PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size)


def map_tensors(state: State, convert: Callable[[Tensor], Any]) -> State:
    """A copy of `state` with each tensor converted: once, if it is there twice, as tied weights are."""
    converted: dict[object, Any] = {}

    def once(tensor: Tensor) -> Any:
        address = id(tensor) if tensor.is_meta else tensor.data_ptr()
        key = (tensor.device, address, tensor.dtype, tensor.shape, tensor.stride())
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


def start_sending(state: State, group: Group) -> None:
    """Broadcast this worker's state to the `IncomingState` of the others. It must not change until `group.wait()`.

    First goes a header, in which each tensor is replaced by one that has no data. Then go the tensors, in order.
    """
    tensors: list[Tensor] = []

    def set_aside(tensor: Tensor) -> Tensor:
        tensors.append(tensor if tensor.is_contiguous() else tensor.clone())  # a clone has no gaps
        return torch.empty_like(tensors[-1], device="meta")

    skeleton, header = map_tensors(state, set_aside), io.BytesIO()
    torch.save((skeleton, [tensor.device.type != "cpu" for tensor in tensors]), header)
    _broadcast(torch.tensor([header.tell()]), group, group.rank)
    _broadcast(torch.frombuffer(bytearray(header.getbuffer()), dtype=torch.uint8), group, group.rank)
    for tensor in tensors:
        _broadcast(tensor, group, group.rank)
        fault_point("giving")


class IncomingState:
    """The donor's state, in new tensors, so that a broken transfer changes nothing.

    Attributes:
        state: Its tensors have their values only once `group.wait()` has returned. The rest is there at once.
        late_s: A cautious guess of how long the tensors take.
    """

    def __init__(self, group: Group, donor: int, device: torch.device) -> None:
        size = _broadcast(torch.zeros(1, dtype=torch.int64), group, donor)
        group.wait()
        header = _broadcast(torch.empty(int(size), dtype=torch.uint8), group, donor)
        group.wait()
        skeleton, on_device = torch.load(io.BytesIO(header.numpy().tobytes()), weights_only=True)
        devices = (device if flag else "cpu" for flag in on_device)
        self.group, self.late_s = group, 0.0

        def receive(layout: Tensor) -> Tensor:
            tensor = _broadcast(torch.empty_like(layout, device=next(devices)), group, donor)
            self.late_s += tensor.nbytes / _BYTES_PER_S
            fault_point("taking")
            return tensor

        self.state = map_tensors(skeleton, receive)


def _broadcast(tensor: Tensor, group: Group, source: int) -> Tensor:
    if tensor.numel():
        group.broadcast(tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8), source)
    return tensor
