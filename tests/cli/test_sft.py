"""What `shoal sft` trains and exports, against plain PyTorch and transformers."""

import itertools
import os
import shutil
import signal

import pytest
import torch
from peft import PeftModel
from transformers import AutoTokenizer

from tests.cli import reference
from tests.cli.conftest import metrics, write_sums
from tests.data.tokenizers import GPT2, SMOLLM
from tests.support import GSM8K, events, status

ENGINES = [["--engine", "fsdp:d2", "--micro-batch-tokens", 100], ["--engine", "megatron:t2"]]
COMPILED = pytest.param(["--compile"], marks=pytest.mark.skipif(not shutil.which("g++"), reason="no C++ compiler"))


def weights(run):
    return reference.load(run / "model").state_dict()


@pytest.mark.parametrize(
    "flags",
    [
        [],
        ["--workers", 3, "--micro-batch-tokens", 100],
        ["--activation-checkpointing"],
        ["--deterministic"],
        *ENGINES,
        COMPILED,
    ],
    ids=["plain", "workers", "checkpointing", "deterministic", "fsdp", "megatron", "compiled"],
)
def test_losses_and_weights_match_a_plain_loop(sft, model, data, tmp_path, flags):
    held_out = write_sums(tmp_path / "held-out.jsonl", 5, seed=1)
    settings = ["--steps", 7, "--lr", 1e-3, "--warmup-steps", 2, "--weight-decay", 0.1, "--no-shuffle"]
    sft(*settings, "--eval-data", held_out, "--eval-every", 4, *flags)

    run, plain, rows = tmp_path / "run", reference.load(model), reference.encode(model, held_out)
    before = torch.no_grad()(reference.mean_loss)(plain, rows)
    losses = reference.train(
        plain, reference.encode(model, data), steps=7, batch_size=8, lr=1e-3, warmup=2, weight_decay=0.1
    )
    assert metrics(run, "step") == [1, 2, 3, 4, 5, 6, 7] and metrics(run, "epoch") == [1, 1, 1, 2, 2, 2, 3]
    assert metrics(run, "loss") == pytest.approx(losses, abs=1e-5)
    assert metrics(run, "initial_eval_loss") == pytest.approx([before], abs=1e-5)
    assert metrics(run, "eval_loss")[1:] == pytest.approx([reference.mean_loss(plain, rows)], abs=1e-5)
    torch.testing.assert_close(weights(run), plain.state_dict(), rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("flags", "tolerance"),
    [([], 1e-5), (["--deterministic"], 0), (["--deterministic", "--lora", 4], 0)],
    ids=["rounded", "exact", "lora"],
)
def test_kills_change_nothing_with_dropout_on(sft, dropout_model, tmp_path, at_step, flags, tolerance):
    def kill(*ranks):
        workers = status(tmp_path / "run")["workers"]
        for rank in ranks:
            os.kill(workers[rank]["pid"], signal.SIGKILL)

    flags = ["--model", dropout_model, "--steps", 12, "--micro-batch-tokens", 150, "--checkpoint-every", 4, *flags]
    sft(*flags, "--out", tmp_path / "calm")
    at_step.update({2: lambda: kill(0), 6: lambda: kill(0, 1), 9: lambda: kill(1)})
    done = sft(*flags, "--workers", 2)

    assert done.err.count("was killed by SIGKILL") == 4
    assert metrics(tmp_path / "run", "step") == list(range(1, 13))
    assert metrics(tmp_path / "run", "loss") == pytest.approx(metrics(tmp_path / "calm", "loss"), rel=0, abs=tolerance)
    torch.testing.assert_close(weights(tmp_path / "run"), weights(tmp_path / "calm"), rtol=0, atol=tolerance)


def test_a_sharded_run_survives_a_kill_and_goes_on_under_another_engine(sft, tmp_path, at_step):
    flags = ["--lr", 1e-3, "--schedule", "constant", "--checkpoint-every", 2, "--micro-batch-tokens", 150]
    sft(*flags, "--steps", 7, "--out", tmp_path / "calm")
    at_step[3] = lambda: os.kill(status(tmp_path / "run")["workers"][0]["pid"], signal.SIGKILL)
    assert "was killed by SIGKILL" in sft(*flags, "--steps", 5, "--engine", "fsdp:d2").err
    assert "--engine was fsdp:d2, and is now not given" in sft(*flags, "--steps", 7, expect=2).err
    sft(*flags, "--steps", 7, "--engine", "megatron:p2")
    assert metrics(tmp_path / "run", "loss") == pytest.approx(metrics(tmp_path / "calm", "loss"), abs=1e-5)
    torch.testing.assert_close(weights(tmp_path / "run"), weights(tmp_path / "calm"), rtol=0, atol=1e-5)
    assert AutoTokenizer.from_pretrained(tmp_path / "run" / "model").chat_template


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["fsdp:x2"], "no size of Shoal's"),
        (["fsdp:t4"], "Use t1 or t2"),
        (["megatron:t2", "--workers", 3], "Use --workers 4"),
        (["megatron", "--lora", 2], "use the FSDP engine"),
        (["fsdp", "--deterministic"], "Leave it or --engine out"),
    ],
)
def test_an_engine_that_cannot_work_is_refused_before_any_worker_starts(sft, tmp_path, flags, words):
    assert words in sft("--engine", *flags, expect=2).err
    assert not events(tmp_path / "run")


