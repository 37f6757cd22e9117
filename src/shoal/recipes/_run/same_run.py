"""Records what a recipe's run was started with, and refuses to resume it with anything else."""

import logging
import shlex
import tomllib
from pathlib import Path
from typing import Any, get_args

import msgspec

from shoal._base import expand, kept_exports, read_record
from shoal._lm import FIRST_SCOPE, Scope, fingerprint, sampled_fingerprint
from shoal._runs import (
    LIBRARY_KINDS,
    Fact,
    Facts,
    Identity,
    RunDirectory,
    check_same_kind,
    differences,
    facts_of_config,
    find_checkpoints,
    is_occupied,
    kind_fact,
    read_identity,
    refuse_changes,
    url_of,
    write_identity,
)
from shoal.errors import RunDirectoryError
from shoal.recipes._parse_settings import flag
from shoal.recipes._rows_in_memory import as_recorded
from shoal.recipes._run.config import LATER_SETTINGS, Changeable, TrainConfig
from shoal.recipes._run.job import Job
from shoal.recipes._run.publish import holds_step
from shoal.recipes._run.recipe import Recipe, settings_of_loss
from shoal.recipes._run.setup import Setup

STOP_IDS = "stop_ids"
CODE = "_code"
"""Ends the name of the fact about the user's code that a setting names."""
_LABELS = {STOP_IDS: "the list of tokens that end a completion of --model"}
# What a run that recorded none of these settings had for them.
_UNRECORDED = {"top_p": 1.0, "stop": [], "drop_truncated": False, "env": None, "tool": [], **LATER_SETTINGS}
_EVERY_BYTE = "all:"  # starts a model's fact, unless an earlier version took it from samples of the weights
_OWN = "own/"  # starts the names of the facts that a user's recipe adds
_AFRESH = "To start afresh, choose a new --out."

_log = logging.getLogger("shoal")


class _DataRecord(msgspec.Struct):
    """What became of a file's rows, and above all what was cut or left out."""

    file: str
    summary: Any
    warnings: list[str]


class RunIdentity(Identity):
    revisions: dict[str, str] = msgspec.field(default_factory=dict)
    """The commit of the model by its name on the Hub, and the revision of each source of data that is not local."""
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
    best_by: tuple[str, str] | None = None
    """The metric by which a step is the best, and which end of it is best."""
    chat_template: str | None = None
    """The text of the one that `--chat-template` named."""

    @property
    def weights(self) -> str:
        return str(self.facts["model"].value) if "model" in self.facts else ""


def check_ours(directory: RunDirectory) -> None:
    """Refuse to overwrite files that no recipe wrote. A user may have put them here after a start that failed."""
    started = directory.identity.exists()
    if started and (stored := read_run(directory)).kind in LIBRARY_KINDS:
        check_same_kind(directory.location, stored, "", _AFRESH)
    for path, ours in ((directory.config, started), (directory.model, started and read_record(directory.model))):
        if is_occupied(path) and not ours:
            raise RunDirectoryError(
                f"{directory.locate(path)} was not written by a run in this directory, and would be overwritten. "
                "Move it, or choose a new --out."
            )


def earlier_run(directory: RunDirectory) -> RunIdentity | None:
    """What the run recorded, if it has results to go on from."""
    return read_run(directory) if is_occupied(directory.checkpoints) or is_occupied(directory.model) else None


def find_base(stored: RunIdentity, model: str) -> tuple[str, str | None]:
    """The name or folder of the model that the run began with, and its commit if it is on the Hub.

    With these, a run still resumes after the model has changed on the Hub, or the run that exported it has trained on.
    """
    if (found := export_with(model, stored.weights.removeprefix(_EVERY_BYTE))) != model:
        _log.warning("%s no longer holds the model that this run began with. It goes on with %s.", model, found)
    return found, stored.revisions.get(model)


def export_with(model: str, weights: str) -> str:
    """If `model` is another run's `model/`, the earlier export that has this fingerprint. Otherwise `model`."""
    kept = kept_exports(folder := expand(model))
    for one in (folder, *kept) if kept else ():
        if (sample := sampled_fingerprint(one)) is not None and (weights == sample or weights == fingerprint(one)):
            return model if one == folder else str(one)
    return model


def facts_of(job: Job, weights: str) -> Facts:
    """What a resume may not change. `weights` is the model's fingerprint."""
    config, summary = job.config, job.rows.summary
    cut = f" at --max-length {config.max_length}" if config.max_length else ""
    size = f"{summary.rows:,} rows, {summary.tokens:,} tokens{cut}"
    names = ["dtype", "warmup_steps", *(("swarm_steps", "swarm_lr", "swarm_momentum") if config.swarm else ())]
    settings = config.identity() | {name: getattr(config, name) for name in names}
    if job.rows.selection is not None and job.rows.selection.share:
        size += f", after --eval-data {config.eval_data}"
    return {
        **kind_fact(job.recipe),
        "model": Fact(_EVERY_BYTE + weights, f"{config.model} (weights {weights[:8]})"),
        "data": Fact(job.rows.digest, f"{_recorded_data(config)} ({size}, content {job.rows.digest[:8]})"),
        # Only their presence is compared: a run may change its engine or its swarm, but not gain or lose one.
        "engine": Fact(config.engine is not None, config.engine or "not given"),
        "swarm": Fact(config.swarm is not None, config.swarm or "not given"),
        **{name: Fact(value, str(value)) for name, value in settings.items()},
    }


