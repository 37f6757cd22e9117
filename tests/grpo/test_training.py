"""Whole runs of `shoal grpo` that nothing disturbs."""

import json
import re
import statistics

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from benchmarks.sides.variety import variety
from shoal.recipes._rollouts.setup import stop_ids
from shoal.rollouts._model_sampler import draw
from tests.cli.conftest import metrics, write_sums
from tests.cli.reference import load
from tests.grpo import reference
from tests.grpo.conftest import STOPS, VARIETY, assert_same_weights, policy_folder, reward, samples
from tests.support import GSM8K, events, read_lines, status


@torch.no_grad()
def complete(model, prompt, stream, stops):
    tokens = []
    while len(tokens) < 8 and not stops.intersection(tokens):
        logits = model(torch.tensor([prompt + tokens])).logits[:, -1]
        tokens.append(draw((logits / 0.7).softmax(1), [stream]).item())
    return tokens


def text_of(tokenizer, tokens):
    special = "|".join(re.escape(one.content) for one in tokenizer.added_tokens_decoder.values() if one.special)
    marked = re.sub(f"(?:{special})+", "\ue000", tokenizer.decode(tokens))
    return re.sub("(?<=[^\n])\ue000(?=[^\n])", "\n", marked).replace("\ue000", "")


def train_plainly(folder, data, batches, iterations=1, kl=0.0):
    """The weights, and each step's mean reward and loss. Of Shoal's, it uses only the drawing of a token."""
    model, first, tokenizer = load(folder).eval(), load(folder).eval(), AutoTokenizer.from_pretrained(folder)
    optimizer, figures = torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=0), []
    stops, questions = {*STOPS, 2, tokenizer.eos_token_id}, [row["question"] for row in read_lines(data)]
    for batch in range(batches):
        rows, rewards = [], []
        for place, question in enumerate(questions[4 * batch : 4 * batch + 4]):
            chat = [{"role": "user", "content": question}]
            prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
            streams = [np.random.RandomState([0, 0, 0, batch, place, number]) for number in range(4)]
            group = [complete(model, prompt, stream, stops) for stream in streams]
            texts = [text_of(tokenizer, [token for token in one if token not in stops]) for one in group]
            rewards += variety(texts)
            for tokens, advantage in zip(group, reference.advantages(rewards[-4:]), strict=True):
                proximal, initial = (reference.logprobs(one, prompt, tokens, 0.7).tolist() for one in (model, first))
                row = {"prompt": prompt, "tokens": tokens, "advantage": advantage}
                rows.append({**row, "proximal": proximal, "reference": initial})
        for _ in range(iterations):
            figures.append((statistics.fmean(rewards), reference.backward(model, rows, 0.7, kl)))
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    return model.state_dict(), *map(list, zip(*figures, strict=True))


@pytest.mark.parametrize(
    ("words", "iterations", "kl"),
    [
        ([], 1, 0),
        (["--workers", 2, "--micro-batch-tokens", 24, "--offload"], 3, 0.1),
        (["--samplers", 2, "--max-staleness", 0, "--activation-checkpointing"], 1, 0.1),
        (["--engine", "fsdp:d2", "--offload"], 2, 0.1),
        (["--engine", "megatron:t2", "--samplers", 1, "--max-staleness", 0], 1, 0),
        (["--engine", "fsdp:t2", "--samplers", 1, "--max-staleness", 0], 1, 0),
        (["--engine", "megatron:p2", "--offload"], 2, 0.1),
    ],
    ids=lambda value: " ".join(map(str, value)) if isinstance(value, list) else None,
)
def test_every_layout_trains_as_plain_pytorch_does(grpo, policy, data, tmp_path, words, iterations, kl):
    """A random model's text seldom encodes to the tokens that it came from, and this one's embeddings are tied."""
    run = tmp_path / "run"
    grpo("--steps", 2 * iterations, "--no-shuffle", "--iterations", iterations, "--kl", kl, *words)
    weights, rewards, losses = train_plainly(policy, data, 2, iterations, kl)
    assert metrics(run, "reward") == pytest.approx(rewards) and metrics(run, "loss") == pytest.approx(losses, abs=1e-5)
    assert max(metrics(run, "logprob_gap_max")) < 1e-4 and any(metrics(run, "clipped")) == (iterations > 1)
    # Adam gives a gradient that is nearly 0 a whole step, of 1e-3, in a direction that rounding decides.
    torch.testing.assert_close(load(run / "model").state_dict(), weights, rtol=0, atol=1e-4)
    assert "lm_head.weight" not in load_file(run / "model/model.safetensors")


