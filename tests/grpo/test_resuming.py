"""The last evaluation of a run is made, whatever interrupts it."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.cli.conftest import metrics
from tests.support import read_lines, status, wait_for

HELD = """
import pathlib, time

def f(completions, gate, trainer_state):
    while trainer_state.global_step == 2 and (path := pathlib.Path(gate[0])).exists():
        path.with_suffix(".held").touch()
        time.sleep(0.01)
    return [len(set(one)) for one in completions]
"""


@pytest.fixture
def interrupted(grpo, tmp_path):
    """Runs two steps, and calls `interrupt` while the reward holds up the last evaluation."""
    (code := tmp_path / "code").mkdir()
    (code / "held.py").write_text(HELD)
    (gate := tmp_path / "gate").touch()
    (data := tmp_path / "prompts.jsonl").write_text(
        "".join(json.dumps({"prompt": f"{n} + 1", "gate": str(gate)}) + "\n" for n in range(4))
    )
    flags = [
        "--data",
        data,
        "--eval-data",
        data,
        "--reward",
        f"{code}/held.py:f",
        "--reward-timeout",
        600,
        "--steps",
        2,
    ]

    def run(interrupt, *words, expect=0):
        def meanwhile():
            try:
                wait_for(gate.with_suffix(".held").exists, "the last evaluation")
                interrupt()
            finally:
                gate.unlink(missing_ok=True)

        with ThreadPoolExecutor(1) as pool:
            other = pool.submit(meanwhile)
            done = grpo(*flags, *words, expect=expect)
        other.result()
        return done

    return run


def assert_evaluated(run):
    rewards = [line["reward"] for line in read_lines(run / "samples/eval-00000002.jsonl")]
    assert metrics(run, "step") == [1, 2] and len(rewards) == 4
    assert read_lines(run / "metrics.jsonl")[-1]["eval_reward"] == pytest.approx(sum(rewards) / 4)


def test_after_ctrl_c_the_resume_makes_the_last_evaluation(interrupted, tmp_path):
    def ctrl_c():
        os.kill(os.getpid(), signal.SIGINT)
        wait_for(lambda: any((tmp_path / "run/checkpoints").glob("step-*")), "the save")

    interrupted(ctrl_c, expect=130)
    assert not metrics(tmp_path / "run", "eval_reward")
    assert "Held-out reward after step 2" in interrupted(lambda: None).out
    assert_evaluated(tmp_path / "run")


def test_a_sharded_run_that_loses_a_replica_makes_the_last_evaluation(interrupted, tmp_path):
    def kill():
        lost = status(tmp_path / "run")["workers"][1]["pid"]
        os.kill(lost, signal.SIGKILL)
        wait_for(lambda: lost not in [worker["pid"] for worker in status(tmp_path / "run")["workers"]], "its loss")

    interrupted(kill, "--engine", "fsdp:d2r2")
    assert_evaluated(tmp_path / "run")
