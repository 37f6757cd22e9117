"""What trains in each kind of model, and what its export holds. The references are transformers and peft."""

import json
import re

import numpy as np
import pytest
import torch
import transformers
from peft import PeftModel
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from shoal._base.model_side_files import copy_side_files, side_files
from shoal._lm._model import export, export_model, load_model
from shoal._lm.loss import TargetLoss
from shoal._lm.packing import pack
from shoal._lm.source import describe_model
from shoal._lm.trained_weights import Scope
from shoal.errors import ConfigError
from tests.engine import sources
from tests.engine.models import save_tiny_model
from tests.engine.sources import IDS, NOT_TEXT, WITH_EXPERTS, WITH_TOWER, changed_tensors, logits, save_source

ROWS = [(IDS[0].numpy(), np.arange(17) > 4), (np.r_[IDS[0, :3].numpy(), 50:58], np.arange(11) > 4)]


def trained(source, **options):
    """A model whose trained weights have all moved, after a check of its loss."""
    options = {"dtype": "float32", **options}
    model, plain = load_model(str(source), device=torch.device("cpu"), **options), sources.load(source, torch.float32)
    loss, _ = TargetLoss(model)(model, pack(ROWS))
    if options["dtype"] == "float32":
        expected = 0.0
        for ids, targets in ((torch.from_numpy(ids), torch.from_numpy(targets)) for ids, targets in ROWS):
            scores = plain(input_ids=ids[None], use_cache=False).logits[0, :-1].log_softmax(-1)
            expected -= scores.gather(1, ids[1:, None])[targets[1:]].sum().item()
        assert loss.item() == pytest.approx(expected, rel=1e-5)
    loss.backward()
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        assert parameter.requires_grad == (parameter.grad is not None), name
        if parameter.requires_grad:
            assert parameter.dtype == torch.float32
            parameter.data += 0.02 * torch.randn(parameter.shape, generator=generator)
    return model


def text_tensors(source, name):
    skips_text = ".layers.1." if name == "mllama" else "none"  # its layer of cross-attention
    return {one for one in sources.tensors(source) if not NOT_TEXT.search(one) and skips_text not in one}


def assert_same_logits(model, other):
    torch.testing.assert_close(logits(model), logits(other), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", WITH_TOWER + WITH_EXPERTS)
def test_the_text_part_is_trained_and_the_rest_keeps_its_bits(name, tmp_path):
    source, out = save_source(tmp_path / "source", name), tmp_path / "out"
    export_model(model := trained(source), out, [])

    assert changed_tensors(source, out) == text_tensors(source, name)
    assert_same_logits(sources.load(out), model)
    described = describe_model(str(source))
    assert (described.context, described.vocabulary) == (512, logits(model).shape[-1])


@pytest.mark.parametrize("tokens", [(), (3, 25)])
@pytest.mark.parametrize("name", WITH_TOWER + WITH_EXPERTS)
def test_lora_is_on_linear_layers_and_experts_and_attaches_to_the_source(name, tokens, tmp_path):
    source, out = save_source(tmp_path / "source", name), tmp_path / "out"
    export_model(model := trained(source, lora_rank=2, scope=Scope(tokens=tokens)), out, [])

    wanted = re.compile(r"proj(_\w+)?\.weight$|experts\.\w+_proj$" + "|embed_tokens|lm_head" * bool(tokens))
    assert changed_tensors(source, out) == set(filter(wanted.search, text_tensors(source, name)))
    before, after = sources.tensors(source), sources.tensors(out)
    for one in filter(re.compile("embed_tokens|lm_head").search, before):
        assert (before[one] != after[one]).any(1).nonzero()[:, 0].tolist() == list(tokens)
    assert_same_logits(sources.load(out), model)
    assert_same_logits(PeftModel.from_pretrained(sources.load(source, torch.float32), out / "adapter"), model)


@pytest.mark.parametrize("name", ["gemma3", "gpt_oss"])
def test_lora_in_bfloat16_leaves_a_float32_base_its_bits(name, tmp_path):
    source, out = save_source(tmp_path / "source", name, torch.float32), tmp_path / "out"
    export_model(trained(source, lora_rank=2, dtype="bfloat16", scope=Scope(tokens=(25,))), out, [])

    assert not any("norm" in one or "bias" in one or NOT_TEXT.search(one) for one in changed_tensors(source, out))
    merged = PeftModel.from_pretrained(sources.load(source), out / "adapter").merge_and_unload()
    torch.testing.assert_close(sources.load(out).state_dict(), merged.state_dict(), rtol=0, atol=1e-7)


def test_the_text_only_class_loads_the_export_and_refuses_its_adapter(tmp_path):
    layers = {"num_hidden_layers": 4, "layer_types": ["full_attention"] * 4}  # enough for peft to shorten their names
    source, out = save_source(tmp_path / "source", "qwen3_5", **layers), tmp_path / "out"
    export_model(model := trained(source, lora_rank=2), out, [])

    assert_same_logits(AutoModelForCausalLM.from_pretrained(out), model)
    with pytest.raises(ValueError, match="not found in the base model"):
        PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(source), out / "adapter")


def without_prefix(folder):
    """As GPT-2 is published, with a mask that transformers no longer loads."""
    stored = {name.removeprefix("transformer."): one for name, one in sources.tensors(folder).items()}
    save_file(stored | {"h.0.attn.bias": torch.ones(1, 1, 4, 4)}, folder / "model.safetensors")


