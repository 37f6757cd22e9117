"""The servers that Shoal starts, with a real vLLM."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from safetensors.torch import load_file, save_file

from shoal._lm import Scope
from shoal.recipes._run import launching
from tests.cli.conftest import metrics, write_sums
from tests.cluster.worlds import RayWorld, ray_head
from tests.grpo.conftest import VARIETY, joined, samples
from tests.grpo.test_faults import STEPS, Gates, assert_each_prompt_once, beside, pids
from tests.grpo.vllm_support import (
    LARGE_STEPS,
    NEEDS_VLLM,
    VLLM,
    assert_on_policy,
    hostile_policy,
    own_servers,
    private_folders,
    wait_until_gone,
    with_a_vision_tower,
)
from tests.support import ROOT, events, send, status, wait_for

pytestmark = NEEDS_VLLM
OWN = ["--vllm-command", VLLM, *LARGE_STEPS]
TWO_TURNS = """
import pathlib, time

class Game:
    def reset(self, step, gates, **_):
        self.gate, self.turns = pathlib.Path(gates, str(step)), 0

    def step(self, text):
        while self.gate.exists():
            self.gate.with_suffix(".held").touch()
            time.sleep(0.01)
        self.turns += 1
        return "and then?", len(set(text)), self.turns == 2
