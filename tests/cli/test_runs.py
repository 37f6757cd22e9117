"""A run of `shoal sft` as its user meets it: progress, stopping, resuming, and the commands beside it."""

import contextlib
import json
import os
import pty
import re
import signal
import subprocess
import sys

import psutil
import pytest
import torch

from shoal._supervision.exceptions import Raised
from shoal._supervision.failure_budget import Failure
from shoal.errors import TrainingFailedError
from shoal.train._driver.failure_message import describe
from shoal.train._rules.actions import End
from tests.cli import reference
from tests.cli.conftest import metrics, tiny_folder, write_sums
from tests.support import events, is_alive, status, wait_for

ENDLESS = ["--steps", "1000000", "--schedule", "constant", "--warmup-steps", "0", "--deterministic"]


@contextlib.contextmanager
def live(model, data, run, **streams):
    """An endless run in a process of its own, which has done a few steps."""
    command = [sys.executable, "-m", "shoal", "sft", "--model", model, "--data", data, "--out", run, "--device", "cpu"]
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen(
        [*command, *ENDLESS], start_new_session=True, text=True, env=environment, **streams
    ) as driver:
        try:
            yield driver
        finally:
            driver.kill()


def reach(run, driver, step):
    wait_for(lambda: status(run)["step"] >= step or driver.poll() is not None, f"step {step}")
    assert driver.poll() is None


def test_a_live_run_is_watched_resized_interrupted_and_resumed(shoal, sft, model, data, tmp_path):
    run = tmp_path / "run"

    def workers():
        return json.loads(shoal("status", run, "--json").out)["workers"]

    with live(model, data, run, stdout=subprocess.PIPE) as driver:
        reach(run, driver, 3)
        (worker,) = workers()
        assert worker["rank"] == 0 and is_alive(worker["pid"]) and worker["node"]
        assert re.match(rf"running at step \d+ of 1000000\nrank 0  pid {worker['pid']}", shoal("status", run).out)
        assert "already live" in sft(expect=2).err
        assert len(psutil.Process(driver.pid).children()) == 1, "one fork server should do"
        for size in (3, 2):
            shoal("scale", run, size)
            wait_for(lambda size=size: len(workers()) == size == metrics(run, "workers")[-1], f"{size} workers")
        os.killpg(driver.pid, signal.SIGINT)
        output, _ = driver.communicate(timeout=120)
    assert driver.returncode == 130 and "The same command resumes" in output and "\x1b" not in output
    assert re.search(r"^step 1/1000000  loss \d\.\d+  [\d,]+ tokens/s  1 worker  \d+:\d\d:\d\d left$", output, re.M)
    assert "Only a live run" in shoal("scale", run, 2, expect=2).err

    stopped = status(run)["step"]
    assert status(run)["checkpoints"] == [f"step-{stopped:08d}"]
    assert f"at step {stopped} " in sft(*ENDLESS, "--steps", stopped + 3).out
    sft(*ENDLESS, "--steps", stopped + 3, "--out", tmp_path / "calm")
    assert metrics(run, "loss") == metrics(tmp_path / "calm", "loss")
    resumed, calm = (reference.load(folder / "model").state_dict() for folder in (run, tmp_path / "calm"))
    torch.testing.assert_close(resumed, calm, rtol=0, atol=0)


def test_a_terminal_gets_a_live_bar_and_a_killed_driver_shows_as_killed(shoal, model, data, tmp_path):
    screen, terminal = pty.openpty()
    with live(model, data, tmp_path / "run", stdout=terminal, stderr=terminal), os.fdopen(screen, "rb", 0) as shown:
        os.close(terminal)
        text = ""
        while len(set(re.findall(r"step (\d+)/1000000  loss [\d.]+  [\d,]+ tokens/s  1 worker", text))) < 2:
            text += shown.read(4096).decode(errors="replace")
    assert "\x1b[2K" in text
    assert shoal("status", tmp_path / "run").out.startswith("killed at step")


def test_a_finished_run_is_left_as_it_is_and_can_be_extended(sft, tmp_path):
    run = tmp_path / "run"
    sft("--steps", 3)
    first, exported = metrics(run, "loss"), (run / "model" / "model.safetensors").read_bytes()
    sft("--steps", 3)
    assert metrics(run, "loss") == first and (run / "model" / "model.safetensors").read_bytes() == exported
    sft("--steps", 5, "--workers", 2)
    assert metrics(run, "loss")[:3] == first and metrics(run, "step") == [1, 2, 3, 4, 5]
    assert (run / "model" / "model.safetensors").read_bytes() != exported


