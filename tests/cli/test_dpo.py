"""`shoal dpo` against the paper's formula in plain PyTorch, and through kills, resumes and sweeps."""

import copy
import itertools
import os
import shlex
import signal
from unittest import mock

import pytest
import torch
from transformers import AutoTokenizer

from shoal import recipes
from shoal._base import fault_points
from shoal.recipes._dpo.recipe import DPO
from tests.cli import reference
from tests.cli.conftest import metrics, write_rows
from tests.support import events, first_time, read_lines, status
from tests.test_docs import blocks

BETA, LR = 0.3, 1e-3
SETTINGS = ["--beta", BETA, "--lr", LR, "--schedule", "constant", "--batch-size", 4, "--micro-batch-tokens", 150]


def make_pairs(numbers):
    return [
        {"prompt": f"What is {n} + {n}?", "chosen": f"It is {2 * n}", "rejected": "no " * (n % 5 + 1)} for n in numbers
    ]


@pytest.fixture
def data(tmp_path):
    return write_rows(tmp_path / "pairs.jsonl", make_pairs(range(14)))


@pytest.fixture
def held_out(tmp_path):
    return write_rows(tmp_path / "held-out.jsonl", make_pairs(range(50, 55)))


@pytest.fixture
def dpo(shoal, dropout_model, data, tmp_path):
    def run(*words, expect=0):
        given = ["--model", dropout_model, "--data", data, "--out", tmp_path / "run", "--device", "cpu"]
        return shoal("dpo", *given, *SETTINGS, *words, expect=expect)

    return run


def plain_loss(policy, frozen, tokenizer, pairs):
    """Equation 7 of Rafailov et al. (2023)."""

    def logprob(model, prompt, answer):
        chat = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
        ids = tokenizer.apply_chat_template(chat, return_dict=False)
        start = len(tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True, return_dict=False))
        ids = torch.tensor(ids[: ids.index(tokenizer.eos_token_id, start) + 1])
        return model(ids[None]).logits[0, start - 1 : -1].log_softmax(1).gather(1, ids[start:, None]).sum()

    def log_ratio(pair, side):
        return logprob(policy, pair["prompt"], pair[side]) - logprob(frozen, pair["prompt"], pair[side])

    margins = torch.stack([log_ratio(pair, "chosen") - log_ratio(pair, "rejected") for pair in pairs])
    return -torch.log(torch.sigmoid(BETA * margins)).mean()


@pytest.mark.parametrize(
    "flags",
    [[], ["--workers", 2], ["--engine", "fsdp:d2"], ["--engine", "megatron:p2"]],
    ids=["whole", "workers", "fsdp", "megatron"],
)
def test_the_loss_is_the_papers_also_for_pairs_that_come_after_an_extension(
    dpo, model, data, held_out, tmp_path, flags
):
    """The third step's pairs, and the held-out ones, are scored once the weights have changed."""
    flags = [*flags, "--model", model, "--no-shuffle"]
    dpo(*flags, "--steps", 2)
    dpo(*flags, "--steps", 6, "--eval-data", held_out)

    policy, tokenizer, pairs = reference.load(model), AutoTokenizer.from_pretrained(model), read_lines(data)
    frozen, losses = copy.deepcopy(policy).requires_grad_(False), []
    optimizer = torch.optim.AdamW(policy.parameters(), LR, weight_decay=0)
    for start in itertools.islice(itertools.cycle(range(0, len(pairs), 4)), 6):
        (loss := plain_loss(policy, frozen, tokenizer, pairs[start : start + 4])).backward()
        torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
        optimizer.step(), optimizer.zero_grad(), losses.append(loss.item())
    run = tmp_path / "run"
    assert metrics(run, "loss") == pytest.approx(losses, abs=1e-4) and losses[-1] < 0.5
    assert metrics(run, "eval_loss")[-1] == pytest.approx(
        plain_loss(policy, frozen, tokenizer, read_lines(held_out)).item(), abs=1e-4
    )
    assert (metrics(run, "reward_margin")[0], metrics(run, "eval_reward_accuracy")[-1]) == (
        pytest.approx(0, abs=1e-5),
        1,
    )
    assert [event["message"].split()[3] for event in events(run, "reference")] == ["8", "11"]
    torch.testing.assert_close(reference.load(run / "model").state_dict(), policy.state_dict(), rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("flags", "tolerance"),
    [(["--deterministic"], 0), (["--deterministic", "--lora", 4], 0), (["--engine", "fsdp"], 1e-4)],
    ids=["whole", "lora", "fsdp"],
)
def test_kills_change_nothing(dpo, held_out, tmp_path, at_step, flags, tolerance):
    def kill(*ranks):
        workers = status(tmp_path / "run")["workers"]
        for rank in ranks:
            os.kill(workers[rank]["pid"], signal.SIGKILL)

    flags = [*flags, "--checkpoint-every", 2, "--eval-data", held_out]
    dpo(*flags, "--steps", 10, "--out", tmp_path / "calm")
    dpo(*flags, "--steps", 1, "--workers", 2)
    at_step.update({2: lambda: kill(0), 6: lambda: kill(0, 1)})
    assert dpo(*flags, "--steps", 10, "--workers", 2).err.count("was killed by SIGKILL") == 3
    for name in ("loss", "reward_chosen"):
        assert metrics(tmp_path / "run", name) == pytest.approx(metrics(tmp_path / "calm", name), rel=0, abs=tolerance)
    assert len(events(tmp_path / "run", "reference")) == 2


