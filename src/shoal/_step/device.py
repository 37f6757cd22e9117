"""The few things that differ between a GPU and a CPU."""

import ctypes

import psutil
import torch

Device = torch.device | str | int | None
_SLACK = 32 << 20


class Platform:
    """This process's GPU if it has one, else its CPU. A method that takes a device serves either."""

    @property
    def device_type(self) -> str:
        """Either "cuda" or "cpu"."""
        return "cuda" if torch.cuda.is_available() else "cpu"

    def current_device(self) -> torch.device:
        """The current GPU, or else the CPU."""
        return self._resolve(None)

    def synchronize(self, device: Device = None) -> None:
        """Wait until the device has finished its work. On a CPU this does nothing."""
        if (device := self._resolve(device)).type == "cuda":
            torch.cuda.synchronize(device)

    def device_memory_used(self, device: Device = None) -> int:
        """Bytes: for a GPU the driver's figure, over all its processes; for the CPU, this process's resident size."""
        if (device := self._resolve(device)).type == "cuda":
            free, total = torch.cuda.mem_get_info(device)
            return total - free
        return int(psutil.Process().memory_info().rss)

    def empty_cache(self, device: Device = None) -> None:
        """Give memory that is free, but that the allocator keeps, back to the driver or the system."""
        if self._resolve(device).type == "cuda":
            # Each workspace would keep alive the whole segment that it lies in.
            torch._C._cuda_clearCublasWorkspaces()  # noqa: SLF001
            torch.cuda.empty_cache()
        elif (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)) is not None:
            trim(0)

    def _resolve(self, device: Device) -> torch.device:
        if device is not None and not isinstance(device, int):
            return torch.device(device)
        if self.device_type == "cpu":
            return torch.device("cpu")
        return torch.device("cuda", torch.cuda.current_device() if device is None else device)


current_platform = Platform()


class HeapWatch:
    """Call it between layers, to keep the resident size near the most that has been in use at once.

    glibc cannot put an aligned block where one of the same size was. So a buffer that is made and freed for each
    layer leaves a hole each time, and the holes come to as much as the whole model. It is for loading: in training,
    touching those pages again would cost a tenth of each step.
    """

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._peak = self._process.memory_info().rss

    def __call__(self, *_: object) -> None:
        if self._process.memory_info().rss > self._peak + _SLACK:
            current_platform.empty_cache("cpu")
            self._peak = max(self._peak, self._process.memory_info().rss)
