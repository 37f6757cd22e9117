"""Whichever write a crash cuts off, a URL resumes from a whole checkpoint, and from no older one than before."""

import itertools
import shutil
import uuid

import pytest
from fsspec.implementations.memory import MemoryFileSystem

from shoal._base.files import files_in
from shoal.errors import StorageError
from shoal.train._checkpoint import MANIFEST
from shoal.train._stored import bucket as buckets
from shoal.train._stored.bucket import Bucket
from shoal.train._stored.mirror import Mirror


class Crashing(Bucket):
    writes_left = None

    def __getattribute__(self, name):
        if name in ("write", "upload", "copy", "remove") and self.writes_left and not next(self.writes_left, False):
            raise StorageError("crashed")
        return super().__getattribute__(name)


def publish(root, name, version):
    shutil.rmtree(root / "checkpoints", ignore_errors=True)
    (folder := root / "checkpoints" / name).mkdir(parents=True)
    for file in ("a", "b", f"only-{version}", MANIFEST):
        (folder / file).write_text(str(version))
    (root / "metrics.jsonl").write_text("{}\n" * version)


@pytest.mark.parametrize("second", ["first", "second"], ids=["replacing", "pruning"])
def test_a_crash_at_any_write_leaves_a_whole_checkpoint(tmp_path, second):
    newest = []
    for writes in itertools.count():
        bucket, old, new = Crashing(f"memory://{uuid.uuid4().hex}"), tmp_path / f"{writes}", tmp_path / f"{writes}-new"
        mirror = Mirror(bucket, old, lambda: None)
        publish(old, "first", 1)
        mirror.push(lambda folder: None)
        mirror.discard("checkpoints/first")
        publish(old, second, 2)
        bucket.writes_left = itertools.repeat(True, writes)
        try:
            mirror.push(lambda folder: None)
            crashed = False
        except StorageError:
            crashed = True
        bucket.writes_left = None

        new.mkdir()
        (resumed := Mirror(bucket, new, lambda: None)).pull(repair=True)
        versions = []
        for name in resumed.stored:
            resumed.folders.fill_stub(name)
            versions.append(version := (new / name / MANIFEST).read_text())
            found = {file: (new / name / file).read_text() for file in files_in(new / name)}
            assert found == dict.fromkeys(("a", "b", f"only-{version}", MANIFEST), version)
        newest.append(int(max(versions)))
        assert len((new / "metrics.jsonl").read_text().split()) >= newest[-1]
        assert not [name for name in bucket.sizes() if name.startswith(".incoming")]
        if not crashed:
            break
    assert newest == sorted(newest) and (newest[0], versions) == (1, ["2"])


def test_a_listing_that_fails_is_not_taken_for_an_empty_one(monkeypatch):
    monkeypatch.delattr(MemoryFileSystem, "find", raising=False)  # most file systems walk, as fsspec's base class does
    monkeypatch.setattr(buckets, "_PAUSES_S", (0,))
    (bucket := Bucket(f"memory://{uuid.uuid4().hex}")).write("a/b", b"1")
    listing, failures = MemoryFileSystem.ls, [3]

    def flaky(*arguments, **options):
        failures[0] -= 1
        if failures[0] >= 0:
            raise ConnectionResetError
        return listing(*arguments, **options)

    monkeypatch.setattr(MemoryFileSystem, "ls", flaky)
    with pytest.raises(StorageError):
        bucket.sizes()
    assert bucket.sizes() == {"a/b": 1}