"""


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    return hostile_policy(tmp_path_factory.mktemp("policy"))


@pytest.fixture
def gates(tmp_path):
    return Gates(tmp_path)


def logs(run):
    return "".join(path.read_text() for path in Path(run, "logs").glob("*.log"))


def assert_private(api, folders):
    family = {api.pid, *(one.pid for one in api.children(recursive=True))}
    lines = subprocess.check_output(["ss", "-Hltunp"], text=True).splitlines()
    addresses = [line.split()[4] for line in lines if any(f"pid={pid}," in line for pid in family)]
    assert addresses and all(address.startswith("127.0.0.1:") for address in addresses), addresses
    assert not [line for line in lines if f"pid={api.pid}," in line]  # The routes are only on the Unix socket.
    assert len(folders) == 2 and {folder.stat().st_mode & 0o777 for folder in folders} == {0o700}
    assert Path(api.cmdline()[api.cmdline().index("--uds") + 1]).parent in folders
    assert not {"RANK", "WORLD_SIZE", "PYTHONPATH"} & set(api.environ())


def test_a_private_server_sleeps_in_turn_and_is_replaced_if_it_dies_between_two_turns(grpo, gates, tmp_path):
    run, seen, folders = tmp_path / "run", [], set()
    (tmp_path / "code/game.py").write_text(TWO_TURNS)

    def kill_the_engine():
        with gates.at(3):
            ((api, engine),) = own_servers()
            seen.extend([api, *api.children(recursive=True)])
            folders.update(private_folders())
            assert_private(api, folders)
            engine.kill()
        with gates.at(5):
            wait_until_gone(seen)
            seen.extend(*own_servers())

    gates.shut(3, 5)
    with beside(kill_the_engine):
        grpo(*gates.flags, *OWN, "--env", tmp_path / "code/game.py:Game", "--env-timeout", 600, "--offload")
    assert_on_policy(run, STEPS)
    assert_each_prompt_once(run)
    assert [{row["version"] for row in step} for step in samples(run)] == [{step} for step in range(STEPS)]
    assert min(metrics(run, "turns")) > 1 and min(metrics(run, "length")) > 4
    assert len(events(run, "sampler_lost")) == 1 and not events(run, "worker_lost")
    assert logs(run).count("to fall asleep") == STEPS and logs(run).count("to wake up") == STEPS - 1
    wait_until_gone(seen, folders)


@pytest.mark.slow
def test_adapters_with_a_frozen_server_a_killed_trainer_and_a_killed_driver(grpo, flags, gates, tmp_path):
    run = tmp_path / "run"
    common = [*gates.flags, "--lora", 3, "--lora-alpha", 7.5, "--checkpoint-every", 2, *LARGE_STEPS]
    words = joined(flags, *common, *OWN, "--samplers", 1, "--max-staleness", 0)
    gates.shut(1, 4, 7)
    with subprocess.Popen([sys.executable, "-m", "shoal", *map(str, words)]) as driver:
        try:
            with gates.at(1):
                ((api, engine),) = own_servers()
                assert "--enable-lora" in api.cmdline()
                engine.suspend()
            with gates.at(4):
                wait_until_gone([api, engine])
                send(signal.SIGKILL, pids(run, "worker"))
                wait_for(lambda: events(run, "worker_lost"), "the loss")
            with gates.at(7):
                family, folders = psutil.Process(driver.pid).children(recursive=True), private_folders()
                assert len(own_servers()) == 1 and len(folders) == 2
                driver.kill()
                wait_until_gone(family, folders)
        finally:
            driver.kill()
    assert "is frozen" in json.dumps(events(run, "sampler_lost")) and not events(run, "stage_lost")
    grpo(*common)  # The built-in sampler finishes the run.
    assert_on_policy(run, STEPS)
    assert_each_prompt_once(run)


@pytest.mark.slow
def test_sharded_workers_go_on_when_a_server_and_then_a_worker_is_killed(grpo, gates, tmp_path):
    run = tmp_path / "run"

    def kill():
        with gates.at(2):
            (api, engine), _ = own_servers()
            api.kill()
        with gates.at(6):
            wait_until_gone([engine])
            assert not events(run, "worker_lost") and not events(run, "group_failed")
            (server,) = own_servers(victim := pids(run, "worker")[0])
            send(signal.SIGKILL, [victim])
            wait_until_gone(server)

    gates.shut(2, 6)
    with beside(kill):
        grpo(*gates.flags, *OWN, "--engine", "fsdp", "--workers", 2, "--checkpoint-every", 2)
    assert_on_policy(run, STEPS)
    assert_each_prompt_once(run)
    assert len(events(run, "worker_lost")) == 1 and not own_servers()


@pytest.mark.slow
def test_on_ray_a_lost_node_takes_its_server_with_it(grpo, gates, tmp_path):
    run = tmp_path / "run"
    with ray_head() as head, contextlib.closing(RayWorld(head)) as world:
        world.add(cpus=2), world.add(cpus=2)

        def lose_the_samplers_node():
            with gates.at(3):
                (sampler,) = (one for one in status(run)["stages"] if one["role"] == "sampler")
                (server,) = own_servers(sampler["pid"])
                world.remove(sampler["node"])
                wait_until_gone(server)

        gates.shut(3)
        with beside(lose_the_samplers_node):
            layout = ["--cluster", "ray", "--workers", 1, "--samplers", 1, "--max-staleness", 0]
            grpo(*gates.flags, *OWN, *layout, "--checkpoint-every", 2)
    assert_on_policy(run, STEPS)
    assert_each_prompt_once(run)


@pytest.mark.slow
def test_the_manuals_command(shoal, policy, tmp_path, monkeypatch):
    (command,) = re.findall(r"^```sh\n(.*?)^```", (ROOT / "docs/vllm.md").read_text(), re.DOTALL | re.MULTILINE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{Path(VLLM).parent}")
    write_sums(tmp_path / "train.jsonl", 8)
    shoal(*command.split()[1:], "--model", policy, "--reward", VARIETY, "--steps", 2)  # A random model is never right.
    assert_on_policy(tmp_path / "runs/vllm", 2)


def with_a_stored_head(folder):
    """Some checkpoints store a tied weight twice, and vLLM then builds two layers and ties them afterwards."""
    tensors = load_file(hostile_policy(folder) / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "more"),
    [
        pytest.param(with_a_stored_head, ["--lora", 4], id="merged-tokens"),
        pytest.param(with_a_vision_tower, [], id="vision-tower"),
        pytest.param(lambda folder: hostile_policy(folder, "qwen3"), ["--lora", 4, "--engine", "fsdp"], id="qwen3"),
    ],
)
def test_other_kinds_of_weights(grpo, tmp_path, monkeypatch, make, more):
    if make is with_a_stored_head:
        monkeypatch.setattr(launching, "choose_scope", lambda *_: Scope(tokens=tuple(range(20, 50))))
    has_torchvision = [Path(VLLM).with_name("python"), "-c", "import torchvision"]
    if make is with_a_vision_tower and subprocess.run(has_torchvision, capture_output=True).returncode:
        pytest.skip("vLLM needs torchvision for a model with a vision tower")
    make(tmp_path / "model")
    grpo(*OWN, "--model", tmp_path / "model", "--steps", 4, *more)
    assert_on_policy(tmp_path / "run", 4)
