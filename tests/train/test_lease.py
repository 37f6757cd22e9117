"""One driver to a run on S3, whatever the store does to its requests. These drivers have no workers."""

import collections
import contextlib
import json
import shutil
import stat
import threading
import time
import types
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import pytest

from shoal._runs.buckets import bucket
from shoal._runs.checkpoint_manifest import MANIFEST
from shoal._runs.remote_run import lease
from shoal._runs.remote_run.directory import directory_at, open_for_reading
from shoal.errors import RunDirectoryError
from tests.support import wait_for
from tests.train.s3 import error_answer
from tests.train.stored_folders import whole_checkpoints, write_checkpoint, write_folder, write_model

CONDITIONS = ("If-Match", "If-None-Match")


@pytest.fixture(autouse=True)
def quick(s3, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_S", 0.5)
    monkeypatch.setattr(lease, "_EXPIRY_S", 200)
    monkeypatch.setattr(lease, "_TIMEOUT_S", 100)
    monkeypatch.setattr(bucket, "PAUSES_S", (0.01, 0.01))


@pytest.fixture
def machine(s3, tmp_path, monkeypatch):
    """`machine(name)` is the run's directory as that machine sees it. Its requests carry its name."""

    def directory(name, url=f"{s3.url}/run"):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / name))
        monkeypatch.setitem(fsspec.config.conf["s3"], "config_kwargs", {"user_agent": name})
        return directory_at(url)

    return directory


def sender(request):
    return request.headers["User-Agent"].split()[0]


def is_renewal(request):
    return request.command == "PUT" and request.key.endswith("/.lock")


def objects(s3):
    return {name: s3.read(f"run/{name}") for name in s3.names("run")}


def save(directory, name, sequence, weights=b"weights"):
    folder = write_checkpoint(directory.staging, name, sequence, {"same": b"same", "state": weights})
    earlier = list(directory.checkpoints.glob("*"))
    folder.rename(directory.checkpoints / name)
    for path in earlier:
        directory.discard(path)
        path.rename(directory.staging / uuid.uuid4().hex)
    directory.store()


def crash(directory):
    """As under SIGKILL: nothing more is written, at the URL or in the local copy."""
    directory.uploader.close()
    directory.lease.released.set()
    with directory.lease.write_lock:
        directory.lock_file.close()


def admitted(directories):
    """Which of these drivers get in, if all start at the same moment."""
    start = threading.Barrier(len(directories))

    def enter(directory):
        start.wait()
        try:
            return directory.__enter__()
        except RunDirectoryError as error:
            assert "already live" in str(error)

    with ThreadPoolExecutor(len(directories)) as pool:
        return [directory for directory in pool.map(enter, directories) if directory is not None]


def test_of_100_pairs_of_drivers_that_start_together_each_has_one_writer(s3, machine, monkeypatch):
    """Both find the lease free, since neither's first write goes through until the other's has come."""
    writers, both, seen = collections.defaultdict(set), {str(run): threading.Barrier(2) for run in range(100)}, set()

    def answer(request):
        if not is_renewal(request):
            return request.forward()
        run, token = request.key.split("/")[3], json.loads(request.body())["token"]
        if token not in seen:
            seen.add(token)
            both[run].wait(200)
        if (answer := request.forward())[0] == 200:
            writers[run].add(token)
        return answer

    def race(directories):
        (winner,) = admitted(directories)
        crash(winner)

    s3.answer, client = answer, fsspec.filesystem("s3", skip_instance_cache=True)
    monkeypatch.setattr(lease, "RENEW_S", 100)
    monkeypatch.setattr(fsspec, "url_to_fs", lambda url, **_: (client, url.removeprefix("s3://")))  # 400 take long
    with ThreadPoolExecutor(10) as pool:
        list(pool.map(race, [[machine(name, f"{s3.url}/{run}") for name in "ab"] for run in both]))
    assert [len(tokens) for tokens in writers.values()] == [1] * 100


def test_a_live_run_is_seen_and_left_alone_though_its_clock_is_slow(s3, machine, monkeypatch):
    def is_first():
        return threading.current_thread().name == "shoal-lease" or not entered

    entered = []
    monkeypatch.setattr(
        lease, "time", types.SimpleNamespace(**vars(time) | {"time": lambda: time.time() - 600 * is_first()})
    )
    with machine("a") as first:
        entered.append(first.store())
        with pytest.raises(RunDirectoryError, match="already live"), machine("b"):
            pass
        with open_for_reading(first.location) as found:
            assert found.read_status().state == "starting"
    with machine("b") as second:  # at once, since the first has released the lease
        assert second.before.state == "stopped"


