"""A run's tokenized copies of its data files, which it keeps in `.tokens/`."""

import contextlib
import logging
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from shoal._base import restrict_copies
from shoal._runs import RunDirectory
from shoal.errors import ConfigError, RunDirectoryError, ShoalError
from shoal.recipes._run.config import TrainConfig
from shoal.recipes._run.job import Job
from shoal.recipes._run.setup import Setup

OnProgress = Callable[[Path, int], None]

_TOKENS = ".tokens"
_log = logging.getLogger("shoal")


def tokenize(setup: Setup, config: TrainConfig, directory: RunDirectory, on_progress: OnProgress) -> tuple[Any, Any]:
    """The rows to train on, and the held-out rows if there are any."""

    def read(file: str, cache: Path) -> Any:
        path = Path(file)
        for entry in cache.glob("*/"):
            directory.fetch(entry)
        keep_as_private(cache, file)  # while the copy is written
        rows = setup.read(config, path, cache, lambda count: on_progress(path, count))
        keep_as_private(cache, file)
        if (vocabulary := setup.source.vocabulary) is not None and (largest := rows.largest_id()) >= vocabulary:
            raise ConfigError(
                f"The tokenizer of --model {config.model} gives the id {largest} "
                f"({setup.tokenizer.decode([largest])!r}), and the model has embeddings for only {vocabulary} tokens. "
                "Use its own tokenizer, or save it again after `resize_token_embeddings`."
            )
        for warning in rows.summary.warnings():
            _log.warning("%s: %s", path.name, warning)
        return rows

    caches = directory.path / _TOKENS
    return read(config.data, caches / "train"), read(config.eval_data, caches / "eval") if config.eval_data else None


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


def keep_as_private(folder: Path, *sources: str) -> None:
    """Let nobody read the folder who may not read the files that its content comes from."""
    try:
        restrict_copies(folder, *map(Path, sources))
    except OSError as error:
        raise RunDirectoryError(f"Cannot write {folder}: {error.strerror}. Give --out another place.") from error
