"""A model's "side files": all but its config and weights, such as its tokenizer, processor, licence and code."""

import logging
import os
import re
import shutil
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

from shoal._base.printing import listed

_TENSORS = re.compile(
    r".*\.(safetensors|bin|pt|pth|ckpt|distcp|h5|keras|msgpack|npz|ot|pb|pdparams|nemo|gguf|ggml|llamafile|onnx|"
    r"onnx[._]data|tflite|mlmodel|engine|pte|litertlm|task)(\.bak)?(\.index(\.\w+)?\.json|\.data-\d+-of-\d+|\.index)?"
)
# These hold tensors too, but none that training changes.
_NOT_WEIGHTS = ("tokenizer", "spk_dict", "mtp", "mm_projector", "value_head")
_OF_ANOTHER_RUN = re.compile(r"adapter_config\.json|trainer_state\.json|events\.out\.tfevents\..*")

# People keep their own files beside a model, and publish exports. So a local folder gives only what models ship.
_SHIPPED = re.compile(
    r"(?i:.*\.(json|jinja|txt|md|rst|py|model|tiktoken|spm|bpe|vocab|codes|png|jpe?g|svg|gif|pdf))"
    rf"|[A-Z][\w-]*|\.gitattributes|({'|'.join(_NOT_WEIGHTS)}).*"
)
_PRIVATE = re.compile(
    r"(^|[/_.-])(token|secrets?|credentials?|passwords?|keys?|auth|results|logs?)([/_.-]|$)"
    r"|^(data|datasets?|wandb|runs|v?env|outputs?)/|^(train|test|eval|valid\w*|dev|data\w*)\.(json|txt)$",
    re.IGNORECASE,
)
_DEEPEST = 4

_log = logging.getLogger("shoal")


def side_files(names: Iterable[str]) -> list[str]:
    """Of the relative paths of all a model's files, those that an export copies.

    Weights in any format would be stale there. So would the rest of a subfolder that has some, such as `onnx/`.
    """
    paths = [PurePosixPath(name) for name in names if name == ".gitattributes" or not re.search(r"(^|/)\.", name)]
    stale = {path.parts[0] for path in paths if _is_stale(path.name)} | {"config.json"}
    return sorted(str(path) for path in paths if path.parts[0] not in stale)


def copy_side_files(source: Path, target: Path, *, without: Iterable[Path] = ()) -> None:
    """`without` names files or folders that may lie in `source`, and are no part of the model."""
    names = side_files(_walk(source, {path.resolve() for path in (target, *without)}))
    is_from_hub = source.parent.name == "snapshots"
    left_out = [] if is_from_hub else [name for name in names if not _is_shipped(source, name)]
    for name in sorted(set(names) - set(left_out)):
        if not (name == "generation_config.json" and (target / name).exists()):  # the export has its own
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / name, target / name)
    if left_out:
        text = "The export leaves out what does not look like a part of the model in %s: %s. Copy any that it needs."
        _log.warning(text, source, listed(left_out))


def _is_shipped(source: Path, name: str) -> bool:
    path = source / name
    if name.count("/") > 1 or not _SHIPPED.fullmatch(path.name) or _PRIVATE.search(name):
        return False
    if path.name.startswith(_NOT_WEIGHTS):  # safetensors writes its files for their owner alone
        return True
    readers = stat.S_IRGRP | stat.S_IROTH
    return bool(path.stat().st_mode & readers) or not (source / "config.json").stat().st_mode & readers


def _is_stale(name: str) -> bool:
    return bool(_OF_ANOTHER_RUN.fullmatch(name) or (_TENSORS.fullmatch(name) and not name.startswith(_NOT_WEIGHTS)))


def _walk(source: Path, without: set[Path]) -> Iterator[str]:
    for parent, folders, files in os.walk(source, followlinks=True):
        is_deep = len(Path(parent).relative_to(source).parts) >= _DEEPEST  # as in a loop of links
        shown = (name for name in folders if not name.startswith(".") and name != "__pycache__")
        folders[:] = [] if is_deep else [name for name in shown if Path(parent, name).resolve() not in without]
        paths = (Path(parent, name) for name in files)
        yield from (str(path.relative_to(source)) for path in paths if path.is_file() and path.resolve() not in without)
