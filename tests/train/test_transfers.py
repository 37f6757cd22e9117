"""Large files to and from S3, over connections that are slow or that fail."""

import random
import threading
import time
import types

import fsspec
import pytest

from shoal._runs.buckets import bucket as buckets
from shoal._runs.buckets import s3 as s3_module
from shoal._runs.buckets.bucket import ABSENT, ConflictError
from shoal._runs.buckets.urls import open_bucket
from shoal._runs.remote_run import lease, uploader
from shoal._runs.remote_run.directory import directory_at
from shoal.errors import StorageError
from tests.support import wait_for
from tests.train.s3 import BUCKET, error_answer
from tests.train.stored_folders import write_checkpoint

PAUSES_S = buckets.PAUSES_S
PART = 5 << 20  # the least that S3 allows
DATA = random.Random(0).randbytes(2 * PART + 7)


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(s3_module, "_PART_BYTES", PART)
    monkeypatch.setattr(buckets, "PAUSES_S", (0.01, 0.01))


def unfinished(s3):
    prefix = s3.url.removeprefix(f"s3://{BUCKET}/") + "/"
    uploads = s3.fs.call_s3("list_multipart_uploads", Bucket=BUCKET, Prefix=prefix).get("Uploads", [])
    return sorted(upload["Key"].removeprefix(prefix) for upload in uploads if upload["Key"].startswith(prefix))


def test_a_large_file_goes_in_parts_of_which_only_the_failed_one_is_repeated(s3, tmp_path):
    seen = []

    def answer(request):
        seen.append(key := (request.command, request.path, request.headers["Range"]))
        is_second = "partNumber=2" in request.path or str(request.headers["Range"]).startswith(f"bytes={PART}-")
        return error_answer(503, "SlowDown") if is_second and seen.count(key) == 1 else request.forward()

    s3.answer, bucket = answer, open_bucket(s3.url)
    (tmp_path / "up").write_bytes(DATA)
    version = bucket.upload(tmp_path / "up", "a b", ABSENT)
    bucket.copy("a b", "copy", ABSENT)
    assert bucket.download("copy", tmp_path / "down") and (tmp_path / "down").read_bytes() == DATA
    assert len([key for key in seen if key[0] != "HEAD"]) - len({key for key in seen if key[0] != "HEAD"}) == 3
    assert bucket.entries("a b") == {"a b": (len(DATA), version)}
    with pytest.raises(ConflictError):
        bucket.upload(tmp_path / "up", "copy", ABSENT)
    assert not unfinished(s3)


def test_a_store_that_cannot_copy_gets_the_bytes_again(s3):
    bucket = open_bucket(s3.url)
    s3.answer = lambda one: error_answer(501, "NotImplemented") if "x-amz-copy-source" in one.headers else one.forward()
    for data in (b"small", DATA):
        bucket.write("source", data)
        bucket.copy("source", "copy")
        assert s3.read("copy") == data


def test_a_copy_carries_the_users_encryption_key_for_its_source(s3, monkeypatch):
    settings, keys = {"SSECustomerAlgorithm": "AES256", "SSECustomerKey": "k" * 32}, []

    def answer(request):
        if "x-amz-copy-source" in request.headers:
            keys.extend(
                request.headers[f"x-amz-{of}server-side-encryption-customer-key"] for of in ("", "copy-source-")
            )
        return request.forward()

    monkeypatch.setitem(fsspec.config.conf["s3"], "s3_additional_kwargs", settings)
    s3.answer, bucket = answer, open_bucket(s3.url)
    bucket.write("source", b"1")
    bucket.copy("source", "copy")
    assert keys[0] == keys[1] is not None


def test_a_store_that_takes_one_write_a_second_to_a_file_can_be_written(s3, monkeypatch):
    pauses = []
    monkeypatch.setattr(buckets, "PAUSES_S", PAUSES_S)
    monkeypatch.setattr(buckets, "time", types.SimpleNamespace(sleep=pauses.append))
    s3.answer = lambda request: error_answer(429, "TooManyRequests") if sum(pauses) < 1 else request.forward()
    bucket = open_bucket(s3.url)
    for _ in range(20):
        pauses.clear()
        bucket.write("file", b"1")
    assert s3.read("file") == b"1"


def test_a_request_is_tried_three_times(s3):
    seen = []
    s3.answer = lambda request: seen.append(request.path) or error_answer(503, "SlowDown")
    with pytest.raises(StorageError):
        open_bucket(s3.url).read("file")
    assert len(seen) == 3


def test_the_users_settings_for_s3_apply(s3, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf["s3"], "s3_additional_kwargs", {"Metadata": {"team": "ours"}})
    open_bucket(s3.url).write("file", b"1")
    assert s3.fs.metadata(f"{s3.url}/file") == {"team": "ours"}


