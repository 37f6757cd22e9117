"""What a run on one machine listens on, where the machine has a network and its name resolves to that."""

import ipaddress
import json
import os
import socket
import subprocess
import sys

import psutil
import pytest

from shoal.train import TorchTrainer
from tests.cli.conftest import at_step, data, shoal  # noqa: F401
from tests.grpo.conftest import SMALL, VARIETY, policy  # noqa: F401
from tests.support import fitting, status, wait_for
from tests.train import toy

pytestmark = pytest.mark.isolated
ADDRESS = "10.9.0.1"


@pytest.fixture(scope="module", autouse=True)
def network(tmp_path_factory):
    (hosts := tmp_path_factory.mktemp("etc") / "hosts").write_text(
        f"127.0.0.1 localhost\n{ADDRESS} {socket.gethostname()}\n"
    )
    script = f"ip link add lan type bridge; ip address add {ADDRESS}/24 dev lan; ip link set lan up"
    subprocess.run(["sh", "-ec", f"{script}; mount --bind {hosts} /etc/hosts"], check=True)
    assert socket.gethostbyname(socket.gethostname()) == ADDRESS


def listeners():
    """Those of every process in the test's namespace."""
    return [one for one in psutil.net_connections() if one.status == "LISTEN" or one.type == socket.SOCK_DGRAM]


def assert_closed(found, pids):
    assert {one.pid for one in found} >= set(pids), "these were expected to listen"
    assert [one for one in found if not ipaddress.ip_address(one.laddr.ip).is_loopback] == []


@pytest.mark.parametrize(
    "words",
    [["sft", "--workers", 2], ["sft", "--engine", "fsdp:d2"], ["grpo", *SMALL, "--reward", VARIETY, "--samplers", 1]],
    ids=["sft", "fsdp", "grpo"],
)
def test_a_recipe_listens_only_on_loopback(shoal, policy, data, tmp_path, at_step, words):  # noqa: F811
    found = []
    at_step[1] = lambda: found.extend(listeners())
    shoal(*words, "--model", policy, "--data", data, "--out", tmp_path / "run", "--device", "cpu", "--steps", 2)
    assert len({one.pid for one in found}) >= 3  # the driver, and two workers or the queue's processes
    assert_closed(found, [os.getpid()])


def test_a_torch_trainer_listens_only_on_loopback_whatever_interface_is_named(tmp_path, monkeypatch):
    def with_a_group_of_its_own(config):
        import torch.distributed

        group = torch.distributed.new_group([0, 1])
        toy.note(tmp_path, "connected")
        wait_for((tmp_path / "seen").exists, "the test")
        torch.distributed.barrier(group)

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lan")
    with fitting(toy.trainer(tmp_path, 2, function=with_a_group_of_its_own, kind=TorchTrainer)) as future:
        wait_for(lambda: len(toy.notes(tmp_path, "connected")) == 2, "the groups")
        found, workers = listeners(), status(tmp_path / "run")["workers"]
        (tmp_path / "seen").touch()
        future.result(200)
    assert_closed(found, [os.getpid(), *(worker["pid"] for worker in workers)])


ENGINES = """
import json, os, socket, psutil, torch
from shoal._step import StandaloneEngineGroup

os.environ.update(WORLD_SIZE="2", RANK="0" if (child := os.fork()) else "1")
for settings in [
    {"MASTER_ADDR": "localhost", "MASTER_PORT": "29500"},
    {"MASTER_ADDR": socket.gethostname(), "MASTER_PORT": "29501", "LOCAL_WORLD_SIZE": "2"},
    {"LOCAL_WORLD_SIZE": "1", "MASTER_PORT": "29502"},
]:
    os.environ.update(settings)
    (link := StandaloneEngineGroup.join(torch.device("cpu"))).subgroup([0, 1])
    if child:
        print(json.dumps([one.laddr for one in psutil.Process().net_connections() if one.status == "LISTEN"]))
    torch.distributed.barrier()
    link.leave()
assert not child or os.wait()[1] == 0
"""


def test_engines_outside_a_trainer_keep_gloo_and_the_store_on_loopback_unless_they_span_machines():
    done = subprocess.run([sys.executable, "-c", ENGINES], capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    by_address, by_count, spanning = map(json.loads, done.stdout.splitlines())
    for found, port in ((by_address, 29500), (by_count, 29501)):
        assert {host for host, _ in found} == {"127.0.0.1"} and ["127.0.0.1", port] in found and len(found) == 3
    assert ADDRESS in {host for host, _ in spanning}
