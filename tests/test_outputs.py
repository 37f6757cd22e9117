"""At a path that the user names, an earlier output of Shoal's is replaced, and anything else is refused."""

import os
import threading

import fsspec
import pytest

from shoal._runs.run_directory import RunDirectory, Status
from shoal.errors import CheckpointError, ConfigError
from shoal.queue import SampleQueue
from shoal.train import Checkpoint
from tests.cli.conftest import shoal  # noqa: F401

MINE = '{"text": "my only copy"}\n'
QUEUE = ["bench", "queue", "--config", "debug", "--rounds", 1, "--shards", 1]


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run").mkdir()
    RunDirectory(tmp_path / "run").write_status(Status(state="finished"))
    return tmp_path / "run"


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("data.jsonl", ["report", "run", "--output", "data.jsonl"]),
        ("data.jsonl", ["report", "run", "--output", "link"]),
        ("run/report.html", ["report", "run"]),
        ("data.jsonl", [*QUEUE, "--output", "data.jsonl"]),
        ("data.jsonl", ["bench", "offload", "--output", "data.jsonl"]),
        ("put_done.flag", [*QUEUE, "--profile"]),
    ],
)
def test_a_command_refuses_a_users_file_before_its_work(shoal, run, name, words):  # noqa: F811
    (mine := run.parent / name).write_text(MINE)
    (run.parent / "link").symlink_to(mine)
    done = shoal(*words, expect=2)
    assert "that Shoal wrote, so it is left as it is" in done.err and not done.out and mine.read_text() == MINE


@pytest.mark.parametrize("words", [["report", "run"], QUEUE], ids=["report", "bench"])
def test_a_command_replaces_an_empty_file_and_its_own_output_through_a_link(shoal, run, words):  # noqa: F811
    (out := run.parent / "out").touch(0o600)  # as `mktemp` makes it
    (link := run.parent / "link").symlink_to(out)
    shoal(*words, "--output", link)
    out.write_text(out.read_text() + "stale")
    shoal(*words, "--output", link)
    assert link.is_symlink() and out.read_text() and not out.read_text().endswith("stale")
    assert out.stat().st_mode & 0o777 == 0o600


def test_a_report_goes_into_a_pipe_and_does_not_replace_it(shoal, run):  # noqa: F811
    os.mkfifo(pipe := run.parent / "pipe")
    read = []
    (reader := threading.Thread(target=lambda: read.append(pipe.read_text()), daemon=True)).start()
    shoal("report", run, "--output", pipe)
    reader.join(60)
    assert pipe.is_fifo() and "finished" in read[0]


def test_a_report_at_a_url_replaces_only_a_report(shoal, tmp_path):  # noqa: F811
    store, url = fsspec.filesystem("memory"), f"memory://{tmp_path.name}/run"
    store.pipe(f"{url}/status.json", b'{"format": 1, "state": "finished"}')
    shoal("report", url)
    shoal("report", url)
    store.pipe(f"{url}/report.html", mine := b"<!DOCTYPE html><title>Mine</title>")
    assert "is not a report" in shoal("report", url, expect=2).err and store.cat(f"{url}/report.html") == mine


def test_a_snapshot_replaces_only_a_snapshot(tmp_path):
    (mine := tmp_path / "data.jsonl").write_text(MINE)
    with SampleQueue.start(1) as queue:
        queue.snapshot(tmp_path / "snapshot")
        queue.snapshot(tmp_path / "snapshot")
        with pytest.raises(ConfigError, match="is not a queue's snapshot"):
            queue.snapshot(mine)
    assert mine.read_text() == MINE


@pytest.mark.parametrize("at_url", [False, True])
def test_a_copy_of_a_checkpoint_replaces_only_an_unchanged_copy(tmp_path, at_url):
    def checkpoint(text):
        place = f"memory://{tmp_path.name}/{text}" if at_url else str(tmp_path / text)
        for name, data in {"inner/weights": text, "z": text, ".shoal-checkpoint.json": "{}"}.items():
            with fsspec.open(f"{place}/{name}", "w") as file:
                file.write(data)
        return Checkpoint(place)

    try:
        os.setxattr(tmp_path, "user.test", b"")
    except OSError:
        pytest.skip("this file system has no extended attributes, so every file that differs is refused")
    best = tmp_path / "best"
    for text in ("first", "second"):
        assert checkpoint(text).to_directory(best) == str(best)
        assert (best / "inner/weights").read_text() == text and sorted(os.listdir(best)) == ["inner", "z"]  # noqa: PTH208
    (best / "z").write_text(MINE)
    with pytest.raises(CheckpointError, match="would overwrite: z"):
        checkpoint("third").to_directory(best)
    assert (best / "z").read_text() == MINE and (best / "inner/weights").read_text() == "second"
