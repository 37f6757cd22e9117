"""Runs whose `storage_path` is a URL."""

import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch

from shoal._runs.remote_run import lease, uploader
from shoal.cli import main
from shoal.errors import CheckpointError, ConfigError, RunDirectoryError, StorageError, TrainingFailedError
from shoal.train import Callback, Checkpoint, CheckpointConfig, Result, get_checkpoint, report
from tests.cli.conftest import tiny_folder, write_sums
from tests.support import ROOT, fitting, wait_for
from tests.train import toy
from tests.train.s3 import error_answer

SEAL = ".shoal-checkpoint.json"


class Events(Callback):
    def __init__(self):
        self.seen = []

    def on_event(self, event):
        self.seen.append(event)

    def of(self, kind):
        return [event for event in self.seen if event["event"] == kind]


def lines(s3, name):
    return [json.loads(line) for line in s3.read(f"run/{name}").splitlines()]


def sealed(s3):
    return [name.partition("/")[0] for name in s3.names("run/checkpoints") if name.endswith(SEAL)]


def count(config):
    start = 0
    if checkpoint := get_checkpoint():
        start = int(Path(checkpoint.path, "inner", "count").read_text())
    for number in range(start + 1, config["to"] + 1):
        print("counting", number)
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "inner").mkdir()
            Path(folder, "inner", "count").write_text(str(number))
            Path(folder, f"only {number} [*]").write_text("")
            report({"count": number, "start": start}, Checkpoint.from_directory(folder), config.get("name"))
        if gate := config.get("gates", {}).get(number):
            wait_for(Path(config["folder"], gate).exists, "the gate")
    if config.get("reread"):
        report({"reread": Path(get_checkpoint().path, "inner", "count").read_text()})
    if config.get("fail"):
        raise ValueError("my bug")


def counter(folder, url, run=None, **config):
    return toy.trainer(
        folder, 1, function=count, run={"storage_path": url, "echo_logs": False, **(run or {})}, **config
    )


def test_a_run_resumes_from_s3_on_another_machine_after_its_driver_is_killed(s3, tmp_path, calm, monkeypatch, capsys):
    options = {"loop": {"deterministic": True}, "gates": {9: "gate"}, "run": {"storage_path": s3.url}}
    script = f"from tests.train.toy import Path, trainer; trainer(Path({str(tmp_path)!r}), 2, **{options}).fit()"
    with subprocess.Popen([sys.executable, "-c", script], cwd=ROOT) as driver:
        try:
            wait_for(lambda: "step-00000008" in sealed(s3), "the second checkpoint")
            monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "elsewhere"))
            with pytest.raises(RunDirectoryError, match=f"already live.*process {driver.pid}"):
                toy.trainer(tmp_path, 1, **options).fit()
            assert main(["scale", f"{s3.url}/run", "1"]) == 2
            assert "is running. Resize it on its driver's machine" in capsys.readouterr().err
        finally:
            driver.kill()
    shutil.rmtree(tmp_path / "cache")
    (tmp_path / "gate").touch()
    before = len(toy.notes(tmp_path, "step"))
    monkeypatch.setattr(lease, "_EXPIRY_S", 1)

    result = toy.trainer(tmp_path, 1, **options).fit()

    assert [note["index"] for note in toy.notes(tmp_path, "step")[before:] if note["world"] == 1] == [*range(8, 15)]
    toy.Outcome(torch.load(tmp_path / "weights.pt"), lines(s3, "metrics.jsonl")).assert_matches(calm(True), exact=True)
    assert (result.path, result.checkpoint.path) == (f"{s3.url}/run", f"{s3.url}/run/checkpoints/step-00000015")
    assert Result.from_path(result.path).checkpoint == result.checkpoint
    with result.checkpoint.as_directory() as folder:
        assert torch.load(Path(folder, "state.pt"))["step"] == 15
    assert main(["status", result.path]) == 0
    assert "finished at step 15 of 15" in capsys.readouterr().out
    assert not list((tmp_path / "elsewhere/shoal/runs").iterdir())
    assert ".control" not in s3.names("run")


