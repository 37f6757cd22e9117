"""Tiny models as they are published: in bfloat16, with towers, side files, and tensors that transformers skips."""

import json
import re
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.data.tokenizers import family_tokenizer

CONFIGS = Path(__file__).with_name("configs")
WITH_TOWER = ["qwen3_5", "mllama", "gemma3", "mistral3", "qwen3_vl", "qwen3_vl_moe", "llava"]
WITH_EXPERTS = ["qwen3_moe", "qwen2_moe", "gpt_oss"]
SIDE_FILES = ["LICENSE", "README.md", "preprocessor_config.json", "tokenizer.model", "own.py", "assets/notes.txt"]
STALE_FILES = ["consolidated.safetensors", "q4.gguf", "tf_model.h5", "onnx/model.onnx", "onnx/config.json", ".git/HEAD"]
NOT_TEXT = re.compile(r"vision|visual|projector|^mtp\.")
IDS = torch.arange(20, 37)[None]


def save_source(folder, name, dtype=torch.bfloat16, **text_settings):
    tokenizer, settings = family_tokenizer("chatml"), json.loads((CONFIGS / f"{name}.json").read_text())
    small = {"vocab_size": len(tokenizer), "eos_token_id": 2, "initializer_range": 0.02}
    settings.get("text_config", settings).update(small, **text_settings)
    kind = getattr(transformers, settings["architectures"][0])
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        model = kind(kind.config_class.from_dict(settings))
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
        unloaded = {"mtp.fc.weight": torch.randn(4, 8).to(dtype), "mtp.steps": torch.arange(3)}
    model.to(dtype).save_pretrained(folder)
    save_file(tensors(folder) | unloaded, folder / "model.safetensors", {"format": "pt"})
    tokenizer.save_pretrained(folder)
    for file in (*SIDE_FILES, *STALE_FILES):
        (folder / file).parent.mkdir(exist_ok=True)
        (folder / file).write_text(json.dumps({"file": file}))
    return folder


def load(folder, dtype="auto"):
    """With the class that its config names."""
    (name,) = json.loads(Path(folder, "config.json").read_text())["architectures"]
    return getattr(transformers, name).from_pretrained(folder, dtype=dtype, use_kernels=False)


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=IDS, use_cache=False).logits


def tensors(folder):
    files = Path(folder).glob("model*.safetensors")
    return {name: tensor.clone() for file in files for name, tensor in load_file(file).items()}


def changed_tensors(source, export):
    """Checks that the export has the source's tensors and config. Returns those whose bits or dtype differ."""
    before, after = tensors(source), tensors(export)
    assert {name: one.shape for name, one in after.items()} == {name: one.shape for name, one in before.items()}
    changed = {name for name, one in before.items() if after[name].dtype != one.dtype or not after[name].equal(one)}
    assert {after[name].dtype for name in changed} <= {torch.float32}
    config = Path(source, "config.json").read_text()
    expected = json.loads(config.replace('dtype": "bfloat16"', 'dtype": "float32"'))
    if "text_config" in expected and "bfloat16" in config:
        expected["text_config"]["dtype"] = "float32"
    assert json.loads(Path(export, "config.json").read_text()) == expected
    return changed


def assert_side_files_kept(source, export):
    for file in (*SIDE_FILES, "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        assert (export / file).read_bytes() == (source / file).read_bytes()
    assert not any((export / file).exists() for file in STALE_FILES)
