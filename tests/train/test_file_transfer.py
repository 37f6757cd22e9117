"""Files between a driver and a worker that sees none of its disk."""

import contextlib
import errno
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import pytest

from shoal._base.checksums import sum_file
from shoal._base.fault_points import fault_hooks
from shoal._runs.file_transfer import client, remove_unheld, server
from shoal._runs.run_directory import RunDirectory
from shoal.errors import CheckpointError, ClusterError

WEIGHTS = os.urandom(1 << 10) * 5000


@pytest.fixture
def driver(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (model := tmp_path / "model").mkdir()
    for name, data in {"weights": WEIGHTS, "empty": b"", "private": b"not offered"}.items():
        (model / name).write_bytes(data)
    inputs = {str(model): ["weights", "empty"]}
    with (
        RunDirectory(tmp_path / "run") as directory,
        contextlib.closing(server.FileServer(directory, inputs, "127.0.0.1", encrypt_bulk=True)) as files,
    ):
        file_server = msgspec.structs.replace(files.file_server, shared_disk_marker=str(tmp_path / "unseen"))
        directory.file_client = lambda: client.FileClient(file_server, directory.staging, "worker-0", lambda: None)
        yield directory


def test_a_nodes_workers_share_one_copy_until_the_last_lets_go(driver, tmp_path, monkeypatch):
    model = tmp_path / "model"
    assert driver.file_client().fetch(model, lambda: None) == model
    monkeypatch.setattr(client, "_is_here", lambda path, version: False)
    file_clients = [driver.file_client() for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        (copy,) = set(pool.map(lambda file_client: file_client.fetch(model, lambda: None), file_clients))
    for file_client in file_clients:
        remove_unheld()
        assert {path.name: path.read_bytes() for path in copy.iterdir()} == {"weights": WEIGHTS, "empty": b""}
        file_client.close()
    remove_unheld()
    assert not list((tmp_path / "cache/shoal/copies").iterdir())


def test_only_the_runs_own_folders_are_given_out_or_written(driver, tmp_path):
    for folder in (tmp_path, driver.checkpoints / ".."):
        with pytest.raises(ClusterError, match="cannot see"):
            driver.file_client().fetch(folder, lambda: None)
    with pytest.raises(CheckpointError, match="not a file's name"), driver.file_client().stage() as stage:  # noqa: SIM117
        with stage.create("../../escaped") as file:
            file.write(b"x")
    assert not (driver.path / "escaped").exists()


def test_a_staged_folder_arrives_whole_or_leaves_nothing(driver, tmp_path, monkeypatch):
    with driver.file_client().stage() as stage:
        stage.copy(tmp_path / "model")
    arrived = driver.staging / stage.staged.folder
    assert stage.staged.files == {path.name: sum_file(path) for path in arrived.iterdir()}
    assert (arrived / "weights").read_bytes() == WEIGHTS

    before, real_open = set(driver.staging.iterdir()), Path.open

    def full(path, mode="r", *rest, **more):
        if path.name == "weights" and mode == "wb":
            raise OSError(errno.ENOSPC, "No space left on device")
        return real_open(path, mode, *rest, **more)

    monkeypatch.setattr(Path, "open", full)
    with (
        pytest.raises(CheckpointError, match=r"driver's machine.*Free some space"),
        driver.file_client().stage() as stage,
    ):
        stage.copy(tmp_path / "model")
    assert set(driver.staging.iterdir()) == before


def test_a_dropped_connection_is_tried_again(driver, tmp_path, monkeypatch):
    drops = {"List", "Put"}

    def dropping(request):
        if (kind := type(request).__name__) in drops:
            drops.remove(kind)
            raise ConnectionError

    monkeypatch.setitem(fault_hooks, "file_request", dropping)
    staged = driver.file_client().send(driver.file_client().fetch(tmp_path / "model", lambda: None))
    assert not drops and (driver.staging / staged.folder / "weights").read_bytes() == WEIGHTS
