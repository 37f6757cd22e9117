"""The files of one split of a dataset, as `datasets` tells them from its card or from their names."""

import contextlib
import glob
import json
import logging
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import datasets
from datasets.data_files import DEFAULT_PATTERNS_ALL, SPLIT_KEYWORDS, DataFilesDict, get_data_patterns

from shoal._base import cause_of, join_first, listed
from shoal._data.sources.source import DATA_FILE, Source, is_output
from shoal.errors import ConfigError

_DEFAULT_SPLIT = "train"
_ABOUT_DATA = re.compile(r"(README|LICENSE)(\.md|\.txt)?|_SUCCESS|dataset_(infos?|dict)\.json|\..*")

_log = logging.getLogger("shoal")


def files_in_folder(source: Source, folder: Path) -> list[Path]:
    """The data files of the split that `source` names. A warning names all that is left out of a plain folder."""
    if (card := folder / "README.md").is_file() and b"\nconfigs:" in card.read_bytes():
        with explained(source):
            return [*map(Path, choose_split(source, str(folder), None)[1])]
    files = sorted(_walk(folder))
    if not (data := [path for path in files if DATA_FILE.fullmatch(path.name)]):
        has = f"only {listed(str(path.relative_to(folder)) for path in files)}" if files else "no files"
        raise ConfigError(f"{source.shown} has {has}, and none in JSON, CSV, Parquet or Arrow. Give a file or a glob.")
    base = glob.escape(str(folder))
    with explained(source):
        by_name = DataFilesDict.from_patterns(patterns := get_data_patterns(base), base)
    known = set(data)
    splits = {str(name): sorted(known.intersection(map(Path, paths))) for name, paths in by_name.items()}
    splits = {name: paths for name, paths in splits.items() if paths}
    if patterns == DEFAULT_PATTERNS_ALL:
        splits = {}
    if _DEFAULT_SPLIT not in splits:
        splits = _loosely_named(data, folder) | splits
        if splits.keys() <= {_DEFAULT_SPLIT}:
            splits = {_DEFAULT_SPLIT: data}
    chosen = splits[_named_split(source, ":".join(source.parts), splits)]
    of_splits = {path for paths in splits.values() for path in paths}
    if left_out := [str(path.relative_to(folder)) for path in files if path not in of_splits]:
        _log.warning(
            "These files of %s are not read: %s. They are in no split, or are no data files. To read one, give it too.",
            source.shown,
            join_first(10, left_out),
        )
    if len(splits) > 1 and not source.parts:
        _log.warning("%s has the splits %s. Only %s is read.", source.shown, ", ".join(splits), _DEFAULT_SPLIT)
    return chosen


def choose_split(source: Source, path: str, commit: str | None) -> tuple[Any, list[str]]:
    """The builder of the config that `source` names, and the paths or URLs of its split's files."""
    module = datasets.load.dataset_module_factory(path, revision=commit)
    offered = module.builder_configs_parameters
    configs = {one.name: one for one in offered.builder_configs or ()}
    default = offered.default_config_name or (next(iter(configs)) if len(configs) == 1 else None)
    first, second, *_ = *source.parts, "", ""
    config, split = (first, second) if second or first in configs else (default, first)
    if (config := config or default) not in configs:
        problem = f"has no config {first!r}" if first else "has several configs"
        example = f"{source.location}:{next(iter(configs), 'CONFIG')}:{_DEFAULT_SPLIT}"
        raise ConfigError(f"{source.location} {problem}. Name one of {join_first(50, [*configs])}, as in {example}.")
    builder = datasets.load_dataset_builder(path, config, revision=commit)
    splits = {str(name): [*map(str, files)] for name, files in builder.config.data_files.items()}
    return builder, splits[_named_split(source, split, splits, config if len(configs) > 1 else None, configs)]


@contextlib.contextmanager
def explained(source: Source) -> Iterator[None]:
    """`datasets` neither counts the download nor draws bars in this block, and its errors become Shoal's."""
    counts, draws = datasets.config.HF_UPDATE_DOWNLOAD_COUNTS, datasets.is_progress_bar_enabled()
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    datasets.disable_progress_bars()
    try:
        yield
    except ConfigError:
        raise
    except Exception as error:  # `datasets`, the Hub's client and its HTTP library share no narrower base.
        if "scripts are no longer supported" in str(error):
            raise ConfigError(
                f"{source.shown} is loaded by a script of its own, which Shoal never runs. "
                "Use a copy of it in Parquet or JSON, or the URL of its files."
            ) from error
        raise ConfigError(f"The files of {source.shown} cannot be listed. The cause: {cause_of(error)}") from error
    finally:
        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = counts
        if draws:
            datasets.enable_progress_bars()


def _named_split(
    source: Source, name: str, splits: Collection[str], config: str | None = None, configs: Collection[str] = ()
) -> str:
    if (name := name or _DEFAULT_SPLIT) in splits:
        return name
    where = ":".join(filter(None, [source.location, config]))
    others = f" Its configs are {join_first(50, [*configs])}." if config else ""
    if source.kind == "folder":
        others += " To read files whatever their names, give them, or a glob."
    raise ConfigError(
        f"{where} has no split {name!r}. Name one of {', '.join(splits)}, as in {where}:{next(iter(splits))}.{others}"
    )


def _loosely_named(files: list[Path], folder: Path) -> dict[str, list[Path]]:
    """The splits of names such as `Test.csv`, `testset.csv` or `TestData/`, in which `datasets` finds none."""
    split_of = {word: str(split) for split, words in SPLIT_KEYWORDS.items() for word in words}
    splits: dict[str, list[Path]] = {}
    for path in files:
        words = re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", str(path.relative_to(folder)))
        stems = (re.sub("(data)?(sets?)?$", "", word.lower()) for word in words)
        if split := next(filter(None, map(split_of.get, stems)), None):
            splits.setdefault(split, []).append(path)
    return splits


def _walk(folder: Path) -> Iterator[Path]:
    """Leaves out what is hidden, what only describes the data, runs and exports."""
    for parent, folders, names in os.walk(folder):
        folders[:] = [one for one in folders if not one.startswith(".") and not is_output(Path(parent, one))]
        if "state.json" in names and "dataset_info.json" in names:  # `save_to_disk` wrote it, and `map` adds files.
            with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
                names = [one["filename"] for one in json.loads(Path(parent, "state.json").read_bytes())["_data_files"]]
        yield from (Path(parent, name) for name in names if not _ABOUT_DATA.fullmatch(name))
