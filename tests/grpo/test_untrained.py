"""A run in which no step had a gradient fails, whatever the recipe, and exports nothing."""

import math
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file, save_file

from shoal.recipes._run.no_gradient_check import untrained_error
from tests.cli.conftest import metrics, tiny_folder
from tests.grpo.conftest import reward
from tests.support import status

TRAINED = {"grad_norm": 0.5, "target_tokens": 9}
IDLE = {"grad_norm": math.nan, "target_tokens": 0, "skipped": True, "idle_groups": 1, "reward": 0.0, "failed": 0}


def assert_failed(run, done, cause):
    assert "error: No step had a gradient" in done.err and cause in done.err and "Done" not in done.out
    assert status(run)["state"] == "failed" and not (run / "model").exists()


def test_a_reward_that_is_always_none_fails_the_run_until_a_step_has_a_gradient(grpo, tmp_path):
    run, none = tmp_path / "run", "return [None] * len(completions)"
    for steps in (1, 1):  # the second finds nothing left to do
        assert_failed(run, grpo(*reward(tmp_path, none), "--steps", steps, expect=2), "Every reward gave None")
    grpo(*reward(tmp_path, "return [len(one) for one in completions]"), "--steps", 2, "--may-change", "reward")
    assert "Done" in grpo(*reward(tmp_path, none), "--steps", 3, "--may-change", "reward").out
    assert metrics(run, "unscored") == [16, 0, 16]


def test_equal_rewards_get_a_warning_and_fail_the_run_even_with_a_kl_penalty(grpo, tmp_path):
    done = grpo(*reward(tmp_path, "return [0.2] * len(completions)"), "--steps", 6, "--kl", 0.1, expect=2)
    assert done.err.count("warning") == 1 and "Nothing is being learnt: for 5 steps" in done.err
    assert_failed(tmp_path / "run", done, "had equal rewards")


def test_sft_fails_if_no_step_was_finite(shoal, data, tmp_path):
    file = tiny_folder(tmp_path / "model") / "model.safetensors"
    weights = load_file(file)
    weights["model.norm.weight"][0] = math.nan
    save_file(weights, file, {"format": "pt"})
    words = ["--model", file.parent, "--data", data, "--out", tmp_path / "run", "--device", "cpu", "--steps", 2]
    assert_failed(tmp_path / "run", shoal("sft", *words, expect=2), "not finite")


@pytest.mark.parametrize(
    ("rows", "peer", "cause"),
    [
        ({1: IDLE, 2: IDLE}, None, "equal rewards"),
        ({1: IDLE | {"reward": None}, 2: IDLE | {"reward": math.nan}}, None, "gave None"),
        ({1: IDLE | {"failed": 3}, 2: IDLE}, None, "failed on 3"),
        ({1: TRAINED | {"grad_norm": 0.0}, 2: TRAINED | {"grad_norm": 0.0}}, None, "any effect on the loss"),
        ({1: IDLE | {"truncated": 1}, 2: IDLE | {"truncated": 1}}, None, "--drop-truncated left out every"),
        ({1: TRAINED, 2: IDLE}, None, None),
        ({2: IDLE}, None, None),
        ({2: IDLE | {"swarm_tokens": 0}}, "address", "equal rewards"),
        ({2: IDLE | {"swarm_tokens": 80}}, "address", None),
        ({}, "address", None),
    ],
)
def test_only_a_whole_history_without_a_gradient_is_an_error(rows, peer, cause):
    job = SimpleNamespace(steps=2, peer=peer, config=SimpleNamespace(drop_truncated=True))
    error = untrained_error(job, [{"step": step, **row} for step, row in rows.items()])
    assert error is None if cause is None else cause in str(error)