@pytest.mark.parametrize("words", [["--samplers", 1, "--max-staleness", 0], ["--engine", "fsdp:d2"]], ids=str)
def test_lora_trains_alike_in_each_layout_and_its_reference_is_the_base(grpo, tmp_path, words):
    for out, own in (("whole", []), ("run", words)):
        grpo("--steps", 3, "--lora", 4, "--kl", 0.1, "--out", tmp_path / out, *own)
    first, *later = metrics(tmp_path / "run", "kl")
    assert first < 1e-9 and min(later) > 1e-6 and max(metrics(tmp_path / "run", "logprob_gap_max")) < 1e-4
    assert_same_weights(tmp_path / "run", tmp_path / "whole", 1e-4)
    assert (tmp_path / "run/model/adapter/adapter_model.safetensors").exists()


def test_the_reward_rises_with_samplers_that_run_ahead_and_everything_is_recorded(grpo, tmp_path):
    run, held_out = tmp_path / "run", write_sums(tmp_path / "held.jsonl", 6, seed=1)
    rewards = ["--reward", "regex:[a-z]@2", "--reward", f"{VARIETY}@0.1"]
    evaluation = ["--eval-data", held_out, "--eval-every", 8, "--eval-temperature", 1]
    done = grpo(*rewards, *evaluation, "--max-staleness", 2, "--steps", 20, "--lr", 0.01, "--max-new-tokens", 2)
    lines, saved = read_lines(run / "metrics.jsonl"), samples(run)
    assert statistics.fmean(metrics(run, "reward")[-3:]) > statistics.fmean(metrics(run, "reward")[:3]) + 0.8
    assert [line["step"] for line in lines if "eval_reward" in line] == [8, 16, 20]
    assert (
        lines[-1]["eval_reward/regex"] > lines[0]["initial_eval_reward/regex"] and "held-out reward" in done.out.lower()
    )
    assert 0 < max(metrics(run, "staleness")) <= 2 and max(filter(None, metrics(run, "logprob_gap"))) > 1e-3
    for line, rows in zip(lines, saved, strict=True):
        assert line["reward"] == pytest.approx(2 * line["reward/regex"] + 0.1 * line["reward/variety"])
        assert line["reward/regex"] == statistics.fmean(bool(re.search("[a-z]", row["completion"])) for row in rows)
        assert line["length"] == statistics.fmean(row["tokens"] for row in rows) and line["entropy"] > 0
        assert line["truncated"] == statistics.fmean(row["truncated"] for row in rows)
        assert line["staleness"] == statistics.fmean(line["step"] - 1 - row["version"] for row in rows)
    assert len(read_lines(run / "samples/eval-00000020.jsonl")) == 6


def test_stop_tokens_are_also_taken_from_a_text_config(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"eos_token_id": 3, "text_config": {"eos_token_id": [5, 6]}}))
    assert stop_ids(tmp_path, 1, None) == [1, 3, 5, 6]
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": 4, "top_k": 2}))
    assert stop_ids(tmp_path) == [3, 4, 5, 6]


def test_dropout_is_off_so_that_the_trainer_agrees_with_the_sampler(grpo, tmp_path):
    model = policy_folder(tmp_path / "gpt2", "gpt2", resid_pdrop=0.3, attn_pdrop=0.3, embd_pdrop=0.3)
    grpo("--model", model, "--steps", 2, "--activation-checkpointing")
    assert max(metrics(tmp_path / "run", "logprob_gap_max")) < 1e-4


