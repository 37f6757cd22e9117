"""Megatron's `GPTModel`, set up to compute what a transformers model does, on packs of rows."""

import copy
import functools
from importlib.util import find_spec
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.transformer.torch_norm import WrappedTorchNorm
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from shoal._lm import Head, LogitTransform, PackedRows, RowLayout, VocabularySlice
from shoal.engine._config import TrainEngineConfig
from shoal.engine._state import Mesh, Pretrained


class PackedGPT(GPTModel):  # type: ignore[misc]
    """Each token has its own position, and logits are made only for targets, a chunk at a time."""

    def __init__(self, pretrained: Pretrained, mesh: Mesh, config: TrainEngineConfig) -> None:
        source, rotary = pretrained.config, pretrained.skeleton().model.rotary_emb
        settings = _transformer_config(source, mesh, pretrained.dtype, rotary.attention_scaling)
        settings.attention_dropout *= config.dropout
        width = -(-source.vocab_size // mesh.tensor_size)
        super().__init__(
            settings,
            _block_spec(settings, mesh, config),
            vocab_size=width * mesh.tensor_size,
            max_sequence_length=source.max_position_embeddings,
            pre_process=mesh.stage == 0,
            post_process=mesh.stage == mesh.stages - 1,
            share_embeddings_and_output_weights="lm_head.weight" not in pretrained.shapes,
            position_embedding_type="none",
        )
        self.to(pretrained.dtype)  # torch's norms are made in float32
        self.register_buffer("frequencies", rotary.inv_freq.float(), persistent=False)
        self._vocabulary = VocabularySlice(mesh.tensor_rank * width, width, self.pg_collection.tp)
        self._real_rows = min(width, source.vocab_size - self._vocabulary.first)
        self._padding_id, self._transform = source.pad_token_id, LogitTransform().at(config.temperature)
        if config.activation_checkpointing:
            for layer in self.decoder.layers:
                layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)

    def forward(self, pack: PackedRows, summed: bool) -> Tensor:
        """On the last stage, the summed cross-entropy or the targets' log-probabilities. Else the hidden states."""
        angles = pack.position_ids[:, None].float() * self.frequencies
        hidden: Tensor = self.decoder(
            hidden_states=self._embed(pack) if self.pre_process else None,
            attention_mask=RowLayout(pack.prefix_groups, pack.input_ids.device),
            rotary_pos_emb=torch.cat([angles, angles], -1)[:, None, None],
        )
        if not self.post_process:
            return hidden
        tied = self.share_embeddings_and_output_weights
        weight = self.shared_embedding_or_output_weight() if tied else self.output_layer.weight
        if self._real_rows < len(weight):
            weight = weight[: self._real_rows]
        group = self._vocabulary.group
        head = Head(weight, None, self._transform, weight.dtype, self._vocabulary if group.size() > 1 else None)
        hidden = tensor_parallel.copy_to_tensor_model_parallel_region(hidden[pack.predictors, 0], group)
        return head.score(hidden, pack.labels, summed=summed)

    def _embed(self, pack: PackedRows) -> Tensor:
        embedded: Tensor = self.embedding(pack.input_ids[None], None)
        if self._padding_id is None:
            return embedded
        # In transformers, looking up the padding token gives its embedding no gradient.
        padding = (pack.input_ids == self._padding_id % self.vocab_size)[:, None, None]
        return embedded.detach().where(padding, embedded)


class _RowAttention(nn.Module):
    """Takes the place of Megatron's core attention, whose local kind cannot keep packed rows apart."""

    def __init__(self, config: Any, **_: Any) -> None:
        super().__init__()
        self._scale, self._dropout = config.softmax_scale, config.attention_dropout
        self.num_key_value_groups = config.num_attention_heads // config.num_query_groups  # as in transformers

    def forward(self, query: Tensor, key: Tensor, value: Tensor, layout: RowLayout, **_: Any) -> Tensor:
        q, k, v = (one.permute(1, 2, 0, 3) for one in (query, key, value))  # from (tokens, 1, heads, width)
        output = layout.attend_causally(self, (q, k, v), self._dropout if self.training else 0.0, self._scale)
        return output.reshape(len(query), 1, -1)


def _transformer_config(config: Any, mesh: Mesh, dtype: torch.dtype, rotary_scale: float) -> Any:
    head_width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return TransformerConfig(
        num_layers=config.num_hidden_layers,
        hidden_size=config.hidden_size,
        ffn_hidden_size=config.intermediate_size,
        num_attention_heads=config.num_attention_heads,
        num_query_groups=config.num_key_value_heads,
        kv_channels=head_width,
        softmax_scale=rotary_scale**2 * head_width**-0.5,  # YaRN scales queries and keys alike
        normalization="RMSNorm",
        layernorm_epsilon=config.rms_norm_eps,
        qk_layernorm=config.model_type == "qwen3",
        gated_linear_unit=True,
        activation_func=nn.functional.silu,
        add_bias_linear=False,
        add_qkv_bias=config.model_type == "qwen2",
        attention_dropout=config.attention_dropout,
        hidden_dropout=0.0,
        tensor_model_parallel_size=mesh.tensor_size,
        pipeline_model_parallel_size=mesh.stages,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        perform_initialization=False,
        use_cpu_initialization=mesh.device.type == "cpu",
        calculate_per_token_loss=True,  # so that Megatron averages nothing
        cuda_graph_scope=[],  # the default is deprecated
        variable_seq_lengths=True,
        moe_token_dispatcher_type="alltoall",  # the default refuses variable lengths, even with no experts
    )


def _block_spec(settings: Any, mesh: Mesh, config: TrainEngineConfig) -> Any:
    suits = mesh.device.type == "cuda" and settings.bf16  # in float32, TransformerEngine would multiply in TF32
    if suits and config.megatron.transformer_engine and find_spec("transformer_engine"):
        from megatron.core.extensions.transformer_engine import TENorm

        layer = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(qk_layernorm=settings.qk_layernorm)
        norm = TENorm
    else:
        layer = gpt_layer_specs.get_gpt_layer_local_spec(qk_layernorm=settings.qk_layernorm, normalization="RMSNorm")
        norm = WrappedTorchNorm
    layer = copy.deepcopy(layer)
    layer.submodules.self_attention.submodules.core_attention = _RowAttention
    return TransformerBlockSubmodules([layer] * (settings.num_layers // mesh.stages), norm)
