"""Records what a recipe's run was started with, and refuses to resume it with anything else."""

import logging
import secrets
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args

import msgspec

from shoal._base import expand, kept_exports, read_record
from shoal._lm import FIRST_SCOPE, Scope, fingerprint, sampled_fingerprint
from shoal._runs import (
    LIBRARY_KINDS,
    ErrorStatus,
    Fact,
    Facts,
    Identity,
    RunDirectory,
    check_same_kind,
    differences,
    find_checkpoints,
    is_occupied,
    kind_fact,
    read_identity,
    refuse_changes,
    url_of,
    write_identity,
)
from shoal.errors import RunDirectoryError
from shoal.recipes._rows_in_memory import as_recorded
from shoal.recipes._run.config import Changeable, TrainConfig
from shoal.recipes._run.job import AnyJob
from shoal.recipes._run.publish import holds_step
from shoal.recipes._settings import flag

REWARD_CODE, STOP_IDS = "reward_code", "stop_ids"
_LABELS = {REWARD_CODE: "the code of --reward", STOP_IDS: "the list of tokens that end a completion of --model"}
_EVERY_BYTE = "all:"  # starts a model's fact, unless an earlier version took it from samples of the weights
_OWN = "own/"  # starts the names of the facts that a user's recipe adds
_AFRESH = "To start afresh, choose a new --out."

_log = logging.getLogger("shoal")


class _DataRecord(msgspec.Struct):
    """What became of a file's rows, and above all what was cut or left out."""

    file: str
    summary: Any
    warnings: list[str]


class _RunIdentity(Identity):
    revisions: dict[str, str] = msgspec.field(default_factory=dict)
    """The commit of the model, by its name on the Hub."""
    seed: int | None = None
    """A swarm's peer draws its own."""
    scope: Scope = FIRST_SCOPE
    data: list[_DataRecord] = msgspec.field(default_factory=list)
    held_out: list[str] = msgspec.field(default_factory=list)
    """The fingerprints of the held-out sets that it has had, in order."""
    steps: int | None = None
    """How long it was to be when it last started."""
    auto_dtype: bool = False
    """Whether it left its dtype to the machine."""


def check_ours(directory: RunDirectory) -> None:
    """Refuse to overwrite files that no recipe wrote. A user may have put them here after a start that failed."""
    started = directory.identity.exists()
    if started and (stored := _read(directory)).kind in LIBRARY_KINDS:
        check_same_kind(directory.location, stored, "", _AFRESH)
    for path, ours in ((directory.config, started), (directory.model, started and read_record(directory.model))):
        if is_occupied(path) and not ours:
            raise RunDirectoryError(
                f"{directory.locate(path)} was not written by a run in this directory, and would be overwritten. "
                "Move it, or choose a new --out."
            )


def find_base(directory: RunDirectory, model: str) -> tuple[str, str | None]:
    """The name or folder of the model that the run began with, and its commit if it is on the Hub.

    With these, a run still resumes after the model has changed on the Hub, or the run that exported it has trained on.
    """
    if not has_results(directory):
        return model, None
    stored = _read(directory)
    if (found := export_with(model, _stored_weights(stored).removeprefix(_EVERY_BYTE))) != model:
        _log.warning("%s no longer holds the model that this run began with. It goes on with %s.", model, found)
    return found, stored.revisions.get(model)


def export_with(model: str, weights: str) -> str:
    """If `model` is another run's `model/`, the earlier export that has this fingerprint. Otherwise `model`."""
    kept = kept_exports(folder := expand(model))
    for one in (folder, *kept) if kept else ():
        if (sample := sampled_fingerprint(one)) is not None and (weights == sample or weights == fingerprint(one)):
            return model if one == folder else str(one)
    return model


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


def facts_of(job: AnyJob, weights: str) -> Facts:
    """What a resume may not change. `weights` is the model's fingerprint."""
    config, summary = job.config, job.rows.summary
    cut = f" at --max-length {config.max_length}" if config.max_length else ""
    size = f"{summary.rows:,} rows, {summary.tokens:,} tokens{cut}"
    names = ["dtype", "warmup_steps", *(("swarm_steps", "swarm_lr", "swarm_momentum") if config.swarm else ())]
    settings = config.identity() | {name: getattr(config, name) for name in names}
    return {
        **kind_fact(job.recipe),
        "model": Fact(_EVERY_BYTE + weights, f"{config.model} (weights {weights[:8]})"),
        "data": Fact(
            job.rows.digest,
            f"{as_recorded(config.data)} ({size}, content {job.rows.digest[:8]})",
        ),
        "engine": _presence(config.engine),
        "swarm": _presence(config.swarm),
        **{name: Fact(value, str(value)) for name, value in settings.items()},
    }


