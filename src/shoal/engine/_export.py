"""Writes sharded weights as a folder for `from_pretrained`. Rank 0 holds one file's worth at a time."""

import functools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoTokenizer
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils import cached_file

from shoal.engine._blocks import Region
from shoal.engine._link import Link, together
from shoal.engine._lm.model import save_adapter, save_generation_config, unwrap
from shoal.engine._pretrained import Pretrained, named_parameters, replace_parameters
from shoal.errors import CheckpointError, ConfigError

_FILE_BYTES = 2 << 30
_INDEX = "model.safetensors.index.json"


def export(
    link: Link,
    pretrained: Pretrained,
    collect: Callable[[Sequence[str]], dict[str, Tensor]],
    folder: Path,
    stop_ids: Sequence[int],
    base_name: str,
    *,
    tokenizer: bool,
) -> None:
    """`collect` gives rank 0 the whole weights of those names."""
    writer = _Writer(pretrained, folder)

    def on_rank_0(action: Callable[..., None], *arguments: Any) -> None:
        def attempt() -> None:
            try:
                if link.rank == 0:
                    action(*arguments)
            except (OSError, SafetensorError) as error:
                raise CheckpointError(f"Cannot write the model in {folder}: {error}. Make room there.") from error

        together(link, attempt)

    on_rank_0(writer.begin)
    if tokenizer:
        on_rank_0(writer.copy_tokenizer)
    if writer.adapters:
        on_rank_0(writer.write_adapter, collect(writer.adapters), base_name)
    for index, names in enumerate(writer.files):
        on_rank_0(writer.write_weights, index, collect(names))
    on_rank_0(writer.finish, stop_ids)


class _Writer:
    def __init__(self, pretrained: Pretrained, folder: Path) -> None:
        self._source, self._folder, self._wrapped = pretrained.folder, folder, pretrained.skeleton()
        self._name = pretrained.name
        self._model = unwrap(self._wrapped)
        self.adapters = sorted(pretrained.trained) if self._wrapped is not self._model else []
        base = {name: shape for name, shape in pretrained.shapes.items() if name not in self.adapters}
        self.files = list(_divide(base))
        self._updates: dict[str, list[Callable[[], Tensor]]] = {}
        self._weight_map: dict[str, str] = {}
        self._size = 0

    def begin(self) -> None:
        """The config is written last, so that a folder with some new weights and some old ones does not load."""
        if self._folder.resolve() == self._source.resolve():
            raise ConfigError(f"{self._folder} is the model that this engine was made from. Export to another folder.")
        self._folder.mkdir(parents=True, exist_ok=True)
        for pattern in ("config.json", _INDEX, "model.safetensors", "model-*-of-*.safetensors"):
            for path in self._folder.glob(pattern):
                path.unlink()

    def copy_tokenizer(self) -> None:
        if cached_file(self._name, "tokenizer_config.json", _raise_exceptions_for_missing_entries=False):
            AutoTokenizer.from_pretrained(self._name, trust_remote_code=False).save_pretrained(self._folder)

    def write_adapter(self, adapters: dict[str, Tensor], base_name: str) -> None:
        replace_parameters(self._model, lambda name, _: adapters.get(name))
        save_adapter(self._wrapped, self._folder, base_name)
        names = {id(parameter): name for name, parameter in named_parameters(self._model).items()}
        for layer in self._model.modules():
            if hasattr(layer, "get_delta_weight"):
                weight = layer.get_param() if hasattr(layer, "get_param") else layer.get_base_layer().weight
                self._updates.setdefault(names[id(weight)], []).append(functools.partial(_update_of, layer))

    @torch.no_grad()
    def write_weights(self, index: int, weights: dict[str, Tensor]) -> None:
        shapes = named_parameters(self._model)
        for name, weight in weights.items():
            weights[name] = weight.float().view(shapes[name].shape)
            for update in self._updates.get(name, ()):
                weights[name] += update()
        if index == 0:
            stored = self._model.state_dict().keys()
            weights |= {name: buffer for name, buffer in self._model.named_buffers() if name in stored}
        # Back to the names and shapes of the model's own files, which other programs expect too.
        weights = {name: one.contiguous() for name, one in revert_weight_conversion(self._model, weights).items()}
        count = len(self.files)
        file = "model.safetensors" if count == 1 else f"model-{index + 1:05d}-of-{count:05d}.safetensors"
        save_file(weights, self._folder / file, {"format": "pt"})
        self._weight_map |= dict.fromkeys(weights, file)
        self._size += sum(weight.nbytes for weight in weights.values())

    def finish(self, stop_ids: Sequence[int]) -> None:
        if len(self.files) > 1:
            index = {"metadata": {"total_size": self._size}, "weight_map": self._weight_map}
            (self._folder / _INDEX).write_text(json.dumps(index, indent=2))
        save_generation_config(self._model.generation_config, self._folder, stop_ids)
        config = self._model.config
        config.dtype = config.get_text_config().dtype = torch.float32
        config.architectures = [type(self._model).__name__]
        config.save_pretrained(self._folder)


def _update_of(layer: Any) -> Tensor:
    """peft puts the update where the weight is, and here that would be the meta device."""
    holder = layer.get_base_layer()
    name = getattr(layer, "parameter_name", "weight")
    hollow = getattr(holder, name)
    setattr(holder, name, torch.nn.Parameter(torch.zeros(()).expand(hollow.shape)))
    try:
        update: Tensor = layer.get_delta_weight("default")
    finally:
        setattr(holder, name, hollow)
    return update


def _divide(shapes: dict[str, tuple[int, ...]]) -> Iterator[list[str]]:
    """A layer stays in one file, since several of its weights may be stored as one."""
    names: list[str] = []
    filled, last = 0, ""
    for name, shape in shapes.items():
        layer = found[0] if (found := re.match(r".*?\.\d+\.", name)) else name
        if filled >= _FILE_BYTES and layer != last:
            yield names
            names, filled = [], 0
        names.append(name)
        filled, last = filled + 4 * Region.all_of(name, shape).numel, layer
    yield names
