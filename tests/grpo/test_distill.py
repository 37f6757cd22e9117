"""`shoal distill`: its loss, whole runs, and the teachers that it refuses."""

import copy
import re
import signal

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from shoal import recipes
from shoal.recipes import GRPOConfig
from shoal.recipes._distill import DistillConfig
from shoal.recipes._distill.recipe import distill_loss
from shoal.recipes._parse_settings import settings_of
from shoal.rollouts import Episode, EpisodeRow
from tests.cli.conftest import metrics, tiny_folder, write_sums
from tests.cli.reference import load
from tests.data.tokenizers import family_tokenizer
from tests.engine.models import save_tiny_model
from tests.grpo import reference
from tests.grpo.conftest import STOPS, samples
from tests.grpo.scripted import GAMES
from tests.grpo.test_faults import pids
from tests.grpo.test_training import complete
from tests.support import ROOT, events, read_lines, send


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return tiny_folder(tmp_path_factory.mktemp("teacher"), "qwen3", hidden_size=48)


@pytest.fixture
def distill(shoal, flags, teacher):
    return lambda *words, expect=0: shoal("distill", *flags[1:], "--teacher", teacher, *words, expect=expect)


def test_in_expectation_the_loss_and_its_gradient_are_those_of_the_reverse_kl():
    generator = torch.Generator().manual_seed(0)
    logits, teachers = torch.randn(9, generator=generator).requires_grad_(), torch.randn(9, generator=generator)
    student, teacher = logits.log_softmax(0), teachers.log_softmax(0)
    expected = torch.nn.functional.kl_div(teacher, student, reduction="sum", log_target=True)

    def loss_if_drawn(token):
        episode = Episode([], [token], [True], [student[token].item()], reference=[teacher[token].item()])
        row = EpisodeRow(None, None, episode, 1.0, 1, None, (0, 0))
        return distill_loss([student[token : token + 1]], [row], clip_low=0.2, clip_high=0.28, max_importance=2)[0]

    found = sum(student[token].exp().detach() * loss_if_drawn(token) for token in range(9))
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(one, logits, retain_graph=True) for one in (found, expected)))


def train_plainly(folder, teacher_folder, data, steps):
    model, teacher, tokenizer = load(folder).eval(), load(teacher_folder).eval(), AutoTokenizer.from_pretrained(folder)
    optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=0), []
    stops, questions = {*STOPS, 2, tokenizer.eos_token_id}, [row["question"] for row in read_lines(data)]
    for step in range(steps):
        own, teachers = [], []
        for place, question in enumerate(questions[4 * step : 4 * step + 4]):
            chat = [{"role": "user", "content": question}]
            prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
            for number in range(4):
                tokens = complete(model, prompt, np.random.RandomState([0, 0, 0, step, place, number]), stops)
                own.append(reference.logprobs(model, prompt, tokens, 0.7))
                teachers.append(reference.logprobs(teacher, prompt, tokens, 0.7))
        kl = (torch.cat(own) - torch.cat(teachers)).detach()
        (kl * torch.cat(own)).mean().backward()
        losses.append(kl.mean().item())
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict(), losses


@pytest.mark.parametrize(
    "words", [["--offload"], ["--engine", "fsdp:d2", "--samplers", 1, "--max-staleness", 0]], ids=str
)
def test_it_trains_as_plain_pytorch_does(distill, policy, teacher, data, tmp_path, words, at_step):
    run = tmp_path / "run"
    if "--samplers" in words:
        at_step[1] = lambda: send(signal.SIGKILL, pids(run, "sampler"))
    distill("--steps", 3, "--no-shuffle", "--reward-workers", 1, *words)
    weights, losses = train_plainly(policy, teacher, data, 3)
    assert metrics(run, "loss") == pytest.approx(losses, abs=1e-4) == metrics(run, "kl") and min(losses) > 0.01
    torch.testing.assert_close(load(run / "model").state_dict(), weights, rtol=0, atol=1e-4)
    assert len(events(run, "stage_lost")) == ("--samplers" in words) and not metrics(run, "reward")


def test_from_python_with_lora_and_turns_the_held_out_kl_falls_and_the_teacher_may_not_change(
    shoal, policy, teacher, data, tmp_path
):
    run, held_out = tmp_path / "run", write_sums(tmp_path / "held.jsonl", 48, seed=1)
    given = {"lora": 8, "lr": 0.01, "steps": 10, "max_new_tokens": 6, "env": f"{GAMES}:Echo", "max_turns": 2}
    recipes.distill(model=policy, teacher=teacher, data=data, eval_data=held_out, out=run, device="cpu", **given)
    assert metrics(run, "eval_loss")[-1] < 0.8 * metrics(run, "initial_eval_loss")[0]
    assert len(samples(run)[0][0]["transcript"]) == 4 and (run / "model/adapter").exists()
    error = shoal("distill", "--config", run / "config.toml", "--teacher", policy, "--steps", 11, expect=2).err
    assert f"--teacher was {teacher}" in error
    shoal("report", run)


@pytest.mark.parametrize(
    ("change", "rows", "message"),
    [
        (lambda tokenizer: tokenizer.add_tokens(["<new>"]), 1, "'<new>' is unknown to the student, and token 302 of"),
        (lambda tokenizer: None, -1, "the student can draw 302 tokens, and the teacher scores 301"),
    ],
)
def test_a_teacher_with_another_vocabulary_is_refused(distill, tmp_path, change, rows, message):
    tokenizer = copy.deepcopy(family_tokenizer("chatml"))
    save_tiny_model(tmp_path / "other", "llama", vocab_size=len(tokenizer) + rows)
    size = len(tokenizer)
    change(tokenizer)
    tokenizer.save_pretrained(tmp_path / "other")
    message = message.replace("302", str(size)).replace("301", str(size - 1))
    assert message in distill("--teacher", tmp_path / "other", expect=2).err and not metrics(tmp_path / "run", "step")


def test_the_manuals_command(shoal, policy, teacher, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("train", "test"):
        write_sums(tmp_path / f"{name}.jsonl", 4)
    page = (ROOT / "docs/distillation.md").read_text()
    words = re.search("```sh\nshoal (.*?)```", page, re.S)[1].replace("\\", "").split()
    done = shoal(*words, "--model", policy, "--teacher", teacher, "--max-new-tokens", 4, "--device", "cpu")
    assert "Held-out loss after step 1" in done.out and (tmp_path / "runs/student/model/config.json").exists()
    ours, grpos = settings_of(DistillConfig), settings_of(GRPOConfig)
    differing = [one.flag for name, one in (ours | grpos).items() if ours.get(name) != grpos.get(name)]
    assert differing and [flag for flag in differing if f"`{flag}" not in page] == []


def test_a_missing_teacher_a_short_one_and_a_reward_are_refused(distill, shoal, flags, tmp_path):
    assert "--teacher must be given" in shoal("distill", *flags[1:], expect=2).err
    assert "--teacher" in distill("--teacher", tmp_path / "nowhere", expect=2).err
    assert "there is no flag --reward" in distill("--reward", "exact", expect=2).err
    short = tiny_folder(tmp_path / "short", "gpt2", max_position_embeddings=16)
    assert "has room for 8" in distill("--teacher", short, expect=2).err
