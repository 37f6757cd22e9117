"""Which parts of the Hugging Face weights make each of Megatron's parameters. It serves both directions."""

import re
from collections.abc import Iterator, Mapping

from shoal._step import Region
from shoal.engine._state import Mesh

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


class WeightMapping:
    def __init__(self, shapes: Mapping[str, tuple[int, ...]], layers: int, groups: int, mesh: Mesh) -> None:
        """`groups` is the number of key-value heads."""
        self._shapes, self._groups, self._mesh = shapes, groups, mesh
        self._first_layer = mesh.stage * layers // mesh.stages

    def regions(self, name: str) -> tuple[list[Region], bool]:
        """The regions that this worker's parameter of that name holds, in order, and whether they are duplicates."""
        duplicate = self._mesh.tensor_rank > 0
        if name == "embedding.word_embeddings.weight":
            return [self._mine(_EMBEDDINGS, 0)], False
        if name == "output_layer.weight":  # if it is tied, the last stage has a copy of the first's embeddings
            return [self._mine(_HEAD if _HEAD in self._shapes else _EMBEDDINGS, 0)], _HEAD not in self._shapes
        if name == "decoder.final_layernorm.weight":
            return [self._all("model.norm.weight")], duplicate
        found = re.fullmatch(r"decoder\.layers\.(\d+)\.(.+)", name)
        assert found is not None, name
        layer, part = f"model.layers.{self._first_layer + int(found[1])}", found[2]
        if part in _WHOLE:
            return [self._all(f"{layer}.{_WHOLE[part]}")], duplicate
        if part in _BY_COLUMNS:
            return [self._mine(f"{layer}.{_BY_COLUMNS[part]}", 1)], False
        if part == "mlp.linear_fc1.weight":
            return [self._mine(f"{layer}.mlp.{half}_proj.weight", 0) for half in ("gate", "up")], False
        assert part.startswith("self_attention.linear_qkv."), name
        # For each key-value head in turn: its queries, its key and its value.
        fused = [self._mine(f"{layer}.self_attn.{letter}_proj.{part.rpartition('.')[2]}", 0) for letter in "qkv"]
        groups = self._groups // self._mesh.tensor_size
        return [region.chunk(0, group, groups) for group in range(groups) for region in fused], False

    def _all(self, name: str) -> Region:
        return Region.all_of(name, self._shapes[name])

    def _mine(self, name: str, dim: int) -> Region:
        return self._all(name).chunk(dim, self._mesh.tensor_rank, self._mesh.tensor_size)


def flat_range(regions: list[Region], begin: int, end: int) -> Iterator[Region]:
    """The distributed optimizer cuts a parameter anywhere. These are its elements `begin` to `end`, less padding."""
    for region in regions:
        yield from region.flat_range(max(begin, 0), min(end, region.numel))
        begin, end = begin - region.numel, end - region.numel