def test_failed_samples_are_counted_and_when_most_fail_the_run_stops_until_the_reward_is_mended(grpo, data, tmp_path):
    run, early = tmp_path / "run", [row["question"] for row in read_lines(data)[:8]]
    faulty = f"return [1 / (len(c) % 4 * (p in {early})) for c, p in zip(completions, prompts)]"
    done = grpo(*reward(tmp_path, faulty), "--steps", 5, "--no-shuffle", expect=2)
    assert re.search(r"warning: The reward f raised ZeroDivisionError.*mine.py, line 2.*left out", done.err)
    assert re.search(r"error: Rewards failed on most samples: \d+ of the last \d+.*ZeroDivisionError", done.err)
    failed = [sum(len(row["completion"]) % 4 == 0 for row in rows) for rows in samples(run)[:2]]
    assert metrics(run, "failed")[:2] == failed and any(failed)
    assert all((row["advantage"] is None) == (row["error"] is not None) for row in samples(run)[0])

    stopped = status(run)["step"]
    grpo(*reward(tmp_path, "return [len(one) for one in completions]"), "--steps", 5, "--no-shuffle")
    assert metrics(run, "failed")[:2] == failed and events(run, "regrouped")[-1]["step"] == stopped


@pytest.mark.parametrize(
    ("body", "message"),
    [("return 1", "mine.py, line 1: f returned 1 for 4"), ("...\nimport absent", "mine.py, line 3: .* not import")],
)
def test_a_reward_that_cannot_work_fails_before_training(grpo, tmp_path, body, message):
    done = grpo(*reward(tmp_path, body), "--max-failures", -1, expect=2)
    assert re.search(message, done.err) and "Traceback" not in done.err and not metrics(tmp_path / "run", "step")


def test_a_reward_that_fails_on_every_held_out_prompt_stops_the_first_evaluation(grpo, data, tmp_path):
    done = grpo(*reward(tmp_path, "return 1 / 0"), "--eval-data", data, "--reward-workers", 1, expect=2)
    assert re.search("each of the first 8 prompts of --eval-data: f raised ZeroDivisionError", done.err)


def test_a_trl_reward_follows_the_run_across_a_resume_and_what_it_logs_is_recorded(grpo, policy, data, tmp_path):
    (tmp_path / "mine.py").write_text(
        "async def f(completions, completion_ids, trainer_state, log_metric, log_extra, **kwargs):\n"
        "    log_metric('step', trainer_state.global_step)\n"
        "    log_metric('epoch', trainer_state.epoch)\n"
        "    log_metric('of', trainer_state.max_steps)\n"
        "    log_extra('ids', completion_ids)\n"
        "    return [len(one[0]['content']) * level for one, level in zip(completions, kwargs['Level'])]\n"
    )
    rows = [{"prompt": [{"role": "user", "content": f"{n} + 1?"}], "Level": 2} for n in range(8)]
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    for steps in (1, 3):
        grpo("--reward", f"trl:{tmp_path}/mine.py:f", "--steps", steps, "--eval-data", data)
    run, tokenizer = tmp_path / "run", AutoTokenizer.from_pretrained(policy)
    assert [metrics(run, f"logged/{name}") for name in ("step", "epoch", "of")] == [[0, 1, 2], [0, 0.5, 1], [1, 3, 3]]
    assert metrics(run, "eval_logged/step") == [1, 3]
    for row in samples(run)[-1]:
        ids = row["extra"]["ids"]
        assert row["reward"] == 2 * len(row["completion"]) and len(ids) == row["tokens"]
        assert row["completion"] == text_of(tokenizer, ids if row["truncated"] else ids[:-1])


def test_one_bad_row_does_not_stop_a_run_that_resumes_at_it(grpo, data, tmp_path):
    bad = read_lines(data)[1]["question"]
    words = [*reward(tmp_path, f"return [len(c) / (prompts[0] != {bad!r}) for c in completions]"), "--no-shuffle"]
    for steps in (1, 3):
        grpo(*words, "--batch-size", 1, "--steps", steps)
    assert metrics(tmp_path / "run", "failed") == [0, 4, 0]


def test_answers_may_be_named_beside_messages_and_must_suit_the_reward(grpo, data, tmp_path):
    data.write_text(json.dumps({"messages": [{"role": "user", "content": "Well?"}], "gold": "yes"}))
    assert "cannot read the answer 'yes'" in grpo("--reward", "number", "--completion-column", "gold", expect=2).err
    grpo("--reward", "exact", "--reward", VARIETY, "--completion-column", "gold")
    assert samples(tmp_path / "run")[0][0]["answer"] == "yes"


