"""Writes sharded weights as a folder for `from_pretrained`. Rank 0 holds about one file's worth at a time."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch import Tensor

from shoal._lm import Exporter
from shoal._step import Link, together
from shoal.engine._state.export_folder import ExportFolder
from shoal.engine._state.pretrained import Pretrained, replace_parameters
from shoal.errors import CheckpointError

Collect = Callable[[Sequence[str]], dict[str, Tensor]]
"""Gives rank 0 the whole weights of those names."""


def export_sharded(
    link: Link, pretrained: Pretrained, collect: Collect, folder: Path, stop_ids: Sequence[int], step: int
) -> None:
    """A whole export, in a folder that the user has named."""
    target, on_rank_0 = ExportFolder(folder, pretrained.folder), functools.partial(_on_rank_0, link, folder)
    on_rank_0(target.begin)
    try:
        write_weights(link, pretrained, collect, target.partial, stop_ids, shown=folder)
        on_rank_0(target.publish, step)
    finally:
        if link.rank == 0:
            target.clean()


def write_weights(
    link: Link, pretrained: Pretrained, collect: Collect, folder: Path, stop_ids: Sequence[int], *, shown: Path
) -> None:
    """The weights and configs alone, in a new folder. Errors call it `shown`."""
    model = pretrained.skeleton()
    exporter, on_rank_0 = Exporter(model, pretrained.folder, folder), functools.partial(_on_rank_0, link, shown)
    on_rank_0(exporter.begin)
    if exporter.adapters:
        adapters = collect(exporter.adapters)
        replace_parameters(model, lambda name, _: adapters.get(name))
        on_rank_0(exporter.write_adapter)
    for names in exporter.groups:
        on_rank_0(exporter.write_weights, collect(names))
    on_rank_0(exporter.finish, stop_ids)


def _on_rank_0(link: Link, folder: Path, action: Callable[..., None], *arguments: Any) -> None:
    def attempt() -> None:
        try:
            if link.rank == 0:
                action(*arguments)
        except CheckpointError:
            raise
        except (OSError, SafetensorError) as error:
            raise CheckpointError(
                f"Cannot write the model in {folder}: {error}. Make room there, or choose another folder."
            ) from error

    together(link, attempt)