def test_another_run_is_refused_with_the_difference_and_nothing_is_touched(sft, tmp_path):
    run = tmp_path / "run"
    sft("--steps", 3)
    kept = ["config.toml", "metrics.jsonl", "status.json", "model/model.safetensors"]
    before = [(run / name).read_bytes() for name in kept]
    for flags, difference in [
        (["--batch-size", 4], "--batch-size was 8, and is now 4"),
        (["--data", write_sums(tmp_path / "other.jsonl", 20, seed=5)], r"--data was \S+sums.jsonl .* \S+other.jsonl"),
        (["--max-length", 40], "--data was .* and is now .*--max-length 40"),
        (["--model", tiny_folder(tmp_path / "deeper", num_hidden_layers=3)], r"--model was .* now \S+deeper"),
        (["--lora", 2], "--lora was 0, and is now 2"),
        (["--steps", 2], "has done 3 steps"),
    ]:
        assert re.search(difference, sft("--steps", 3, *flags, expect=2).err)
    assert [(run / name).read_bytes() for name in kept] == before


def test_the_same_data_and_model_under_other_names_resume(sft, model, data, tmp_path):
    sft("--steps", 2)
    moved = tmp_path / "moved.json"
    moved.write_text(json.dumps([json.loads(line) for line in data.read_text().splitlines()]), encoding="utf-16")
    (tmp_path / "link").symlink_to(model)
    sft("--steps", 3, "--data", moved, "--model", tmp_path / "link")
    assert "step-00000002" in events(tmp_path / "run", "regrouped")[-1]["message"]


def test_a_broken_row_is_named_before_any_worker_starts(sft, data, tmp_path):
    data.write_text(data.read_text() + '{"question": "1 + 1"}\n')
    assert re.search(r"sums.jsonl.*21.*answer", sft(expect=2).err)
    assert not events(tmp_path / "run")


def test_rows_with_nothing_to_train_are_counted(sft, data):
    data.write_text(data.read_text() + '{"question": "1 + 1", "answer": ""}\n' * 2)
    done = sft("--steps", 1)
    assert re.search(r"warning: sums.jsonl: Dropped 2 rows .*lines 21, 22", done.err) and "on 20 rows" in done.out


def test_data_shows_what_is_trained_and_keeps_control_codes_as_text(shoal, model, tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_text(json.dumps({"prompt": "[red]Hi\x1b[2J", "completion": "yes"}))
    assert "[red]Hi\\x1b[2J<close>\n<open>assistant\n[[yes<close>]]" in shoal("data", path, "--model", model).out
    shown = json.loads(shoal("data", path, "--model", model, "--json").out)
    assert shown["rows"] == 1 and shown["examples"][0]["segments"][-1] == {"text": "yes<close>", "trained": True}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--data", "absent.jsonl"], "absent.jsonl does not exist"),
        (["--model", "./absent"], "does not exist"),
        (["--max-length", 9999], "more than the model's 512 positions"),
        (["--out", "/proc/run"], "Cannot write the run directory"),
        (["--out", "caf\udce9"], "not valid UTF-8"),
        (["--data", "~nobodyx/rows"], "does not exist"),
        (["--model", "~nobodyx/model"], "does not exist"),
        (["--config", "~nobodyx/run.toml"], "Cannot read --config"),
    ],
)
def test_what_cannot_run_is_refused_with_the_cause(sft, flags, message):
    assert message in sft(*flags, expect=2).err


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_asking_for_a_gpu_that_is_not_there_fails(sft):
    assert "sees no GPU" in sft("--device", "cuda", expect=2).err


def test_what_is_no_run_has_no_status_and_no_size(shoal, data, tmp_path):
    for path in (tmp_path, data, "~nobodyx"):
        assert "is not a run directory" in shoal("status", path, expect=2).err
        shoal("scale", path, 1, expect=2)


@pytest.mark.parametrize(("workers", "asked"), [("1", "1 worker."), ("1:4", "1 to 4 workers.")])
def test_scale_says_what_it_asked_for(shoal, monkeypatch, workers, asked):
    monkeypatch.setattr("shoal.cli._scale.rescale", lambda *_: None)
    assert f"asks for {asked}" in shoal("scale", "run", workers).out


def test_a_foreseen_failure_keeps_its_memory_advice_and_loses_its_traceback(sft, monkeypatch):
    def fail(*_, **__):
        raised = Raised("CheckpointError", "Cannot allocate memory.", "Traceback", out_of_memory=True)
        error = describe(End("failed", "Training failed.", Failure("raised", "It raised.", raised)), "Lower it.", {})
        raise TrainingFailedError(error.text, error.type, error.message)

    monkeypatch.setattr("shoal.cli._train.run_on_screen", fail)
    assert sft(expect=1).err == "error: Cannot allocate memory.\nThe worker ran out of memory. Lower it.\n"


def test_a_worker_out_of_memory_names_the_setting_to_lower(sft, tmp_path, at_step):
    def starve():
        worker = psutil.Process(status(tmp_path / "run")["workers"][0]["pid"])
        worker.rlimit(psutil.RLIMIT_AS, (worker.memory_info().vms + (32 << 20),) * 2)

    data = tmp_path / "long.jsonl"
    data.write_text("".join(json.dumps({"text": "x" * size}) + "\n" for size in [5] * 1200 + [500] * 400))
    at_step[1] = starve
    done = sft("--data", data, "--no-shuffle", "--batch-size", 400, "--micro-batch-tokens", 10**6, expect=1)
    assert "ran out of memory. Lower --micro-batch-tokens" in done.err