@pytest.mark.parametrize("on_s3", [True, False])
def test_status_tells_a_dead_driver_from_a_live_one(s3, machine, monkeypatch, on_s3):
    monkeypatch.setattr(lease, "_SETTLE_S", 0)
    url = f"{s3.url}/run" if on_s3 else f"memory://{uuid.uuid4().hex}"
    (driver := machine("a", url).__enter__()).store()

    def state():
        with open_for_reading(machine("b", url).location) as found:
            return found.read_status().state

    assert state() == "starting"
    crash(driver)
    monkeypatch.setattr(lease, "_EXPIRY_S", 0.2)
    wait_for(lambda: state() == "killed", "the lease to expire")


@pytest.mark.parametrize("fault", ["answer lost", "collision"])
def test_a_write_that_has_to_be_repeated_does_not_lose_the_lease(s3, machine, fault):
    seen = set()

    def answer(request):
        if request.command in ("PUT", "DELETE") and (key := (request.command, request.key, request.body())) not in seen:
            seen.add(key)
            if fault == "collision":
                return error_answer(409, "ConditionalRequestConflict")
            request.forward()
            return error_answer(500, "InternalError")
        return request.forward()

    s3.answer = answer
    with machine("a") as directory:
        save(directory, "first", 1)
        save(directory, "second", 2)
    assert whole_checkpoints(objects(s3)) == {"second": 2} and not json.loads(s3.read("run/.lock"))["live"]


@pytest.mark.parametrize(("method", "name"), [("PUT", f"second/{MANIFEST}"), ("DELETE", f"first/{MANIFEST}")])
def test_a_driver_whose_requests_are_held_until_it_is_replaced_does_no_harm(s3, machine, monkeypatch, method, name):
    held, go_on = threading.Event(), threading.Event()

    def answer(request):
        if sender(request) == "a":
            request.body()
            if request.command == method and request.key.endswith(name):
                held.set()
            if held.is_set():
                go_on.wait(200)
        return request.forward()

    save(first := machine("a").__enter__(), "first", 1)
    s3.answer = answer
    first.metrics.write_text("of the first")
    with ThreadPoolExecutor() as pool, contextlib.ExitStack() as stack:
        stack.callback(go_on.set)
        saving = pool.submit(save, first, "second", 2, b"of the first")
        assert held.wait(200)
        monkeypatch.setattr(lease, "_EXPIRY_S", 0.2)
        with machine("b") as second:
            assert whole_checkpoints(objects(s3))
            second.metrics.write_text("of the second")
            save(second, "third", 3)
            save(second, "first", 4, b"of the second")
        before = objects(s3)
        go_on.set()
        with pytest.raises(RunDirectoryError, match="has taken over"):
            saving.result(200)
    with pytest.raises(RunDirectoryError, match="has taken over"):
        first.__exit__(None, None, None)
    after = objects(s3)
    assert before.items() <= after.items()
    assert whole_checkpoints(after) == {"first": 4}


def test_a_driver_that_cannot_renew_writes_nothing(s3, machine, monkeypatch):
    monkeypatch.setattr(lease, "_VALID_S", 0)
    with machine("a") as directory, ThreadPoolExecutor() as pool:
        directory.store()
        refused = []
        s3.refuses = lambda method, key: method == "PUT" and key.endswith(".lock") and not refused.append(key)
        saving = pool.submit(save, directory, "first", 1)
        wait_for(lambda: len(refused) > 12, "some attempts")
        written, s3.refuses = s3.names("run/checkpoints"), lambda method, key: False
        saving.result(200)
    assert not written and whole_checkpoints(objects(s3)) == {"first": 1}


@pytest.mark.parametrize("store", ["ignores", "does not implement", "always refuses"])
def test_a_store_without_conditional_writes_works_with_a_warning(s3, machine, monkeypatch, caplog, store):
    def answer(request):
        if store == "does not implement" and any(name in request.headers for name in CONDITIONS):
            return error_answer(501, "NotImplemented")
        if store == "always refuses" and "If-Match" in request.headers:
            return error_answer(412, "PreconditionFailed")
        if (answer := request.forward())[0] == 412 and store == "ignores":
            return 200, [("ETag", s3.fs.pipe_file(request.key, request.body())["ETag"])], b""
        return answer

    monkeypatch.setattr(lease, "_SETTLE_S", 0)
    s3.answer = answer
    with machine("a") as directory:
        save(directory, "first", 1)
        save(directory, "second", 2)
        with pytest.raises(RunDirectoryError, match="already live"), machine("b"):
            pass
    assert whole_checkpoints(objects(s3)) == {"second": 2} and "cannot make conditional writes" in caplog.text


