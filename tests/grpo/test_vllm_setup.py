"""What the vLLM sampler does around the server: flags, files of weights, and processes. None of it needs vLLM."""

import http.server
import os
import socket
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from safetensors.torch import load_file

from shoal._lm import Scope, export_model, load_model, named_parameters
from shoal.cluster import LocalCluster
from shoal.errors import ConfigError
from shoal.recipes import GRPOConfig, GRPOSetup
from shoal.rollouts import parse_server_url, parse_vllm_command
from shoal.rollouts._vllm import weight_files
from shoal.rollouts._vllm.client import Client, ErrorAnswer, Unreachable
from shoal.rollouts._vllm.private_folder import PrivateFolder
from tests.engine.models import save_tiny_model
from tests.grpo.conftest import policy_folder
from tests.grpo.vllm_support import wait_until_gone, with_a_vision_tower
from tests.support import events

URL = "http://127.0.0.1:8000"


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        (["--sampler", "builtin", "--sampler-url", URL], "not for --sampler builtin"),
        (["--sampler", "builtin", "--vllm-command", "vllm"], "not for --sampler builtin"),
        (["--sampler", "vllm", "--deterministic"], "Leave out --deterministic"),
        (["--sampler-url", URL, "--vllm-command", "vllm"], "Give only one"),
        (["--sampler-url", URL, "--sampler-url", f"{URL}/v1"], "is given twice"),
        (["--sampler-url", URL, "--samplers", 0], "must be from 1 to 1"),
        (["--sampler-url", URL, "--samplers", 2], "must be from 1 to 1"),
        (["--sampler-url", URL, "--sampler-folder", "/no/such/folder"], "is not a folder"),
        (["--sampler-folder", "."], "needs --sampler-url"),
        (["--sampler-url", "127.0.0.1:8000"], "is not a server's address"),
        (["--sampler-url", "http://127.0.0.1:port"], "is not a server's address"),
        (["--sampler-url", "http://me:hunter2@127.0.0.1:8000"], "VLLM_API_KEY"),
        (["--sampler-url", f"{URL}?key=hunter2"], "VLLM_API_KEY"),
        (["--vllm-command", "/no/such/vllm"], "There is no program /no/such/vllm"),
        (["--vllm-command", "vllm 'open"], "cannot be split"),
        (["--vllm-command", " "], "is empty"),
    ],
)
def test_bad_flags_are_refused_before_anything_is_written(grpo, tmp_path, words, reason):
    error = " ".join(grpo(*words, expect=2).err.split())
    assert reason in error and "hunter2" not in error and not (tmp_path / "run").exists()


def test_addresses_and_commands_as_people_type_them(tmp_path):
    assert {parse_server_url(URL + end) for end in ("", "/", "/v1", "/v1/")} == {URL}
    (spaced := tmp_path / "my vllm").touch(0o755)
    for text, program, arguments in [
        (None, ["vllm"], []),
        (str(spaced), [str(spaced)], []),
        ("vllm --max-num-seqs 8", ["vllm"], ["--max-num-seqs", "8"]),
        ("uv run --offline vllm serve -O '{\"a\": 1}'", ["uv", "run", "--offline", "vllm"], ["-O", '{"a": 1}']),
    ]:
        command = parse_vllm_command(text)
        assert (command.program, command.arguments) == (program, arguments)
        assert parse_vllm_command(str(command)) == command  # as a resume reads it from config.toml


def test_only_a_sampler_that_computes_takes_a_gpu():
    def resolved(**settings):
        config = GRPOConfig(model="m", data="d", out="o", reward=["exact"], device="cuda", **settings)
        return GRPOSetup(SimpleNamespace(context=512), None, LocalCluster(), 2, False).resolve(config)

    urls = [URL, "http://127.0.0.1:8001"]
    config = resolved(sampler_url=urls)
    assert (config.sampler, config.samplers, config.workers) == ("vllm", 2, None)
    with pytest.raises(ConfigError, match="need a GPU each, 3 in all"):
        resolved(sampler_url=urls, kl=0.1)
    assert resolved().sampler == "builtin"


def test_a_server_that_is_not_there_is_refused_with_the_command_that_starts_one(grpo, policy):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        error = grpo("--sampler-url", f"http://127.0.0.1:{closed.getsockname()[1]}", expect=2).err
    assert "does not answer" in error and f"VLLM_SERVER_DEV_MODE=1 vllm serve {policy} " in error


