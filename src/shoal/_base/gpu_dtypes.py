"""Which dtypes a GPU computes natively."""

from typing import Any


def has_bfloat16(device: Any) -> bool:
    """Whether a CUDA device is from Ampere or later, and so also has flash attention.

    `torch.cuda.is_bf16_supported` says yes for a T4 or a V100, where bfloat16 is emulated and slower than float32.
    """
    import torch

    return torch.cuda.get_device_capability(device) >= (8, 0)
