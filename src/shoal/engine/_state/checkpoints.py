"""The engines' checkpoints: torch.distributed.checkpoint's files, under the Hugging Face model's names.

Each shard of the state is written with no collective, beside an index of its own. So a save can go on in a thread,
or after the group has broken. An index is a pickle, as that format has it, and is read without running code.
"""

import contextlib
import io
import pickle
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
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

from shoal._base import decode_versioned, fault_point, finish_interrupted_move, flush_to_disk, move_into_place, sum_file
from shoal._lm import FIRST_SCOPE, Scope
from shoal._runs import SummingWriter
from shoal._step import WEIGHTS, Block, by_name, failing_together
from shoal.engine._state.local_shards import LocalShards
from shoal.errors import CheckpointError, ConfigError

_HEADER, _INDEX = "engine.json", ".metadata"
_FORMAT = 1
_CHECKSUMS = "xxh3"

Create = Callable[[str], contextlib.AbstractContextManager[Any]]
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
    with create(f"__{shard}{_INDEX}") as file:
        file.write(pickle.dumps(index))


def write_header(create: Create, header: Header) -> None:
    with create(_HEADER) as file:
        file.write(msgspec.json.encode(header))


def read_header(folder: Path) -> Header:
    try:
        return decode_versioned(folder / _HEADER, (folder / _HEADER).read_bytes(), Header, _FORMAT, CheckpointError)
    except CheckpointError:
        raise
    except (FileNotFoundError, NotADirectoryError):
        text = f"{folder} has no {_HEADER}. Give a folder that an engine's `save`, or its loop, wrote."
        if (folder / "config.json").exists():
            text += " It is a Hugging Face model: give it as the config's path."
        raise CheckpointError(text) from None
    except (OSError, ValueError) as error:
        raise CheckpointError(f"Cannot read {folder / _HEADER}: {error}.") from error


def save_checkpoint(local: LocalShards, header: Header, folder: Path) -> None:
    """All the workers call this. If it fails on one, all raise the error."""
    mesh, link, folder = local.mesh, local.mesh.link, folder.resolve()
    with failing_together(link, str) as suffixes, _explained(folder):
        if link.rank == 0:
            _check_replaceable(folder)
            suffixes.append(uuid.uuid4().hex[:8])
    partial = folder.with_name(f".{folder.name}.partial-{suffixes[0]}")

    @contextlib.contextmanager
    def create(name: str) -> Iterator[SummingWriter]:
        with (partial / name).open("wb") as file:
            writer = SummingWriter(file, lambda: None)
            try:
                yield writer
            finally:
                if writer.error is not None:  # which `torch.save` replaces with a vague one
                    raise writer.error
        flush_to_disk([partial / name])

    try:
        with failing_together(link), _explained(folder):
            if mesh.replica == 0:
                partial.mkdir(parents=True, exist_ok=True)
                write_shard(create, mesh.state_shard, local.blocks(trained=True))
        with failing_together(link), _explained(folder):
            if link.rank == 0:
                _merge_indexes(partial, create, mesh.state_shards)
                write_header(create, header)
                flush_to_disk([partial])
                _check_replaceable(folder)  # again, since a save may take minutes
                move_into_place(partial, folder)
                flush_to_disk([folder.parent])
    except CheckpointError:  # which every worker has raised, so none is still at work there
        shutil.rmtree(partial, ignore_errors=True)
        raise
    finally:
        if link.rank == 0:
            shutil.rmtree(partial, ignore_errors=True)  # by now, the checkpoint that was replaced


def _merge_indexes(folder: Path, create: Create, shards: int) -> None:
    """Replace the shards' indexes with the single one that torch's own tools read."""
    if len(parts := list(folder.glob(f"*{_INDEX}"))) != shards:
        raise CheckpointError(f"The workers do not all see the same {folder.parent}. Save on a shared disk.")
    index = _read_index(folder)
    with create(_INDEX) as file:
        file.write(pickle.dumps(index))
    for part in parts:
        part.unlink()


def _check_replaceable(folder: Path) -> None:
    finish_interrupted_move(folder)
    names = [path.name for path in folder.iterdir()] if folder.exists() else []
    if others := sorted(name for name in names if name != _HEADER and not name.endswith((_INDEX, ".distcp"))):
        raise CheckpointError(f"{folder} holds {others[0]}, which a save would replace. Give it a folder of its own.")
    if names:
        try:
            read_header(folder)
        except CheckpointError:  # torch's own checkpoints have files of the same names
            raise CheckpointError(
                f"{folder} holds {min(names)}, and no {_HEADER} that this Shoal wrote. A save would replace its files. "
                "Give it a folder of its own."
            ) from None


@contextlib.contextmanager
def _explained(folder: Path) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except OSError as error:
        raise CheckpointError(
            f"Cannot save in {folder}: {error.strerror or error}. What was there is whole. Make room, or choose "
            "another folder."
        ) from error