def facts_of_code(recipe: Recipe, config: TrainConfig) -> Facts:
    """What a resume must keep of a user's recipe. Shoal's own code is left out, so that Shoal can be upgraded."""
    own: dict[str, object] = {}
    for name, code in (("loss", recipe.loss), ("train", recipe.train), ("setup", recipe.setup)):
        if code is not None and not str(getattr(code, "__module__", "")).startswith("shoal."):
            own[name] = code
    if "loss" in own and (names := set(settings_of_loss(recipe)) - config.identity().keys()):
        own["settings"] = {name: getattr(config, name) for name in names}
    return {_OWN + name: fact for name, fact in facts_of_config(own).items()}


def check_same_run(
    stored: RunIdentity, directory: RunDirectory, job: Job, facts: Facts, given: TrainConfig, setup: Setup
) -> None:
    """Refuse to go on from results of other data, weights, code or settings, or to train over a later model."""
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
    if (error := directory.before.error) is not None:
        allowed |= setup.mended_facts(stored.facts, error)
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


def record(
    directory: RunDirectory, job: Job, facts: Facts, given: TrainConfig, setup: Setup, revisions: dict[str, str]
) -> None:
    """Write identity.json. Do so before config.toml, which is taken for a file of the user's if it is there alone."""
    config, commit = job.config, setup.source.revision
    identity = RunIdentity(facts=facts, revisions=revisions | ({config.model: commit} if commit else {}))
    identity.seed, identity.scope, identity.best_by = config.swarm and job.seed, job.scope, job.best_by
    identity.held_out, identity.steps, identity.auto_dtype = list(job.held_out_sets), job.steps, given.dtype == "auto"
    identity.chat_template = config.chat_template and setup.tokenizer.chat_template
    identity.data.append(_DataRecord(_recorded_data(config), job.rows.summary, job.rows.summary.warnings()))
    if (rows := job.held_out) is not None and rows.selection is None:
        identity.data.append(_DataRecord(as_recorded(config.eval_data), rows.summary, rows.summary.warnings()))
    write_identity(directory.identity, identity)


def is_base(stored: RunIdentity, folder: Path) -> bool:
    """Whether the folder has the weights that the run began with."""
    if stored.weights.startswith(_EVERY_BYTE):
        return stored.weights == _EVERY_BYTE + fingerprint(folder)
    return stored.weights in (sampled_fingerprint(folder), sampled_fingerprint(folder, standard_names=True))


def data_warnings(directory: RunDirectory) -> list[str]:
    """What the run said of its data when it last started, if it got that far."""
    records = read_run(directory).data if directory.identity.exists() else []
    return [f"{Path(record.file).name}: {warning}" for record in records for warning in record.warnings]


def _migrate(stored: RunIdentity, directory: RunDirectory, job: Job, facts: Facts) -> None:
    """Bring what an earlier version recorded to today's form. What cannot be known of it is not compared."""
    for name in _UNRECORDED.keys() & facts.keys():
        stored.facts.setdefault(name, Fact(_UNRECORDED[name], str(_UNRECORDED[name])))
    if not stored.weights.startswith(_EVERY_BYTE):
        samples = [sampled_fingerprint(job.model_folder)]
        # The first release sampled model.safetensors even if the config named another file. Without an engine it
        # trained that other file, as runs do today. With one it did not, and so the base is no longer the same.
        if job.config.engine is None:
            samples.append(sampled_fingerprint(job.model_folder, standard_names=True))
        if stored.weights in samples:
            stored.facts["model"] = facts["model"]
    if "dtype" not in stored.facts:
        try:
            settings = tomllib.loads(directory.config.read_text(encoding="utf-8"))
        except (OSError, ValueError):
            return
        if (dtype := settings.get("dtype")) in ("float32", "bfloat16"):
            stored.facts["dtype"] = Fact(dtype, dtype)
            stored.auto_dtype = isinstance(derived := settings.get("derived"), dict) and "dtype" in derived


def steps_done(directory: RunDirectory) -> int:
    exported = read_record(directory.model)
    saved = [one.manifest.step or 0 for one in find_checkpoints(directory.checkpoints)[0]]
    return max([exported.step if exported else 0, *saved])


def _advice(directory: RunDirectory) -> list[str]:
    """How to start afresh, and how to start from the run's weights."""
    where, done = directory.locate(directory.model), steps_done(directory)
    model = f"--model a folder that you have downloaded {where} to" if url_of(where) else f"--model {where}"
    if holds_step(directory.model, done):
        return [_AFRESH, f"To start a new run from its weights, also give {model}."]
    if not is_occupied(directory.checkpoints):
        return [_AFRESH]
    export = f"shoal export {shlex.quote(directory.location)} --to DIR"
    return [_AFRESH, f"To start a new run from its weights, also give --model the folder that this writes:\n  {export}"]


def _recorded_data(config: TrainConfig) -> str:
    return ", ".join(map(as_recorded, config.sources))


def _label(name: str) -> str:
    if name.startswith(_OWN):
        return f"the recipe's {name.removeprefix(_OWN)}"
    if name.endswith(CODE):
        return f"the code of {flag(name.removesuffix(CODE))}"
    return _LABELS.get(name) or flag(name)


def _changeable_as(name: str) -> str:
    """What `--may-change` calls a fact."""
    return name.removesuffix(CODE).replace("_", "-")


def read_run(directory: RunDirectory) -> RunIdentity:
    return read_identity(directory.identity, directory.location, RunIdentity)
