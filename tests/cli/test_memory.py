"""The estimate of a worker's memory, and the advice for a run that cannot fit."""

import json
import re
import shlex
import shutil

import pytest
from peft import LoraConfig, get_peft_model

from shoal._lm import DEFAULT_SCOPE, measure_model
from shoal.recipes._run import memory
from tests.cli import reference
from tests.cli.conftest import tiny_folder

LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}
LLAMA_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "tie_word_embeddings": False}


@pytest.fixture
def large(model, tmp_path):
    """A config and a tokenizer. It has no weights, so no test can load it."""
    folder = shutil.copytree(model, tmp_path / "large", ignore=shutil.ignore_patterns("*.safetensors"))
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | LLAMA_8B))
    return folder


@pytest.fixture
def machine(monkeypatch):
    monkeypatch.setattr("shoal.recipes._run.derived_defaults.cpu_has_bfloat16", lambda: False)

    def has(gigabytes):
        for name in ("available_memory", "total_memory"):
            monkeypatch.setattr(memory, name, lambda: gigabytes * 1e9)

    return has


@pytest.mark.parametrize("family", ["llama", "qwen3", "gpt2"])
def test_the_weights_are_counted_as_transformers_and_peft_count_them(tmp_path, family):
    size, plain = measure_model(tiny_folder(tmp_path, family), DEFAULT_SCOPE), reference.load(tmp_path)
    assert size.total == size.text == plain.num_parameters()
    adapted = get_peft_model(plain, LoraConfig(r=3, target_modules="all-linear"))
    assert 3 * size.adapters == adapted.get_nb_trainable_parameters()[0]


def test_a_run_that_cannot_fit_is_told_flags_with_which_it_does(sft, large, machine):
    machine(24)
    refusal = sft("--model", large, expect=2).err
    assert "does not fit in memory" in refusal and "32.1 GB of weights, 96.4 GB of gradients" in refusal
    (advice,) = re.findall(r"^  (--.*) \(", refusal, re.MULTILINE)
    assert advice == "--lora 16 --quantize nf4"
    done = sft("--model", large, *shlex.split(advice), expect=2)
    assert "A worker needs about" in done.out and "has no weights" in done.err
    machine(2)
    assert "No flag would make it fit" in sft("--model", large, expect=2).err


def test_a_run_that_may_not_fit_is_warned_and_goes_on(sft, large, machine):
    machine(40)
    said = sft("--model", large, "--lora", 8, "--micro-batch-tokens", 4096, expect=2).err
    assert "may not fit" in said and "  --activation-checkpointing (" in said and "has no weights" in said
