"""Parses the `reward` setting. An entry is a text, as for `--reward`, or a function."""

import collections
import difflib
import math
import numbers
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from shoal import rewards
from shoal._base import absolute, require
from shoal.errors import ConfigError
from shoal.rollouts._scoring.pickled import PickledReward, name_of, pickle_reward

REWARD_KINDS = "exact, number, math, regex:PATTERN, FILE.py:FUNCTION or trl:FILE.py:FUNCTION"
_WITH_ANSWERS = ("exact", "number", "math")
_OTHER_NAMES = {"exact_match": "exact", "accuracy": "number", "gsm8k": "number", "final_number": "number"}
_OTHER_NAMES |= {"math_verify": "math"}
_MAX_FILE_BYTES = 16 << 20
_OBJECT = "python:"


@dataclass(frozen=True)
class RewardSpec:
    """One reward of a run."""

    name: str  # What metrics call it. It is unique within the run.
    function: str  # The name of a built-in reward, of a function in `file`, or of the object in `pickled`.
    weight: float
    file: str | None = None
    pattern: str | None = None
    for_trl: bool = False  # Whether the function in `file` was written for TRL.
    pickled: PickledReward | None = None

    def __str__(self) -> str:
        parts = (self.file, self.function, self.pattern)
        prefix = _OBJECT if self.pickled else "trl:" if self.for_trl else ""
        text = prefix + ":".join(part for part in parts if part is not None)
        return text if self.weight == 1 and "@" not in text else f"{text}@{self.weight!r}"

    @property
    def setting(self) -> "str | RewardSpec":
        """What a config holds for it: its text, unless it is an object, which no text can stand for."""
        return self if self.pickled else str(self)

    @property
    def portable(self) -> str:
        """Its text without its file, which may move. `read_code` covers what is in the file."""
        return str(replace(self, file=None))

    @property
    def is_built_in(self) -> bool:
        return self.file is None and self.pickled is None

    def located(self) -> "RewardSpec":
        """A copy with its file's absolute path. The file is checked by compiling it, and is not run."""
        if self.file is None:
            if self.is_built_in and self.function == "math":
                require("math_verify", "math")
            return self
        try:
            with Path(path := absolute(self.file)).open("rb") as file:
                source = file.read(_MAX_FILE_BYTES + 1)
            if len(source) > _MAX_FILE_BYTES:
                raise ConfigError(f"--reward {self.file} is over the limit of 16 MiB. Keep its data in another file.")
            compile(source, path, "exec", dont_inherit=True)
        except OSError as error:
            raise ConfigError(f"Cannot read --reward {self.file}: {error.strerror}.") from None
        except (SyntaxError, ValueError) as error:
            line, why = getattr(error, "lineno", None) or 1, getattr(error, "msg", error)
            raise ConfigError(f"{path}, line {line}: the reward is not Python in UTF-8: {why}.") from None
        return replace(self, file=path)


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
    return RewardSpec(name, name, 1.0, pickled=None if is_built_in else pickle_reward(entry))


def _parse_text(text: str) -> RewardSpec:
    weighted = re.fullmatch(r"(.+)@([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)", text, re.DOTALL)
    body, weight = (weighted[1], float(weighted[2])) if weighted else (text, 1.0)
    if not math.isfinite(weight):
        raise ConfigError(f"--reward {text}: the weight must be a finite number.")
    if body in _WITH_ANSWERS:
        return RewardSpec(body, body, weight)
    if body.startswith("regex:") and (pattern := body.removeprefix("regex:")):
        try:
            re.compile(pattern)
        except (re.error, OverflowError, RecursionError) as error:
            raise ConfigError(f"--reward {text}: the regular expression is not valid: {error}.") from None
        return RewardSpec("regex", "regex", weight, pattern=pattern)
    file, _, function = body.removeprefix("trl:").rpartition(":")
    if file.endswith(".py") and function.isidentifier():
        return RewardSpec(function, function, weight, file, for_trl=body.startswith("trl:"))
    if body.startswith(_OBJECT):
        raise ConfigError(
            f"--reward {text} stands for an object that was given from Python, and the run does not store it. "
            "To resume the run, repeat that call. Or save the function in a file, and give every reward again, as in "
            "`--reward FILE.py:FUNCTION --may-change reward`."
        )
    if ".py" in body or body.startswith("trl:"):
        example = "trl:" * body.startswith("trl:") + "rewards.py:correct"
        raise ConfigError(f"--reward {text} must name a function and its file, as in {example} or {example}@0.5.")
    (guess,) = difflib.get_close_matches(body, [*_WITH_ANSWERS, "regex", *_OTHER_NAMES], n=1, cutoff=0)
    raise ConfigError(
        f"There is no --reward {text}. The nearest is {_OTHER_NAMES.get(guess, guess)}. "
        f"Give {REWARD_KINDS}, and any weight after an @."
    )
