"""The engines' checkpoints: torch.distributed.checkpoint's files, under the Hugging Face model's names.

Each shard of the state is written with no collective, beside an index of its own. So a save can go on in a thread,
or after the group has broken. An index is a pickle, as that format has it, and is read without running code.
"""

import io
import pickle
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader, _StorageInfo
from torch.distributed.checkpoint.planner import LoadPlan
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from shoal._base import decode_versioned, fault_point, sum_file
from shoal._lm import FIRST_SCOPE, Scope
from shoal._step import WEIGHTS, Block, by_name
from shoal.errors import CheckpointError, ConfigError

HEADER, INDEX = "engine.json", ".metadata"
_FORMAT = 1
_CHECKSUMS = "xxh3"

Create = Callable[[str], AbstractContextManager[Any]]
"""Opens a new file of that name, and gives a `SummingWriter` for it."""


class Header(msgspec.Struct):
    """The contents of `engine.json`."""

    format: int = _FORMAT
    step: int = 0
    """The schedule's position."""
    updates: int = 0
    """The steps that were not skipped, which is AdamW's count."""
    lora_alpha: float | None = None
    scope: Scope = FIRST_SCOPE
    experiment_name: str = ""
    trial_name: str = ""
    loop: dict[str, Any] | None = None
    """The position of the `ElasticLoop` that saved it."""


def write_shard(create: Create, shard: int, blocks: Iterable[Block]) -> None:
    index, name = dcp.Metadata({}, storage_data={}), f"__{shard}_0.distcp"
    with create(name) as file:
        for region, tensor in blocks:
            if not tensor.is_cpu or tensor.untyped_storage().nbytes() != tensor.nbytes:
                tensor = tensor.to("cpu", copy=True)  # of a view, torch would save all that lies behind it
            chunk = dcp.ChunkStorageMetadata(torch.Size(region.start), torch.Size(region.size))
            stored = dcp.TensorStorageMetadata(dcp.TensorProperties(tensor.dtype), torch.Size(region.whole), [chunk])
            _add(index, region.name, stored)
            offset = file.size
            torch.save(tensor, file)
            where = _StorageInfo(name, offset, file.size - offset)
            index.storage_data[dcp.MetadataIndex(region.name, region.start)] = where
    index.planner_data = {_CHECKSUMS: {name: file.digest.hexdigest()}}
    with create(f"__{shard}{INDEX}") as file:
        file.write(pickle.dumps(index))


def write_header(create: Create, header: Header) -> None:
    with create(HEADER) as file:
        file.write(msgspec.json.encode(header))


def merge_indexes(folder: Path, create: Create) -> None:
    """Replace the shards' indexes with the single one that torch's own tools read."""
    index, parts = _read_index(folder), list(folder.glob(f"*{INDEX}"))
    with create(INDEX) as file:
        file.write(pickle.dumps(index))
    for part in parts:
        part.unlink()


def read_header(folder: Path) -> Header:
    try:
        return decode_versioned(folder / HEADER, (folder / HEADER).read_bytes(), Header, _FORMAT, CheckpointError)
    except CheckpointError:
        raise
    except (FileNotFoundError, NotADirectoryError):
        model = (
            " It is a Hugging Face model: give it as the config's path." if (folder / "config.json").exists() else ""
        )
        raise CheckpointError(
            f"{folder} has no {HEADER}. Give a folder that an engine's `save`, or its loop, wrote.{model}"
        ) from None
    except (OSError, ValueError) as error:
        raise CheckpointError(f"Cannot read {folder / HEADER}: {error}.") from error


