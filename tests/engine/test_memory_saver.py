"""torch-memory-saver's environment. The wheel is the real one, beside a torch that says it was built for CUDA."""

import ctypes.util
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest

from shoal._base import memory_saver
from shoal.cluster._environment import worker_environment
from shoal.engine import get_tms_env_vars
from shoal.errors import ConfigError


@pytest.fixture
def folders(tmp_path, monkeypatch):
    """Where packages are found, by name."""
    (torch := tmp_path / "torch").mkdir()
    (torch / "version.py").write_text("__version__ = '2.13.0+cu130'\ncuda: Optional[str] = '13.0'\n")
    found = {"torch": torch, "torch_memory_saver": Path(find_spec("torch_memory_saver").origin).parent}

    def spec_of(name):
        return SimpleNamespace(origin=found[name] / "__init__.py") if name in found else None

    monkeypatch.setattr(memory_saver, "find_spec", spec_of)
    monkeypatch.delenv("LD_PRELOAD", raising=False)
    return found


def test_the_hook_for_torchs_cuda_comes_first_and_only_once(folders, tmp_path, monkeypatch):
    (runtime := tmp_path / "nvidia/cu13/lib/libcudart.so.13").parent.mkdir(parents=True)
    runtime.touch()
    monkeypatch.setenv("LD_PRELOAD", "libmine.so")
    hook, *rest = (value := get_tms_env_vars()["LD_PRELOAD"]).split(":")
    assert Path(hook).is_file() and "preload_cu13" in hook and rest == [str(runtime), "libmine.so"]
    monkeypatch.setenv("LD_PRELOAD", value)
    assert get_tms_env_vars() == {"LD_PRELOAD": value}


def test_a_missing_extra_is_named_and_a_cpu_needs_none(folders):
    del folders["torch_memory_saver"]
    with pytest.raises(ConfigError, match=r"shoal\[cuda\]"):
        get_tms_env_vars()
    assert "LD_PRELOAD" not in worker_environment()
    (folders["torch"] / "version.py").write_text("cuda: Optional[str] = None\nhip: Optional[str] = '6.4'\n")
    assert get_tms_env_vars() == {}


@pytest.mark.skipif(bool(ctypes.util.find_library("cuda")), reason="needs a machine with no NVIDIA driver")
def test_workers_do_not_get_a_hook_that_cannot_load(folders):
    assert get_tms_env_vars() and "LD_PRELOAD" not in worker_environment()


@pytest.mark.skipif(shutil.which("cc") is None, reason="needs a C compiler")
def test_workers_get_a_hook_that_loads(folders, tmp_path):
    hook, folders["torch_memory_saver"] = (
        tmp_path / "torch_memory_saver_hook_mode_preload_cu13.abi3.so",
        tmp_path / "it",
    )
    subprocess.run(["cc", "-shared", "-x", "c", "/dev/null", "-o", hook], check=True)
    assert worker_environment()["LD_PRELOAD"] == str(hook)
