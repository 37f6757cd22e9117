"""Whichever write a crash cuts off, and however late the store applies it, a URL loses nothing."""

import contextlib
import functools
import hashlib
import itertools
import random
import shutil
import threading
import types
import uuid

import pytest
from fsspec import AbstractFileSystem
from fsspec.implementations.memory import MemoryFileSystem

from shoal._base.export_record import EXPORT_RECORD
from shoal._runs.buckets import bucket as buckets
from shoal._runs.buckets.bucket import ABSENT, UNKNOWN, Bucket, ConflictError, Contents, Entry
from shoal._runs.checkpoint_manifest import MANIFEST, UNFINISHED
from shoal._runs.remote_run.lease import ConditionalBucket
from shoal._runs.remote_run.mirror import Mirror, pull
from shoal.errors import StorageError
from tests.train.stored_folders import whole_checkpoints, write_checkpoint, write_folder, write_model

USERS = {"model/README.md": b"mine", "model/.git/HEAD": b"mine", "checkpoints/first/notes.txt": b"mine"}


class Store(Bucket):
    """S3's rules over a dict. `on_change` gets each change as a function, and decides whether it is applied."""

    def __init__(self, url):
        self.url, self.objects, self._lock = url, {}, threading.RLock()
        self.on_change = lambda apply: apply()

    def _version(self, name):
        return hashlib.md5(self.objects[name]).hexdigest() if name in self.objects else ABSENT

    def _list(self, folder):
        with self._lock:
            names = [name for name in self.objects if not folder or f"{name}/".startswith(f"{folder}/")]
            return {name: Entry(len(self.objects[name]), self._version(name)) for name in names}

    def get(self, name):
        return Contents(self.objects[name], self._version(name)) if name in self.objects else None

    def download(self, name, target):
        target.write_bytes(self.objects[name])
        return True

    def write(self, name, data, expects=None, source=None):
        def apply():
            if source is not None and source not in self.objects:
                raise ConflictError(source)
            if expects not in (None, self._version(name)):
                raise ConflictError(name)
            self.objects.pop(name, None) if data is None else self.objects.update({name: data})
            return self._version(name)

        with self._lock:
            return self.on_change(apply)

    def upload(self, source, name, expects=None):
        return self.write(name, source.read_bytes(), expects)

    def copy(self, source, name, expects=None):
        return self.write(name, self.objects.get(source), expects, source)

    def remove(self, name, expects=None):
        return self.write(name, None, expects)


class Driver:
    def __init__(self, store, root, conditional=True):
        lease = types.SimpleNamespace(check=lambda: None, confirm=lambda: None, is_conditional=conditional)
        self.root, self.mirror = root, Mirror(ConditionalBucket(store, lease), root)
        root.mkdir(parents=True)
        pull(store, root, self.mirror.repair_and_list(), self.mirror.stored)

    def save(self, name, version, weights):
        """A checkpoint that displaces the others, and a model. Some of their files are the same in each version."""
        for path in self.root.glob("checkpoints/*"):
            self.mirror.discard(f"checkpoints/{path.name}")
            shutil.rmtree(path)
        write_checkpoint(self.root, name, version, {"same": b"same", "state": weights, f"only-{version}": b""})
        write_model(self.root, version, {"config.json": b"{}", "model.safetensors": weights, "README.md": weights})
        (self.root / "metrics.jsonl").write_bytes(weights * version)
        self.push()

    def push(self):
        self.mirror.push(lambda folder: None, verify=True)


def whole_models(objects):
    """The weights of each complete export, by its folder."""
    folders = [name.removesuffix(f"/{EXPORT_RECORD}") for name in objects if name.endswith(EXPORT_RECORD)]
    assert all(f"{folder}/config.json" in objects for folder in folders if not folder.startswith(".incoming"))
    return {folder: objects.get(f"{folder}/model.safetensors") for folder in folders}


def crashes(tmp_path, second, conditional=True):
    """For each write of a second save: the objects after a crash there, and the requests that were on their way."""
    for writes in itertools.count():
        store, late, allowed = Store("memory://run"), [], itertools.repeat(True, writes)
        driver = Driver(store, tmp_path / f"crashed-{writes}", conditional)
        driver.save("first", 1, b"A")
        store.objects |= USERS

        def hold(apply, late=late, allowed=allowed):
            if next(allowed, False):
                return apply()
            late.append(apply)
            raise StorageError("crashed")

        store.on_change = hold
        with contextlib.suppress(StorageError):
            driver.save(second, 2, b"B")
        store.on_change = lambda apply: apply()
        yield store, list(late)
        if not late:
            return


