"""Writes the trained weights as files that vLLM loads: a whole checkpoint, or an adapter."""

import collections
import contextlib
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from shoal._base import this_process
from shoal._lm import StoredForm, adapt_model, files_to_load, layer_of, named_parameters, read_config, read_model
from shoal.errors import CheckpointError
from shoal.rollouts._sampler import Weights
from shoal.rollouts._settings import RolloutSettings
from shoal.rollouts._vllm.private_folder import PrivateFolder

_MEMORY = Path("/dev/shm")
_FILE_BYTES = 256 << 20
_FROZEN = "frozen.safetensors"

Tensors = Iterable[tuple[str, Tensor]]


class WeightFiles:
    """Holds one version at a time. In `--sampler-folder` each has new files, so that no host's cache can be stale.

    Attributes:
        latest: The folder of the last version, if that was written to its end.
        model_bytes: The size of the model's own files.
    """

    def __init__(self, settings: RolloutSettings, model_folder: Path, *, as_adapter: bool) -> None:
        self._config, self._source = settings.config, model_folder
        self.model_bytes = sum((model_folder / name).stat().st_size for name in files_to_load(model_folder))
        self._checkpoint = None if as_adapter else _Checkpoint(settings, model_folder)
        self.latest: Path | None = None
        parent = Path(self._config.sampler_folder or self._local_folder())
        with _explained(parent):
            self._folder = PrivateFolder(parent)
        self._written = self._folder.path / uuid.uuid4().hex

    def write(self, weights: Weights) -> None:
        if self.latest is None or self._config.sampler_folder:
            shutil.rmtree(self._written, ignore_errors=True)
            self._written = self._folder.path / uuid.uuid4().hex
        self.latest = None
        with _explained(self._folder.path.parent):
            self._written.mkdir(exist_ok=True)
            if self._checkpoint is None:
                _write_adapter(weights, self._written, self._config.lora, self._config.lora_alpha)
            else:
                self._checkpoint.write(weights, self._written)
        self.latest = self._written

    @contextlib.contextmanager
    def base_model(self) -> Iterator[Path]:
        """A copy of the model that the run began with."""
        with _explained(self._folder.path.parent), tempfile.TemporaryDirectory(dir=self._folder.path) as folder:
            for name in files_to_load(self._source):
                shutil.copyfile(self._source / name, Path(folder, name))
            yield Path(folder)

    def close(self) -> None:
        self._folder.close()

    def _local_folder(self) -> Path:
        """Shared memory, if these files would leave most of it to others. They may be twice as wide as the model's."""
        has_room = os.access(_MEMORY, os.W_OK) and shutil.disk_usage(_MEMORY).free > 16 * self.model_bytes
        return _MEMORY if has_room else Path(tempfile.gettempdir())


class _Checkpoint:
    """Writes every tensor of the model's files, under the same name. vLLM fuses some, and needs all of their parts."""

    def __init__(self, settings: RolloutSettings, folder: Path) -> None:
        config, scope = settings.config, settings.scope
        # In the dtype of its files, most of a model is only mapped, and never read.
        model = read_model(str(folder), read_config(folder).dtype or torch.float32, scope)
        model = adapt_model(model, config.lora, config.lora_alpha, False, config.seed, scope)
        self._trained = {name: one for name, one in named_parameters(model).items() if one.requires_grad}
        for parameter in model.parameters():
            parameter.data = parameter.new_zeros(()).expand(parameter.shape)
        self._form, self._merges, self._dtype = StoredForm(model), bool(config.lora), getattr(torch, settings.dtype)

    def write(self, weights: Weights, folder: Path) -> None:
        written = self._save(self._merged(weights) if self._merges else self._converted(weights), folder)
        frozen, stored = folder.parent / _FROZEN, self._form.stored
        if (unwritten := [name for name in stored.names if name not in written]) and not (folder / _FROZEN).exists():
            if not frozen.exists():
                save_file({name: stored[name].contiguous().clone() for name in unwritten}, frozen, {"format": "pt"})
            (folder / _FROZEN).symlink_to(Path("..", _FROZEN))
        stored.release()

    def _converted(self, weights: Weights) -> Iterator[tuple[str, Tensor]]:
        """A layer is converted once all of its weights have come."""
        sizes = collections.Counter(map(layer_of, self._trained))
        layers: dict[str, dict[str, Tensor]] = {}
        for chunk in weights:
            for name, values in chunk.items():
                layers.setdefault(layer_of(name), {})[name] = values
            for layer in [layer for layer, some in layers.items() if len(some) == sizes[layer]]:
                yield from self._form.convert(layers.pop(layer))
                del sizes[layer]
        assert not sizes, f"the trainer has not sent all of {sorted(sizes)}"

    def _merged(self, weights: Weights) -> Iterator[tuple[str, Tensor]]:
        for chunk in weights:
            for name, values in chunk.items():
                self._trained[name].data = values.detach().to("cpu", torch.float32).view(self._trained[name].shape)
        yield from self._form.merged()

    def _save(self, tensors: Tensors, folder: Path) -> set[str]:
        """Returns the names. A layer stays in one file, so that an update that is cut short leaves none half loaded."""
        pending: dict[str, Tensor] = {}
        written, storages, size, last = set[str](), set[int](), 0, ""

        def flush() -> None:
            _save_or_overwrite(pending, folder / f"model-{len(written):06d}.safetensors")
            this_process.mark_progress()
            written.update(pending)
            pending.clear()
            storages.clear()

        for name, tensor in tensors:
            if size >= _FILE_BYTES and layer_of(name) != last:
                flush()
                size = 0
            tensor = (tensor.to(self._dtype) if tensor.ndim > 1 else tensor).contiguous()
            if tensor.untyped_storage().data_ptr() in storages:  # safetensors takes no tensors that share memory
                tensor = tensor.clone()
            storages.add(tensor.untyped_storage().data_ptr())
            pending[name], size, last = tensor, size + tensor.nbytes, layer_of(name)
        flush()
        return written


def _save_or_overwrite(tensors: dict[str, Tensor], path: Path) -> None:
    """The last version's file has the same tensors. Writing over them is several times faster than taking new pages."""
    if not path.exists():
        save_file(tensors, path, {"format": "pt"})
        return
    with path.open("r+b") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
        for name, tensor in tensors.items():
            first, last = header[name]["data_offsets"]
            assert last - first == tensor.nbytes
            file.seek(start + first)
            file.write(tensor.reshape(-1).view(torch.uint8).numpy().data)


def _write_adapter(weights: Weights, folder: Path, rank: int, alpha: float) -> None:
    tensors = {}
    for chunk in weights:
        for name, values in chunk.items():
            module, matrix = name.removesuffix(".default.weight").rsplit(".", 1)
            shape = (rank, -1) if matrix == "lora_A" else (-1, rank)
            tensors[f"base_model.model.{module}.{matrix}.weight"] = values.detach().to("cpu", copy=True).view(shape)
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
    modules = sorted({name.split(".")[-3] for name in tensors})
    (folder / "adapter_config.json").write_text(json.dumps({"r": rank, "lora_alpha": alpha, "target_modules": modules}))


@contextlib.contextmanager
def _explained(parent: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        if isinstance(error, CheckpointError | ConnectionError | TimeoutError):  # not from writing these files
            raise
        fix = "Make room there, or choose another folder with TMPDIR or, for --sampler-url, with --sampler-folder."
        raise CheckpointError(f"Cannot write the weights for vLLM in {parent}: {error}. {fix}") from error
