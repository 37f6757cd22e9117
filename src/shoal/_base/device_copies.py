"""Copies between the host and a GPU that do not make the host wait.

While the host waits, it queues no kernels, so the GPU then idles until the host has caught up. `torch.tensor(...,
device=gpu)`, `float(tensor)`, `tolist` and `cpu` each wait for everything that has been queued.
"""

from collections.abc import Sequence

import torch
from torch import Tensor


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Queues the copy behind the device's other work. Only a copy from pinned memory is sure not to wait for that."""
    is_plain = type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested
    if device.type == "cuda" and tensor.is_cpu and is_plain and not (tensor.requires_grad or tensor.is_pinned()):
        tensor = torch.empty_like(tensor, pin_memory=True).copy_(tensor)  # `pin_memory` refuses an expanded tensor
    return tensor.to(device, non_blocking=device.type != "cpu")


class HostCopy:
    """Starts to copy tensors to the host, with one copy for each dtype."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._copies = [tensor.detach().clone() if tensor.is_cpu else tensor.detach() for tensor in tensors]
        by_kind: dict[tuple[torch.device, torch.dtype], list[int]] = {}
        for index, tensor in enumerate(tensors):
            if tensor.is_cuda and type(self._copies[index]) is Tensor:  # A subclass cannot be joined with others.
                by_kind.setdefault((tensor.device, tensor.dtype), []).append(index)
        for indices in by_kind.values():
            flat = torch.cat([self._copies[index].reshape(-1) for index in indices]).to("cpu", non_blocking=True)
            for index, part in zip(indices, flat.split([tensors[index].numel() for index in indices]), strict=True):
                self._copies[index] = part.view(tensors[index].shape)
        self._streams = [torch.cuda.current_stream(device) for device in {device for device, _ in by_kind}]
        self._events = [stream.record_event() for stream in self._streams]

    def collect(self) -> list[Tensor]:
        """The copies. This costs nothing if something else has waited for the device since they were started."""
        for event in self._events:
            event.synchronize()
        return self._copies

    def wait(self) -> list[Tensor]:
        """The copies, once the device has finished all that is queued."""
        for stream in self._streams:
            stream.synchronize()
        return self._copies


def read_numbers(values: Sequence[float | Tensor]) -> list[float]:
    """As `float` of each, but with one wait for the device in all."""
    copies = iter(HostCopy([value for value in values if isinstance(value, Tensor)]).wait())
    return [float(next(copies) if isinstance(value, Tensor) else value) for value in values]
