"""A `--model` that cannot be trained is refused with its cause, and with no traceback."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from shoal._lm.source import describe_model
from shoal.errors import ConfigError
from tests.engine.models import FAMILIES, save_tiny_model, tiny_model


def configured(**changes):
    def change(folder):
        path = folder / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return change


def prefixed(folder):
    path = folder / "model.safetensors"
    save_file({f"_orig_mod.{key}": value.clone() for key, value in load_file(path).items()}, path)


def truncated(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])


def truncated_pickle(folder):
    path = folder / "pytorch_model.bin"
    torch.save(load_file(folder / "model.safetensors"), path)
    path.write_bytes(path.read_bytes()[:-100])
    (folder / "model.safetensors").unlink()


def pointer(folder):
    (folder / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n")


def broken_index(folder):
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text('{"metad')


def small_vocabulary(folder):
    save_tiny_model(folder, vocab_size=50)


def no_tokenizer(folder):
    for path in folder.glob("tokenizer*"):
        path.unlink()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (prefixed, r"lacks weights.* model\.embed_tokens.*unused ones: _orig_mod\."),
        (configured(tie_word_embeddings=False), r"lacks weights.*: lm_head\.weight\."),
        (configured(intermediate_size=64), r"do not fit its config.json: \S+ is \[32, 48\] and should be \[32, 64\]"),
        (configured(hidden_size="wide"), "cannot load the config.json.*hidden_size"),
        (configured(quantization_config={"quant_method": "bitsandbytes"}), "is quantized"),
        (configured(model_type="own", auto_map={"AutoConfig": "own.Own"}), "never runs"),
        (truncated, "model.safetensors is cut short"),
        (truncated_pickle, "pytorch_model.bin is cut short"),
        (pointer, "model.safetensors is a Git LFS pointer"),
        (broken_index, "model.safetensors.index.json is damaged"),
        (small_vocabulary, "embeddings for only 50 tokens"),
        (no_tokenizer, "has no tokenizer files"),
    ],
)
def test_a_bad_model_is_refused_with_the_cause(sft, model, tmp_path, damage, message):
    damage(shutil.copytree(model, tmp_path / "bad"))
    done = sft("--model", tmp_path / "bad", expect=2)
    assert re.search(f"^error: .*{message}", done.err, re.M) and "Traceback" not in done.err


@pytest.mark.parametrize("family", ["bert", "roberta", "bert-generation", "xlm", "xlnet"])
def test_an_encoder_is_refused(tmp_path, family):
    AutoConfig.for_model(family).save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match="is an encoder"):
        describe_model(str(tmp_path))


def test_causal_families_are_accepted_whatever_is_decoder_says(tmp_path):
    for family in FAMILIES:
        tiny_model(family).config.save_pretrained(tmp_path / family)
        if family != "roberta":
            configured(is_decoder=False)(tmp_path / family)
        assert describe_model(str(tmp_path / family)).model_type == family


def test_a_run_or_its_adapter_is_answered_with_the_models_folder(shoal, sft, model, data, tmp_path):
    merged = shutil.copytree(model, tmp_path / "earlier" / "model")
    (merged / "adapter").mkdir()
    (merged / "adapter" / "adapter_config.json").write_text("{}")
    for given in (merged.parent, merged / "adapter"):
        for done in (sft("--model", given, expect=2), shoal("data", data, "--model", given, expect=2)):
            assert re.search(f"has no config.json.* Give --model {merged}[.,]", done.err)
