"""Parses the `reward` setting. An entry is a text, as for `--reward`, or a function."""

import collections
import difflib
import math
import numbers
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from shoal import rewards
from shoal._base import require
from shoal.errors import ConfigError
from shoal.rollouts._user_code import OBJECT, CodeSpec, name_of, pickle_code, refuse_object_text

REWARD_KINDS = "exact, number, math, regex:PATTERN, FILE.py:FUNCTION or trl:FILE.py:FUNCTION"
_WITH_ANSWERS = ("exact", "number", "math")
_OTHER_NAMES = {"exact_match": "exact", "accuracy": "number", "gsm8k": "number", "final_number": "number"}
_OTHER_NAMES |= {"math_verify": "math"}


@dataclass(frozen=True, kw_only=True)
class RewardSpec(CodeSpec):
    """One reward of a run. Its name is unique within the run. If its `kind` is `ENV`, it is the environment's own."""

    kind: str = "reward"
    weight: float = 1.0
    pattern: str | None = None
    for_trl: bool = False  # Whether the function in `file` was written for TRL.

    def __str__(self) -> str:
        parts = (self.file, self.function, self.pattern)
        prefix = OBJECT if self.pickled else "trl:" if self.for_trl else ""
        text = prefix + ":".join(part for part in parts if part is not None)
        return text if self.weight == 1 and "@" not in text else f"{text}@{self.weight!r}"

    def located(self) -> Self:
        if self.is_built_in and self.function == "math":
            require("math_verify", "math")
        return super().located()


def parse_rewards(entries: Sequence[Any]) -> list[RewardSpec]:
    """An entry is a text, a callable, a `RewardSpec`, or a pair of one of those and a weight."""
    counts, specs = collections.Counter[str](), []
    for spec in map(_parse, entries):
        counts[name := spec.function] += 1
        specs.append(replace(spec, name=name if counts[name] == 1 else f"{name}#{counts[name]}"))
    return specs


def _parse(entry: Any) -> RewardSpec:
    match entry:
        case RewardSpec():
            return entry
        case str():
            return _parse_text(entry)
        case (reward, numbers.Real() as weight) if math.isfinite(weight):
            spec = _parse(reward)
            return replace(spec, weight=spec.weight * float(weight))
    if not callable(entry) or isinstance(entry, type):
        raise ConfigError(
            f"--reward takes a text, a function, or a pair of one of those and a finite weight, not {entry!r}."
            + (" Give an instance of that class." if isinstance(entry, type) else "")
        )
    name = name_of(entry)
    is_built_in = name in _WITH_ANSWERS and entry is getattr(rewards, name)
    return RewardSpec(name=name, function=name, pickled=None if is_built_in else pickle_code("reward", entry))


def _parse_text(text: str) -> RewardSpec:
    weighted = re.fullmatch(r"(.+)@([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)", text, re.DOTALL)
    body, weight = (weighted[1], float(weighted[2])) if weighted else (text, 1.0)
    if not math.isfinite(weight):
        raise ConfigError(f"--reward {text}: the weight must be a finite number.")
    if body in _WITH_ANSWERS:
        return RewardSpec(name=body, function=body, weight=weight)
    if body.startswith("regex:") and (pattern := body.removeprefix("regex:")):
        try:
            re.compile(pattern)
        except (re.error, OverflowError, RecursionError) as error:
            raise ConfigError(f"--reward {text}: the regular expression is not valid: {error}.") from None
        return RewardSpec(name="regex", function="regex", weight=weight, pattern=pattern)
    file, _, function = body.removeprefix("trl:").rpartition(":")
    if file.endswith(".py") and function.isidentifier():
        return RewardSpec(name=function, function=function, weight=weight, file=file, for_trl=body.startswith("trl:"))
    refuse_object_text("reward", text)
    if ".py" in body or body.startswith("trl:"):
        example = "trl:" * body.startswith("trl:") + "rewards.py:correct"
        raise ConfigError(f"--reward {text} must name a function and its file, as in {example} or {example}@0.5.")
    (guess,) = difflib.get_close_matches(body, [*_WITH_ANSWERS, "regex", *_OTHER_NAMES], n=1, cutoff=0)
    raise ConfigError(
        f"There is no --reward {text}. The nearest is {_OTHER_NAMES.get(guess, guess)}. "
        f"Give {REWARD_KINDS}, and any weight after an @."
    )
