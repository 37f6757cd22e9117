"""Completes the export that a worker has made, and makes it the run's `model/`."""

import contextlib
import json
import logging
from pathlib import Path
from typing import Any

from shoal._base import copy_side_files, keep_aside, read_record, write_atomically, write_record
from shoal._lm import fingerprint, remove_local_paths
from shoal._runs import Callback, Result, RunDirectory, WriteRetrier, find_checkpoints
from shoal.errors import ConfigError, RunDirectoryError
from shoal.recipes._run.job import Job
from shoal.recipes._run.no_gradient_check import untrained_error

_log = logging.getLogger("shoal")


def holds_step(folder: Path, step: int) -> bool:
    """Whether the folder has a complete export of that step."""
    record = read_record(folder)
    return record is not None and record.step == step and all((folder / file).exists() for file in record.files)


def check_can_publish(directory: RunDirectory) -> None:
    """Refuse, before training, a `model/` or `exports/` that the export could not be renamed into."""
    for path in (directory.model, directory.exports):
        if path.is_symlink() or path.is_mount() or path.is_file():
            kind = "a link" if path.is_symlink() else "a file" if path.is_file() else "a mount point"
            raise RunDirectoryError(
                f"{path} is {kind}, and the run needs a folder of its own there for its export. Move it away. "
                "To have the model on another disk, put all of --out there."
            )


class Publisher(Callback):
    """Moves the exported model into place. As a callback, it runs before a pending Ctrl-C takes effect.

    `base` is the fingerprint that the base model had when the driver started.
    """

    def __init__(self, job: Job, directory: RunDirectory, tokenizer: Any, base: str) -> None:
        self._job, self._directory, self._target = job, directory, directory.model
        self._tokenizer, self._base = tokenizer, base
        self.model: str | None = None  # where it is, once the run has ended with it in place

    def on_end(self, result: Result) -> None:
        exported = self._job.export_to
        # The result has no error yet if the run was stopped during its export.
        if exported is not None and exported.exists() and not untrained_error(self._job, result.history):
            self._publish(exported)
        if result.error is None:
            self._directory.store()
        if holds_step(self._target, self._job.steps):
            self.model = self._directory.locate(self._target)

    def _publish(self, exported: Path) -> None:
        folder = self._job.model_folder
        try:
            if self._job.config.lora and fingerprint(folder) != self._base:
                raise ConfigError(
                    f"The model in {folder} has changed since this run started, and the adapter does not "
                    "belong to these weights. Put the earlier ones back; the same command then exports the model."
                )
            WriteRetrier(_log.warning).run(lambda: self._complete(exported))
            self._directory.replace_model(exported)
        except OSError as error:
            raise RunDirectoryError(
                f"Cannot write {self._target}: {error}. Make room; the same command then exports the model again."
            ) from error
        finally:
            if exported.exists():
                self._keep_if_only_copy(exported)

    def _complete(self, exported: Path) -> None:
        job = self._job
        copy_side_files(job.model_folder, exported, without=[self._directory.path, *job.data_files])
        keep_template(self._tokenizer, exported)
        remove_local_paths(exported, job.model_folder, self._target)
        write_record(exported, job.steps)

    def _keep_if_only_copy(self, exported: Path) -> None:
        """The staging area is about to be emptied, and may hold the only copy of the last step's weights."""
        step = self._job.steps
        if all(one.manifest.step != step for one in find_checkpoints(self._directory.checkpoints)[0]):
            with contextlib.suppress(OSError):
                kept = keep_aside(self._directory.path, exported, f"step-{step}-unfinished")
                _log.warning("No checkpoint has step %d, so its weights are kept in %s.", step, kept)


def keep_template(tokenizer: Any, folder: Path) -> None:
    """The source's tokenizer files may lack the chat template that the run was trained with."""
    from transformers import AutoTokenizer

    if AutoTokenizer.from_pretrained(folder, trust_remote_code=False).chat_template == tokenizer.chat_template:
        return
    other = folder / "chat_template.json"  # which a processor would prefer
    with contextlib.suppress(FileNotFoundError, ValueError):
        if json.loads(other.read_bytes()).get("chat_template") != tokenizer.chat_template:
            other.unlink()
    if isinstance(tokenizer.chat_template, str):
        write_atomically(folder / "chat_template.jinja", tokenizer.chat_template.encode())
    else:
        tokenizer.save_pretrained(folder)
