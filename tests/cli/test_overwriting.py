"""What a second command may and may not do to the files in `--out`."""

import json
import os
import shutil
import signal
from pathlib import Path

import huggingface_hub
import pytest

from shoal._data.tokenizer import load_tokenizer
from shoal.recipes._run import derived_defaults, launching
from shoal.recipes._run.publish import Publisher
from tests.cli.conftest import metrics, tiny_folder, write_sums
from tests.support import status


def put(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("mine")
    return path


def test_a_model_outlives_its_checkpoints(sft, tmp_path):
    run = tmp_path / "run"
    sft("--steps", 2)
    shutil.rmtree(run / "checkpoints")
    other = write_sums(tmp_path / "other.jsonl", 20, seed=5)
    assert "holds another run" in sft("--steps", 2, "--data", other, expect=2).err
    assert "has done 2 steps" in sft("--steps", 1, expect=2).err
    assert "already finished" in sft("--steps", 2).out


def test_a_finished_model_is_exported_again_only_if_it_is_missing(sft, tmp_path):
    run, weights = tmp_path / "run", tmp_path / "run" / "model" / "model.safetensors"
    sft("--steps", 2)
    notes, exported = put(run / "model" / "README.md"), weights.read_bytes()
    sft("--steps", 2)
    assert notes.exists() and status(run)["state"] == "finished"

    (run / "status.json").write_text(json.dumps(status(run) | {"state": "stopped"}))
    assert "Done. The model is in" in sft("--steps", 2).out
    assert notes.exists() and status(run)["state"] == "finished"

    for remove in (weights.unlink, lambda: shutil.rmtree(weights.parent)):
        remove()
        sft("--steps", 2)
        assert weights.read_bytes() == exported


@pytest.mark.parametrize("name", ["model/weights", "config.toml", "identity.json"])
def test_a_users_files_are_safe_after_a_failed_start(sft, tmp_path, name):
    sft("--max-length", 9999, expect=2)
    mine = put(tmp_path / "run" / name)
    assert name.partition("/")[0] in sft(expect=2).err and mine.read_text() == "mine"


@pytest.mark.parametrize("name", ["identity.json", ".staging/draft"])
def test_a_users_files_are_safe_in_a_folder_that_is_no_run(sft, tmp_path, name):
    mine = put(tmp_path / "run" / name)
    assert "is not a run directory" in sft(expect=2).err and mine.read_text() == "mine"


@pytest.mark.parametrize("lock", ["", "1234", "locked by an editor"])
@pytest.mark.parametrize("name", ["metrics.jsonl", "checkpoints/last/weights.pt", "samples/step-00000001.jsonl"])
def test_another_programs_lock_does_not_make_a_folder_a_run(sft, tmp_path, lock, name):
    mine = put(tmp_path / "run" / name)
    (tmp_path / "run/.lock").write_text(lock)
    assert "is not a run directory" in sft(expect=2).err
    assert mine.read_text() == "mine" and (tmp_path / "run/.lock").read_text() == lock


def test_another_programs_lock_is_not_overwritten(sft, tmp_path):
    lock = put(tmp_path / "run/.lock")
    assert "overwrite its .lock" in sft(expect=2).err and lock.read_text() == "mine"


@pytest.mark.parametrize("name", ["model", "exports"])
def test_a_link_in_the_exports_way_is_refused_before_training(sft, tmp_path, name):
    run, elsewhere = tmp_path / "run", tmp_path / "elsewhere"
    run.mkdir(), elsewhere.mkdir()
    (run / name).symlink_to(elsewhere)
    assert f"{name} is a link" in sft("--steps", 1, expect=2).err
    assert (run / name).is_symlink() and not metrics(run, "step")


def test_a_run_does_not_replace_the_model_that_it_starts_from(sft, model, tmp_path):
    (tmp_path / "link").symlink_to(shutil.copytree(model, tmp_path / "run" / "model"))
    assert "would put its own model" in sft("--model", tmp_path / "link", expect=2).err


def test_a_refused_resume_spares_the_runs_tokens(sft, tmp_path):
    cache = tmp_path / "run" / ".tokens" / "train"
    sft("--steps", 1)
    (own,) = cache.glob("rows-*")
    sft("--steps", 1, "--max-length", 40, expect=2)
    assert own.exists()
    sft("--steps", 1)
    assert list(cache.glob("rows-*")) == [own]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_before_training_leaves_the_status_as_it_was(sft, tmp_path, monkeypatch, number):
    def signalled(*_):
        assert callable(signal.getsignal(number))
        signal.raise_signal(number)

    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "status.json").write_text('{"format": 1, "state": "finished"}')
    monkeypatch.setattr(launching, "fetch_weights", signalled)
    before = signal.signal(number, signal.SIG_DFL)
    try:
        sft(expect=128 + number)
        assert signal.getsignal(number) is signal.SIG_DFL
    finally:
        signal.signal(number, before)
    assert status(tmp_path / "run")["state"] == "finished"


def test_ctrl_c_during_the_export_says_where_the_model_is(sft, monkeypatch):
    on_end = Publisher.on_end

    def interrupted(publisher, result):
        os.kill(os.getpid(), signal.SIGINT)
        on_end(publisher, result)

    monkeypatch.setattr(Publisher, "on_end", interrupted)
    assert "Done. The model is in" in sft("--steps", 1, expect=130).out


def test_a_run_resumes_after_its_model_has_changed_on_the_hub(sft, model, tmp_path, monkeypatch):
    commits = [shutil.copytree(model, tmp_path / "first")]

    def snapshot(revision):
        return tmp_path / revision if revision else commits[-1]

    def download(_, file, revision):
        return Path(snapshot(revision), file)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(
        derived_defaults, "load_tokenizer", lambda _, revision, *rest: load_tokenizer(str(snapshot(revision)))
    )
    sft("--model", "org/name", "--steps", 1)
    commits.append(tiny_folder(tmp_path / "second", num_hidden_layers=3))
    sft("--model", "org/name", "--steps", 2)
    assert metrics(tmp_path / "run", "step") == [1, 2]
