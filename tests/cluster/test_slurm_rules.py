"""What Shoal does on Slurm that needs no Slurm to test. `test_slurm.py` has the rest."""

import contextlib
import os
import signal
import threading

import pytest

from shoal._base import deferred_signals
from shoal._runs import RunDirectory, driver_lock
from shoal.cluster import Node, SlurmCluster
from shoal.errors import ClusterError, RunDirectoryError
from tests.cli.conftest import data, model, sft, shoal  # noqa: F401
from tests.support import wait_for


def test_outside_a_job_it_is_refused_before_anything_is_written(sft, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    error = sft("--cluster", "slurm", expect=2).err
    assert "in no Slurm job" in error and "`sbatch`" in error and not (tmp_path / "run").exists()
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ClusterError, match="`srun` is not on PATH"):
        SlurmCluster()
    monkeypatch.setenv("SLURM_HET_SIZE", "2")
    with pytest.raises(ClusterError, match="Submit each of its parts as a job of its own"):
        SlurmCluster()


def test_slurms_second_sigterm_does_not_cut_a_save_short(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    heard = []
    with pytest.raises(SystemExit), deferred_signals(lambda: heard.append(1)):
        for number in (signal.SIGTERM, signal.SIGTERM, signal.SIGINT):
            signal.raise_signal(number)
    assert len(heard) == 2


def test_a_long_host_name_is_shown_whole():
    assert str(Node("gpu-a100-rack12-node0034", 1, 0)) == "gpu-a100-rack12-node0034"


@pytest.fixture
def local_locks(monkeypatch):
    """As on GPFS: every host gets the lock, and sees no other's. A thread's name stands for its host."""
    monkeypatch.setattr(driver_lock, "try_lock", lambda file: True)
    monkeypatch.setattr(driver_lock, "is_locked", lambda path: False)
    monkeypatch.setattr(driver_lock.socket, "gethostname", lambda: threading.current_thread().name)


@contextlib.contextmanager
def drivers(path, *hosts):
    """Each host tries to drive the run until the block ends. Yields what became of each."""
    outcomes, start, end = {}, threading.Barrier(len(hosts)), threading.Event()

    def drive(host):
        directory = RunDirectory(path)
        directory.across_hosts = True
        start.wait()
        try:
            with directory:
                outcomes[host] = "drives"
                end.wait()
        except RunDirectoryError as error:
            outcomes[host] = str(error)

    threads = [threading.Thread(target=drive, args=(host,), name=host) for host in hosts]
    for thread in threads:
        thread.start()
    try:
        wait_for(lambda: len(outcomes) == len(hosts), "every host to have tried")
        yield outcomes
    finally:
        end.set()
        for thread in threads:
            thread.join()


def test_where_locks_hold_on_one_host_only_there_is_still_one_driver(tmp_path, local_locks, monkeypatch):
    monkeypatch.setattr(driver_lock, "_SETTLE_S", 1.0)
    with drivers(tmp_path, "n1", "n2", "n3") as outcomes:
        (winner,) = [host for host, outcome in outcomes.items() if outcome == "drives"]
        assert RunDirectory(tmp_path).read_status().state == "starting"
        with pytest.raises(RunDirectoryError, match=rf"already live .* \(process {os.getpid()} on {winner}\)"):
            RunDirectory(tmp_path).__enter__()


def test_a_driver_counts_as_live_while_it_opens_its_directory(tmp_path, local_locks, monkeypatch):
    beating = []
    monkeypatch.setattr(RunDirectory, "_open", lambda _: beating.append((tmp_path / ".heartbeat").exists()))
    with drivers(tmp_path, "n1"):
        assert beating == [True]


def test_a_driver_that_was_killed_on_another_host_counts_as_live_until_its_heartbeat_is_old(
    tmp_path, local_locks, monkeypatch
):
    with drivers(tmp_path, "n1"):
        status = (tmp_path / "status.json").read_bytes()
    (tmp_path / "status.json").write_bytes(status)
    (tmp_path / ".heartbeat").touch()
    assert RunDirectory(tmp_path).is_live()
    monkeypatch.setattr(driver_lock, "_LEASE_S", 0.5)
    wait_for(lambda: RunDirectory(tmp_path).read_status().state == "killed", "the lease to end")
    with drivers(tmp_path, "n2") as outcomes:
        assert outcomes == {"n2": "drives"}