@pytest.mark.parametrize(
    ("kind", "refusal"),
    [
        ("copies", (412, "PreconditionFailed")),
        ("removals", (400, "InvalidArgument")),
        ("removals", (501, "NotImplemented")),
    ],
)
def test_a_store_that_lacks_one_kind_of_condition_works_with_a_warning(s3, machine, caplog, kind, refusal):
    def answer(request):
        is_kind = request.command == "DELETE" if kind == "removals" else "x-amz-copy-source" in request.headers
        is_refused = is_kind and any(name in request.headers for name in CONDITIONS)
        return error_answer(*refusal) if is_refused else request.forward()

    s3.answer = answer
    with machine("a") as directory:
        save(directory, "first", 1)
        save(directory, "second", 2)
    assert whole_checkpoints(objects(s3)) == {"second": 2} and f"cannot make conditional {kind}" in caplog.text
    assert "conditional writes" not in caplog.text and "conditional uploads" not in caplog.text


def test_a_disk_that_is_restored_from_a_snapshot_does_not_take_the_run_back(s3, machine, tmp_path):
    (first := machine("a").__enter__()).metrics.write_text("1")
    save(first, "latest", 1, b"older")
    shutil.copytree(tmp_path / "a", tmp_path / "restored", ignore=shutil.ignore_patterns(".outgoing"))
    first.metrics.write_text("12")
    write_checkpoint(first.path, "latest", 2, {"state": b"newer"})
    first.store()
    crash(first)
    with machine("restored"):
        pass
    assert whole_checkpoints(objects(s3)) == {"latest": 2} and s3.read("run/metrics.jsonl") == b"12"


def test_a_refused_resume_writes_only_the_lease_and_keeps_what_a_crash_held_back(s3, machine):
    save(first := machine("a").__enter__(), "first", 1)
    crash(first)
    write_checkpoint(first.path, "second", 2, {"state": b"only here"})
    written = set()
    s3.refuses = lambda method, key: method not in ("GET", "HEAD") and written.add(key.rpartition("/")[2])
    with pytest.raises(ValueError, match="another run"), machine("a"):
        raise ValueError("another run")
    assert written == {".lock"}
    with machine("a"):
        pass
    assert whole_checkpoints(objects(s3)) == {"first": 1, "second": 2}


def test_the_same_machine_goes_on_at_once_and_uploads_what_a_crash_held_back(s3, machine):
    save(first := machine("a").__enter__(), "first", 1)
    crash(first)
    write_checkpoint(first.path, "first", 2, {"state": b"newer"})
    write_model(first.path, 2, {"model.safetensors": b"newer"})
    with machine("a"):
        assert stat.S_IMODE(first.path.parent.stat().st_mode) == 0o700
    assert whole_checkpoints(objects(s3)) == {"first": 2} and s3.read("run/model/model.safetensors") == b"newer"
    assert not list(first.path.parent.iterdir())


def test_weights_that_the_url_lacks_outlive_a_crash_and_another_driver(s3, machine, monkeypatch, caplog):
    save(first := machine("a").__enter__(), "first", 1)
    crash(first)
    write_checkpoint(first.path, "second", 2, {"state": b"only here"})
    write_model(first.path, 2, {"model.safetensors": b"only here"})
    monkeypatch.setattr(lease, "_EXPIRY_S", 0.2)
    with machine("b"):
        pass
    s3.refuses = lambda method, key: method == "PUT"
    with pytest.raises(RunDirectoryError, match="Cannot write"), machine("a"):
        pass
    s3.refuses = lambda method, key: False
    with machine("a") as again:
        write_folder(again.exports / "step-3-unfinished", {"model.safetensors": b"only here"})
    kept = [path for path in first.path.parent.rglob("*") if path.is_file() and path.read_bytes() == b"only here"]
    assert sorted(path.parent.name for path in kept) == ["model", "second", "step-3-unfinished"]
    assert all(str(path) in caplog.text for path in first.path.parent.iterdir())
    assert whole_checkpoints(objects(s3)) == {"first": 1}


def test_a_lease_of_the_first_release_is_taken_over(s3, machine, monkeypatch):
    directory = machine("a")
    record = {"token": "0" * 32, "holder": "process 7 on other", "time": time.time(), "live": True}
    s3.write("run/.lock", json.dumps(record).encode())
    write_checkpoint(directory.path, "first", 1, {"state": b"unsent"})
    (directory.path / ".lease").write_text(record["token"])
    monkeypatch.setattr(lease, "_EXPIRY_S", 0.2)
    with directory:
        assert json.loads(s3.read("run/.lock")).keys() >= record.keys()
    assert whole_checkpoints(objects(s3)) == {"first": 1}


def test_a_refusal_after_the_lease_is_taken_releases_it(s3, machine, monkeypatch):
    directory = machine("a")
    monkeypatch.setattr(directory, "write_status", lambda status: Path("/dev/full").write_bytes(b"x"))
    with pytest.raises(RunDirectoryError, match="No space left"), directory:
        pass
    assert not json.loads(s3.read("run/.lock"))["live"]
