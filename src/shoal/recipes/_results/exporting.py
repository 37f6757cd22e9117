"""Writes one step of a run as a Hugging Face model or a LoRA adapter, in this process and a few layers at a time."""

import contextlib
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from shoal import engine
from shoal._base import expand
from shoal._data import load_tokenizer
from shoal._lm import (
    DEFAULT_SCOPE,
    FIRST_SCOPE,
    describe_model,
    explain_write_errors,
    export_adapter,
    export_model,
    fetch_weights,
    plain_name,
)
from shoal._runs import PublishedCheckpoint, url_of
from shoal.errors import CheckpointError, ConfigError
from shoal.recipes._results.config import ExportConfig
from shoal.recipes._results.stored_run import StoredRun, is_run, open_run
from shoal.recipes._run import find_base, is_base, keep_template
from shoal.train import read_model_state

_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_ATTEMPTS = 5


def export_step(location: str, config: ExportConfig) -> tuple[Path, int]:
    """Returns the folder that it wrote, and the step."""
    to, dtype = expand(config.to).absolute(), config.dtype and _DTYPES.get(config.dtype, config.dtype)
    if url_of(config.to) or to.is_file() or is_run(config.to) or _is_a_runs_own(to.resolve()):
        raise ConfigError(
            f"--to {config.to} is a file, a URL or a run's own folder. Give a new folder on this machine."
        )
    with open_run(location) as run, contextlib.ExitStack() as stack:
        if config.adapter and not run.fact("lora"):
            raise ConfigError(f"{location} trained every weight, so it has no adapter. Leave --adapter out.")
        if (step := run.choose(config.step)) not in run.checkpoints() and step == run.exported_step:
            _from_own_export(run, to, step, dtype, config.adapter)
            return to, step
        step, read = _open_step(run, config.step, stack)
        name, revision = find_base(run.identity, config.model or str(run.settings.get("model")))
        try:
            source = describe_model(name, revision)
        except ConfigError as error:
            raise ConfigError(f"An export needs the model that the run began with. {error}") from error
        fetch_weights(name, source)
        if not is_base(run.identity, source.folder):
            raise ConfigError(f"{name} is not the model that {location} began with. Give that one as --model.")
        scope, template = run.identity.scope, run.identity.chat_template
        tokenizer = load_tokenizer(name, source.revision, scope != FIRST_SCOPE, template)
        lora = {"lora_alpha": run.fact("lora_alpha"), "lora_dropout": run.fact("lora_dropout", 0.0)}
        settings = engine.TrainEngineConfig(source.folder, lora_rank=run.fact("lora"), **lora)
        base = engine.Pretrained(source.folder, settings, torch.float32, scope)

        def gather(names: Sequence[str]) -> dict[str, Tensor]:
            return {one: read(one) for one in names}

        with _writing(to, source.folder) as target:
            if config.adapter:
                export_adapter(base.with_adapters(gather), target.partial, dtype)
            else:
                base.export(target.partial, run.stop_ids(), gather, dtype=dtype)
            target.publish(step, run.own_paths(), lambda folder: keep_template(tokenizer, folder))
    return to, step


def _is_a_runs_own(folder: Path) -> bool:
    """Whether it lies in a part of a run directory that the run writes or clears."""
    parts = (one for one in (folder, *folder.parents) if one.name in ("checkpoints", "model", "exports", ".staging"))
    return any((part.parent / "identity.json").is_file() for part in parts)


def _open_step(run: StoredRun, wanted: str | None, stack: contextlib.ExitStack) -> tuple[int, Callable[[str], Tensor]]:
    """A live run may delete a checkpoint at any moment. Once its files are open, that no longer matters."""
    for _ in range(_ATTEMPTS):
        if (stored := run.checkpoints().get(step := run.choose(wanted))) is None:
            continue
        try:
            folder = Path(stack.enter_context(run.directory.checkpoint_at(stored.path).as_directory()))
            if (damage := PublishedCheckpoint(folder, stored.manifest).damage(skipping="optimizer-")) is not None:
                raise CheckpointError(f"Step {step} of {run.directory.location} is damaged: {damage}. Export another.")
            if (state := read_model_state(folder)) is None:
                return step, stack.enter_context(engine.open_weights(folder))
            peft = "base_model.model." if run.fact("lora") else ""
            return step, {plain_name(name.removeprefix(peft)): one for name, one in state.items()}.__getitem__
        except OSError:
            if stored.path.exists():
                raise
    raise CheckpointError(f"{run.directory.location} replaces its checkpoints faster than they can be read. Stop it.")


def _from_own_export(run: StoredRun, to: Path, step: int, dtype: str | None, is_adapter: bool) -> None:
    """For a finished run whose checkpoints have been deleted."""
    model = run.directory.model
    with _writing(to, model) as target:
        if is_adapter:
            if dtype not in (None, "float32"):
                raise ConfigError(f"{run.directory.location} has no checkpoint left to round. Leave --dtype out.")
            shutil.copytree(model / "adapter", target.partial)
        else:
            frozen = engine.Pretrained(model, engine.TrainEngineConfig(model), torch.float32, DEFAULT_SCOPE).skeleton()
            export_model(frozen.requires_grad_(False), target.partial, (), dtype=dtype)
        target.publish(step, [model / "README.md"] * is_adapter)


@contextlib.contextmanager
def _writing(to: Path, source: Path) -> Iterator[engine.ExportFolder]:
    target = engine.ExportFolder(to, source)
    with explain_write_errors(to):
        target.begin()
        try:
            yield target
        finally:
            target.clean()
