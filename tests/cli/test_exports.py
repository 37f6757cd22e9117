"""Models with towers and experts, from `shoal sft` and `shoal grpo` to the folder that they export."""

import json
import re
import shutil

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from shoal.errors import ConfigError
from shoal.train import ElasticLoop
from tests.cli import first_scope, reference
from tests.cli.conftest import metrics, tiny_folder
from tests.data.tokenizers import SMOLLM, family_tokenizer, real_tokenizer
from tests.engine import sources, support
from tests.engine.models import save_tiny_model
from tests.engine.sources import NOT_TEXT, changed_tensors, logits, save_source
from tests.engine.test_balancing import ASKS, own_loss
from tests.released.conftest import unpack
from tests.support import ROOT, read_lines

LORA, FSDP, TWO = ["--lora", 2], ["--engine", "fsdp"], ["--engine", "fsdp:d2"]
SAMPLING = [*first_scope.SAMPLING, "--batch-size", 2]


@pytest.mark.parametrize(
    ("recipe", "name", "words"),
    [
        ("sft", "qwen3_5", LORA),
        ("sft", "qwen3_5", TWO),
        ("sft", "mllama", []),
        ("sft", "mllama", LORA + FSDP),
        ("sft", "gemma3", [*LORA, "--activation-checkpointing"]),
        ("sft", "mistral3", ["--engine", "fsdp:t2"]),
        ("sft", "qwen3_vl_moe", LORA + FSDP),
        ("sft", "gpt_oss", LORA + TWO),
        ("grpo", "qwen3_5", LORA + FSDP),
        ("grpo", "mllama", ["--kl", 0.1]),
        ("grpo", "gemma3", FSDP),
        ("grpo", "qwen3_vl", [*LORA, "--kl", 0.1]),
        ("grpo", "llava", ["--samplers", 1, "--max-staleness", 0]),
    ],
    ids=lambda value: "".join(map(str, value)),
)
def test_an_export_is_its_source_with_the_text_part_trained(shoal, data, tmp_path, recipe, name, words):
    source, run = save_source(tmp_path / "source", name), tmp_path / "run"
    flags = ["--model", source, "--data", data, "--out", run, "--device", "cpu", "--steps", 2, "--lr", 1e-2]
    shoal(recipe, *flags, "--weight-decay", 0.1, "--no-shuffle", *words, *SAMPLING * (recipe == "grpo"))

    changed, base = changed_tensors(source, run / "model"), sources.load(source, torch.float32)
    assert changed and not any(map(NOT_TEXT.search, changed))
    sources.assert_side_files_kept(source, run / "model")
    if recipe == "sft":
        expected = reference.mean_loss(base, reference.encode(source, data, 8))
        assert metrics(run, "loss")[0] == pytest.approx(expected, rel=1e-5)
    else:
        assert max(metrics(run, "logprob_gap_max")) < 1e-3
    exported = logits(sources.load(run / "model"))
    assert not torch.allclose(exported, logits(base), atol=1e-3)
    if "--lora" in words:
        torch.testing.assert_close(logits(PeftModel.from_pretrained(base, run / "model/adapter")), exported)


@pytest.mark.parametrize("words", [[], FSDP], ids=["whole", "fsdp"])
def test_lora_in_bfloat16_merges_into_a_float32_bases_own_values(sft, model, tmp_path, words):
    sft(*LORA, "--dtype", "bfloat16", "--steps", 1, "--batch-size", 2, *words)
    merged = PeftModel.from_pretrained(reference.load(model), tmp_path / "run/model/adapter").merge_and_unload()
    support.assert_close(reference.load(tmp_path / "run/model").state_dict(), merged.state_dict(), 1e-7)
    assert all("_proj" in name for name in changed_tensors(model, tmp_path / "run/model"))


def test_an_export_takes_nothing_of_the_run_that_lies_in_its_source(sft, model, data, tmp_path):
    source = shutil.copytree(model, tmp_path / "source")
    (source / "chat_template.jinja").unlink()
    sft("--model", source, "--data", shutil.copy(data, source), "--out", source / "run", "--steps", 1)
    added = {path.name for path in (source / "run/model").iterdir()} ^ {path.name for path in model.iterdir()}
    assert added == {".shoal-model.json"}
    assert "Assistant:" in AutoTokenizer.from_pretrained(source / "run/model").chat_template


