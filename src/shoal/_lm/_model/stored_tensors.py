"""The tensors in a model's files, and which of its parameters each one becomes."""

import functools
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from shoal._lm.source import weight_files


class StoredTensors:
    """Each tensor is read when it is asked for, with the name, shape and dtype that it has in its file."""

    def __init__(self, folder: Path) -> None:
        self._open: Any = functools.cache(lambda path: safe_open(path, "pt"))
        self._pickled: dict[str, Tensor] = {}
        self._paths: dict[str, Path] = {}
        for path in weight_files(folder):
            if path.suffix == ".safetensors":
                self._paths |= dict.fromkeys(self._open(path).keys(), path)
            else:  # torch's old format, which is no zip file, cannot be mapped
                state = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
                self._pickled |= {name: one for name, one in state.items() if isinstance(one, Tensor)}
        self.names = [*self._paths, *self._pickled]

    def __getitem__(self, name: str) -> Tensor:
        tensor: Tensor = self._open(self._paths[name]).get_tensor(name) if name in self._paths else self._pickled[name]
        return tensor

    def release(self) -> None:
        """Unmap the files. Until then, all that has been read counts as this process's memory."""
        self._open.cache_clear()

    def renamed(self, model: Any, parameters: Iterable[str]) -> dict[str, str]:
        """For each tensor that transformers loads as it is, the name of its parameter.

        The others are not loaded at all, or are first joined, split or transposed.
        """
        known, prefix = dict.fromkeys(parameters, True), model.base_model_prefix
        transforms = getattr(model, "_weight_conversions", None)
        if transforms is None:  # The model was not loaded from files.
            transforms = get_model_conversion_mapping(model)
        renamings = [one for one in transforms if isinstance(one, WeightRenaming)]
        converters = [one for one in transforms if isinstance(one, WeightConverter)]
        found = {}
        for name in self.names:
            loaded, converter = rename_source_key(name, renamings, converters, prefix, known)
            if loaded not in known and name in known:
                found[name] = name
            elif loaded in known and converter is None:
                found[name] = loaded
        return found