@pytest.mark.parametrize("engine", [None, "fsdp"])
def test_a_kill_while_the_first_weights_are_back_in_the_model(model, tmp_path, engine):
    def train(job):
        calls = itertools.count()

        def kill():
            if job.start and next(calls) == 1 and first_time(tmp_path / "killed"):
                os.kill(os.getpid(), signal.SIGKILL)

        fault_points.fault_hooks["scored"] = kill
        DPO.train(job)

    recipe = recipes.Recipe("dpo", DPO.loss, config=DPO.config, train=train, setup=DPO.setup)
    given = {"model": model, "data": make_pairs(range(40)), "batch_size": 2, "lr": LR, "schedule": "constant"}
    given |= {"device": "cpu", "progress": False, "engine": engine, "micro_batch_tokens": 50}
    calm = recipes.dpo(**given, out=tmp_path / "calm", steps=20)
    for steps in (2, 20):
        run = recipes.run_recipe(recipe, **given, out=tmp_path / "run", steps=steps, workers=2)
    assert events(run.path, "worker_lost")
    assert metrics(run.path, "loss") == pytest.approx(metrics(calm.path, "loss"), abs=1e-4)


def test_scoring_gives_way_to_steps_when_its_time_is_up(model, tmp_path):
    def train(job):
        mock.patch("shoal.recipes._run.reference._SECONDS_AT_ONCE", 0).start()
        DPO.train(job)

    recipe = recipes.Recipe("dpo", DPO.loss, config=DPO.config, train=train, setup=DPO.setup)
    given = {"model": model, "data": make_pairs(range(40)), "batch_size": 2, "lr": LR, "steps": 24}
    given |= {"device": "cpu", "progress": False, "deterministic": True, "eval_data": make_pairs(range(50, 70))}
    at_once = recipes.dpo(**given, out=tmp_path / "at-once")
    run = recipes.run_recipe(recipe, **given, out=tmp_path / "run", workers=2)
    assert len(events(run.path, "reference")) == 3
    for name in ("loss", "eval_loss"):
        assert metrics(run.path, name) == metrics(at_once.path, name)


@pytest.mark.gpu
@pytest.mark.parametrize("flags", [[], ["--lora", 4], ["--engine", "fsdp:d1"]], ids=["whole", "lora", "fsdp"])
def test_a_gpu_in_bfloat16_follows_the_cpu_through_an_extension(dpo, shoal, model, tmp_path, flags):
    flags = [*flags, "--model", model, "--workers", 1]
    dpo(*flags, "--steps", 4, "--out", tmp_path / "cpu")
    for steps in (2, 4):
        assert "cuda, bfloat16" in dpo(*flags, "--steps", steps, "--device", "auto").out
    assert metrics(tmp_path / "run", "loss") == pytest.approx(metrics(tmp_path / "cpu", "loss"), abs=0.05)
    assert shoal("chat", tmp_path / "run", "--prompt", "Hi", "--max-new-tokens", 2, "--device", "cuda").out


def test_a_resume_keeps_beta_and_dropout_is_refused(dpo):
    dpo("--steps", 1)
    assert "--beta was 0.3, and is now 0.5" in dpo("--steps", 2, "--beta", 0.5, expect=2).err
    assert "Leave it out" in dpo("--lora", 2, "--lora-dropout", 0.1, expect=2).err


def test_the_pages_commands_a_report_and_a_sweep(shoal, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "pairs.jsonl", make_pairs(range(20)))
    (block,) = blocks("dpo", "sh")  # of dpo.md
    lines = block.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(model)).splitlines()
    shown, trained = (shoal(*shlex.split(line)[1:]).out for line in lines)
    assert "line 1, rejected" in shown and "20 pairs" in shown and "with an accuracy of" in trained
    shoal("report", "runs/dpo")
    assert "reward_margin" in (tmp_path / "runs/dpo/report.html").read_text()

    settings = f'model = "{model}"\ndata = ["pairs.jsonl@2", "*.jsonl"]\neval_data = 0.2\nout = "sweep"\nsteps = 2\n'
    (tmp_path / "sweep.toml").write_text(settings + "beta = { grid = [0.1, 0.5] }")
    assert "eval_reward_accuracy" in shoal("tune", "sweep.toml").out and not events("sweep", "trial_failed")