def test_the_manuals_example_gives_a_model_and_its_adapter(shoal, model, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data.rename("rows.jsonl")
    (line,) = re.findall(r"```sh\nshoal (.*)\n```", (ROOT / "docs/models.md").read_text())
    shoal(*line.replace(SMOLLM, str(model)).split())
    adapted = PeftModel.from_pretrained(reference.load(model), "runs/a/model/adapter")
    support.assert_close(logits(adapted), logits(reference.load("runs/a/model")))


def test_the_token_between_two_channels_is_not_added_to_the_stop_tokens(sft, tmp_path):
    tokenizer, source = real_tokenizer("gptoss"), tmp_path / "source"
    save_tiny_model(source, vocab_size=len(tokenizer), max_position_embeddings=2048)
    tokenizer.save_pretrained(source)
    sft("--model", source, "--data", ROOT / "tests/data/rows/two-channels.jsonl", "--steps", 1)
    stop_ids = json.loads((tmp_path / "run/model/generation_config.json").read_text())["eos_token_id"]
    assert stop_ids == [2, tokenizer.convert_tokens_to_ids("<|return|>")]


def with_unseen_tokens(folder, *, tied):
    """A base model, in which the token that ends a turn has the same embedding as the other special ones."""
    tiny_folder(folder, tie_word_embeddings=tied)
    weights, tokenizer = sources.tensors(folder), family_tokenizer("chatml")
    for name in weights.keys() & {"model.embed_tokens.weight", "lm_head.weight"}:
        weights[name] *= 4
        weights[name][list(tokenizer.added_tokens_decoder)] = weights[name][tokenizer.eos_token_id].clone()
    save_file(weights, folder / "model.safetensors")
    return folder, tokenizer


@pytest.mark.parametrize(("tied", "words"), [(False, []), (True, []), (True, TWO)], ids=["untied", "tied", "fsdp"])
def test_lora_learns_a_stop_token_that_the_base_has_never_seen(sft, tmp_path, tied, words):
    (source, tokenizer), run = with_unseen_tokens(tmp_path / "source", tied=tied), tmp_path / "run"
    (rows := tmp_path / "rows.jsonl").write_text((json.dumps({"question": "2 + 2", "answer": "4"}) + "\n") * 2)
    flags = ["--model", source, "--data", rows, "--lora", 4, "--lr", 1e-2, "--schedule", "constant", *words]
    assert "'<close>'" in sft(*flags, "--steps", 10).err
    sft(*flags, "--steps", 30)

    ((ids, _),) = reference.encode(source, rows, 1)
    prompt = ids[None, : ids.tolist().index(tokenizer.eos_token_id, ids.tolist().index(tokenizer.eos_token_id) + 1)]
    adapted = PeftModel.from_pretrained(reference.load(source), run / "model/adapter")
    for tuned in (reference.load(run / "model"), adapted):
        assert tuned(input_ids=prompt).logits[0, -1].softmax(0)[tokenizer.eos_token_id] > 0.6
    before, after = (sources.tensors(one)["model.embed_tokens.weight"] for one in (source, run / "model"))
    assert (before != after).any(1).nonzero()[:, 0].tolist() == [tokenizer.eos_token_id]


@pytest.mark.parametrize("words", [[], FSDP], ids=["whole", "fsdp"])
def test_grpo_samples_with_the_stop_token_that_lora_trains(shoal, data, tmp_path, words):
    (source, tokenizer), run = with_unseen_tokens(tmp_path / "source", tied=True), tmp_path / "run"
    flags = ["--model", source, "--data", data, "--out", run, "--device", "cpu", "--steps", 3, "--lr", 1e-2]
    shoal("grpo", *flags, *LORA, *SAMPLING, "--kl", 0.1, "--temperature", 4, *words)
    before, after = (sources.tensors(one)["model.embed_tokens.weight"] for one in (source, run / "model"))
    assert (before != after)[tokenizer.eos_token_id].all() and max(metrics(run, "logprob_gap_max")) < 1e-4
    assert metrics(run, "kl")[0] < 1e-8 < metrics(run, "kl")[-1]


def test_a_mixtral_has_transformers_balancing_loss_on_any_workers(sft, data, tmp_path):
    source = tiny_folder(tmp_path / "source", "mixtral", **ASKS)
    rows = reference.encode(source, data, 8)  # A row ends at its last target, before the template's last newline.
    batch = {"input_ids": [ids[:-1] for ids, _ in rows], "loss_mask": [labels[:-1] != -100 for _, labels in rows]}
    expected = own_loss(reference.load(source), batch)
    flags = ["--model", source, "--steps", 2, "--no-shuffle", "--lr", 1e-2, "--micro-batch-tokens", 128]
    layouts = {"one": ["--deterministic"], "two": ["--deterministic", "--workers", 2], "sharded": TWO}
    for name, words in layouts.items():
        sft(*flags, *words, "--out", tmp_path / name)

    one, two, sharded = (metrics(tmp_path / name, "loss") for name in layouts)
    assert one == two and one[0] == pytest.approx(expected, rel=1e-5) and sharded == pytest.approx(one, rel=1e-4)
    support.assert_close(*(sources.tensors(tmp_path / name / "model") for name in ("one", "two")), 0)


def test_grpo_adds_the_balancing_loss_whole_and_sharded(shoal, data, tmp_path):
    losses = []
    for number, (settings, words) in enumerate([({}, []), (ASKS, []), (ASKS, FSDP)]):
        source, run = tiny_folder(tmp_path / f"source{number}", "mixtral", **settings), tmp_path / f"run{number}"
        flags = ["--model", source, "--data", data, "--out", run, "--device", "cpu", "--steps", 1]
        shoal("grpo", *flags, *SAMPLING, *words)
        losses += metrics(run, "loss")
    plain, whole, sharded = losses
    # With two experts of four for each token, the balancing loss is 2 if they are used evenly, and never over 4.
    assert 1.9 < whole - plain < 4 and sharded == pytest.approx(whole, rel=1e-5)


@pytest.fixture
def first_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(unpack(first_scope.ARCHIVE, tmp_path))
    return tmp_path


@pytest.mark.parametrize("name", first_scope.RUNS)
def test_a_run_of_the_first_release_goes_on_with_the_weights_that_it_trained(first_runs, shoal, name):
    shoal(*first_scope.command(name, name, 4))

    source, export = first_runs / first_scope.RUNS[name][1], first_runs / name / "model"
    losses = [row["loss"] for row in read_lines(f"{name}-at-step-4.jsonl")]
    assert metrics(name, "loss") == pytest.approx(losses, abs=1e-5)
    assert changed_tensors(source, export)
    sources.assert_side_files_kept(source, export)
    exported, expected = logits(sources.load(export)), load_file(f"{name}-at-step-4.safetensors")
    if "logits" in expected:
        support.assert_close(exported[:, -1], expected["logits"], 1e-3)
        return
    support.assert_close(load_file(export / "adapter/adapter_model.safetensors"), expected, 1e-4)
    support.assert_close(logits(PeftModel.from_pretrained(reference.load(source), export / "adapter")), exported)


@pytest.mark.parametrize("looped", [False, True])
def test_an_engine_loads_a_checkpoint_of_the_first_release(first_runs, looped):
    (checkpoint,) = first_runs.glob("routers-fsdp/checkpoints/step-*")
    engine, batch = support.build("qwen3_moe", "fsdp", lora_rank=2), {"input_ids": sources.IDS}
    before = engine.forward_batch(batch)
    with pytest.raises(ConfigError, match="is of another model"):
        engine.load(next(first_runs.glob("tower-grpo-fsdp/checkpoints/step-*")))
    support.assert_close(engine.forward_batch(batch), before, 0)
    engine.destroy()

    def train():
        engine = support.new_engine(first_runs / "qwen3_moe", "fsdp", lora_rank=2)
        engine.initialize()
        engine.load(checkpoint)
        if looped:
            list(ElasticLoop(engine, [{"input_ids": sources.IDS[0]}], global_batch_size=1, steps=1))
        else:
            engine.train_batch(batch)
        engine.export(first_runs / "out")
        engine.destroy()

    support.on_workers(1, train) if looped else train()
    assert "model.layers.0.mlp.gate.weight" in changed_tensors(first_runs / "qwen3_moe", first_runs / "out")
    sources.assert_side_files_kept(first_runs / "qwen3_moe", first_runs / "out")


def test_an_export_loads_its_own_weights_in_float32_whatever_the_sources_config_says(sft, model, tmp_path):
    source = shutil.copytree(model, tmp_path / "source")
    (source / "model.safetensors").rename(source / "other.safetensors")
    config = json.loads((source / "config.json").read_text())
    config |= {"dtype": "bfloat16", "transformers_weights": "other.safetensors"}
    (source / "config.json").write_text(json.dumps(config))
    sft("--model", source, "--steps", 1)
    stored = load_file(tmp_path / "run/model/model.safetensors")
    loaded = sources.load(tmp_path / "run/model").state_dict()
    assert all(loaded[name].dtype == torch.float32 and loaded[name].equal(tensor) for name, tensor in stored.items())

    (source / "adapter_config.json").write_text("{}")
    assert "both a model and an adapter" in sft("--model", source, expect=2).err
