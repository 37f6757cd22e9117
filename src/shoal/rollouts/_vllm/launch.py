"""The arguments and the variables with which Shoal starts a server of its own."""

import os
import re
from pathlib import Path

import torch

from shoal._lm import read_config
from shoal.rollouts._settings import RolloutSettings
from shoal.rollouts._vllm.needs import Needs
from shoal.train import get_device

# These describe the worker's process group, its Python or its allocator, and would mislead the server.
_NOT_PASSED_ON = re.compile(
    r"(LOCAL_|GROUP_|NODE_|ROLE_)?(RANK|WORLD_SIZE)|MASTER_\w+|TORCHELASTIC_\w+|TORCH_NCCL_\w+|RAY_\w+"
    r"|PYTHONPATH|PYTHONHOME|PYTORCH_(CUDA_)?ALLOC_CONF|VLLM_API_KEY"
)
_LOCAL_ONLY = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "=lo",
}
_CPU_DEFAULTS = {
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # Each server would otherwise bind its threads to the same cores.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # The engine then computes by itself, and no process spins waiting for it.
    "TORCHDYNAMO_DISABLE": "1",  # Compiling would need a C++ compiler.
}
_CPU_BLOCK = 32  # tokens. The rows of a group share only the whole blocks of their prompt, and the default is 128.
_CPU_CACHE_BYTES = (256 << 20, 4 << 30)
# Shares of a GPU: what is left free, without and with a frozen model that computes, and the most beside a trainer.
_SPARE, _SPARE_FOR_FROZEN_MODEL, _BESIDE_TRAINER = 0.1, 0.2, 0.3


def server_arguments(settings: RolloutSettings, needs: Needs, model_folder: Path) -> list[str]:
    config = settings.config
    arguments = [*needs.arguments, "--max-num-seqs", str(config.sampler_rows), "--generation-config", "vllm"]
    arguments += ["--skip-tokenizer-init", "--language-model-only", "--no-use-tqdm-on-load"]
    arguments += ["--disable-uvicorn-access-log", "--disable-log-stats"]
    if config.device == "cpu":
        cache = _cpu_cache_bytes(model_folder, needs, config.sampler_rows)
        return [*arguments, "--enforce-eager", "--block-size", str(_CPU_BLOCK), "--kv-cache-memory-bytes", str(cache)]
    if not config.samplers and config.offload:  # On a CPU, vLLM refuses this flag, and its routes work without it.
        arguments.append("--enable-sleep-mode")
    return [*arguments, "--gpu-memory-utilization", f"{_gpu_share(settings):.2f}"]


def server_environment(settings: RolloutSettings, needs: Needs, scratch: Path) -> dict[str, str]:
    variables = {name: value for name, value in os.environ.items() if not _NOT_PASSED_ON.fullmatch(name)}
    if "torch_memory_saver" in variables.get("LD_PRELOAD", ""):  # It is built for the CUDA of Shoal's own torch.
        libraries = re.split("[: ]", variables["LD_PRELOAD"])
        variables["LD_PRELOAD"] = ":".join(one for one in libraries if not re.search("memory_saver|libcudart", one))
    if settings.config.device == "cpu":
        variables = _CPU_DEFAULTS | variables | {"VLLM_TARGET_DEVICE": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    own = {"OMP_NUM_THREADS": str(torch.get_num_threads()), "TMPDIR": str(scratch), "VLLM_RPC_BASE_PATH": str(scratch)}
    return variables | own | {"PYTHONUNBUFFERED": "1"} | _LOCAL_ONLY | needs.variables


def _gpu_share(settings: RolloutSettings) -> float:
    """What is free now, less a margin. A teacher or a reference model is on the card already."""
    config = settings.config
    if config.samplers and not settings.reference:
        return 1 - _SPARE  # The server has the card to itself, and asking would give this process a part of it.
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(get_device())
    share = max(free / total - (_SPARE_FOR_FROZEN_MODEL if settings.reference else _SPARE), 0.01)
    return share if config.samplers or config.offload else min(share, _BESIDE_TRAINER)


def _cpu_cache_bytes(model_folder: Path, needs: Needs, rows: int) -> int:
    """Room for all the rows, within bounds, and in any case for one. By default vLLM takes nearly all the memory."""
    text = read_config(model_folder).get_text_config()
    heads = getattr(text, "num_attention_heads", 1)
    head_width = getattr(text, "head_dim", None) or text.hidden_size // heads
    width = head_width * (getattr(text, "num_key_value_heads", None) or heads)
    token = 2 * text.num_hidden_layers * width * getattr(torch, needs.dtype).itemsize
    row, (least, most) = token * ((needs.context or 0) + 8 * _CPU_BLOCK), _CPU_CACHE_BYTES
    return int(max(min(rows * row, most), row, least))
