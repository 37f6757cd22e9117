"""The files that a sweep's trials read. Trials are ranked together, so all must have read the same ones."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import xxhash

from shoal._base import is_loaded, model_folder, sum_file
from shoal._data import find_files, parse_source, read_chat_template, share_of, shown_source
from shoal._lm import fingerprint, latest_revision
from shoal._runs import Fact
from shoal.errors import ConfigError
from shoal.recipes._run import export_with
from shoal.rollouts import parse_code, parse_rewards, read_code
from shoal.tune import Options, ResultGrid, ResumeCheck

_FILES = ("model", "data", "eval_data", "reward", "env", "tool", "teacher", "chat_template")
OPERATIONAL = (
    *("workers", "device", "micro_batch_tokens", "activation_checkpointing", "compile", "deterministic"),
    *("checkpoint_every", "checkpoint_minutes", "keep_checkpoints", "keep_best", "report_to", "saved_prompts"),
    *("may_change", "shard_copies", "max_failures", "heartbeat_timeout", "step_timeout"),
    *("sampler_rows", "offload", "reward_workers", "reward_timeout", "env_timeout"),
    *("sampler", "vllm_command", "sampler_url", "sampler_folder"),
)
"""The settings that say how trials are spread, saved and watched. A sweep resumes with other values for them."""

_log = logging.getLogger("shoal")


@dataclass
class Inputs:
    """The fingerprints that the files had when the sweep last started. Each trial gets a copy."""

    revisions: dict[str, str] = field(default_factory=dict)
    facts: dict[tuple[str, Any], Fact] = field(default_factory=dict)
    """By setting and value."""

    def note(self, setting: str, value: Any) -> Fact:
        fact = self.facts[setting, value] = self._fact(setting, value)
        if setting == "model" and fact.value is not None and (found := self.base(value)[0]) != value:
            _log.warning("%s no longer holds the model that this sweep began with. It goes on with %s.", value, found)
        return fact

    def check(self, settings: Mapping[str, Any]) -> None:
        """Refuse to start a trial whose files have changed since the sweep started, which may be days ago."""
        for setting in _FILES:
            was = self.facts.get((setting, settings.get(setting)))
            if was is not None and was.value != (now := self._fact(setting, settings[setting])).value:
                raise ConfigError(
                    f"{setting} was {was.shown} when the sweep started, and is now {now.shown}. Restore it, and give "
                    "--retry-failed."
                )

    def base(self, model: str) -> tuple[str, str | None]:
        """The name or folder of the model that the sweep began with, and its commit if it is on the Hub."""
        revision = self.revisions.get(model)
        found = model if revision is None else export_with(model, revision)
        return found, None if model_folder(found) else revision

    def _fact(self, setting: str, value: Any) -> Fact:
        try:
            if setting == "model":
                return self._model_fact(value)
            if setting == "teacher":
                folder = model_folder(value, "--teacher")
                weights = latest_revision(value) if folder is None else fingerprint(folder)
                return Fact(weights, f"{value} ({'commit' if folder is None else 'weights'} {weights[:8]})")
            if setting in ("reward", "env", "tool"):
                texts = [value] if setting == "env" else value
                given = parse_rewards(texts) if setting == "reward" else [parse_code(setting, one) for one in texts]
                code = read_code(specs := [spec.located() for spec in given]).fact
                return Fact([*(spec.portable for spec in specs), *code.value], f"{' '.join(texts)}: {code.shown}")
            if setting == "chat_template":
                text = xxhash.xxh3_128_hexdigest(read_chat_template(value).encode())
                return Fact(text, f"{value} (content {text[:8]})")
            if setting == "eval_data" and (share := share_of(value)) is not None:
                return Fact(share, value)
            return self._data_fact([value] if isinstance(value, str) else value)
        except (ConfigError, OSError, ValueError):  # A trial that needs it fails, and says why.
            return Fact(None, f"{value}, which cannot be read")

    def _data_fact(self, texts: Sequence[str]) -> Fact:
        parts, size = [], 0
        for source in map(parse_source, texts):
            found = find_files(source, self.revisions.get(source.key))
            self.revisions |= {source.key: found.revision} if found.revision else {}
            sums = [*map(sum_file, found.files)]
            parts += [*(one.xxh3 for one in sums), *([] if source.weight is None else [repr(source.weight)])]
            size += sum(one.size for one in sums)
        content = parts[0] if len(parts) == 1 else xxhash.xxh3_128_hexdigest(" ".join(parts).encode())
        return Fact(content, f"{', '.join(map(shown_source, texts))} ({size:,} bytes, content {content[:8]})")

    def _model_fact(self, model: str) -> Fact:
        found, revision = self.base(model)
        if (folder := model_folder(found)) is None:
            revision = self.revisions[model] = revision or latest_revision(model)
            return Fact(revision, f"{model} (commit {revision[:8]})")
        weights = self.revisions[model] = fingerprint(folder)
        sums = "".join(sum_file(path).xxh3 for path in sorted(folder.iterdir()) if _is_of_tokenizer(path))
        tokenizer = xxhash.xxh3_128_hexdigest(sums.encode())
        return Fact([weights, tokenizer], f"{model} (weights {weights[:8]}, tokenizer {tokenizer[:8]})")

    def edit_resume_check(self, check: ResumeCheck) -> None:
        """Make the tuner compare files by their content and not by their paths, so that they may move."""
        identity, recorded, tree = check.identity, check.recorded, check.space.tree
        self.revisions = identity.revisions = dict(recorded.revisions if recorded else {})
        for setting in filter(tree.__contains__, _FILES):
            value = tree[setting]
            for index, one in enumerate(value.values) if isinstance(value, Options) else [(None, value)]:
                identity.facts[_name(setting, index)] = self.note(setting, one)
        named = [name.replace("-", "_") for name in tree["may_change"]] if type(tree.get("may_change")) is tuple else []
        check.may_change = (*OPERATIONAL, *named, *(_FILES if recorded else ()))
        trial = check.directory.folder_of("ID")
        check.advice = [
            "To start afresh, choose a new --out.",
            f'To start a new sweep from a trial\'s weights, also set model = "{trial}/run/model".',
        ]
        if recorded is not None:
            binding = _read_by_ranked_trials(check, [setting for setting in _FILES if setting not in named])
            for name in {*recorded.facts, *identity.facts}:
                was_unreadable = name in recorded.facts and recorded.facts[name].value is None
                if name.partition("/")[0] in _FILES and (was_unreadable or name not in binding):
                    recorded.facts.pop(name, None)  # so that the user may fix the file
                    recorded.facts |= {name: identity.facts[name]} if name in identity.facts else {}


def _read_by_ranked_trials(check: ResumeCheck, settings: list[str]) -> set[str]:
    """The names of the facts about files that were read by a trial which has results and has not failed."""
    ranked = {one.trial_id for one in ResultGrid.from_path(check.directory.path) if one.metrics and not one.error}
    records = (one for one in check.directory.read_trials(check.space) if one.id in ranked)
    return {_name(setting, one.draws.get(setting)) for one in records for setting in settings}


def _name(setting: str, index: float | None) -> str:
    """`index` is the file's place in a grid or a choice."""
    return setting if index is None else f"{setting}/{int(index)}"


def _is_of_tokenizer(path: Path) -> bool:
    is_of_model = path.name in ("config.json", "generation_config.json") or {".safetensors", ".bin"} & {*path.suffixes}
    return is_loaded(path.name) and not is_of_model
