"""`shoal bench offload`. A GB is 10^9 bytes."""

import functools
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from shoal._base import available_memory, cache_folder, counted
from shoal._lm import no_progress_bars, read_model
from shoal._step import current_platform
from shoal.cli._output_file import check_output, write_output
from shoal.engine import Engine, FSDPEngine, MegatronEngine, TrainEngineConfig
from shoal.errors import ConfigError

Rates = tuple[float, float]
"""GB/s down, and up."""

_WARM_UP_CYCLES = 3
# Qwen3-0.6B's shape. A CPU gets fewer layers and a smaller vocabulary, for a tenth of the state.
_SHAPE = {
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": True,
}
_SIZES = {"cuda": {"num_hidden_layers": 28, "vocab_size": 151936}, "cpu": {"num_hidden_layers": 3, "vocab_size": 16384}}


def run(
    engine: str, model: str | None, memory_saver: bool, cycles: int, offload_dir: Path | None, output: Path | None
) -> None:
    if cycles < 1:
        raise ConfigError(f"--cycles must be 1 or more, not {cycles}.")
    if memory_saver and current_platform.device_type != "cuda":
        raise ConfigError("--memory-saver needs a GPU, and torch sees none here.")
    if output is not None:
        check_output(output)
    folder = offload_dir or cache_folder() / "offload"
    with tempfile.TemporaryDirectory(prefix="shoal-bench-") as scratch:
        path = model or save_random_model(Path(scratch), current_platform.device_type)
        config = TrainEngineConfig(path, memory_saver=memory_saver, offload_dir=folder)
        record = _measure((FSDPEngine if engine == "fsdp" else MegatronEngine)(config), cycles, folder)
    mode = "to disk" if record["device"] == "cpu" else "by torch-memory-saver" if memory_saver else "to pinned memory"
    print(f"{engine} on {record['device']}: {record['state_gb']:.2f} GB of state, offloaded {mode}.")
    print("Memory in use (GB): " + ", ".join(f"{size:.2f} {when}" for when, size in record["memory_gb"].items()))
    print(f"GB/s, the median of {counted(cycles, 'cycle')} after {_WARM_UP_CYCLES} to warm up:")
    print(f"{'':<24}{'down':>8}{'up':>8}")
    for side, (down, up) in record["gb_per_s"].items():
        print(f"{side:<24}{down:>8.2f}{up:>8.2f}")
    if output is not None:
        write_output(output, json.dumps({"engine": engine, "memory_saver": memory_saver, **record}, indent=2) + "\n")


def save_random_model(folder: Path, device_type: str) -> Path:
    from transformers import AutoModelForCausalLM, Qwen3Config

    with no_progress_bars():
        config = Qwen3Config(**_SHAPE, **_SIZES[device_type])
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return folder


def _measure(engine: Engine, cycles: int, folder: Path) -> dict[str, Any]:
    device = engine.device
    try:
        engine.initialize()
        engine.train_batch({"input_ids": [torch.arange(16)]})
        current_platform.empty_cache(device)
        before, size = current_platform.device_memory_used(device), engine.offload().bytes
        offloaded = current_platform.device_memory_used(device)
        engine.onload()
        memory = {"before": before, "offloaded": offloaded, "restored": current_platform.device_memory_used(device)}
        rates = {"engine": _rates(engine.offload, engine.onload, size, cycles)}
        source = engine.state.pretrained.folder
    finally:
        engine.destroy()
    if (available := available_memory()) < size:
        raise ConfigError(f"The plain copy needs {size / 1e9:.1f} GB, and {available / 1e9:.1f} GB are available.")
    if device.type == "cpu":
        rates["plain file"] = _file_rates(size, cycles, folder)
    else:
        rates["pinned copy"] = _pinned_rates(size, cycles, device)
        whole = read_model(str(source), torch.float32).to(device)
        weights = sum(parameter.nbytes for parameter in whole.parameters())
        rates['model.to("cpu")'] = _rates(lambda: whole.to("cpu"), lambda: whole.to(device), weights, cycles)
    return {
        "device": "cpu" if device.type == "cpu" else torch.cuda.get_device_name(device),
        "state_gb": size / 1e9,
        "memory_gb": {when: used / 1e9 for when, used in memory.items()},
        "gb_per_s": rates,
    }


def _rates(down: Callable[[], object], up: Callable[[], object], size: int, cycles: int) -> Rates:
    seconds: tuple[list[float], list[float]] = [], []
    for _ in range(_WARM_UP_CYCLES + cycles):
        for move, times in zip((down, up), seconds, strict=True):
            started = time.perf_counter()
            move()
            current_platform.synchronize()
            times.append(time.perf_counter() - started)
    going, coming = (size / 1e9 / statistics.median(times[_WARM_UP_CYCLES:]) for times in seconds)
    return going, coming


def _pinned_rates(size: int, cycles: int, device: torch.device) -> Rates:
    on_device = torch.ones(size, dtype=torch.uint8, device=device)
    pinned = torch.empty(size, dtype=torch.uint8, pin_memory=True)
    down = functools.partial(pinned.copy_, on_device, non_blocking=True)
    up = functools.partial(on_device.copy_, pinned, non_blocking=True)
    return _rates(down, up, size, cycles)


def _file_rates(size: int, cycles: int, folder: Path) -> Rates:
    """One buffer, written to a new file and freed, then read into new memory."""
    held: list[Any] = [torch.ones(size, dtype=torch.uint8).numpy()]

    def down() -> None:
        file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        file.write(held.pop())
        file.seek(0)
        held.append(file)

    def up() -> None:
        with held.pop() as file:
            held.append(torch.empty(size, dtype=torch.uint8).numpy())
            file.readinto(held[0])

    return _rates(down, up, size, cycles)
