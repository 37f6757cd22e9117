"""The environment that torch-memory-saver's preloaded mode needs. It is found without importing torch."""

import contextlib
import functools
import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from shoal._base.extras import install_line
from shoal.errors import ConfigError

MEMORY_SAVER_MISSING = f"torch-memory-saver is not installed. {install_line('cuda')}"


def get_tms_env_vars() -> dict[str, str]:
    """What a process must start with for torch-memory-saver to hook CUDA's allocator. Empty if torch has no CUDA."""
    torch = _folder_of("torch")
    found = torch and re.search(r"^cuda\b.*= *['\"](\d+)\.", (torch / "version.py").read_text(), re.MULTILINE)
    if torch is None or not found:
        return {}
    if (saver := _folder_of("torch_memory_saver")) is None:
        raise ConfigError(MEMORY_SAVER_MISSING)
    if not (hooks := sorted(saver.parent.glob(f"torch_memory_saver_hook_mode_preload_cu{found[1]}.*.so"))):
        raise ConfigError(f"torch-memory-saver has no build for CUDA {found[1]}, which this torch uses. Upgrade it.")
    # The hook links to the CUDA runtime, which pip installs where the loader does not look.
    runtimes = sorted(torch.parent.glob(f"nvidia/*/lib/libcudart.so.{found[1]}"))
    ours = [str(path) for path in (hooks[0], *runtimes[:1])]
    others = [path for path in re.split("[: ]", os.environ.get("LD_PRELOAD", "")) if path and path not in ours]
    return {"LD_PRELOAD": ":".join([*ours, *others])}


def worker_variables() -> dict[str, str]:
    """As `get_tms_env_vars`, but empty where the hook cannot load. With no NVIDIA driver, no process could start."""
    with contextlib.suppress(ConfigError, OSError):
        preloaded = "torch_memory_saver" in os.environ.get("LD_PRELOAD", "")
        if not preloaded and (variables := get_tms_env_vars()) and _loads(variables["LD_PRELOAD"]):
            return variables
    return {}


@functools.cache
def _loads(libraries: str) -> bool:
    environment = {**os.environ, "LD_PRELOAD": libraries}
    trial = subprocess.run([sys.executable, "-I", "-S", "-c", ""], env=environment, capture_output=True)
    return not trial.returncode and not trial.stderr


def _folder_of(package: str) -> Path | None:
    spec = find_spec(package)
    return Path(spec.origin).parent if spec is not None and spec.origin is not None else None
