"""Writes a trained model as a copy of its source, in which only the trained tensors are replaced."""

import contextlib
import json
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from shoal._base import fault_point
from shoal._lm._model.architecture import named_parameters, plain_name, unwrap
from shoal._lm._model.loading import no_progress_bars
from shoal._lm._model.lora import is_adapter
from shoal._lm._model.stored_form import StoredForm, layer_of
from shoal._lm.scrub_local_paths import write_config
from shoal.errors import CheckpointError, ConfigError

_FILE_BYTES = 2 << 30
_INDEX = "model.safetensors.index.json"
_PARTIAL = "model-{:05d}-of-unknown.safetensors"  # files get their names once it is known how many there are


def export_model(
    model: nn.Module,
    folder: Path,
    stop_ids: Sequence[int],
    *,
    gather: Callable[[Sequence[str]], Mapping[str, Tensor]] | None = None,
    write: Callable[..., object] = operator.call,
    dtype: str | None = None,
) -> None:
    """Write the weights and configs of a model that was read from a folder. `folder` is a new one.

    LoRA's adapter is merged, and is also saved in `adapter/`. The caller adds the side files, and removes local paths.

    Args:
        gather: Returns the weights of the given names, if the model does not hold them. It must hold its adapters.
        write: `write(function, *arguments)` calls the function, in the one process that writes the files.
        dtype: What to store the weights in. By default nothing is rounded.
    """
    exporter, parameters = _Exporter(model, folder, dtype), named_parameters(model)
    write(exporter.begin)
    if model is not unwrap(model):
        write(exporter.write_adapter)
    else:
        for names in _divide({name: one.shape for name, one in parameters.items() if one.requires_grad}):
            write(exporter.write_weights, gather(names) if gather else {name: parameters[name] for name in names})
    write(exporter.finish, stop_ids)


@torch.no_grad()
def export_adapter(model: Any, folder: Path, dtype: str | None = None) -> None:
    """Write what LoRA has trained, in the form that peft loads."""
    with no_progress_bars():
        # Left to decide for itself, peft would ask the Hub whether the vocabulary has changed.
        model.save_pretrained(folder, save_embedding_layers=False)
    named = unwrap(model).named_parameters(remove_duplicate=False)
    whole = {plain_name(name): one for name, one in named if one.requires_grad and not is_adapter(name)}
    if not (whole or dtype):
        return
    # peft would have trained a copy of each such module, which unties the head from the embeddings.
    owners = {name.rpartition(".")[0] for name in whole}
    outermost = sorted(name for name in owners if not any(name.startswith(f"{other}.") for other in owners))
    config = json.loads((folder / "adapter_config.json").read_bytes())
    write_config(folder / "adapter_config.json", config | {"modules_to_save": outermost or None})
    path = folder / "adapter_model.safetensors"
    tensors = load_file(path) | {f"base_model.model.{name}": one.detach().cpu() for name, one in whole.items()}
    tensors = {name: _rounded(name, one, dtype or "float32").clone() for name, one in tensors.items()}
    save_file(tensors, path, {"format": "pt"})


@contextlib.contextmanager
def explain_write_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except (OSError, SafetensorError) as error:
        raise CheckpointError(
            f"Cannot write the model in {folder}: {error}. Make room there, or choose another folder."
        ) from error


