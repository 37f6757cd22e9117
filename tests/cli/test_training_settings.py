"""LoRA's settings, QLoRA, the optimizers and another chat template, against peft, bitsandbytes and plain PyTorch."""

import json
import os
import signal

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig
from transformers.optimization import Adafactor

from shoal._lm import load_model
from tests.cli import reference
from tests.cli.conftest import metrics, tiny_folder, write_sums
from tests.support import status

loss_of = torch.no_grad()(reference.mean_loss)


@pytest.fixture
def held_out(tmp_path):
    return write_sums(tmp_path / "held-out.jsonl", 4, seed=1)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Its layers are whole blocks of 64 weights."""
    return tiny_folder(tmp_path_factory.mktemp("wide"), hidden_size=64, intermediate_size=128, head_dim=16)


def in_nf4(folder):
    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32)
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, quantization_config=settings, device_map="cpu"
    )


def changed(source, export):
    before, after = (load_file(folder / "model.safetensors") for folder in (source, export))
    return {name.split(".")[-2] for name in before if not torch.equal(before[name], after[name])}


@pytest.mark.parametrize(
    ("family", "modules", "expected", "flags"),
    [
        ("llama", "lm_head,norm", {"embed_tokens", "norm"}, []),
        ("llama", "lm_head,norm", {"embed_tokens", "norm"}, ["--engine", "fsdp:d2"]),
        ("qwen3", "embed_tokens,mlp", {"embed_tokens", "up_proj", "down_proj", "gate_proj"}, []),
        ("mixtral", "experts", {"w1", "w2", "w3"}, []),
    ],
    ids=["tied", "fsdp", "untied", "experts"],
)
def test_only_the_named_layers_and_modules_are_trained(sft, held_out, tmp_path, family, modules, expected, flags):
    base, export = tiny_folder(tmp_path / "base", family), tmp_path / "run/model"
    settings = ["--lora", 4, "--lora-target", "q_proj", "--lora-target", "v_proj", "--train-module", modules]
    sft("--model", base, *settings, "--lora-dropout", 0.1, "--lr", 1e-2, "--eval-data", held_out, *flags)
    assert changed(base, export) == {"q_proj", "v_proj", *expected}
    assert json.loads((export / "adapter/adapter_config.json").read_text())["lora_dropout"] == 0.1
    loss, rows = pytest.approx(metrics(tmp_path / "run", "eval_loss")[-1], abs=1e-4), reference.encode(base, held_out)
    assert loss_of(reference.load(export), rows) == loss
    assert loss_of(PeftModel.from_pretrained(reference.load(base), export / "adapter"), rows) == loss


def test_the_same_targets_in_another_spelling_resume(sft):
    sft("--lora", 2, "--lora-target", "v_proj,q_proj", "--steps", 1)
    assert "finished" in sft("--lora", 2, "--lora-target", "q_proj", "--lora-target", "v_proj", "--steps", 1).out


def test_loras_dropout_is_on_in_training(sft, tmp_path):
    for rate in (0, 0.5):
        sft("--lora", 4, "--lr", 1e-2, "--lora-dropout", rate, "--out", tmp_path / str(rate))
    without, with_it = (metrics(tmp_path / name, "loss") for name in ("0", "0.5"))
    assert without[0] == with_it[0] and without[1] != with_it[1]
    assert (
        "--lora-dropout was 0.5, and is now 0.0"
        in sft("--lora", 4, "--lr", 1e-2, "--out", tmp_path / "0.5", expect=2).err
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            "--lora 2 --lora-target query",
            "--lora-target query matches nothing in this model. Use down_proj, gate_proj, k_proj",
        ),
        ("--lora 2 --lora-target lm_head", "give --train-module"),
        ("--lora 2 --train-module head", "--train-module head matches nothing"),
        ("--lora 2 --train-module layers", "leaves no layer for an adapter"),
        ("--lora 2 --lora-target all-linear,lm_head", "stands alone"),
        ("--train-module lm_head", "--train-module needs --lora"),
        ("--quantize nf4", "Add --lora 16"),
        ("--quantize nf4 --lora 2 --engine fsdp", "needs the whole model"),
        ("--compile --engine fsdp", "--compile needs the whole model"),
        ("--compile --deterministic", "Leave out --compile or --deterministic"),
        ("--optimizer sgd --engine fsdp", "only AdamW's state"),
        ("--optimizer sgd --adam-beta2 0.9", "is for AdamW"),
        ("--final-lr 0.1", "It is a rate, not a share"),
        ("--final-lr 1e-6 --schedule constant", "needs a decay"),
        ("--chat-template gone.jinja", "does not exist"),
    ],
)
def test_a_setting_that_cannot_be_used_is_refused(sft, flags, message):
    assert message in sft(*flags.split(), expect=2).err


def test_nf4_takes_at_most_a_third_of_bfloat16(wide):
    model = load_model(str(wide), device=torch.device("cpu"), dtype="bfloat16", lora_rank=2, quantize=True)
    layers = [one for one in model.modules() if hasattr(one, "quant_storage") and not hasattr(one, "base_layer")]
    size = sum(one.weight.nbytes + one.weight.quant_state.absmax.nbytes for one in layers)
    assert len(layers) == 14 and size <= sum(2 * one.in_features * one.out_features for one in layers) / 3


def test_qlora_has_pefts_losses_and_survives_a_kill(sft, shoal, wide, data, held_out, tmp_path, at_step):
    run = tmp_path / "run"
    flags = ["--model", wide, "--lora", 4, "--quantize", "nf4", "--no-shuffle", "--eval-data", held_out]
    sft(*flags, "--lr", 0, "--steps", 1, "--out", tmp_path / "start")
    at_step[2] = lambda: os.kill(status(run)["workers"][0]["pid"], signal.SIGKILL)
    sft(*flags, "--lr", 1e-2, "--steps", 6, "--workers", 2, "--eval-every", 1)

    # peft stays in training mode, since bitsandbytes otherwise computes in bfloat16 on some CPUs.
    plain = PeftModel.from_pretrained(in_nf4(wide), tmp_path / "start/model/adapter", is_trainable=True).train()
    losses = reference.train(plain, reference.encode(wide, data), steps=6, batch_size=8, lr=1e-2)
    assert metrics(run, "loss") == pytest.approx(losses, abs=1e-3)
    attached, rows = (
        PeftModel.from_pretrained(in_nf4(wide), run / "model/adapter").train(),
        reference.encode(wide, held_out),
    )
    assert loss_of(attached, rows) == pytest.approx(metrics(run, "eval_loss")[-1], abs=1e-3)
    assert abs(loss_of(reference.load(wide), rows) - metrics(run, "initial_eval_loss")[0]) > 1e-3
    assert all(".lora_" in name for name in torch.load(next(run.glob("checkpoints/*/state.pt")))["model"])

    measured = json.loads(shoal("eval", "--model", wide, "--data", held_out, "--quantize", "nf4", "--json").out)
    assert measured["loss"] == pytest.approx(*metrics(run, "initial_eval_loss"), abs=1e-5)


@pytest.mark.gpu
def test_qlora_on_a_gpu_follows_the_cpu(sft, wide, tmp_path):
    flags = ["--model", wide, "--lora", 4, "--quantize", "nf4", "--lr", 1e-2, "--steps", 4, "--workers", 1]
    sft(*flags, "--out", tmp_path / "cpu")
    assert "cuda, bfloat16" in sft(*flags, "--device", "auto").out
    assert metrics(tmp_path / "run", "loss") == pytest.approx(metrics(tmp_path / "cpu", "loss"), abs=0.05)


def test_rl_samples_from_what_it_trains(shoal, wide, data, tmp_path):
    flags = ["--lora", 4, "--quantize", "nf4", "--train-module", "norm", "--kl", 0.1, "--lr", 1e-2, "--steps", 3]
    given = ["--model", wide, "--data", data, "--reward", "regex:[a-m]", "--max-new-tokens", 4, "--batch-size", 2]
    shoal("grpo", *given, *flags, "--out", tmp_path / "run", "--samplers", 1, "--max-staleness", 0, "--device", "cpu")
    kl = metrics(tmp_path / "run", "kl")
    assert max(metrics(tmp_path / "run", "logprob_gap_max")) < 1e-3 and kl[0] < 1e-6 < kl[-1]


def adamw_8bit(*arguments, **options):
    from bitsandbytes.optim import AdamW8bit

    return AdamW8bit(*arguments, **options)


ADAM = ["--adam-beta1", 0.5, "--adam-beta2", 0.9, "--adam-epsilon", 1e-4], {"betas": (0.5, 0.9), "eps": 1e-4}
OPTIMIZERS = {
    "adamw": (torch.optim.AdamW, *ADAM),
    "adamw-8bit": (adamw_8bit, *ADAM),
    "adafactor": (Adafactor, [], {"scale_parameter": False, "relative_step": False}),
    "sgd": (torch.optim.SGD, [], {}),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_optimizer_and_the_final_rate_through_a_replay(sft, wide, data, tmp_path, at_step, name):
    make, flags, options = OPTIMIZERS[name]
    at_step[3] = lambda: os.kill(status(tmp_path / "run")["workers"][0]["pid"], signal.SIGKILL)
    rates = ["--lr", 3e-3, "--final-lr", 1e-3, "--schedule", "linear", "--steps", 5, "--batch-size", 20]
    sft("--model", wide, "--optimizer", name, *flags, *rates, "--checkpoint-every", 2)

    plain, rows, losses = reference.load(wide), reference.encode(wide, data), []
    optimizer = make(plain.parameters(), lr=0.1, weight_decay=0.0, **options)
    for step in range(5):
        optimizer.param_groups[0]["lr"] = 3e-3 - 2e-3 * step / 5
        losses.append(reference.mean_loss(plain, rows))
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
        optimizer.step(), optimizer.zero_grad()
    assert metrics(tmp_path / "run", "loss") == pytest.approx(losses, abs=1e-4)


def test_another_chat_template_is_trained_and_exported(sft, shoal, model, data, tmp_path):
    text = "{% for m in messages %}\n{{ m.role }}:\n{{ m.content }}{{ eos_token if m.role == 'assistant' }}{% endfor %}"
    text += "{{ 'assistant:\\n' if add_generation_prompt }}"
    (file := tmp_path / "mine.jinja").write_text(text.replace("\n", "\r\n"), "utf-16")
    sft("--chat-template", file, "--eval-data", data, "--steps", 1, "--lora", 2)
    file.unlink()
    shoal("export", tmp_path / "run", "--to", tmp_path / "again")
    for export in (tmp_path / "run/model", tmp_path / "again"):
        assert AutoTokenizer.from_pretrained(export).chat_template == text
    loss = loss_of(reference.load(model), reference.encode(tmp_path / "again", data))
    assert metrics(tmp_path / "run", "initial_eval_loss") == pytest.approx([loss], abs=1e-5)
    measured = json.loads(shoal("eval", "--model", tmp_path / "run/model/adapter", "--data", data, "--json").out)
    assert [measured["loss"]] == pytest.approx(metrics(tmp_path / "run", "eval_loss"), abs=1e-4)
    assert "user:" in shoal("data", data, "--model", model, "--chat-template", tmp_path / "again").out
    assert "--data was" in sft("--steps", 2, "--lora", 2, expect=2).err

    for broken, message in {
        "{% for": "cannot render",
        text.replace("eos_token", "'<|eot|>'"): "<|eot|>, which is no",
    }.items():
        file.write_text(broken)
        assert message in sft("--chat-template", file, "--out", tmp_path / "other", expect=2).err
