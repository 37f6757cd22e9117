"""Ray nodes, started by `ray start`, on machines that share no loopback, memory or disk."""

import contextlib
import json
import os
import secrets
import signal
import socket
import subprocess
import tempfile
import threading
from pathlib import Path

import pytest
import torch
from safetensors.torch import load, load_file

from shoal.cli import main
from shoal.cluster import RayCluster
from shoal.errors import TrainingFailedError
from shoal.queue import SampleQueue, connect
from shoal.train import Checkpoint, TorchTrainer, get_checkpoint, get_context, report
from tests.cli.conftest import tiny_folder, write_sums
from tests.cluster.machines import Machines
from tests.cluster.worlds import wait_for_late_slots
from tests.support import events, fitting, is_alive, read_lines, status, wait_for
from tests.train import toy

pytestmark = pytest.mark.isolated
HEAD = "10.7.0.1:6379"


@pytest.fixture(scope="module")
def machines():
    import ray

    os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)  # `ray start` needs one, and the home folder may have none
    machines = Machines(2, private=os.environ["RAY_TMPDIR"])
    # Ray must not give up a node whose link a test cuts, however slowly the test runs.
    patient = json.dumps({"health_check_failure_threshold": 1000})
    machines.here.start_ray("--head", "--num-cpus=0", f"--system-config={patient}")
    wait_for(Path(os.environ["RAY_TMPDIR"], "ray/ray_current_cluster").exists, "the head", 240)
    ray.init(HEAD, log_to_driver=False)
    for count, machine in enumerate(machines.others, 2):
        machine.start_ray(f"--address={HEAD}", "--num-cpus=1")
        wait_for(lambda count=count: len(ray.nodes()) == count, "the node")
    yield machines
    ray.shutdown()


@pytest.fixture(autouse=True)
def runs_start_on_both_nodes(monkeypatch):
    wait_for_late_slots(monkeypatch, 120)


@pytest.fixture
def public():
    """A folder that every machine sees, for what a test and its workers tell each other."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield Path(folder)


@contextlib.contextmanager
def tapping(interface):
    """What passes on one of this machine's networks."""
    packets, done = [], threading.Event()
    with socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3)) as tap:
        tap.bind((interface, 0))
        tap.settimeout(0.05)

        def record():
            while True:
                try:
                    packets.append(tap.recv(1 << 17))
                except TimeoutError:
                    if done.is_set():
                        return

        (thread := threading.Thread(target=record)).start()
        try:
            yield packets
        finally:
            done.set()
            thread.join()


def test_sft_runs_as_a_ray_job_into_s3_and_gives_one_machines_model(machines, tmp_path, s3):
    model, data = tiny_folder(tmp_path / "model"), write_sums(tmp_path / "sums.jsonl", 20)
    flags = ["--model", model, "--data", data, "--eval-data", data, "--steps", 6, "--lr", 0.01, "--deterministic"]
    flags = ["sft", *map(str, flags), "--micro-batch-tokens", "64", "--checkpoint-every", "4"]
    assert machines.others[0].python(f"import os; print(int(os.path.exists({str(model)!r})))") == 0

    runtime_env = json.dumps({"env_vars": s3.environment})
    submit = ["ray", "job", "submit", "--address=http://127.0.0.1:8265", f"--runtime-env-json={runtime_env}", "--"]
    on_ray = ["shoal", *flags, "--cluster", "ray", "--workers", "2", "--out", f"{s3.url}/run"]
    done = subprocess.run([*submit, *on_ray], capture_output=True, text=True)
    assert f"Done. The model is in {s3.url}/run/model" in done.stdout, done.stdout + done.stderr

    assert main([*flags, "--out", str(tmp_path / "local")]) == 0
    ours, theirs = load(s3.read("run/model/model.safetensors")), load_file(tmp_path / "local/model/model.safetensors")
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    started = [json.loads(line) for line in s3.read("run/events.jsonl").splitlines() if b"worker_started" in line]
    assert len({event["node"] for event in started}) == 2
    assert not any(machine.python(COPIES) for machine in machines.others)