@pytest.mark.parametrize("name", [None, "latest"])
def test_report_returns_once_stored_and_old_checkpoints_go(s3, tmp_path, name):
    keep = {"checkpoint_config": CheckpointConfig(2)}
    result = counter(tmp_path, s3.url, keep, to=3, name=name).fit()
    last = name or "checkpoint-000003"
    assert sealed(s3) == ([name] if name else ["checkpoint-000002", last])
    assert s3.names(f"run/checkpoints/{last}") == [SEAL, "inner/count", "only 3 [*]"]
    assert [event["event"] for event in lines(s3, "events.jsonl")].count("checkpoint_stored") == 3
    assert Path(result.checkpoint.to_directory(tmp_path / "out"), "inner/count").read_text() == "3"

    assert counter(tmp_path, s3.url, keep, to=4, name=name).fit().metrics == {"count": 4, "start": 3}
    assert b"counting 1" in s3.read("run/logs/worker-0.log") and b"counting 4" in s3.read("run/logs/worker-1.log")
    with pytest.raises(CheckpointError, match="not there"):
        Checkpoint(f"{s3.url}/run/checkpoints/checkpoint-000001").to_directory(tmp_path / "none")


def test_an_outage_stops_no_training_and_leaves_the_last_checkpoint_whole(s3, tmp_path):
    watcher = Events()
    run = {"checkpoint_config": CheckpointConfig(1), "callbacks": [watcher]}
    with fitting(counter(tmp_path, s3.url, run, to=4, gates={1: "down", 3: "up"})) as future:
        wait_for(lambda: watcher.of("checkpoint_stored"), "the first checkpoint")
        s3.refuses = lambda method, path: method == "PUT" and path.endswith("/count")
        (tmp_path / "down").touch()
        wait_for(lambda: len(watcher.of("checkpoint")) == 3 and watcher.of("storage_failed"), "training to go on")
        during = Result.from_path(f"{s3.url}/run").checkpoint
        assert Path(during.to_directory(tmp_path / "during"), "inner/count").read_text() == "1"
        s3.refuses = lambda method, path: False
        wait_for(lambda: watcher.of("storage_back"), "the storage to catch up")
        (tmp_path / "up").touch()
        future.result(100)
    assert {name.partition("/")[0] for name in s3.names("run/checkpoints")} == {"checkpoint-000004"}
    assert [row["count"] for row in lines(s3, "metrics.jsonl")] == [1, 2, 3, 4]


def test_what_an_outage_at_the_end_holds_back_is_uploaded_by_the_next_run(s3, tmp_path, monkeypatch):
    monkeypatch.setattr(uploader, "PATIENCE_S", 0.1)
    s3.refuses = lambda method, path: "checkpoints" in path
    with pytest.raises(StorageError, match=r"Cannot write s3://.*is kept in .*cache"):
        counter(tmp_path, s3.url, to=2).fit()
    s3.refuses = lambda method, path: False
    assert not sealed(s3)
    assert counter(tmp_path, s3.url, to=5, reread=True).fit().metrics == {"reread": "2"}
    assert len(sealed(s3)) == 5


def test_a_copy_left_by_a_failure_never_costs_what_is_stored(s3, tmp_path, monkeypatch):
    monkeypatch.setattr(uploader, "PATIENCE_S", 0.1)
    keep = {"checkpoint_config": CheckpointConfig(1)}
    s3.refuses = lambda method, path: method == "PUT" and path.endswith("events.jsonl")
    with pytest.raises(TrainingFailedError, match="my bug"):
        counter(tmp_path, s3.url, keep, to=1, fail=True).fit()
    s3.refuses = lambda method, path: False
    (manifest,) = tmp_path.glob(f"cache/shoal/runs/*/checkpoints/*/{SEAL}")
    manifest.write_text("")

    with fitting(counter(tmp_path, s3.url, keep, to=3, gates={2: "gate"})) as future:
        wait_for(lambda: sealed(s3) == ["checkpoint-000002"], "the run to go on from the stored checkpoint")
        wait_for(lambda: lines(s3, "metrics.jsonl")[-1] == {"count": 2, "start": 1}, "its metrics")
        (tmp_path / "cache").rename(tmp_path / "cleared")
        with pytest.raises(RunDirectoryError, match="has been deleted"):
            future.result(100)
    assert sealed(s3) == ["checkpoint-000002"]


