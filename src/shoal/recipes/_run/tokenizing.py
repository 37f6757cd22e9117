"""A run's data: finds its sources, tokenizes them into `.tokens/`, mixes them and holds a share out."""

import contextlib
import itertools
import logging
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from shoal._base import counted, restrict_copies
from shoal._data import Selection, Source, StoredRows, find_files, parse_source, share_of
from shoal._runs import RunDirectory
from shoal.errors import ConfigError, RunDirectoryError, ShoalError
from shoal.recipes._run.config import TrainConfig
from shoal.recipes._run.job import Job
from shoal.recipes._run.setup import Setup

_TOKENS = ".tokens"
_log = logging.getLogger("shoal")


class ReadingWatcher(Protocol):
    def say(self, text: str) -> None: ...
    def reading(self, name: str, rows: int) -> None: ...


class Data(NamedTuple):
    rows: Any
    held_out: Any
    files: tuple[Path, ...]
    revisions: dict[str, str]  # Those of the sources that are not local, by `Source.key`.


def tokenize(
    setup: Setup, config: TrainConfig, directory: RunDirectory, pinned: Mapping[str, str], watcher: ReadingWatcher
) -> Data:
    """`pinned` has the revisions that the sources had when the run began."""
    sources, share = [*map(parse_source, config.sources)], share_of(config.eval_data)
    apart = [parse_source(config.eval_data, "--eval-data")] if config.eval_data and share is None else []
    found = {source: find_files(source, pinned.get(source.key), watcher.say) for source in [*sources, *apart]}

    def read(some: list[Source], cache: Path) -> Any:
        files, name = [path for source in some for path in found[source].files], name_of(some)
        for entry in cache.glob("*/"):
            directory.fetch(entry)
        keep_as_private(cache, files)  # while the copy is written
        rows = setup.read(config, files, cache, lambda count: watcher.reading(name, count))
        keep_as_private(cache, files)
        if (vocabulary := setup.source.vocabulary) is not None and (largest := rows.largest_id()) >= vocabulary:
            raise ConfigError(
                f"The tokenizer of --model {config.model} gives the id {largest} "
                f"({setup.tokenizer.decode([largest])!r}), and the model has embeddings for only {vocabulary} tokens. "
                "Use its own tokenizer, or save it again after `resize_token_embeddings`."
            )
        for warning in rows.summary.warnings():
            _log.warning("%s: %s", name, warning)
        return rows

    stored = read(sources, directory.path / _TOKENS / "train")
    rows, held_out = _selected(stored, sources, [len(found[one].files) for one in sources], share, watcher)
    if apart and (overlap := (held_out := read(apart, directory.path / _TOKENS / "eval")).overlap_with(stored)):
        _log.warning(
            "%s: The training data also has %s of these %s held-out ones, so the held-out figures will look better "
            "than they are. Remove them from one side, or give a share such as --eval-data 0.05.",
            *(name_of(apart), overlap, f"{len(held_out):,}"),
        )
    files = tuple(path for one in found.values() for path in one.files)
    return Data(rows, held_out, files, {source.key: one.revision for source, one in found.items() if one.revision})


def name_of(sources: Sequence[Source]) -> str:
    return sources[0].name if len(sources) == 1 else "--data"


def _selected(
    stored: StoredRows[Any], sources: list[Source], files: list[int], share: float | None, watcher: ReadingWatcher
) -> tuple[Any, Any]:
    """The rows to train on, and any that are held out of them. `files` is how many each source has."""
    has_weights = len(sources) > 1 and any(source.weight for source in sources)
    if not (has_weights or share):
        return stored, None
    counts = (file.rows for file in stored.summary.files)
    sizes = tuple((one.name, sum(itertools.islice(counts, size))) for one, size in zip(sources, files, strict=True))
    weights = tuple(source.weight or 1.0 for source in sources) if has_weights else None
    rows = stored.select(selection := Selection(sizes, weights, share or 0.0))
    if has_weights:
        own = [*map(len, selection.rows_of_sources(stored.keys))]
        for source, size, count in zip(sources, own, selection.counts(own), strict=True):
            times = "once" if count == size else f"{count / size:,.1f} times"
            watcher.say(
                f"{source.name} is {count / len(rows):.1%} of the mix. An epoch has its {counted(size, 'row')} {times}."
            )
    if not share:
        return rows, None
    held_out = stored.select(Selection(sizes, None, share, is_held_out=True))
    watcher.say(f"Holding out {len(held_out):,} of {counted(len(stored), 'row')}.")
    return rows, held_out


@contextlib.contextmanager
def leaving_no_tokens_if_refused(directory: RunDirectory) -> Iterator[None]:
    """For a resume. A new run keeps its tokens, since it may soon be started again with the same data."""

    def caches_and_entries() -> set[Path]:
        return {*directory.path.glob(f"{_TOKENS}/*/"), *directory.path.glob(f"{_TOKENS}/*/*/")}

    before = caches_and_entries()
    try:
        yield
    except ShoalError:
        for folder in caches_and_entries() - before:
            directory.discard(folder)
            shutil.rmtree(folder, ignore_errors=True)
        raise


def evict_other_tokens(job: Job, directory: RunDirectory) -> None:
    """Call it only once the run is accepted: a chat template that writes the date cannot make the same tokens again."""
    for rows in filter(None, (job.rows, job.held_out)):
        for entry in rows.folder.parent.glob("*/"):
            directory.discard(entry)  # which affects only the entries that are now removed
        rows.evict_others()


def keep_as_private(folder: Path, sources: Sequence[Path]) -> None:
    """Let nobody read the folder who may not read the files that its content comes from."""
    try:
        restrict_copies(folder, *sources)
    except OSError as error:
        raise RunDirectoryError(f"Cannot write {folder}: {error.strerror}. Give --out another place.") from error