def with_head(folder):
    stored = sources.tensors(folder)
    save_file(stored | {"lm_head.weight": stored["model.embed_tokens.weight"].clone()}, folder / "model.safetensors")


def as_in_memory(folder):
    """Experts are fused, which `save_pretrained` would undo."""
    save_file(sources.load(folder).state_dict(), folder / "model.safetensors")


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize(
    ("family", "store"), [("gpt2", without_prefix), ("llama", with_head), ("mixtral", as_in_memory)]
)
def test_tensors_keep_the_names_that_the_source_gave_them(family, store, rank, tmp_path, monkeypatch):
    source, out = tmp_path / "source", tmp_path / "out"
    save_tiny_model(source, family)
    store(source)
    monkeypatch.setattr(export, "_FILE_BYTES", 20_000)
    export_model(model := trained(source, lora_rank=rank, scope=Scope(tokens=(25,))), out, [])

    assert changed_tensors(source, out) and len(list(out.glob("*.safetensors"))) > 1
    assert_same_logits(exported := sources.load(out), model)
    assert (exported.lm_head.weight is exported.get_input_embeddings().weight) == (family != "mixtral")


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickled_source_is_exported_as_safetensors(zipped, tmp_path):
    source, out = tmp_path / "source", tmp_path / "out"
    state = sources.load(save_tiny_model(source)).state_dict() | {"mtp.weight": torch.ones(2, dtype=torch.float16)}
    torch.save(state, source / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    (source / "model.safetensors").unlink()
    export_model(model := trained(source, lora_rank=2), out, [])
    copy_side_files(source, out)

    assert sources.tensors(out).keys() == state.keys() and sources.tensors(out)["mtp.weight"].dtype == torch.float16
    assert not (out / "pytorch_model.bin").exists()
    assert_same_logits(sources.load(out), model)


def test_a_source_whose_files_lack_its_tower_still_trains(tmp_path):
    source, out = save_source(tmp_path / "source", "qwen3_5"), tmp_path / "out"
    save_file({k: v for k, v in sources.tensors(source).items() if "visual" not in k}, source / "model.safetensors")
    export_model(trained(source), out, [])
    assert changed_tensors(source, out) == text_tensors(source, "qwen3_5")


def test_a_model_that_needs_an_image_is_refused(tmp_path):
    model = sources.load(save_source(tmp_path, "llava"))

    def insist(*_):
        raise ValueError("You have to specify pixel_values.")

    model.model.register_forward_pre_hook(insist)
    with pytest.raises(ConfigError, match=r"does not run on text alone.*pixel_values"):
        TargetLoss(model)


def test_generation_gains_only_the_stop_tokens_that_it_lacks(tmp_path):
    name = save_tiny_model(tmp_path / "source")
    (tmp_path / "source/generation_config.json").write_text(json.dumps(declared := {"eos_token_id": 2, "own": 1}))
    for stop_ids, expected in (([2], 2), ([7, 2, 7], [2, 7])):
        export_model(trained(name), tmp_path / "out", stop_ids)
        written = json.loads((tmp_path / "out/generation_config.json").read_text())
        assert written == declared | {"eos_token_id": expected, "transformers_version": transformers.__version__}


def test_what_the_user_keeps_beside_a_model_is_not_exported(tmp_path, caplog):
    source, out = tmp_path / "source", tmp_path / "out"
    shipped = ["LICENSE", "special_tokens_map.json", "added_tokens.json", "merges.txt", "mm_projector.bin", "own.py"]
    private = ["token", "hf_token.txt", "secrets.env", "id_rsa", "credentials.json", "train.json", "all_results.json"]
    private += ["rows.csv", "data/notes.txt", "logs/train.txt", "wandb/config.json", "venv/lib/site.py", "mine.txt"]
    for name in ("config.json", "../terms/terms.md", *shipped, *private):
        source.mkdir(exist_ok=True)
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).write_text("{}")
        (source / name).chmod(0o600 if name == "mine.txt" else 0o644)
    (source / "licenses").symlink_to(tmp_path / "terms")
    copy_side_files(source, out)
    assert {str(path.relative_to(out)) for path in out.rglob("*") if path.is_file()} == {*shipped, "licenses/terms.md"}
    assert "The export leaves out" in caplog.text and "credentials.json, data/, hf_token.txt" in caplog.text


def test_side_files_are_all_but_weights_and_what_another_run_left():
    kept = [".gitattributes", "LICENSE.txt", "additional_chat_templates/rag.jinja", "mtp.safetensors", "tekken.json"]
    weights = ["model-00001-of-00002.safetensors", "model.safetensors.index.json", "pytorch_model.bin.index.json"]
    formats = ["flax_model.msgpack", "model.onnx_data", "original/consolidated.00.pth", "original/params.json"]
    left = ["adapter/adapter_config.json", "adapter/README.md", "training_args.bin", "trainer_state.json"]
    assert side_files([*weights, *formats, *left, *kept, "config.json", ".shoal-model.json", ".cache/a.json"]) == kept


@pytest.mark.parametrize(("family", "settings", "context"), [("roberta", {}, 511), ("mpt", {"max_seq_len": 40}, 40)])
def test_the_context_is_the_longest_row_that_runs(family, settings, context, tmp_path):
    absent = {"max_position_embeddings": None} if settings else {}
    model = sources.load(save_tiny_model(tmp_path, family, **settings, **absent))
    assert describe_model(str(tmp_path)).context == context
    model(torch.full((1, context), 5), use_cache=False)
    with pytest.raises((IndexError, RuntimeError)):
        model(torch.full((1, context + 1), 5), use_cache=False)