def test_a_listing_has_all_its_pages(s3, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf["s3"], "s3_additional_kwargs", {"MaxKeys": 1})
    bucket, pages = open_bucket(s3.url), []
    inside = ("run/a", "run/b/1", "run/b/2", "run/b-2/1", "run/c d")
    for name in (*inside, "run-2/a"):
        bucket.write(name, b"1")
    s3.answer = lambda request: pages.append(request.path) or request.forward()
    assert {name: entry.size for name, entry in bucket.entries("run").items()} == dict.fromkeys(inside, 1)
    assert len(pages) >= len(inside)


def test_an_upload_that_stalls_is_tried_again_and_one_that_is_slow_is_not(s3):
    attempts, ended, data = [], threading.Event(), bytes(64 << 20)  # more than the sockets' buffers hold

    def answer(request):
        attempts.append(request)
        if len(attempts) == 1:
            return ended.wait(200) and None
        for _ in range(64):
            request.rfile.read(1 << 20)
            time.sleep(0.05)  # the link's speed
        request.received = b""
        return 200, [("ETag", '"slow"')], b""

    s3.answer = answer
    try:
        assert open_bucket(s3.url, timeout_s=2).write("file", data) == '"slow"'
    finally:
        ended.set()


def test_a_slow_link_behind_a_large_buffer_gets_more_time(s3, monkeypatch):
    def answer(request):
        request.body()
        time.sleep(0.5)  # the link's speed
        return request.forward()

    monkeypatch.setattr(s3_module, "_TIMEOUT_S", 0.4)
    s3.answer = answer
    open_bucket(s3.url).write("file", b"1")
    assert s3.read("file") == b"1"


def test_a_long_wait_for_a_transfer_says_what_it_is_for(s3, monkeypatch, caplog):
    def answer(request):
        if request.key.endswith("/state"):
            text = f"Waiting for the {'upload to' if request.command == 'PUT' else 'download of'} {s3.url}/run"
            wait_for(lambda: text in caplog.text, text)
        return request.forward()

    monkeypatch.setattr(uploader, "SLOW_S", 0.05)
    s3.answer = answer
    with directory_at(f"{s3.url}/run") as directory:
        write_checkpoint(directory.staging, "first", 1, {"state": b"1"}).rename(directory.checkpoints / "first")
    with directory_at(f"{s3.url}/run") as directory:
        directory.fetch(directory.checkpoints / "first")
        assert (directory.checkpoints / "first/state").read_bytes() == b"1"


def test_the_lease_is_renewed_while_every_transfer_is_busy(s3, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_S", 0.1)
    monkeypatch.setitem(fsspec.config.conf["s3"], "config_kwargs", {"max_pool_connections": 1})
    busy, renewed = threading.Event(), threading.Semaphore(0)
    waited = []

    def answer(request):
        if request.command == "PUT" and request.key.endswith("/state"):
            busy.set()
            waited.append(renewed.acquire(timeout=100) and renewed.acquire(timeout=100))
        elif request.command == "PUT" and request.key.endswith(".lock") and busy.is_set():
            renewed.release()
        return request.forward()

    s3.answer = answer
    with directory_at(f"{s3.url}/run") as directory:
        write_checkpoint(directory.staging, "first", 1, {"state": b"1"}).rename(directory.checkpoints / "first")
    assert waited == [True]


def test_the_next_driver_drops_the_unfinished_uploads_of_this_run_only(s3, monkeypatch):
    monkeypatch.setattr("shoal._runs.remote_run.uploader.PATIENCE_S", 0)
    others = ["run-2/checkpoints/first/state", "run/checkpoints/first/mine", "run/model/model.gguf"]
    for name in others:
        s3.fs.call_s3("create_multipart_upload", Bucket=BUCKET, Key=f"{s3.url.split('/', 3)[3]}/{name}")
    is_down = threading.Event()

    def answer(request):
        if "partNumber" in request.path:
            is_down.set()
        return (
            error_answer(500, "InternalError") if is_down.is_set() and "lock" not in request.key else request.forward()
        )

    s3.answer = answer
    with pytest.raises(StorageError), directory_at(f"{s3.url}/run") as directory:
        write_checkpoint(directory.staging, "first", 1, {"state": DATA}).rename(directory.checkpoints / "first")
    s3.answer = lambda request: request.forward()
    wait_for(lambda: "run/checkpoints/first/state" in unfinished(s3), "the abandoned upload")
    with directory_at(f"{s3.url}/run"):
        pass
    assert unfinished(s3) == others and s3.read("run/checkpoints/first/state") == DATA

    s3.answer = lambda request: error_answer(403, "AccessDenied") if "uploads" in request.path else request.forward()
    with directory_at(f"{s3.url}/run") as directory:
        assert (directory.checkpoints / "first").exists()
