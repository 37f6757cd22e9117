"""Which tokens LoRA cannot learn with a frozen head."""

import pytest
import torch

from shoal._lm._model import unlearnable_tokens
from tests.engine import sources
from tests.engine.models import tiny_model


@pytest.mark.parametrize("seed", range(6))
def test_rows_that_can_never_win_are_found_and_no_others(seed, tmp_path):
    generator = torch.Generator().manual_seed(seed)
    width, scale = (32, 256)[seed % 2], 10.0 ** (seed - 4)
    head = torch.randn(500, width, generator=generator) + 3 * torch.randn(width, generator=generator)
    twin, copy, mean, between, *reserved = torch.randperm(490, generator=generator)[:24].tolist()
    head[copy], head[mean], head[between] = head[twin], head.mean(0), head[-3:].mean(0)
    head[reserved] = head[reserved[0]] + 0.03 * torch.randn(20, width, generator=generator)
    model = tiny_model(vocab_size=500, hidden_size=width, num_hidden_layers=1, tie_word_embeddings=seed < 3)
    model.lm_head.weight.data = head * scale
    model.bfloat16().save_pretrained(tmp_path)

    assert set(unlearnable_tokens(tmp_path, range(500))) == {twin, copy, mean, between, *reserved}
    assert unlearnable_tokens(tmp_path, [499, copy, 500]) == (copy,)
    assert unlearnable_tokens(tmp_path, []) == ()


@pytest.mark.parametrize(("name", "head"), [("gemma3", "embed_tokens"), ("mllama", "lm_head")])
def test_the_head_is_found_under_a_multimodal_models_names(name, head, tmp_path):
    stored = sources.tensors(sources.save_source(tmp_path, name))
    (rows,) = (tensor for key, tensor in stored.items() if head in key)
    rows[7] = rows[8]
    sources.save_file(stored, tmp_path / "model.safetensors")
    assert unlearnable_tokens(tmp_path, [6, 7]) == (7,)