def test_number_refuses_algebraic_answers_and_math_scores_them(grpo, data, tmp_path):
    answers = ["4", r"\frac{\sqrt{3}}{2}", "x + 1", "(3, 7)"]
    (file := tmp_path / "algebra.jsonl").write_text(
        "".join(json.dumps({"prompt": f"Task {n}", "answer": answer}) + "\n\n" for n, answer in enumerate(answers))
    )
    for words in (["--data", file], ["--data", file], ["--eval-data", file]):  # the second finds its tokens stored
        error = grpo("--reward", "number", *words, expect=2).err
        assert re.search(r"algebra.jsonl, line 3: .*sqrt.* 3 of 4 rows unscored. Use --reward math", error)
    assert not (tmp_path / "run/samples").exists()
    grpo("--reward", "math", "--reward", VARIETY, "--data", file, "--reward-workers", 1)
    assert {row["rewards"]["math"] for row in samples(tmp_path / "run")[0]} <= {0, 1}


def test_a_run_that_has_begun_is_resumed_with_answers_that_number_cannot_read(grpo, data, tmp_path, monkeypatch):
    data.write_text("".join(json.dumps({"prompt": "Well?", "answer": answer}) + "\n" for answer in ("4", "2x")))
    rewards = ["--reward", "number", "--reward", VARIETY]
    with monkeypatch.context() as earlier:  # as the versions that did not check
        earlier.setattr("shoal.rollouts.check_answers", lambda *_, **__: None)
        grpo(*rewards)
    assert "warning: sums.jsonl: --reward number cannot read the answer '2x'" in grpo(*rewards, "--steps", 2).err


def test_prompts_alone_will_do_and_long_ones_are_counted(grpo, data, tmp_path):
    data.write_text("".join(json.dumps({"prompt": "?" * size}) + "\n" for size in (3, 99, 4, 80)))
    assert "--reward number needs answers" in grpo("--reward", "number", expect=2).err
    done = grpo("--max-length", 40)
    assert re.search(r"Dropped 2 rows \(lines 2, 4\) whose prompt is too long.* leaves 32 tokens", done.err)
    assert {row["prompt"] for row in samples(tmp_path / "run")[0]} == {"???", "????"}
    assert "--temperature was 0.7, and is now 1" in grpo("--max-length", 40, "--temperature", 1, expect=2).err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--group-size", 1], "--group-size"),
        (["--temperature", 0], "--temperature"),
        (["--max-new-tokens", 512], "leaves no room for a prompt within the model's 512 positions"),
        (["--samplers", 0, "--max-staleness", 1], "needs --samplers"),
        (["--deterministic", "--max-staleness", 1], "needs --max-staleness 0"),
        (["--reward", "absent.py:f"], "Cannot read --reward absent.py"),
        (["--num-generations", 4], "--group-size"),
    ],
)
def test_what_cannot_run_is_refused_with_the_cause(grpo, words, message):
    assert message in grpo(*words, expect=2).err


@pytest.mark.skipif(not GSM8K.exists(), reason="needs GSM8K")
def test_gsm8k_is_read_as_it_is(grpo, tmp_path):
    rewards = ["--reward", "number", "--reward", VARIETY]
    grpo("--data", GSM8K / "test.jsonl", *rewards, "--steps", 1, "--no-shuffle", "--max-length", 512)
    first = samples(tmp_path / "run")[0][0]
    assert first["answer"] == read_lines(GSM8K / "test.jsonl")[0]["answer"]
    assert first["rewards"]["number"] in (0, 1)


@pytest.mark.parametrize(
    "words",
    [
        pytest.param([], marks=pytest.mark.gpu),
        pytest.param(["--lora", 4, "--kl", 0.1], marks=pytest.mark.gpu),
        pytest.param(["--engine", "fsdp:d1", "--kl", 0.1], marks=pytest.mark.gpu),
        pytest.param(["--engine", "megatron:d1"], marks=pytest.mark.gpu),
        pytest.param(["--samplers", 1, "--max-staleness", 0], marks=pytest.mark.gpu(2)),
    ],
    ids=str,
)
@pytest.mark.parametrize(("dtype", "gap"), [("float32", 1e-4), ("bfloat16", 0.2)])
def test_on_a_gpu_the_sampler_follows_the_trainer_through_offloads(grpo, tmp_path, words, dtype, gap):
    grpo("--device", "cuda", "--dtype", dtype, "--steps", 4, "--lr", 0.01, *words)
    assert max(metrics(tmp_path / "run", "logprob_gap_max")) < gap and all(metrics(tmp_path / "run", "grad_norm"))