@pytest.mark.parametrize(("second", "conditional"), [("first", True), ("second", False)], ids=["replacing", "pruning"])
def test_a_crash_at_any_write_leaves_a_whole_checkpoint_and_model(tmp_path, second, conditional):
    newest = []
    for number, (store, _) in enumerate(crashes(tmp_path, second, conditional)):
        whole_checkpoints(store.objects)
        models = whole_models(store.objects)
        assert b"A" in (models.get("model"), models.get("exports/step-1"))
        assert models.get("model") or models[".incoming/model"] == b"B"

        resumed = Driver(store, tmp_path / f"{number}", conditional)
        checkpoints = whole_checkpoints(store.objects)
        newest.append(max(checkpoints.values()))
        assert {path.name for path in resumed.root.glob("checkpoints/*")} == checkpoints.keys()
        assert len((resumed.root / "metrics.jsonl").read_bytes()) >= newest[-1]
        assert whole_models(store.objects) in ({"model": b"A"}, {"model": b"B", "exports/step-1": b"A"})
        assert USERS.items() <= store.objects.items()
        assert not [name for name in store.objects if name.startswith(".incoming") or ".before-" in name]
    assert newest == sorted(newest) and (newest[0], checkpoints) == (1, {second: 2})


@pytest.mark.parametrize(
    ("second", "name", "when"),
    [("first", "first", "between"), ("second", "second", "first"), ("second", "third", "last")],
)
def test_a_late_request_of_an_earlier_driver_does_the_next_one_no_harm(tmp_path, second, name, when):
    chance = random.Random(0)

    def arrive(late):
        while late:
            with contextlib.suppress(ConflictError):
                late.pop()()

    def count_down(late, writes, apply):
        if not next(writes, False):
            arrive(late)
        return apply()

    for number, (store, late) in enumerate(crashes(tmp_path, second)):
        writes = {"first": 0, "between": chance.randrange(40), "last": 1000}[when]
        store.on_change = functools.partial(count_down, late, itertools.repeat(True, writes))
        successor = Driver(store, tmp_path / f"{number}")
        try:
            successor.save(name, 3, b"C")
        except StorageError:
            successor.push()
        arrive(late)

        assert whole_checkpoints(store.objects) == {name: 3}
        assert (models := whole_models(store.objects))["model"] == b"C" and b"A" in models.values()
        assert store.objects["metrics.jsonl"] == b"CCC" and USERS.items() <= store.objects.items()
        Driver(store, tmp_path / f"{number}-third")
        assert whole_checkpoints(store.objects) == {name: 3} and whole_models(store.objects)["model"] == b"C"


@pytest.mark.parametrize("arrives", [None, b""], ids=["lost", "cut short"])
def test_a_checkpoint_is_not_sealed_over_a_bad_object(tmp_path, arrives):
    store = Store("memory://run")
    (driver := Driver(store, tmp_path / "copy")).save("first", 1, b"A")

    def spoil(apply):
        version = apply()
        if store.objects.pop("checkpoints/second/state", None) and arrives is not None:
            store.objects["checkpoints/second/state"] = arrives
        return version

    store.on_change = spoil
    with pytest.raises(StorageError, match="second/state was uploaded, but is missing or has another size"):
        driver.save("second", 2, b"B")
    assert whole_checkpoints(store.objects) == {"first": 1}
    store.on_change = lambda apply: apply()
    driver.push()
    assert whole_checkpoints(store.objects) == {"second": 2}


@pytest.mark.parametrize("name", ["checkpoints/first/state", f"checkpoints/first/{MANIFEST}", "model/config.json"])
def test_what_goes_missing_at_the_url_is_uploaded_again(tmp_path, name):
    store = Store("memory://run")
    (driver := Driver(store, tmp_path / "copy")).save("first", 1, b"A")
    before = dict(store.objects)
    del store.objects[name]
    with pytest.raises(StorageError, match="has lost a file"):
        driver.push()
    driver.push()
    assert before.items() <= store.objects.items()


def test_files_of_the_user_that_a_new_folder_would_meet_are_kept(tmp_path, caplog):
    store = Store("memory://run")
    (driver := Driver(store, tmp_path / "copy")).save("first", 1, b"A")
    store.objects |= {"model/README.md": b"E", "model/extra.safetensors": b"mine", "checkpoints/first/only-2": b"mine"}
    driver.save("first", 2, b"B")
    driver.save("first", 3, b"C")
    assert store.objects["model/README.md"] == b"E" and "model/extra.safetensors" not in store.objects
    assert store.objects["exports/step-1/extra.safetensors"] == b"mine"
    assert [data for name, data in store.objects.items() if "only-2" in name] == [b"mine"]
    assert "made for the earlier weights: README.md" in caplog.text and "step-1: extra.safetensors" in caplog.text


