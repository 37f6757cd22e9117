"""Which parts of the Hugging Face weights make each of Megatron's parameters. It serves both directions."""

import re

from shoal._step import Region
from shoal.engine._state import Mesh, Pretrained

# Within a layer. TransformerEngine keeps a norm inside the linear layer that follows it.
_WHOLE = {
    "input_layernorm.weight": "input_layernorm.weight",
    "self_attention.linear_qkv.layer_norm_weight": "input_layernorm.weight",
    "pre_mlp_layernorm.weight": "post_attention_layernorm.weight",
    "mlp.linear_fc1.layer_norm_weight": "post_attention_layernorm.weight",
    "self_attention.q_layernorm.weight": "self_attn.q_norm.weight",
    "self_attention.k_layernorm.weight": "self_attn.k_norm.weight",
}
_BY_COLUMNS = {
    "self_attention.linear_proj.weight": "self_attn.o_proj.weight",
    "mlp.linear_fc2.weight": "mlp.down_proj.weight",
}
_EMBEDDINGS, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


def regions_of(name: str, pretrained: Pretrained, mesh: Mesh) -> tuple[list[Region], bool]:
    """The regions that this worker's parameter of that name holds, in order, and whether they are duplicates."""
    shapes, config, duplicate = pretrained.shapes, pretrained.config, mesh.tensor_rank > 0
    first_layer = mesh.stage * config.num_hidden_layers // mesh.stages

    def whole(name: str) -> Region:
        return Region.all_of(name, shapes[name])

    def mine(name: str, dim: int) -> Region:
        return whole(name).chunk(dim, mesh.tensor_rank, mesh.tensor_size)

    if name == "embedding.word_embeddings.weight":
        return [mine(_EMBEDDINGS, 0)], False
    if name == "output_layer.weight":  # if it is tied, the last stage has a copy of the first's embeddings
        return [mine(_HEAD if _HEAD in shapes else _EMBEDDINGS, 0)], _HEAD not in shapes
    if name == "decoder.final_layernorm.weight":
        return [whole("model.norm.weight")], duplicate
    found = re.fullmatch(r"decoder\.layers\.(\d+)\.(.+)", name)
    assert found is not None, name
    layer, part = f"model.layers.{first_layer + int(found[1])}", found[2]
    if part in _WHOLE:
        return [whole(f"{layer}.{_WHOLE[part]}")], duplicate
    if part in _BY_COLUMNS:
        return [mine(f"{layer}.{_BY_COLUMNS[part]}", 1)], False
    if part == "mlp.linear_fc1.weight":
        return [mine(f"{layer}.mlp.{half}_proj.weight", 0) for half in ("gate", "up")], False
    assert part.startswith("self_attention.linear_qkv."), name
    # For each key-value head in turn: its queries, its key and its value.
    fused = [mine(f"{layer}.self_attn.{letter}_proj.{part.rpartition('.')[2]}", 0) for letter in "qkv"]
    groups = config.num_key_value_heads // mesh.tensor_size
    return [region.chunk(0, group, groups) for group in range(groups) for region in fused], False
