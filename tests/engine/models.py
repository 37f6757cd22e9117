"""Tiny random models of many families, built without the network."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

VOCABULARY = 96

_COMMON = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 512,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_WINDOWED = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}

# Each family is here for the trait that its settings show. None removes a common setting.
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {"tie_word_embeddings": True},
    "mistral": {"sliding_window": 7},
    "qwen3": {},
    "gemma2": {**_WINDOWED, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "gemma3_text": _WINDOWED,
    "cohere": {"logit_scale": 0.25},
    "granite": {"logits_scaling": 4.0, "attention_multiplier": 0.5},
    "phi": {},  # A biased head.
    "phi3": {
        "original_max_position_embeddings": 16,
        "rope_parameters": {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4},
    },
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 16, "dropout": 0.0},
    "gpt_neox": {"num_key_value_heads": None},
    "bloom": {},  # ALiBi.
    "mixtral": _EXPERTS,
    "gpt_oss": {**_WINDOWED, **_EXPERTS},  # Attention sinks.
    "llama4_text": {
        **_EXPERTS,
        "intermediate_size_mlp": 48,
        "attention_chunk_size": 7,
        "no_rope_layers": [1, 0],
    },
    "mamba": {"state_size": 4},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    # Positions that start at 2, and a head of several layers.
    "roberta": {"is_decoder": True, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
}


def tiny_model(family: str = "llama", vocab_size: int = VOCABULARY, **overrides: Any) -> PreTrainedModel:
    """A model with no dropout, whose weights are large enough that a wrong mask or position shows."""
    settings = {**_COMMON, "vocab_size": vocab_size, **FAMILIES.get(family, {}), **overrides}
    config = AutoConfig.for_model(family, **{k: v for k, v in settings.items() if v is not None})
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config)
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return model


def save_tiny_model(directory: Path, family: str = "llama", **overrides: Any) -> str:
    """Saves `tiny_model`, without a tokenizer, and returns the name to load it by."""
    tiny_model(family, **overrides).save_pretrained(directory)
    return str(directory)
