"""Checkpoints and models for the tests of runs at URLs, made without workers."""

import json
import shutil
import uuid

import msgspec
import xxhash

from shoal._base.checksums import sum_file
from shoal._base.export_record import EXPORT_RECORD, ExportRecord
from shoal._runs.checkpoint_manifest import MANIFEST


def write_folder(path, files):
    shutil.rmtree(path, ignore_errors=True)
    for name, data in files.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_bytes(data)
    return path


def write_checkpoint(root, name, sequence, files):
    path = write_folder(root / "checkpoints" / name, files)
    sums = {file: sum_file(path / file) for file in files}
    manifest = {"sequence": sequence, "step": None, "history_rows": 0, "ranks": 1, "metrics": {}, "files": sums}
    body = msgspec.json.encode(manifest)
    envelope = {"format": 1, "xxh3": xxhash.xxh3_128_hexdigest(body), "manifest": msgspec.Raw(body)}
    (path / MANIFEST).write_bytes(msgspec.json.encode(envelope))
    return path


def write_model(root, step, files):
    path = write_folder(root / "model", files)
    record = ExportRecord(1, step, list(files), uuid.uuid4().hex, {file: sum_file(path / file) for file in files})
    (path / EXPORT_RECORD).write_bytes(msgspec.json.encode(record))


def whole_checkpoints(objects):
    """The sequence of each complete checkpoint among a run's objects, by its name. Each must match its checksums."""
    found = {}
    for name, data in objects.items():
        folder, _, file = name.rpartition("/")
        if file == MANIFEST and folder.startswith("checkpoints/"):
            manifest = json.loads(data)["manifest"]
            for file, written in manifest["files"].items():
                assert xxhash.xxh3_128_hexdigest(objects[f"{folder}/{file}"]) == written["xxh3"], f"{folder}/{file}"
            found[folder.removeprefix("checkpoints/")] = manifest["sequence"]
    return found
