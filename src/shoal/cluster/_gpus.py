"""Finds this machine's GPUs, and tells which GPU models have no bfloat16."""

import ctypes.util
import functools
import json
import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from shoal._base import has_bfloat16
from shoal.errors import ClusterError

# Ray reports a GPU's model but not its compute capability. These are its names for NVIDIA's models before Ampere.
# "RTX-4000", "RTX-5000" and "RTX-6000" are left out, since Ray gives them to both a Turing card and an Ada card.
_BEFORE_AMPERE = re.compile(
    r"(Tesla-|Quadro-)?([KMP]\d+\w*|G[PV]100|V100\w*|T(4G?|10|[456]\d0|\d000)|RTX-8000|TITAN|GeForce-(GT|MX|RTX-20)\w*)"
    r"(-.*)?",
    re.IGNORECASE,
)


def visible_gpus() -> list[str]:
    """Return the GPUs that torch can use here, named as in `CUDA_VISIBLE_DEVICES`."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    count = ask_torch(_count, visible) or 0
    return [str(index) for index in range(count)] if visible is None else visible.split(",")[:count]


def visible_cards_without_bfloat16() -> dict[str, str]:
    """Return the model, such as "Tesla T4", of each visible GPU that has no bfloat16."""
    cards = ask_torch(_describe, os.environ.get("CUDA_VISIBLE_DEVICES")) or []
    return {gpu: name for gpu, (name, native) in zip(visible_gpus(), cards, strict=False) if not native}


def smallest_gpu_memory() -> int | None:
    """Return the bytes of the smallest visible GPU, if there is any."""
    return min(ask_torch(_memories, os.environ.get("CUDA_VISIBLE_DEVICES")) or [], default=None)


def labelled_cards_without_bfloat16(resources: Iterable[Mapping[str, float]]) -> list[str]:
    """Return the models that have no bfloat16, among those that nodes declare as in "accelerator_type:T4"."""
    names = {key.partition("accelerator_type:")[2] for node in resources for key, amount in node.items() if amount}
    return sorted(filter(_BEFORE_AMPERE.fullmatch, names))


def _count() -> int:
    import torch

    return torch.cuda.device_count()


def _describe() -> list[tuple[str, bool]]:
    import torch

    return [(torch.cuda.get_device_name(index), has_bfloat16(index)) for index in range(_count())]


def _memories() -> list[int]:
    import torch

    return [torch.cuda.get_device_properties(index).total_memory for index in range(_count())]


@functools.cache
def ask_torch(question: Callable[[], Any], visible: str | None) -> Any:
    """Call one of the functions above, once for each value of `visible`. Return None if there can be no GPU."""
    if "torch" in sys.modules:
        return question()
    if visible == "" or not ctypes.util.find_library("cuda"):
        return None
    # Ask in a child process, so that a program with no other use for torch does not have to load it.
    code = (
        f"import json, sys; sys.path[:] = sys.argv[1:]; from {__name__} import {question.__name__} as question; "
        "print(); print(json.dumps(question()))"
    )
    probe = subprocess.run([sys.executable, "-c", code, *map(str, sys.path)], capture_output=True, text=True)
    if probe.returncode:
        raise ClusterError(f"torch failed while looking at this machine's GPUs:\n{probe.stderr}")
    return json.loads(probe.stdout.splitlines()[-1])
