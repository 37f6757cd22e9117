"""A run that goes on with more steps, other held-out data or other settings."""

import itertools
import random
import shutil
import tomllib

import pytest
import torch

from shoal._step.lr_schedule import learning_rate, warm_up_again
from shoal.engine import OptimizerConfig
from tests.cli import reference
from tests.cli.conftest import metrics, write_sums
from tests.support import events, read_lines


def config_of(run):
    return tomllib.loads((run / "config.toml").read_text())


def held_out_loss(run, model, file):
    with torch.no_grad():
        return pytest.approx(
            reference.mean_loss(reference.load(run / "model"), reference.encode(model, file)), abs=1e-5
        )


@pytest.mark.parametrize("flags", [[], ["--engine", "fsdp:d2"]], ids=["whole", "sharded"])
def test_an_extension_warms_up_again_and_trains_at_the_rates_that_it_reports(sft, tmp_path, flags):
    run = tmp_path / "run"
    sft("--steps", 12, "--lr", 1e-2, *flags)
    last = reference.load(run / "model").state_dict()
    sft("--steps", 13, "--lr", 1e-2, "--warmup-steps", 12, *flags)  # whose own rate for that step is the peak
    before, after = metrics(run, "lr")[-2:]
    assert after == 2 * before < 1e-3
    # AdamW moves no weight by much more than the rate.
    moved = max((one - last[name]).abs().max() for name, one in reference.load(run / "model").state_dict().items())
    assert after / 10 < moved < 2 * after


def test_a_cosine_run_of_40_steps_that_is_extended_to_80_climbs_back_to_its_schedule():
    short, long = (OptimizerConfig(1.0, schedule="cosine", warmup_steps=n) for n in (1, 2))
    last = learning_rate(short, 39, 40)
    assert learning_rate(long, 40, 80) / last > 300
    assert warm_up_again(long, 40, last, 80) == {40 + n: last * 2 ** (n + 1) for n in range(7)}


@pytest.mark.parametrize("seed", range(5))
def test_a_resume_changes_no_rate_and_an_extension_never_jumps(seed):
    chance = random.Random(seed)
    for _ in range(100):
        schedule, steps = chance.choice(["cosine", "linear", "constant"]), chance.randint(2, 200)
        first = OptimizerConfig(chance.random(), schedule=schedule, warmup_steps=chance.randrange(steps))
        start = chance.randint(1, steps)
        last = learning_rate(first, start - 1, steps)
        assert warm_up_again(first, start, last, steps) == {}

        total = steps + chance.randint(1, 500)
        second = OptimizerConfig(first.lr, schedule=schedule, warmup_steps=chance.randrange(30))
        climb = warm_up_again(second, start, last, total)
        rates = [last, *(climb.get(step, learning_rate(second, step, total)) for step in range(start, total))]
        assert all(b <= a + min(a, first.lr / (second.warmup_steps + 1)) + 1e-9 for a, b in itertools.pairwise(rates))
        for step, rate in itertools.islice(climb.items(), 3):  # stopped on the way up
            assert warm_up_again(second, step + 1, rate, total) == {n: one for n, one in climb.items() if n > step}


@pytest.mark.parametrize("flags", [[], ["--engine", "fsdp:d2"]], ids=["whole", "sharded"])
def test_a_finished_run_is_evaluated_once_on_held_out_data_that_comes_late(sft, model, tmp_path, flags):
    run, held_out = tmp_path / "run", write_sums(tmp_path / "held.jsonl", 6, seed=1)
    sft("--steps", 2, *flags)
    lines, config, weights = read_lines(run / "metrics.jsonl"), config_of(run), run / "model/model.safetensors"
    written = weights.stat().st_mtime_ns

    done = sft("--steps", 2, "--eval-data", held_out, "--micro-batch-tokens", 77, *flags)
    assert "Held-out loss after step 2" in done.out and "Fine-tuning" not in done.out
    assert read_lines(run / "metrics.jsonl") == [
        lines[0],
        lines[1] | {"eval_loss": held_out_loss(run, model, held_out)},
    ]
    assert config_of(run) == config | {"eval_data": str(held_out)} and weights.stat().st_mtime_ns == written
    assert "already finished" in sft("--steps", 2, "--eval-data", held_out, *flags).out


def test_a_finished_run_without_its_last_checkpoint_says_how_to_evaluate_its_model(sft, tmp_path):
    flags = ["--steps", 2, "--checkpoint-every", 1, "--eval-data", write_sums(tmp_path / "first.jsonl", 3)]
    sft(*flags)
    shutil.rmtree(tmp_path / "run/checkpoints/step-00000002")
    assert "already finished" in sft(*flags).out
    refused = sft("--steps", 2, "--eval-data", write_sums(tmp_path / "held.jsonl", 2), expect=2)
    assert f"--model {tmp_path}/run/model" in refused.err


def test_each_held_out_set_has_a_curve_of_its_own(sft, model, tmp_path):
    run = tmp_path / "run"
    first, second = (write_sums(tmp_path / f"held-{n}.jsonl", 5, seed=n) for n in (1, 2))

    def steps(name):
        return [row["step"] for row in read_lines(run / "metrics.jsonl") if name in row]

    sft("--steps", 2, "--eval-data", first)
    at_2 = held_out_loss(run, model, second)
    assert "eval2_" in sft("--steps", 4, "--eval-data", second).err
    assert steps("eval_loss") == [2] and steps("eval2_loss") == [2, 4]
    assert metrics(run, "eval2_loss") == [at_2, held_out_loss(run, model, second)]

    sft("--steps", 5, "--eval-data", first.rename(tmp_path / "moved.jsonl"))
    assert steps("eval_loss") == [2, 5] and steps("eval2_loss") == [2, 4] and steps("step") == [1, 2, 3, 4, 5]


def test_the_config_has_only_settings_that_a_step_used(sft, tmp_path):
    run = tmp_path / "run"
    sft("--steps", 2)
    before = (run / "config.toml").read_bytes()
    shutil.rmtree(run / "model")
    sft("--steps", 2, "--warmup-steps", 1, "--micro-batch-tokens", 50, "--activation-checkpointing")
    assert (run / "model/model.safetensors").exists() and (run / "config.toml").read_bytes() == before

    sft("--steps", 3, "--micro-batch-tokens", 50)
    assert (config_of(run)["steps"], config_of(run)["micro_batch_tokens"]) == (3, 50)
    (changed,) = events(run, "settings_changed")
    assert changed["message"].startswith("After step 2, --steps is 3, and was 2; --micro-batch-tokens is 50, and was ")