def load_checkpoint(local: LocalShards, shapes: Mapping[str, tuple[int, ...]], progress: Header, folder: Path) -> None:
    """No worker's state changes, nor its `progress`, until all have found the checkpoint sound and fitting."""
    link, blocks = local.mesh.link, by_name(local.blocks(trained=True, duplicates=True))
    with failing_together(link, Header) as headers:
        headers.append(header := read_header(folder))
        if (tokens := header.scope.tokens) != progress.scope.tokens:
            raise ConfigError(f"The checkpoint {folder} was trained with lora_tokens={list(tokens)}. Use the same.")
        index = _read_index(folder)
        stored: dict[str, Any] = index.state_dict_metadata
        _check_same_model(folder, stored, shapes)
        # An engine without an optimizer saves only weights. The moments then start at 0.
        has_optimizer = not all(name.startswith(WEIGHTS) for name in stored)
        wanted = {name: named for name, named in blocks.items() if has_optimizer or name.startswith(WEIGHTS)}
        plan = _plan_reads(folder, stored, wanted)
        if header.lora_alpha != progress.lora_alpha:
            raise ConfigError(f"The checkpoint {folder} was trained with lora_alpha={header.lora_alpha}. Use the same.")
        for name, digest in sorted(index.planner_data[_CHECKSUMS].items())[link.rank :: link.size]:
            _check_file(folder, name, digest)
    local.discard_gradients()
    for name in blocks.keys() - wanted.keys():
        for block in blocks[name]:
            block.tensor.zero_()
    with failing_together(link):
        reader = FileSystemReader(folder)
        reader.set_up_storage_reader(index, True)
        try:
            reader.read_data(plan, _Planner(wanted)).wait()
        except (OSError, RuntimeError, AssertionError, EOFError, pickle.UnpicklingError) as error:
            raise CheckpointError(
                f"The checkpoint {folder} is damaged, and was loaded only in part. Load another. "
                f"The cause: {str(error).splitlines()[0] if str(error) else type(error).__name__}"
            ) from error
        fault_point("restoring")
    progress.step, progress.updates = headers[0].step, headers[0].updates if has_optimizer else 0


@contextlib.contextmanager
def open_weights(folder: Path) -> Iterator[Callable[[str], Tensor]]:
    """Gives a function that reads one whole weight by its name. It works even once the checkpoint has been deleted."""
    index = _read_index(folder)
    with contextlib.ExitStack() as stack:
        files = {name: stack.enter_context((folder / name).open("rb")) for name in index.planner_data[_CHECKSUMS]}

        def read(name: str) -> Tensor:
            stored: Any = index.state_dict_metadata[key := f"{WEIGHTS}.{name}"]
            whole = torch.empty(stored.size, dtype=stored.properties.dtype)
            for chunk in stored.chunks:
                where = index.storage_data[dcp.MetadataIndex(key, chunk.offsets)]
                (file := files[where.relative_path]).seek(where.offset)
                part = tuple(slice(at, at + size) for at, size in zip(chunk.offsets, chunk.sizes, strict=True))
                whole[part] = torch.load(io.BytesIO(file.read(where.length)), "cpu", weights_only=True)
            return whole

        yield read


def _check_same_model(folder: Path, stored: dict[str, Any], shapes: Mapping[str, tuple[int, ...]]) -> None:
    prefix = f"{WEIGHTS}."
    saved = {name.removeprefix(prefix): tuple(one.size) for name, one in stored.items() if name.startswith(prefix)}
    differences = [
        *(f"{name} was {was} and is {shapes[name]}" for name, was in saved.items() if shapes.get(name, was) != was),
        *(f"{name} is not trained here" for name in saved if name not in shapes),
        *(f"{name} was not saved" for name in shapes if name not in saved),
    ]
    if differences:
        raise ConfigError(
            f"The checkpoint {folder} is of another model: {'; '.join(differences[:3])}. "
            "Use the model and the LoRA rank that it was saved with."
        )


def _plan_reads(folder: Path, stored: dict[str, Any], wanted: dict[str, list[Block]]) -> LoadPlan:
    plan = LoadPlan([])
    for name, blocks in wanted.items():
        chunks = [dcp.ChunkStorageMetadata(torch.Size(region.start), torch.Size(region.size)) for region, _ in blocks]
        items = create_read_items_for_chunk_list(name, stored[name], chunks) if name in stored else []
        if sum(item.lengths.numel() for item in items) != sum(block.region.numel for block in blocks):
            raise CheckpointError(f"The checkpoint {folder} lacks {name}, or a part of it. Copy all its files.")
        plan.items.extend(items)
    return plan


def _check_file(folder: Path, name: str, digest: str) -> None:
    try:
        fault = None if sum_file(folder / name).xxh3 == digest else "does not match its checksum"
    except OSError as error:
        fault = f"cannot be read: {error.strerror}"
    if fault:
        raise CheckpointError(f"The checkpoint {folder} is damaged: {name} {fault}. Load another.")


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
    for path in sorted(folder.glob(f"*{_INDEX}")):
        try:
            index = _IndexUnpickler(io.BytesIO(path.read_bytes())).load()
            for name, stored in index.state_dict_metadata.items():
                _add(merged, name, stored)
            merged.storage_data.update(index.storage_data)
            merged.planner_data[_CHECKSUMS].update(checksums := index.planner_data[_CHECKSUMS])
            unlisted = {at.relative_path for at in index.storage_data.values()} - checksums.keys()
            if unlisted or any("/" in name for name in checksums):
                raise ValueError("it names files that are not the checkpoint's")
        except Exception as error:  # a damaged pickle may raise anything
            raise CheckpointError(f"The checkpoint {folder} is damaged, by its {path.name}: {error}.") from error
    if not merged.storage_data:
        raise CheckpointError(f"The checkpoint {folder} has no {_INDEX}. Copy all its files, hidden ones too.")
    return merged


def _add(index: dcp.Metadata, name: str, stored: dcp.TensorStorageMetadata) -> None:
    if (known := index.state_dict_metadata.setdefault(name, stored)) is not stored:
        assert isinstance(known, dcp.TensorStorageMetadata)
        known.chunks += stored.chunks
