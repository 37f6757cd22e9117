"""A run's record of what it was started with, so that it is never resumed as another run."""

import secrets
from pathlib import Path
from typing import Any

import msgspec

from shoal._base.files import write_json
from shoal._base.formats import decode_versioned
from shoal.engine._lm.scope import FIRST_SCOPE, Scope
from shoal.errors import ConfigError, RunDirectoryError
from shoal.recipes._run.config import TrainConfig
from shoal.recipes._run.job import AnyJob
from shoal.recipes._run.publish import read_published
from shoal.recipes._settings import flag
from shoal.train._directory import RunDirectory, is_occupied
from shoal.train._store import scan

_FORMAT = 1


class _Fact(msgspec.Struct):
    value: Any
    shown: str


class _DataRecord(msgspec.Struct):
    """What became of a file's rows, and above all what was cut or left out."""

    file: str
    summary: Any
    warnings: list[str]


class _Identity(msgspec.Struct):
    format: int
    facts: dict[str, _Fact] = {}
    revisions: dict[str, str] = {}
    """The commit of the model, by its name on the Hub."""
    seed: int | None = None
    """A swarm's peer draws its own."""
    scope: Scope = FIRST_SCOPE
    data: list[_DataRecord] = []
    held_out: list[str] = []
    """The fingerprints of the held-out sets that it has had, in order."""


def check_ours(directory: RunDirectory) -> None:
    """Refuse files that no recipe wrote. A start that failed leaves a run directory open to them."""
    started = directory.identity.exists()
    if started:
        _read(directory)
    for path, ours in ((directory.config, started), (directory.model, started and read_published(directory.model))):
        if is_occupied(path) and not ours:
            raise RunDirectoryError(
                f"{directory.locate(path)} was not written by a run in this directory, and would be overwritten. "
                "Move it, or choose a new --out."
            )


def pinned_revision(directory: RunDirectory, model: str) -> str | None:
    """The commit that the run began with, so that an edit on the Hub does not make it another run."""
    return _read(directory).revisions.get(model) if has_results(directory) else None


def stored_scope(directory: RunDirectory) -> Scope | None:
    """The weights that the run began to train."""
    return _read(directory).scope if has_results(directory) else None


def held_out_sets(directory: RunDirectory) -> list[str]:
    return _read(directory).held_out if has_results(directory) else []


def seed_of(directory: RunDirectory, config: TrainConfig) -> int:
    if config.swarm is None:
        return config.seed
    stored = _read(directory).seed if has_results(directory) else None
    return secrets.randbits(63) if stored is None else stored


def check_same_run(directory: RunDirectory, job: AnyJob, weights: str) -> None:
    """Refuse to go on from checkpoints or a model that came from other data, weights or settings."""
    if not has_results(directory):
        return
    facts, stored = (
        _facts(job, weights),
        {"engine": _presence(None), "swarm": _presence(None), **_read(directory).facts},
    )
    if (recipe := stored.pop("recipe", _Fact("sft", "")).value) != job.recipe:
        raise ConfigError(
            f"{directory.location} holds a run of `shoal {recipe}`. Choose a new --out. "
            f"To train its model further, give --model {directory.locate(directory.model)}."
        )
    changes = [
        f"  {flag(name)} was {was.shown}, and is now {now.shown}"
        for name, was in stored.items()
        if was.value != (now := facts.get(name, _Fact(None, "unknown to this Shoal"))).value
    ]
    published = read_published(directory.model)
    saved = [stored.manifest.step or 0 for stored in scan(directory.checkpoints)[0]]
    if (done := max([published.step if published else 0, *saved])) > job.steps:
        changes.append(f"  it has done {done:,} steps, and is now to do {job.steps:,}")
    if changes:
        lines = [
            f"{directory.location} holds another run:",
            *changes,
            "Restore these to resume it, or choose a new --out.",
        ]
        raise ConfigError("\n".join(lines))


def record(directory: RunDirectory, job: AnyJob, weights: str, revision: str | None) -> None:
    """Call it before config.toml is written, which counts as the user's if it stands alone."""
    identity = _Identity(_FORMAT, _facts(job, weights), {job.config.model: revision} if revision else {})
    identity.seed, identity.scope = job.config.swarm and job.seed, job.scope
    identity.held_out = list(job.held_out_sets)
    for file, rows in ((job.config.data, job.rows), (job.config.eval_data, job.held_out)):
        if rows is not None:
            identity.data.append(_DataRecord(file, rows.summary, rows.summary.warnings()))
    try:
        write_json(directory.identity, identity)
    except OSError as error:
        raise RunDirectoryError(f"Cannot write in {directory.path}: {error.strerror}.") from error


def data_warnings(directory: RunDirectory) -> list[str]:
    """What the run said of its data when it last started, if it got that far."""
    records = _read(directory).data if directory.identity.exists() else []
    return [f"{Path(record.file).name}: {warning}" for record in records for warning in record.warnings]


def has_results(directory: RunDirectory) -> bool:
    return is_occupied(directory.checkpoints) or is_occupied(directory.model)


def _facts(job: AnyJob, weights: str) -> dict[str, _Fact]:
    config, summary = job.config, job.rows.summary
    cut = f" at --max-length {config.max_length}" if config.max_length else ""
    return {
        "recipe": _Fact(job.recipe, job.recipe),
        "model": _Fact(weights, f"{config.model} (weights {weights[:8]})"),
        "data": _Fact(
            job.rows.digest,
            f"{config.data} ({summary.rows:,} rows, {summary.tokens:,} tokens{cut}, content {job.rows.digest[:8]})",
        ),
        "engine": _presence(config.engine),
        "swarm": _presence(config.swarm),
        **{name: _Fact(value, str(value)) for name, value in config.identity().items()},
    }


def _presence(setting: str | None) -> _Fact:
    """Any engine loads another's checkpoints, but not those of a run without one. So it is with swarms."""
    return _Fact(setting is not None, setting or "not given")


def _read(directory: RunDirectory) -> _Identity:
    try:
        return decode_versioned(directory.identity, directory.identity.read_bytes(), _Identity, _FORMAT)
    except (OSError, ValueError):
        raise RunDirectoryError(
            f"{directory.location} has no readable {directory.identity.name}, so Shoal cannot tell what run its "
            "files belong to. Choose a new --out."
        ) from None
