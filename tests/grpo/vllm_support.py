"""Finds a real vLLM for the tests, and starts servers as a user would."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import urllib.request
from pathlib import Path

import psutil
import pytest
import torch
from transformers import AutoConfig, Gemma3Config, Gemma3ForConditionalGeneration

from tests.cli.conftest import metrics
from tests.grpo.conftest import STOPS, policy_folder
from tests.support import is_alive, wait_for

VLLM = os.environ.get("SHOAL_TEST_VLLM") or shutil.which("vllm")
NEEDS_VLLM = [
    pytest.mark.skipif(not VLLM, reason="needs vLLM: set SHOAL_TEST_VLLM to its program"),
    pytest.mark.isolated,
]
SUITABLE = ["--enable-scale-out", "--logprobs-mode", "processed_logprobs", "--enable-lora", "--max-lora-rank", "8"]
LARGE_STEPS = ["--lr", 1e-2]
_HOSTILE = {"top_k": 1, "top_p": 0.1, "min_p": 0.5, "temperature": 0.1, "repetition_penalty": 5.0, "max_new_tokens": 2}
_ON_A_CPU = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "GLOO_SOCKET_IFNAME": "lo",
    "TORCHDYNAMO_DISABLE": "1",
    "OMP_NUM_THREADS": "1",
    "PYTHONPATH": "",
}
ROUTES = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}


def hostile_policy(folder, family="llama", **overrides):
    """Its generation defaults would spoil every sample. Its heads have a width that any build of vLLM takes."""
    policy_folder(folder, family, **{"head_dim": 64} | overrides)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": STOPS, "do_sample": True, **_HOSTILE}))
    return folder


def with_a_vision_tower(folder):
    text = AutoConfig.from_pretrained(hostile_policy(folder, "gemma3_text"))
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    tower |= {"image_size": 8, "patch_size": 4}
    config = Gemma3Config(text_config=text, vision_config=tower, mm_tokens_per_image=4, image_token_index=5)
    generation = (folder / "generation_config.json").read_text()
    torch.manual_seed(0)
    Gemma3ForConditionalGeneration(config).save_pretrained(folder)
    (folder / "generation_config.json").write_text(generation)


def assert_on_policy(run, steps):
    gaps = metrics(run, "logprob_gap_max")
    assert len(gaps) == steps and max(gaps) < 1e-3, gaps
    assert all(norm > 0 for norm in metrics(run, "grad_norm"))


class Server:
    """A server of the user's, on a port that stays the same when it is started again."""

    def __init__(self, model, arguments=SUITABLE, variables=ROUTES):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.url, self._environment = f"http://127.0.0.1:{port}", os.environ | _ON_A_CPU | variables
        self._command = [VLLM, "serve", str(model), "--host", "127.0.0.1", "--port", str(port), "--dtype", "float32"]
        self._command += ["--max-model-len", "256", "--enforce-eager", "--kv-cache-memory-bytes", "64M", *arguments]

    def __enter__(self):
        self._folder = tempfile.TemporaryDirectory()
        self.log = Path(self._folder.name, "log")
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()
        self._folder.cleanup()

    def start(self):
        with self.log.open("a") as log:
            options = {"stdout": log, "stderr": log, "start_new_session": True}
            self._process = subprocess.Popen(self._command, env=self._environment, **options)

    def wait(self):
        def is_up():
            assert self._process.poll() is None, self.log.read_text()[-5000:]
            with contextlib.suppress(OSError):
                return self.call("/health") == ""

        wait_for(is_up, "vLLM to start", 400)
        return self

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def call(self, route, body=None):
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + route, data, {"Content-Type": "application/json"})
        with urllib.request.urlopen(request, timeout=60) as answer:
            return answer.read().decode()


def own_servers(below=None):
    """For each server that Shoal has started below a process, its API process and its engine."""
    found = []
    for process in psutil.Process(below).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if "--uds" in process.cmdline():
                found += [(process, one) for one in process.children() if "EngineCor" in one.name()]
    return found


def private_folders():
    """Those that Shoal's samplers below this process hold, found by the locks that they have open."""
    found = set()
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            found |= {Path(file.path).parent for file in process.open_files() if "/shoal-vllm-" in file.path}
    return {folder for folder in found if folder.name.startswith("shoal-vllm-")}


def wait_until_gone(processes, folders=()):
    wait_for(lambda: not any(is_alive(one.pid) for one in processes), "the server's processes to end", 60)
    wait_for(lambda: not any(folder.exists() for folder in folders), "the private folders to be removed", 60)