def check_same_run(
    directory: RunDirectory,
    job: AnyJob,
    facts: Facts,
    given: TrainConfig,
    fixes_error: Callable[[Facts, ErrorStatus], bool],
) -> None:
    """Refuse to go on from results of other data, weights, code or settings, or to train over a later model.

    `fixes_error` tells whether the rewards' code has changed only where the error that stopped the run asked for a fix.
    """
    if not has_results(directory):
        return
    stored = _read(directory)
    check_same_kind(directory.location, stored, job.recipe, " ".join(_advice(directory)))
    _migrate(stored, directory, job, facts)
    done = steps_done(directory)
    if job.steps == done or job.steps != stored.steps:  # The warm-up is over, or it follows the new length.
        stored.facts.pop("warmup_steps", None)
    # Shoal's own facts are compared only if the run recorded them. Those of a user's recipe always are.
    now = {name: fact for name, fact in facts.items() if name in stored.facts or name.startswith(_OWN)}
    changes = differences(stored.facts, now, _label)

    allowed = {name for name in changes if _changeable_as(name) in given.may_change}
    if stored.auto_dtype and given.dtype == "auto":
        allowed.add("dtype")
    if (error := directory.before.error) is not None and fixes_error(stored.facts, error):
        allowed.add(REWARD_CODE)
    refused = {name: change for name, change in changes.items() if name not in allowed}
    if done > job.steps:
        refused["steps"] = f"it has done {done:,} steps, and is now to do {job.steps:,}"
    if refused:
        advice = _advice(directory)
        if (names := set(map(_changeable_as, refused))) <= set(get_args(Changeable)):
            flags = " ".join(f"--may-change {name}" for name in sorted(names))
            advice.append(f"If the change is meant, and this run is to go on with it, add {flags}.")
        refuse_changes(directory.location, "run", refused.values(), advice)
    if not holds_step(directory.model, job.steps) and not can_train_on(directory):
        raise RunDirectoryError(
            f"{directory.location} has a model, but no sound checkpoint of that model's step. It would have to train "
            "again from an earlier step, over its model and its metrics. Restore its checkpoints/ to resume it.\n"
            + "\n".join(_advice(directory))
        )
    for change in changes.values():
        directory.pending_events.put(("change_allowed", f"The run goes on although {change}.", True))


def can_train_on(directory: RunDirectory) -> bool:
    """Whether a resume would start no earlier than the exported model, if there is one. This reads a checkpoint."""
    if (exported := read_record(directory.model)) is None:
        return True
    recent = [one for one in find_checkpoints(directory.checkpoints)[0] if (one.manifest.step or 0) >= exported.step]
    return any(one.fetch_and_check(directory) is None for one in reversed(recent))


def record(directory: RunDirectory, job: AnyJob, facts: Facts, given: TrainConfig, revision: str | None) -> None:
    """Write identity.json. Do so before config.toml, which is taken for a file of the user's if it is there alone."""
    identity = _RunIdentity(facts=facts, revisions={job.config.model: revision} if revision else {})
    identity.seed, identity.scope = job.config.swarm and job.seed, job.scope
    identity.held_out, identity.steps, identity.auto_dtype = list(job.held_out_sets), job.steps, given.dtype == "auto"
    for file, rows in ((job.config.data, job.rows), (job.config.eval_data, job.held_out)):
        if rows is not None:
            identity.data.append(_DataRecord(as_recorded(file), rows.summary, rows.summary.warnings()))
    write_identity(directory.identity, identity)


def data_warnings(directory: RunDirectory) -> list[str]:
    """What the run said of its data when it last started, if it got that far."""
    records = _read(directory).data if directory.identity.exists() else []
    return [f"{Path(record.file).name}: {warning}" for record in records for warning in record.warnings]


def has_results(directory: RunDirectory) -> bool:
    return is_occupied(directory.checkpoints) or is_occupied(directory.model)


def _migrate(stored: _RunIdentity, directory: RunDirectory, job: AnyJob, facts: Facts) -> None:
    """Bring what an earlier version recorded to today's form. What it did not record is not compared."""
    if not (weights := _stored_weights(stored)).startswith(_EVERY_BYTE):
        samples = [sampled_fingerprint(job.model_folder)]
        # The first release sampled model.safetensors even if the config named another file. Without an engine it
        # trained that other file, as runs do today. With one it did not, and so the base is no longer the same.
        if job.config.engine is None:
            samples.append(sampled_fingerprint(job.model_folder, standard_names=True))
        if weights in samples:
            stored.facts["model"] = facts["model"]
    if "dtype" not in stored.facts:
        try:
            settings = tomllib.loads(directory.config.read_text(encoding="utf-8"))
        except (OSError, ValueError):
            return
        if (dtype := settings.get("dtype")) in ("float32", "bfloat16"):
            stored.facts["dtype"] = Fact(dtype, dtype)
            stored.auto_dtype = isinstance(derived := settings.get("derived"), dict) and "dtype" in derived


def _stored_weights(stored: _RunIdentity) -> str:
    return str(stored.facts["model"].value) if "model" in stored.facts else ""


def steps_done(directory: RunDirectory) -> int:
    exported = read_record(directory.model)
    return max(
        [
            exported.step if exported else 0,
            *(one.manifest.step or 0 for one in find_checkpoints(directory.checkpoints)[0]),
        ]
    )


def _advice(directory: RunDirectory) -> list[str]:
    """How to start afresh, and how to start from the run's weights."""
    where, done = directory.locate(directory.model), steps_done(directory)
    model = f"--model a folder that you have downloaded {where} to" if url_of(where) else f"--model {where}"
    if holds_step(directory.model, done):
        return [_AFRESH, f"To start a new run from its weights, also give {model}."]
    if not is_occupied(directory.checkpoints):
        return [_AFRESH]
    export = f"first export them, by resuming it with --steps {done}"
    return [_AFRESH, f"To start a new run from its weights, {export}. Then give {model} and a new --out."]


def _label(name: str) -> str:
    if name.startswith(_OWN):
        return f"the recipe's {name.removeprefix(_OWN)}"
    return _LABELS.get(name) or flag(name)


def _changeable_as(name: str) -> str:
    """What `--may-change` calls a fact."""
    return "reward" if name == REWARD_CODE else name.replace("_", "-")


def _presence(setting: str | None) -> Fact:
    """A fact that compares only whether a setting is given: a run may change its engine or swarm, but not gain one."""
    return Fact(setting is not None, setting or "not given")


def _read(directory: RunDirectory) -> _RunIdentity:
    return read_identity(directory.identity, directory.location, _RunIdentity)
