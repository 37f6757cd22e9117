"""Gives trained weights the names and shapes that they have in the files of the model that a run began with."""

import functools
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

from shoal._lm._model.architecture import empty_model, named_parameters, plain_name, unwrap
from shoal._lm._model.lora import is_adapter
from shoal._lm._model.stored_tensors import StoredTensors
from shoal.errors import CheckpointError


class StoredForm:
    """The model must have been read from a folder. Only the values of what LoRA trains are used.

    Attributes:
        stored: The tensors in that folder.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model, self._source = unwrap(model), Path(unwrap(model).name_or_path)
        self._parameters = named_parameters(model)
        self._names = {one: name for name, one in self._parameters.items()}
        self.stored = StoredTensors(self._source)
        self._stored_names = set(self.stored.names)
        # A tied parameter has several names, and may be stored under any of them.
        aliases = {plain_name(name): one for name, one in self._model.named_parameters(remove_duplicate=False)}
        # transformers looks parameters up by name as it converts them, which peft's wrappers would defeat.
        self._plain = empty_model(self._model.config, type(self._model))
        self._plain._weight_conversions = self._model._weight_conversions  # noqa: SLF001
        self._stored_as: dict[str, list[str]] = {}
        for stored_name, name in self.stored.renamed(self._model, aliases).items():
            self._stored_as.setdefault(self._names[aliases[name]], []).append(stored_name)

    def convert(self, weights: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        """Takes the weights of whole layers, perhaps flattened, since several of a layer's may be stored as one."""
        whole = {name: weight.detach().cpu().view(self._parameters[name].shape) for name, weight in weights.items()}
        return self._as_stored(whole)

    @torch.no_grad()
    def merged(self) -> Iterator[tuple[str, Tensor]]:
        """LoRA's updates are added to the source's own tensors, in float32, since the model's may have been rounded."""
        updates: dict[str, list[Callable[[], Tensor]]] = {}
        for layer in self._model.modules():
            if hasattr(layer, "get_delta_weight"):
                weight = layer.get_param() if hasattr(layer, "get_param") else layer.get_base_layer().weight
                updates.setdefault(self._names[weight], []).append(functools.partial(_update_of, layer))
            elif hasattr(layer, "trainable_tokens_delta") and not layer.tied_adapter:
                tokens, rows = torch.tensor(layer.token_indices["default"]), layer.trainable_tokens_delta["default"]
                for name in self._stored_as[self._names[layer.get_base_layer().weight]]:
                    yield name, self.stored[name].float().index_copy(0, tokens, rows.detach().cpu())
        whole = {name: one for name, one in self._parameters.items() if one.requires_grad and not is_adapter(name)}
        # A stored tensor may hold several parameters of a layer, of which only some are trained.
        joined = [name for one, name in self._names.items() if name not in self._stored_as and not one.requires_grad]
        for layer in dict.fromkeys(map(layer_of, [*updates, *whole])):
            names = [name for name in dict.fromkeys([*updates, *whole, *joined]) if layer_of(name) == layer]
            zeros = {name: torch.zeros(self._parameters[name].shape) for name in names}
            changes = {name: sum((update() for update in updates.get(name, ())), zeros[name]) for name in names}
            replaced: dict[str, Tensor] = {}
            if own := {name: whole[name].detach().cpu() for name in names if name in whole}:
                replaced = dict(self._as_stored({name: zeros[name].bool() | (name in own) for name in names}))
            for name, change in self._as_stored(changes | own):
                merged = self.stored[name].float() + change
                yield name, torch.where(replaced[name], change, merged) if replaced else merged

    def _as_stored(self, tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        """From the names and shapes of parameters to those of the source's files."""
        for name, tensor in tensors.items():
            yield from ((stored_name, tensor) for stored_name in self._stored_as.get(name, ()))
        converted = {name: tensor for name, tensor in tensors.items() if name not in self._stored_as}
        prefix = f"{self._model.base_model_prefix}."
        for name, tensor in revert_weight_conversion(self._plain, converted).items():
            choices = (one for one in (name, name.removeprefix(prefix), prefix + name) if one in self._stored_names)
            if (stored_name := next(choices, None)) is None:
                raise CheckpointError(
                    f"transformers would save a trained weight as {name}, and {self._source} has no such tensor. "
                    "The checkpoints are whole. Save the source again with `save_pretrained`, or upgrade transformers."
                )
            yield stored_name, tensor


def layer_of(name: str) -> str:
    """The prefix that the weights of one numbered layer share. Any other weight is a layer by itself."""
    return found[0] if (found := re.match(r".*?\.\d+\.", name)) else name


def _update_of(layer: Any) -> Tensor:
    """peft gives the update the dtype and the device of the weight, which may be bfloat16 and the meta device."""
    holder = layer.get_base_layer()
    name = getattr(layer, "parameter_name", "weight")
    weight = getattr(holder, name)
    setattr(holder, name, nn.Parameter(torch.zeros(()).expand(weight.shape)))
    try:
        update: Tensor = layer.get_delta_weight("default")
    finally:
        setattr(holder, name, weight)
    return update.cpu()
