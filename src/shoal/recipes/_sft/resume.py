"""A run's record of what it was started with, so that it is never resumed as another run."""

import dataclasses
from typing import Any

import msgspec

from shoal.errors import ConfigError, RunDirectoryError
from shoal.recipes._settings import flag, to_toml
from shoal.recipes._sft.job import Job
from shoal.train._directory import RunDirectory, check_format
from shoal.train._files import write_atomically
from shoal.train._store import scan

_FORMAT = 1
_FILE = "identity.json"
# The rest may change: how long the run is, how it is spread over workers, and how it is watched and saved.
_FIXED = ("batch_size", "seed", "shuffle", "lr", "schedule", "weight_decay", "max_grad_norm", "lora", "lora_alpha")


class _Fact(msgspec.Struct):
    value: Any
    shown: str


class _Identity(msgspec.Struct):
    format: int
    facts: dict[str, _Fact] = {}


def record_or_refuse(directory: RunDirectory, job: Job, weights: str) -> None:
    """Write the run's config and identity, unless its checkpoints came from other data, model or settings."""
    config, summary = job.config, job.rows.summary
    facts = {
        "model": _Fact(weights, f"{config.model} (weights {weights[:8]})"),
        "data": _Fact(
            job.rows.digest,
            f"{config.data} ({summary.rows:,} rows, {summary.tokens:,} tokens at --max-length {summary.max_length}, "
            f"content {job.rows.digest[:8]})",
        ),
        **{name: _Fact(value, str(value)) for name, value in dataclasses.asdict(config).items() if name in _FIXED},
    }
    if any(directory.checkpoints.iterdir()):
        before = _read(directory)
        changes = [
            f"  {flag(name)} was {was.shown}, and is now {facts[name].shown}"
            for name, was in before.facts.items()
            if was.value != facts[name].value
        ]
        done = max((stored.manifest.step or 0 for stored in scan(directory.checkpoints)[0]), default=0)
        if done > job.steps:
            changes.append(f"  it has done {done:,} steps, and is now to do {job.steps:,}")
        if changes:
            lines = [
                f"{directory.path} holds another run:",
                *changes,
                "Restore these to resume it, or choose a new --out.",
            ]
            raise ConfigError("\n".join(lines))
    try:
        write_atomically(directory.path / _FILE, msgspec.json.format(msgspec.json.encode(_Identity(_FORMAT, facts))))
        write_atomically(directory.config, to_toml(config))
    except OSError as error:
        raise RunDirectoryError(f"Cannot write in {directory.path}: {error.strerror}.") from error


def _read(directory: RunDirectory) -> _Identity:
    path = directory.path / _FILE
    try:
        identity = msgspec.json.decode(path.read_bytes(), type=_Identity)
    except (OSError, ValueError, msgspec.DecodeError):
        raise RunDirectoryError(
            f"{directory.path} has checkpoints but no readable {_FILE}, so `shoal sft` cannot tell what run they "
            "belong to. Choose a new --out."
        ) from None
    check_format(path, identity.format, _FORMAT)
    return identity