class _Exporter:
    """It holds about one file's worth of tensors at a time."""

    def __init__(self, model: nn.Module, folder: Path, dtype: str | None) -> None:
        self._wrapped, self._dtype = model, dtype
        self._model, self._source, self._folder = unwrap(model), Path(unwrap(model).name_or_path), folder
        self._pending: dict[str, Tensor] = {}
        self._files: list[list[str]] = []
        self._size = self._pending_size = 0
        self._has_changed = self._has_widened = False

    def begin(self) -> None:
        if not (self._source / "config.json").is_file():
            raise CheckpointError(f"An export copies from the model in {self._source}, which is gone. Put it back.")
        self._config = json.loads((self._source / "config.json").read_bytes())
        self._form = StoredForm(self._model)
        self._stored = self._form.stored
        self._unwritten = dict.fromkeys(self._stored.names)
        self._folder.mkdir(parents=True, exist_ok=True)

    @torch.no_grad()
    def write_weights(self, weights: Mapping[str, Tensor]) -> None:
        for name, weight in self._form.convert(weights):
            self._add(name, weight)

    @torch.no_grad()
    def write_adapter(self) -> None:
        export_adapter(self._wrapped, self._folder / "adapter")
        for name, weight in self._form.merged():
            self._add(name, weight)

    def finish(self, stop_ids: Sequence[int]) -> None:
        for name in list(self._unwritten):
            self._add(name, None)
        self._flush()
        fault_point("exporting")
        count, weight_map = len(self._files), dict[str, str]()
        for index, names in enumerate(self._files, 1):
            file = "model.safetensors" if count == 1 else f"model-{index:05d}-of-{count:05d}.safetensors"
            (self._folder / _PARTIAL.format(index)).rename(self._folder / file)
            weight_map |= dict.fromkeys(names, file)
        if count > 1:
            write_config(self._folder / _INDEX, {"metadata": {"total_size": self._size}, "weight_map": weight_map})
        write_config(self._folder / "generation_config.json", self._generation_config(stop_ids))
        config = self._config
        config.pop("transformers_weights", None)  # which names the source's file
        # `from_pretrained` casts every tensor to the config's dtype, and 16 bits may round away much of the training.
        would_round = self._has_widened or (self._has_changed and _names_16_bits(config))
        dtype = self._dtype or ("float32" if would_round else None)
        write_config(self._folder / "config.json", config if dtype is None else _in_dtype(config, dtype))

    def _add(self, name: str, trained: Tensor | None) -> None:
        """A tensor whose values have not changed keeps its dtype too."""
        tensor = self._stored[name]
        # A model of 16 bits has a reason for each vector that it keeps in 32, such as a router's bias.
        stays_wide = tensor.dtype == torch.float32 and tensor.ndim < 2 and _names_16_bits(self._config)
        if trained is not None and not torch.equal(tensor.to(trained.dtype), trained):
            self._has_changed = True
            self._has_widened |= tensor.dtype != torch.float32
            tensor = trained.float()
        if self._dtype is not None and tensor.is_floating_point() and not stays_wide:
            tensor = _rounded(name, tensor, self._dtype)
        del self._unwritten[name]
        # A copy, since safetensors takes no tensors that share memory.
        self._pending[name] = tensor.clone(memory_format=torch.contiguous_format)
        self._pending_size += tensor.nbytes
        if self._pending_size >= _FILE_BYTES:
            self._flush()

    def _flush(self) -> None:
        if self._pending:
            self._files.append(list(self._pending))
            save_file(self._pending, self._folder / _PARTIAL.format(len(self._files)), {"format": "pt"})
            self._size += self._pending_size
            self._pending, self._pending_size = {}, 0
            self._stored.release()

    def _generation_config(self, stop_ids: Sequence[int]) -> dict[str, Any]:
        """The source's, with more stop tokens. `save_pretrained` would refuse some that transformers loads."""
        generation: dict[str, Any] = json.loads(self._model.generation_config.to_json_string())
        declared = generation.get("eos_token_id")
        declared = [declared] if isinstance(declared, int) else declared or []
        if added := [one for one in dict.fromkeys(map(int, stop_ids)) if one not in declared]:
            generation["eos_token_id"] = [*declared, *added]
        return generation


def _names_16_bits(config: dict[str, Any]) -> bool:
    own = any(str(config.get(key)).endswith("16") for key in ("dtype", "torch_dtype"))
    return own or any(_names_16_bits(part) for part in config.values() if isinstance(part, dict))


def _rounded(name: str, tensor: Tensor, dtype: str) -> Tensor:
    rounded = tensor.to(getattr(torch, dtype))
    if dtype == "float16" and (rounded.isinf() & ~tensor.isinf()).any():
        raise ConfigError(f"{name} has values that are too large for float16. Use --dtype bfloat16.")
    return rounded


def _in_dtype(config: dict[str, Any], dtype: str, *, is_needed: bool = True) -> dict[str, Any]:
    nested = {key: value for key, value in config.items() if isinstance(value, dict)}
    keys = [key for key in ("dtype", "torch_dtype") if key in config] or ["dtype"] * is_needed
    # AutoModelForCausalLM may load the text part by its own config. Without a dtype, it would take the first tensor's.
    parts = {key: _in_dtype(part, dtype, is_needed=key == "text_config") for key, part in nested.items()}
    return config | parts | dict.fromkeys(keys, dtype)


def _divide(shapes: Mapping[str, torch.Size]) -> Iterator[list[str]]:
    """A layer stays in one group, since several of its weights may be stored as one."""
    names: list[str] = []
    filled, last = 0, ""
    for name, shape in shapes.items():
        if filled >= _FILE_BYTES // 4 and layer_of(name) != last:
            yield names
            names, filled = [], 0
        names.append(name)
        filled, last = filled + 4 * math.prod(shape), layer_of(name)
    yield names