@pytest.mark.parametrize("engine", [[], ["--engine", "fsdp:t2"]], ids=["whole", "sharded"])
def test_lora_is_exported_merged_with_its_adapter_beside_it(sft, model, data, tmp_path, engine):
    sft("--lora", 4, "--lr", 1e-2, "--epochs", 3, "--eval-data", data, *engine)
    run, rows = tmp_path / "run", reference.encode(model, data)
    (before,), (after,) = metrics(run, "initial_eval_loss"), metrics(run, "eval_loss")
    adapted = PeftModel.from_pretrained(reference.load(model), run / "model" / "adapter")
    assert after < before - 0.1
    for exported in (reference.load(run / "model"), adapted):
        assert reference.mean_loss(exported, rows) == pytest.approx(after, abs=1e-4)


def test_bfloat16_follows_float32(sft, tmp_path):
    sft("--lr", 1e-3, "--out", tmp_path / "wide")
    sft("--lr", 1e-3, "--dtype", "bf16")
    wide, narrow = metrics(tmp_path / "wide", "loss"), metrics(tmp_path / "run", "loss")
    assert narrow != wide and narrow == pytest.approx(wide, abs=0.02)


def test_a_diverging_run_fails_with_finite_checkpoints(sft, tmp_path):
    done = sft("--lr", 1e30, "--steps", 10, "--checkpoint-every", 1, expect=1)
    assert "Lower the learning rate" in done.err and not (tmp_path / "run" / "model").exists()
    assert "Traceback" not in done.err and events(tmp_path / "run", "step_skipped")
    for path in (tmp_path / "run").glob("checkpoints/*/state.pt"):
        assert all(tensor.isfinite().all() for tensor in torch.load(path)["model"].values())


def test_a_model_without_a_chat_template_exports_the_one_it_was_trained_with(sft, tmp_path):
    done = sft("--model", GPT2, "--lora", 2, "--steps", 1, "--batch-size", 2)
    assert "no chat template" in done.err
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "run" / "model")
    chat = [{"role": "user", "content": "Hi"}]
    assert tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False) == "User: Hi\n\nAssistant:"


@pytest.mark.timeout(900)
@pytest.mark.skipif(not (GSM8K / "train.jsonl").exists(), reason=f"needs GSM8K in {GSM8K}")
@pytest.mark.slow
def test_smollm2_on_gsm8k_matches_a_plain_loop_and_its_held_out_loss_falls(sft, tmp_path):
    run, held_out = tmp_path / "run", tmp_path / "held-out.jsonl"
    with (GSM8K / "test.jsonl").open() as lines:
        held_out.write_text("".join(itertools.islice(lines, 6)))
    flags = ["--steps", 4, "--batch-size", 4, "--lr", 5e-5, "--no-shuffle", "--eval-data", held_out]
    sft("--model", SMOLLM, "--data", GSM8K / "train.jsonl", "--dtype", "float32", *flags)

    rows = reference.encode(SMOLLM, GSM8K / "train.jsonl", limit=16)
    losses = reference.train(reference.load(SMOLLM), rows, steps=4, batch_size=4, lr=5e-5)
    assert metrics(run, "loss") == pytest.approx(losses, abs=1e-4)
    (before,), (after,) = metrics(run, "initial_eval_loss"), metrics(run, "eval_loss")
    with torch.no_grad():
        exported = reference.mean_loss(reference.load(run / "model"), reference.encode(run / "model", held_out))
    assert exported == pytest.approx(after, abs=1e-4) and after < before - 0.05


@pytest.mark.gpu
@pytest.mark.parametrize("flags", [[], ["--lora", 4]], ids=["full", "lora"])
def test_a_gpu_trains_in_bfloat16_through_a_kill_and_follows_the_cpu(sft, tmp_path, at_step, flags):
    flags = ["--steps", 6, "--lr", 1e-3, "--checkpoint-every", 2, "--workers", 1, *flags]
    sft(*flags, "--out", tmp_path / "cpu")
    at_step[4] = lambda: os.kill(status(tmp_path / "run")["workers"][0]["pid"], signal.SIGKILL)
    assert "cuda, bfloat16" in sft(*flags, "--device", "auto").out
    assert metrics(tmp_path / "run", "loss") == pytest.approx(metrics(tmp_path / "cpu", "loss"), abs=0.05)
    assert weights(tmp_path / "run").keys() == weights(tmp_path / "cpu").keys()