def test_sft_exports_again_a_model_that_has_lost_a_file_and_keeps_it_when_extended(s3, tmp_path, capsys):
    model, data = tiny_folder(tmp_path / "model"), write_sums(tmp_path / "sums.jsonl", 8)
    filled = {"NAME": str(model), "train.jsonl": str(data), "s3://bucket/runs/first": f"{s3.url}/run"}
    lines = re.findall("^shoal (.*)", (ROOT / "docs/object-storage.md").read_text(), re.MULTILINE)
    command, status = ([filled.get(word, word) for word in line.split()] for line in lines)
    command += ["--steps", "2"]
    assert main(command) == main(status) == 0 and "finished at step 2" in capsys.readouterr().out
    weights = s3.read("run/model/model.safetensors")
    assert main(command) == 0 and f"already finished. The model is in {s3.url}/run/model" in capsys.readouterr().out
    s3.fs.rm_file(f"{s3.url}/run/model/model.safetensors")
    assert main(command) == 0
    assert s3.read("run/model/model.safetensors") == weights

    def versions():
        found = s3.fs.find(s3.url, detail=True)
        return {name: (info["ETag"], info["LastModified"]) for name, info in found.items() if ".lock" not in name}

    before, other = versions(), write_sums(tmp_path / "other.jsonl", 8, seed=1)
    assert main([*command, "--data", str(other)]) == 2 and versions() == before

    mine = ["README.md", "model.gguf", ".git/HEAD"]
    for name in mine:
        s3.write(f"run/model/{name}", b"mine")
    assert main([*command[:-1], "4"]) == 0
    assert s3.read("run/exports/step-2/model.safetensors") == weights != s3.read("run/model/model.safetensors")
    assert [s3.read(f"run/model/{name}") for name in mine] == [b"mine"] * 3


def test_a_checkpoint_damaged_in_the_bucket_is_set_aside_there(s3, tmp_path):
    counter(tmp_path, s3.url, to=3).fit()
    s3.fs.pipe_file(f"{s3.url}/run/checkpoints/checkpoint-000003/inner/count", b"9")
    s3.fs.rm_file(f"{s3.url}/run/checkpoints/checkpoint-000002/inner/count")
    with pytest.raises(CheckpointError, match="inner/count is missing"):
        Checkpoint(f"{s3.url}/run/checkpoints/checkpoint-000002").to_directory(tmp_path / "out")
    assert counter(tmp_path, s3.url, to=2).fit().metrics == {"count": 2, "start": 1}
    aside = [name for name in s3.names("run/damaged") if name.startswith("checkpoint-000003") and "count" in name]
    assert [s3.read(f"run/damaged/{name}") for name in aside] == [b"9"]
    assert sealed(s3) == ["checkpoint-000001", "checkpoint-000004"]


def test_a_driver_that_has_been_replaced_stops_its_run(s3, tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_S", 0.1)
    with fitting(counter(tmp_path, s3.url, to=3, gates={1: "gate"})) as future:
        wait_for(lambda: sealed(s3), "a checkpoint")
        theirs = json.dumps({"token": "theirs", "holder": "process 7 on other", "time": 0, "live": True}).encode()
        s3.write("run/.lock", theirs)
        with pytest.raises(RunDirectoryError, match=r"process 7 on other.*has taken over"):
            future.result(100)
    assert sealed(s3) == ["checkpoint-000001"] and s3.read("run/.lock") == theirs


def test_unusable_storage_is_refused_before_any_worker_starts(s3, tmp_path):
    s3.fs.pipe_file(f"{s3.url}/run/metrics.jsonl", b"mine")
    s3.write("locked/run/.lock", b"mine")
    s3.write("sampled/run/samples/step-00000001.jsonl", b"mine")
    s3.answer = lambda request: error_answer(404, "NoSuchBucket") if "no-such" in request.key else request.forward()
    for url, error, text in [
        (f"{s3.url}/locked", RunDirectoryError, "would overwrite its .lock"),
        (f"{s3.url}/sampled", RunDirectoryError, "would overwrite its samples"),
        (s3.url, RunDirectoryError, "would overwrite its metrics.jsonl"),
        ("s3://no-such-bucket", RunDirectoryError, "Cannot write the run directory s3://no-such-bucket/run.*NoSuchB"),
        ("nonsense://place", ConfigError, "Cannot open nonsense://place/run"),
    ]:
        with pytest.raises(error, match=text):
            toy.trainer(tmp_path, 1, run={"storage_path": url}).fit()
    s3.refuses = lambda method, path: method == "PUT"
    with pytest.raises(RunDirectoryError, match="Cannot write the run directory"):
        toy.trainer(tmp_path, 1, run={"storage_path": f"{s3.url}/other"}).fit()
    assert s3.names("run") == ["metrics.jsonl"] and not toy.notes(tmp_path, "entered")
    with pytest.raises(RunDirectoryError, match=r"s3://.*/nothing is not a run directory"):
        Result.from_path(f"{s3.url}/nothing")


def test_a_file_url_is_a_local_folder(tmp_path):
    assert counter(tmp_path, f"file://{tmp_path}", to=1).fit().path == str(tmp_path / "run")