def test_shards_are_saved_and_restored_on_machines_that_share_no_disk(machines, tmp_path):
    model, data = tiny_folder(tmp_path / "model"), write_sums(tmp_path / "sums.jsonl", 20)
    flags = ["sft", *map(str, ["--model", model, "--data", data, "--lr", 1e-3, "--schedule", "constant"])]
    for steps, engine in (("2", "fsdp:d2"), ("4", "fsdp:t2")):
        assert main([*flags, "--steps", steps, "--engine", engine, "--cluster", "ray", "--out", f"{tmp_path}/run"]) == 0
    assert main([*flags, "--steps", "4", "--out", f"{tmp_path}/local"]) == 0
    ours, theirs = (load_file(tmp_path / run / "model/model.safetensors") for run in ("run", "local"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5)
    assert "from step-00000002" in events(tmp_path / "run", "regrouped")[-1]["message"]


COPIES = """
import glob, os
print(len(glob.glob(os.environ["XDG_CACHE_HOME"] + "/shoal/copies/*")))
"""


ADDRESSES_USED = """
import json, sys, psutil
print(json.dumps([link.laddr.ip for link in psutil.Process(int(sys.argv[1])).net_connections()]))
"""

LISTENING = ADDRESSES_USED.replace("net_connections()", "net_connections() if link.status == 'LISTEN'")


def test_a_cut_link_evicts_its_node_whose_old_worker_changes_nothing_and_the_node_rejoins(
    machines, tmp_path, public, calm
):
    run, gates = tmp_path / "run", {2: "cut", 8: "mended"}
    options = {
        "loop": {"deterministic": True},
        "failure": {"heartbeat_timeout_s": 5},
        "run": {"storage_path": tmp_path},
        "kind": TorchTrainer,  # which keeps a gloo group for one worker too
    }
    with (
        RayCluster(interface="10.8.0.0/24") as cluster,
        fitting(toy.trainer(public, (1, 2), cluster=cluster, gates=gates, **options)) as future,
    ):
        wait_for(lambda: status(run)["step"] == 3 and len(toy.notes(public, "step")) == 6, "the first gate")
        old, other = status(run)["workers"]
        assert {old["host"], other["host"]} == {"10.8.0.2", "10.8.0.3"}
        (victim,) = (machine for machine in machines.others if old["host"] in machine.addresses.values())
        assert set(victim.python(ADDRESSES_USED, str(old["pid"]))) == {old["host"]}

        machines.cut(victim)
        try:
            (public / "cut").touch()
            wait_for(lambda: status(run)["step"] == 9, "the survivor to go on alone")
            (survivor,) = set(machines.others) - {victim}
            wait_for(lambda: survivor.python(LISTENING, str(other["pid"])) == ["127.0.0.1"], "gloo to use loopback")
            assert "without a heartbeat" in events(run, "worker_lost")[0]["message"] and is_alive(old["pid"])
        finally:
            machines.mend()
        wait_for(lambda: not is_alive(old["pid"]), "the old worker to be killed")
        wait_for(lambda: len(toy.notes(public, "looping")) == 3, "a new worker on that node")
        (public / "mended").touch()
        future.result(200)
    toy.Outcome(torch.load(public / "weights.pt"), read_lines(run / "metrics.jsonl")).assert_matches(
        calm(True), exact=True
    )
    assert [event["world_size"] for event in events(run, "regrouped")] == [2, 1, 2]
    assert events(run, "worker_started")[-1]["node"] == old["node"]
    assert max(note["index"] for note in toy.notes(public, "step") if note["pid"] == old["pid"]) == 2
    assert events(run, "recovered")[0]["detect_s"] >= 5


def shard_and_die(config):
    rank = get_context().get_world_rank()
    if checkpoint := get_checkpoint():
        report({"found": sorted(path.read_text() for path in Path(checkpoint.path).glob("deep/*"))})
        torch.distributed.barrier()
        Path(config["drivers_file"]).read_text()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "deep").mkdir()
        Path(folder, "deep", str(rank)).write_text(f"shard {rank}")
        report({}, Checkpoint.from_directory(folder))
    torch.distributed.barrier()
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    torch.distributed.barrier()


