"""Chooses the dtype that a run computes in. It is the same on all workers, so the oldest card decides."""

import logging
from pathlib import Path

from shoal.cluster import Cluster

_ALIASES = {"fp32": "float32", "bf16": "bfloat16"}
_log = logging.getLogger("shoal")


def choose_dtype(given: str, on_gpus: bool, cluster: Cluster) -> str:
    """Turns a value of `--dtype` into "float32" or "bfloat16"."""
    dtype = _ALIASES.get(given, given)
    if not on_gpus or dtype == "float32":
        return "float32" if dtype == "auto" else dtype
    if not (cards := ", ".join(cluster.runtime.cards_without_bfloat16())):
        return "bfloat16"
    if dtype == "auto":
        _log.info("Computing in float32, since these GPUs have no bfloat16: %s.", cards)
        return "float32"
    _log.warning(
        "These GPUs have no bfloat16: %s. They emulate it, which saves memory but is slower than float32. "
        "Unless memory is short, leave out --dtype bfloat16.",
        cards,
    )
    return dtype


def cpu_has_bfloat16() -> bool:
    try:
        return "bf16" in Path("/proc/cpuinfo").read_text()  # avx512_bf16 or amx_bf16; on Arm, bf16
    except OSError:
        return False
