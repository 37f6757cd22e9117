import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from shoal._lm._model import export_model, load_model
from shoal._lm.loss import TargetLoss
from shoal._lm.packing import pack
from shoal._lm.preload import preload_modules
from shoal.errors import ConfigError
from tests.engine.models import save_tiny_model, tiny_model

CPU = torch.device("cpu")
IDS = torch.arange(3, 20)[None]


def trainable(model):
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


def train_a_step(model):
    row = IDS[0].numpy(), np.arange(IDS.shape[1]) > 4
    TargetLoss(model)(model, pack([row, row]))[0].backward()
    torch.optim.SGD(model.parameters(), lr=0.01).step()


@pytest.mark.parametrize("lora_rank", [0, 2])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_only_frozen_weights_are_stored_in_bfloat16(dtype, lora_rank, tmp_path, capfd):
    tiny_model().bfloat16().save_pretrained(tmp_path)
    capfd.readouterr()

    model = load_model(str(tmp_path), device=CPU, dtype=dtype, lora_rank=lora_rank)

    for parameter in model.parameters():
        assert parameter.dtype == (torch.float32 if parameter.requires_grad else getattr(torch, dtype))
    assert model.training
    assert capfd.readouterr() == ("", "")


def test_lora_covers_every_linear_layer_but_the_head(tmp_path):
    model = load_model(save_tiny_model(tmp_path), device=CPU, dtype="float32", lora_rank=2)

    adapted = {name.split(".lora_")[0].rpartition(".")[2] for name in trainable(model)}
    assert adapted == {f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")}


def test_lora_depends_on_the_seed_alone(tmp_path):
    name = save_tiny_model(tmp_path)

    def adapter(seed):
        state = torch.get_rng_state()
        model = load_model(name, device=CPU, dtype="float32", lora_rank=2, seed=seed)
        assert torch.equal(torch.get_rng_state(), state)
        torch.rand(1)
        return torch.nn.utils.parameters_to_vector(trainable(model).values())

    assert torch.equal(adapter(0), adapter(0))
    assert not torch.equal(adapter(0), adapter(1))


def test_a_model_without_activation_checkpointing_says_so(tmp_path):
    name = save_tiny_model(tmp_path, "ctrl", dff=48)

    with pytest.raises(ConfigError, match="CTRLLMHeadModel has no activation checkpointing"):
        load_model(name, device=CPU, dtype="float32", activation_checkpointing=True)


@pytest.mark.parametrize("lora_rank", [0, 2])
@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2", "mixtral", "mamba"])
def test_an_export_loads_in_plain_transformers(family, lora_rank, tmp_path):
    name, out = save_tiny_model(tmp_path / "base", family), tmp_path / "model"
    model = load_model(name, device=CPU, dtype="float32", lora_rank=lora_rank, activation_checkpointing=True)
    train_a_step(model)
    expected = model.eval()(input_ids=IDS).logits

    export_model(model, out, stop_ids=[7, 2])

    base, exported = AutoModelForCausalLM.from_pretrained(name), AutoModelForCausalLM.from_pretrained(out)
    assert not torch.allclose(base(IDS).logits, expected, atol=1e-3)
    torch.testing.assert_close(exported(IDS).logits, expected, atol=1e-4, rtol=1e-4)
    assert dict(exported.named_parameters()).keys() == dict(base.named_parameters()).keys()
    assert exported.generation_config.eos_token_id == [2, 7]
    assert json.loads((out / "config.json").read_text()) == json.loads((tmp_path / "base/config.json").read_text())
    if lora_rank:
        adapted = PeftModel.from_pretrained(base, out / "adapter")
        torch.testing.assert_close(adapted(input_ids=IDS).logits, expected, atol=1e-4, rtol=1e-4)


def test_lora_on_a_bfloat16_base_is_merged_in_float32(tmp_path):
    base, out = tmp_path / "base", tmp_path / "model"
    tiny_model().bfloat16().save_pretrained(base)
    model = load_model(str(base), device=CPU, dtype="bfloat16", lora_rank=2)
    for parameter in trainable(model).values():
        torch.nn.init.constant_(parameter, 0.005)  # an update of 1e-4, below bfloat16's spacing

    export_model(model, out, stop_ids=[])

    adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base, dtype="float32"), out / "adapter")
    exported = AutoModelForCausalLM.from_pretrained(out)
    torch.testing.assert_close(exported.state_dict(), adapted.merge_and_unload().state_dict(), rtol=0, atol=1e-7)


def test_export_accepts_generation_defaults_that_transformers_would_not_save(tmp_path):
    name = save_tiny_model(tmp_path / "base")
    (tmp_path / "base/generation_config.json").write_text('{"temperature": 0.6, "do_sample": false}')

    export_model(load_model(name, device=CPU, dtype="float32"), tmp_path / "model", [7])

    generation = AutoModelForCausalLM.from_pretrained(tmp_path / "model").generation_config
    assert (generation.temperature, generation.eos_token_id) == (0.6, [7])


def test_preload_names_only_modules_that_exist():
    assert "transformers.models.gemma3.modeling_gemma3" in preload_modules("gemma3_text")
    assert preload_modules("no-such-family") == preload_modules()


def test_preloading_is_safe_to_fork_and_leaves_little_to_import(tmp_path):
    script = """
import importlib, sys, threading
from shoal import _lm
modules = _lm.preload_modules("llama", lora=True)
assert "torch" not in sys.modules
for module in modules:
    importlib.import_module(module)
import torch
assert threading.active_count() == 1 and not torch.cuda.is_initialized()
before = set(sys.modules)
_lm.TargetLoss(_lm.load_model(sys.argv[1], device=torch.device("cpu"), dtype="float32", lora_rank=2))
late = set(sys.modules) - before
assert len(late) < 30, sorted(late)
"""
    subprocess.run([sys.executable, "-c", script, save_tiny_model(tmp_path)], check=True)
