"""Tensor parallelism for a transformers model, by the plan that its config declares.

Parameters stay plain tensors, of which each worker has a slice, and an autograd function joins the slices' results.
So FSDP, LoRA and packed attention need to know nothing of it, and no operation pays for DTensor's dispatch.
"""

import fnmatch
import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import PreTrainedModel

from shoal._lm import empty_model, named_parameters, text_decoder
from shoal.engine._allocation import ParallelStrategy, check_divides
from shoal.errors import ConfigError

# The dimension of a linear layer's weight that each of transformers' styles splits.
_DIMENSIONS = {"colwise": 0, "colwise_gather_output": 0, "rowwise": 1, "rowwise_split_input": 1}
_PER_HEAD = "replicated_with_grad_allreduce"


def check_fsdp_model(config: Any, layout: ParallelStrategy) -> None:
    if layout.tensor_parallel_size == 1:
        return
    blocks = list(_blocks(empty_model(config)))
    if not blocks:
        raise ConfigError(
            f"transformers has no tensor-parallel plan for {config.model_type} that Shoal can follow. "
            f"Use fsdp:d{layout.world_size}, which shards any model."
        )
    text = config.get_text_config()
    heads = text.num_attention_heads
    sizes = {"attention heads": heads, "key-value heads": getattr(text, "num_key_value_heads", None) or heads}
    styles = (pair for _, of_block in blocks for pair in of_block.items())
    widths = [layer.weight.shape[_DIMENSIONS[style]] for layer, style in styles if style in _DIMENSIONS]
    if math.gcd(*sizes.values(), *widths) != math.gcd(*sizes.values()):
        sizes["features in a layer"] = math.gcd(*widths)
    check_divides("t", layout.tensor_parallel_size, sizes)


def parallelize(model: nn.Module, group: dist.ProcessGroup) -> tuple[dict[str, int], set[str]]:
    """Hook the layers for slices of their weights. The caller makes the slices.

    Returns the dimension along which to slice each parameter, by name, and the names of those that stay whole but get
    only a part of their gradient on each worker.
    """
    names = {parameter: name for name, parameter in named_parameters(model).items()}
    dimensions, covered = dict[str, int](), set[str]()
    for block, styles in list(_blocks(model)):
        _hook(block, styles, group)
        for layer, style in styles.items():
            covered |= {names[parameter] for parameter in layer.parameters()}
            if style == _PER_HEAD:
                continue
            dimension, base = _DIMENSIONS[style], getattr(layer, "base_layer", layer)
            adapter = getattr(layer, "lora_A" if dimension else "lora_B", nn.Identity())
            sliced = [base.weight] if dimension else base.parameters()
            dimensions |= {names[parameter]: dimension for parameter in [*sliced, *adapter.parameters()]}
            if dimension and base.bias is not None:
                base.forward = functools.partial(_linear_with_one_bias, base, group.rank() == 0)
    return dimensions, covered - dimensions.keys()


def _blocks(model: nn.Module) -> Iterator[tuple[nn.Module, dict[Any, str]]]:
    """The attention blocks and MLPs that the plan covers whole, with their layers' styles. The rest is not split."""
    text = set(text_decoder(model).modules())
    plan = {
        f"{prefix}.{pattern}": style
        for prefix, module in model.named_modules()
        if isinstance(module, PreTrainedModel) and module in text
        for pattern, style in (module.config.base_model_tp_plan or {}).items()
    }

    @functools.cache
    def style_of(name: str) -> str | None:
        return next((style for pattern, style in plan.items() if fnmatch.fnmatchcase(name, pattern)), None)

    for prefix, block in model.named_modules():
        styles = {
            layer: style
            for name, layer in block.named_children()
            if (style := style_of(f"{prefix}.{name}")) == _PER_HEAD
            or (style in _DIMENSIONS and type(getattr(layer, "base_layer", layer)) is nn.Linear)
        }
        covered = {id(parameter) for layer in styles for parameter in layer.parameters()}
        kinds = set(styles.values())
        # Within a block of plain splits, every tensor is a slice. The other styles give and take whole ones.
        sliced = {"colwise", "rowwise"} <= kinds <= {"colwise", "rowwise", _PER_HEAD}
        gathered = bool(kinds) and kinds <= {"colwise_gather_output", "rowwise_split_input"}
        if gathered or (sliced and covered == set(map(id, block.parameters()))):
            yield block, styles


def _hook(block: nn.Module, styles: dict[Any, str], group: dist.ProcessGroup) -> None:
    rank, size = group.rank(), group.size()
    # Where a whole tensor enters the block's slices. Layers that take the same one share one all-reduce.
    enter = functools.lru_cache(maxsize=1)(lambda whole: _AllReduce.apply(whole, group, "backward"))
    block.register_forward_hook(lambda *_: enter.cache_clear(), always_call=True)

    def before(layer: nn.Module, args: tuple[Tensor, ...]) -> Any:
        whole = enter(args[0])
        return whole.chunk(size, -1)[rank] if styles[layer] == "rowwise_split_input" else whole

    def after(layer: nn.Module, _: Any, output: Tensor) -> Any:
        if styles[layer] == "colwise_gather_output":
            output = nn.functional.pad(output, (rank * output.shape[-1], (size - 1 - rank) * output.shape[-1]))
        return _AllReduce.apply(output, group, "forward")

    for layer, style in styles.items():
        if style not in ("rowwise", _PER_HEAD):
            layer.register_forward_pre_hook(before)
        if style not in ("colwise", _PER_HEAD):
            layer.register_forward_hook(after)


class _AllReduce(torch.autograd.Function):
    """Sums over the workers in one direction only: the outputs of a block's slices, or the gradients of its input."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: dist.ProcessGroup, direction: str) -> Tensor:
        ctx.group, ctx.direction = group, direction
        return _summed(tensor, group) if direction == "forward" else tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _summed(gradient, ctx.group) if ctx.direction == "backward" else gradient, None, None


def _summed(part: Tensor, group: dist.ProcessGroup) -> Tensor:
    total = part.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


def _linear_with_one_bias(layer: nn.Linear, adds_bias: bool, inputs: Tensor) -> Tensor:
    """The workers' outputs are summed, so only one may add the bias. The others still give it a gradient, of 0."""
    return nn.functional.linear(inputs, layer.weight, layer.bias * adds_bias)