def test_no_proxy_is_used_no_redirect_is_followed_and_no_wait_is_endless(monkeypatch):
    asked, released = [], threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            if self.path == "/silent":
                released.wait(60)
                return
            self.send_response(307)
            self.send_header("Location", "/elsewhere")
            self.end_headers()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("http_proxy", url)  # A proxy would be asked for the whole URL.
        monkeypatch.setenv("no_proxy", "")
        with pytest.raises(ErrorAnswer, match="status 307"):
            Client("It", url).call("/health", lambda: None)
        with pytest.raises(Unreachable, match="has not answered /silent"):
            Client("It", url, silence=1).call("/silent", lambda: None)
        released.set()
        server.shutdown()
    assert asked == ["/health", "/silent"]


@pytest.mark.parametrize(
    ("ending", "starts", "reason"), [("exit 1", 2, "cannot start"), ("kill -KILL $$", 3, "lost 3 times in a row")]
)
def test_a_program_that_keeps_failing_ends_the_run_with_its_error(grpo, tmp_path, ending, starts, reason):
    program = tmp_path / "vllm"
    program.write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/starts\necho "ValueError: no room"; seq 100; {ending}\n')
    program.chmod(0o755)
    error = " ".join(grpo("--vllm-command", f"{program} --seed 3", expect=2).err.split())
    assert reason in error and "ValueError: no room" in error and "--sampler builtin" in error
    lines = (tmp_path / "starts").read_text().splitlines()
    assert len(lines) == starts and lines[0].startswith("serve ") and lines[0].endswith(" --seed 3")
    assert not events(tmp_path / "run", "worker_lost")


def test_a_mixture_of_experts_is_refused_on_a_cpu(grpo, tmp_path):
    error = grpo("--vllm-command", "true", "--model", policy_folder(tmp_path / "model", "mixtral"), expect=2).err
    assert "cannot take new weights for a mixture of experts" in " ".join(error.split())


OWNER = """
import os, pathlib, signal, sys, time
from shoal.rollouts._vllm.private_folder import PrivateFolder
from shoal.rollouts._vllm.process import ServerProcess

signal.signal(signal.SIGTERM, signal.SIG_IGN)
folder = PrivateFolder(pathlib.Path(sys.argv[1]))
(folder.path / "weights").touch()
server = ServerProcess(["sh", "-c", "sleep 600 & echo started >&2; sleep 600"], os.environ)
while not server.last_words():
    time.sleep(0.01)
print(folder.path, flush=True)
time.sleep(600)
"""


def test_a_killed_owner_leaves_no_process_and_no_file(tmp_path):
    with subprocess.Popen([sys.executable, "-c", OWNER, tmp_path], stdout=subprocess.PIPE, text=True) as owner:
        folder, family = Path(owner.stdout.readline().strip()), psutil.Process(owner.pid).children(recursive=True)
        # Another folder's maker removes those that nobody holds, and no others.
        (abandoned := tmp_path / "shoal-vllm-old").mkdir()
        (abandoned / f"lock-{os.uname().nodename}").touch()
        PrivateFolder(tmp_path).close()
        left = list(tmp_path.iterdir())
        owner.kill()
    assert left == [folder] and len(family) >= 3
    wait_until_gone(family, [folder])


@pytest.mark.parametrize(("rank", "tokens"), [(0, ()), (3, (5, 7))], ids=["whole", "merged"])
@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_neox", "mixtral", "gpt_oss", "gemma3"])
def test_the_files_for_vllm_hold_what_an_export_would(tmp_path, monkeypatch, family, rank, tokens):
    source, scope = tmp_path / "source", Scope(tokens=tokens)
    with_a_vision_tower(source) if family == "gemma3" else save_tiny_model(source, family)
    model = load_model(str(source), device="cpu", dtype="float32", lora_rank=rank, lora_alpha=5, scope=scope)
    config = SimpleNamespace(lora=rank, lora_alpha=5, seed=0, sampler_folder=tmp_path if family == "gpt2" else None)
    monkeypatch.setattr(weight_files, "_FILE_BYTES", 1)
    monkeypatch.setattr(weight_files, "_MEMORY", tmp_path / "no-shared-memory")
    files = weight_files.WeightFiles(
        SimpleNamespace(config=config, scope=scope, dtype="float32"), source, as_adapter=False
    )
    trained = {name: one for name, one in named_parameters(model).items() if one.requires_grad}
    for _ in range(2):
        for parameter in trained.values():
            parameter.detach().normal_()
        files.write({name: trained[name].reshape(1, -1)} for name in sorted(trained))
    written = {name: one for path in files.latest.iterdir() for name, one in load_file(path).items()}
    export_model(model, tmp_path / "export", [])
    torch.testing.assert_close(written, load_file(tmp_path / "export/model.safetensors"), rtol=0, atol=0)
    assert [path for path in files.latest.parent.iterdir() if path.is_dir()] == [files.latest]
    files.close()
    assert not files.latest.parent.exists()
