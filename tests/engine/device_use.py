"""Counts what a piece of code asks of its device."""

import contextlib
import warnings

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class DeviceUse(TorchDispatchMode):
    """On a GPU, `waits` is how often the host has waited for it, by torch's own account.

    `launches` counts the operations that compute or copy on the device. Nearly all are one kernel each.
    """

    def __init__(self, device="cuda"):
        super().__init__()
        self._device, self.launches, self.waits = device, 0, 0

    @contextlib.contextmanager
    def counting(self):
        with warnings.catch_warnings(record=True) as caught, contextlib.ExitStack() as undo, self:
            warnings.simplefilter("always")
            if self._device == "cuda":
                torch.cuda.set_sync_debug_mode("warn")
                undo.callback(torch.cuda.set_sync_debug_mode, "default")
            yield self
        self.waits += sum("called a synchronizing" in str(one.message) for one in caught)

    def __torch_dispatch__(self, function, types, args=(), options=None):
        if any(kind not in (torch.Tensor, torch.nn.Parameter) for kind in types):
            return NotImplemented
        result = function(*args, **options or {})
        tensors = (one for one in tree_leaves((args, result)) if isinstance(one, torch.Tensor))
        is_free = function.is_view or "empty" in function.name() or "_unsafe_view" in function.name()
        self.launches += not is_free and any(one.device.type == self._device for one in tensors)
        return result


class Reads(TorchFunctionMode):
    """On any device, lists the calls that would wait for a GPU, because they hand a tensor's values to Python."""

    NAMES = frozenset({"item", "tolist", "numpy", "cpu", "nonzero", "__bool__", "__float__", "__int__", "__index__"})

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, function, types, args=(), options=None):
        if (name := getattr(function, "__name__", "")) in self.NAMES:
            self.seen.append(name)
        return function(*args, **options or {})