class Reader:
    """Reads a checkpoint into blocks. It checks all that it can when it is made, before any block changes."""

    def __init__(self, folder: Path, shapes: Mapping[str, tuple[int, ...]], blocks: Sequence[Block]) -> None:
        """`shapes` are those of all the model's saved weights, and `blocks` this worker's part of the state."""
        self._folder, self._index, self._blocks = folder, _read_index(folder), by_name(blocks)
        stored: dict[str, Any] = self._index.state_dict_metadata
        self._check_model(stored, shapes)
        self.has_optimizer = not all(name.startswith(WEIGHTS) for name in stored)
        """If not, as when an engine without one saved it, the moments start at 0."""
        self._items = []
        for name, named in self._blocks.items():
            if not (self.has_optimizer or name.startswith(WEIGHTS)):
                continue
            chunks = [dcp.ChunkStorageMetadata(torch.Size(r.start), torch.Size(r.size)) for r, _ in named]
            items = create_read_items_for_chunk_list(name, stored[name], chunks) if name in stored else []
            if sum(item.lengths.numel() for item in items) != sum(block.region.numel for block in named):
                raise CheckpointError(f"The checkpoint {folder} lacks {name}, or a part of it. Copy all its files.")
            self._items += items

    def verify(self, rank: int, size: int) -> None:
        """Check this worker's share of the files against their checksums."""
        for name, digest in sorted(self._index.planner_data[_CHECKSUMS].items())[rank::size]:
            try:
                fault = None if sum_file(self._folder / name).xxh3 == digest else "does not match its checksum"
            except OSError as error:
                fault = f"cannot be read: {error.strerror}"
            if fault:
                raise CheckpointError(f"The checkpoint {self._folder} is damaged: {name} {fault}. Load another.")

    def read(self) -> None:
        for name, blocks in self._blocks.items():
            if name not in self._index.state_dict_metadata:
                for block in blocks:
                    block.tensor.zero_()
        reader = FileSystemReader(self._folder)
        reader.set_up_storage_reader(self._index, True)
        try:
            reader.read_data(LoadPlan(self._items), _Planner(self._blocks)).wait()
        except (OSError, RuntimeError, AssertionError, EOFError, pickle.UnpicklingError) as error:
            raise CheckpointError(
                f"The checkpoint {self._folder} is damaged, and was loaded only in part. Load another. "
                f"The cause: {str(error).splitlines()[0] if str(error) else type(error).__name__}"
            ) from error
        fault_point("restoring")

    def _check_model(self, stored: dict[str, Any], shapes: Mapping[str, tuple[int, ...]]) -> None:
        prefix = f"{WEIGHTS}."
        saved = {name.removeprefix(prefix): tuple(one.size) for name, one in stored.items() if name.startswith(prefix)}
        differences = [
            *(f"{name} was {was} and is {shapes[name]}" for name, was in saved.items() if shapes.get(name, was) != was),
            *(f"{name} is not trained here" for name in saved if name not in shapes),
            *(f"{name} was not saved" for name in shapes if name not in saved),
        ]
        if differences:
            raise ConfigError(
                f"The checkpoint {self._folder} is of another model: {'; '.join(differences[:3])}. "
                "Use the model and the LoRA rank that it was saved with."
            )


class _Planner(DefaultLoadPlanner):
    def __init__(self, blocks: dict[str, list[Block]]) -> None:
        super().__init__()
        self._blocks = blocks

    def lookup_tensor(self, index: dcp.MetadataIndex) -> Tensor:
        return self._blocks[index.fqn][index.index or 0].tensor


class _IndexUnpickler(pickle.Unpickler):
    _ALLOWED: tuple[Any, ...] = (
        dcp.Metadata,
        dcp.MetadataIndex,
        dcp.TensorStorageMetadata,
        dcp.ChunkStorageMetadata,
        dcp.TensorProperties,
        dcp._MEM_FORMAT_ENCODING,  # noqa: SLF001
        _StorageInfo,
        torch.Size,
        torch.serialization._get_layout,  # noqa: SLF001
    )

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        for allowed in self._ALLOWED:
            if allowed.__name__ == name:  # whatever its module, which a later torch may change
                return allowed
        raise pickle.UnpicklingError(f"it would call {module}.{name}")


def _read_index(folder: Path) -> dcp.Metadata:
    merged = dcp.Metadata({}, planner_data={_CHECKSUMS: {}}, storage_data={})
    for path in sorted(folder.glob(f"*{INDEX}")):
        try:
            index = _IndexUnpickler(io.BytesIO(path.read_bytes())).load()
            for name, stored in index.state_dict_metadata.items():
                _add(merged, name, stored)
            merged.storage_data.update(index.storage_data)
            merged.planner_data[_CHECKSUMS].update(checksums := index.planner_data[_CHECKSUMS])
            if (
                any("/" in name for name in checksums)
                or {at.relative_path for at in index.storage_data.values()} - checksums.keys()
            ):
                raise ValueError("it names files that are not the checkpoint's")
        except Exception as error:  # a damaged pickle may raise anything
            raise CheckpointError(f"The checkpoint {folder} is damaged, by its {path.name}: {error}.") from error
    if not merged.storage_data:
        raise CheckpointError(f"The checkpoint {folder} has no {INDEX}. Copy all its files, hidden ones too.")
    return merged


def _add(index: dcp.Metadata, name: str, stored: dcp.TensorStorageMetadata) -> None:
    if (known := index.state_dict_metadata.setdefault(name, stored)) is not stored:
        assert isinstance(known, dcp.TensorStorageMetadata)
        known.chunks += stored.chunks