def test_objects_that_no_disk_could_hold_are_left_alone(tmp_path):
    store = Store("memory://run")
    odd = {f"{folder}/{name}": b"mine" for folder in ("model", "checkpoints/mine") for name in ("a", "a/b", "é" * 200)}
    store.objects |= odd
    write_model((driver := Driver(store, tmp_path / "copy")).root, 1, {"config.json": b"{}", "model.safetensors": b"A"})
    driver.push()
    assert odd.items() <= store.objects.items() and whole_models(store.objects) == {"model": b"A"}


def test_whole_samples_are_stored_before_the_checkpoint_of_their_step(tmp_path):
    driver = Driver(store := Store("memory://run"), tmp_path / "copy")
    write_folder(driver.root / "samples", {"step-1.jsonl": b"whole", ".step-2.jsonl.partial": b"half"})
    write_checkpoint(driver.root, "first", 1, {"state": b"A"})
    driver.push()
    first, *others = store.objects
    assert first == "samples/step-1.jsonl" and all(name.startswith("checkpoints/") for name in others)


def test_a_checkpoint_that_is_renamed_is_stored_before_its_name_is_taken(tmp_path):
    store, seen = Store("memory://run"), []
    (driver := Driver(store, tmp_path / "copy")).save("latest", 1, b"A")
    (driver.root / "checkpoints/latest").rename(driver.root / "checkpoints/latest-000001")
    write_checkpoint(driver.root, "latest", 2, {"state": b"B"})
    write_folder(driver.root / "checkpoints/pruned", {"notes.txt": b"a callback's"})
    store.on_change = lambda apply: seen.append(whole_checkpoints(store.objects)) or apply()
    driver.push()
    assert all(1 in checkpoints.values() for checkpoints in seen)
    assert whole_checkpoints(store.objects) == {"latest": 2, "latest-000001": 1}


def test_a_store_that_cannot_copy_keeps_the_earlier_model_too(tmp_path, monkeypatch):
    monkeypatch.setattr(MemoryFileSystem, "cp_file", AbstractFileSystem.cp_file)
    driver = Driver(bucket := Bucket(f"memory://{uuid.uuid4().hex}"), tmp_path / "copy", conditional=False)
    driver.save("first", 1, b"A")
    driver.save("second", 2, b"B")
    objects = {name: bucket.read(name) for name in bucket.entries()}
    assert whole_checkpoints(objects) == {"second": 2}
    assert whole_models(objects) == {"model": b"B", "exports/step-1": b"A"}


def test_what_the_first_release_left_half_done_is_finished(tmp_path):
    store = Store("memory://run")
    Driver(store, tmp_path / "copy").save("first", 1, b"A")
    for name in [name for name in store.objects if name.startswith("model/")]:
        store.objects[f".incoming/{name}"] = store.objects.pop(name)
    store.objects |= {f"{folder}/{UNFINISHED}": b"" for folder in ("model", "checkpoints/second")}
    store.objects |= {"model/old.safetensors": b"old", "model/notes.txt": b"mine", "checkpoints/second/state": b"B"}
    Driver(store, tmp_path / "next")
    assert whole_models(store.objects) == {"model": b"A"} and store.objects["model/notes.txt"] == b"mine"
    assert not [name for name in store.objects if "second" in name or "old" in name or UNFINISHED in name]


def test_a_listing_that_fails_is_not_taken_for_an_empty_one(monkeypatch):
    monkeypatch.delattr(MemoryFileSystem, "find", raising=False)  # most file systems walk, as fsspec's base class does
    monkeypatch.setattr(buckets, "PAUSES_S", (0,))
    (bucket := Bucket(f"memory://{uuid.uuid4().hex}")).write("a/b", b"1")
    listing, failures = MemoryFileSystem.ls, [3]

    def flaky(*arguments, **options):
        failures[0] -= 1
        if failures[0] >= 0:
            raise ConnectionResetError
        return listing(*arguments, **options)

    monkeypatch.setattr(MemoryFileSystem, "ls", flaky)
    with pytest.raises(StorageError):
        bucket.entries()
    assert bucket.entries() == {"a/b": (1, UNKNOWN)}
