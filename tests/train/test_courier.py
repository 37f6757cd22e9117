"""Files between a driver and a worker that sees none of its disk."""

import contextlib
import errno
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import pytest

from shoal._base.files import sum_file
from shoal.errors import CheckpointError, ClusterError
from shoal.train._courier import client, server
from shoal.train._courier.copies import remove_unheld
from shoal.train._directory import RunDirectory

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
        depot = msgspec.structs.replace(files.depot, beacon=str(tmp_path / "unseen"))
        directory.courier = lambda: client.Courier(depot, directory.staging, "worker-0", lambda: None)
        yield directory


def test_a_nodes_workers_share_one_copy_until_the_last_lets_go(driver, tmp_path, monkeypatch):
    model = tmp_path / "model"
    assert driver.courier().fetch(model, lambda: None) == model
    monkeypatch.setattr(client, "_is_here", lambda path, version: False)
    couriers = [driver.courier() for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        (copy,) = set(pool.map(lambda courier: courier.fetch(model, lambda: None), couriers))
    for courier in couriers:
        remove_unheld()
        assert {path.name: path.read_bytes() for path in copy.iterdir()} == {"weights": WEIGHTS, "empty": b""}
        courier.close()
    remove_unheld()
    assert not list((tmp_path / "cache/shoal/copies").iterdir())


def test_only_the_runs_own_folders_are_given_out_or_written(driver, tmp_path):
    for folder in (tmp_path, driver.checkpoints / ".."):
        with pytest.raises(ClusterError, match="cannot see"):
            driver.courier().fetch(folder, lambda: None)
    with pytest.raises(CheckpointError, match="not a file's name"), driver.courier().stage() as stage:  # noqa: SIM117
        with stage.create("../../escaped") as file:
            file.write(b"x")
    assert not (driver.path / "escaped").exists()


def test_a_staged_folder_arrives_whole_or_leaves_nothing(driver, tmp_path, monkeypatch):
    with driver.courier().stage() as stage:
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
    with pytest.raises(CheckpointError, match=r"driver's machine.*Free some space"), driver.courier().stage() as stage:
        stage.copy(tmp_path / "model")
    assert set(driver.staging.iterdir()) == before


def test_a_dropped_connection_is_tried_again(driver, tmp_path, monkeypatch):
    obey, drops = server.FileServer._obey, {"List", "Put"}

    def dropping(files, stream, request):
        if (kind := type(request).__name__) in drops:
            drops.remove(kind)
            raise ConnectionError
        obey(files, stream, request)

    monkeypatch.setattr(server.FileServer, "_obey", dropping)
    staged = driver.courier().send(driver.courier().fetch(tmp_path / "model", lambda: None))
    assert not drops and (driver.staging / staged.folder / "weights").read_bytes() == WEIGHTS