def test_checkpoints_cross_machines_and_a_path_that_a_node_lacks_is_named(machines, tmp_path):
    (file := tmp_path / "data.txt").touch()
    trainer = toy.trainer(tmp_path, 2, function=shard_and_die, kind=TorchTrainer, drivers_file=str(file))
    unseen = rf"{file}'\nIt ran on node \w+ at 10.7.0.[23], which cannot see {tmp_path.parent} "
    with pytest.raises(TrainingFailedError, match=unseen):
        trainer.fit()
    assert read_lines(tmp_path / "run/metrics.jsonl")[-1] == {"found": ["shard 0", "shard 1"]}


READER = """
import json, sys, psutil
from shoal.queue import connect
client = connect(sys.argv[1])
batch = client.get_data(client.get_meta(["x"], 64, "private-name", timeout=60))
mapped = {line.split()[4] for line in open("/proc/self/maps") if "memfd:shoal-queue" in line}
peers = {link.raddr.ip for link in psutil.Process().net_connections() if link.raddr}
print(json.dumps([bytes(batch["x"].flatten()[-8:].tolist()).decode(), len(mapped), sorted(peers)]))
"""


@pytest.mark.parametrize("encrypt_bulk", [True, False])
def test_the_queue_maps_local_shards_and_encrypts_what_leaves_the_host(machines, encrypt_bulk):
    values = torch.frombuffer(bytearray(b"a secret" * (1 << 20)), dtype=torch.uint8).view(64, -1)
    with (
        RayCluster(interface="10.8.0.0/24", encrypt_bulk=encrypt_bulk) as cluster,
        SampleQueue.start(2, cluster=cluster, replicas=1) as queue,
        connect(queue.address) as client,
    ):
        with tapping("fast") as packets:
            meta = client.put({"x": values}, "private-name")
            assert torch.equal(client.get_data(meta)["x"], values)
        assert any(b"a secret" in packet for packet in packets) is not encrypt_bulk
        assert len(packets) > 10 and not any(b"private-name" in packet for packet in packets)
        assert machines.others[0].python(READER, queue.address) == ["a secret", 1, ["10.8.0.1", "10.8.0.3"]]


def test_the_benchmark_pins_its_shards_to_an_address(machines, capsys):
    flags = ["bench", "queue", "--config", "tiny", "--rounds", "2", "--shards", "2", "--ip"]
    with tapping("slow-port3") as packets:
        assert main([*flags, "10.7.0.3"]) == 0
    assert "on 10.7.0.3" in capsys.readouterr().out and sum(map(len, packets)) > 100_000
    assert main([*flags, "10.7.0.9"]) == 2
    assert "no node '10.7.0.9'" in capsys.readouterr().err


def test_sigterm_to_ray_start_is_a_notice_that_costs_no_step(machines, tmp_path, public):
    """It comes last, since it takes a node away."""
    run, leaving = tmp_path / "run", machines.others[0]
    with fitting(toy.trainer(public, (1, 2), gates={3: "noticed"}, run={"storage_path": tmp_path})) as future:
        wait_for(lambda: status(run)["step"] == 4, "the gate")
        leaving.ray.terminate()
        wait_for(lambda: events(run, "worker_draining"), "the notice")
        (public / "noticed").touch()
        future.result(200)
    assert sorted(note["index"] for note in toy.notes(public, "step")) == sorted([*range(5), *range(toy.STEPS)])
    assert not events(run, "worker_lost")
    leaving.ray.wait(100)
