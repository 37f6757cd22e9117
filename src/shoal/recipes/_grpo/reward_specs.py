"""What `--reward` names."""

import collections
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from shoal._base import absolute, require
from shoal.errors import ConfigError
from shoal.recipes._settings import nearest

KINDS = "exact, number, math, regex:PATTERN, FILE.py:FUNCTION or trl:FILE.py:FUNCTION"
_WITH_ANSWERS = ("exact", "number", "math")
_OTHER_NAMES = {"exact_match": "exact", "accuracy": "number", "gsm8k": "number", "final_number": "number"}
_OTHER_NAMES |= {"math_verify": "math"}
_MAX_FILE_BYTES = 16 << 20


@dataclass(frozen=True)
class RewardSpec:
    """
    Attributes:
        name: What metrics call it.
        function: A built-in's name, or that of a function in `file`.
        for_trl: The function was written for TRL.
    """

    name: str
    function: str
    weight: float
    file: str | None = None
    pattern: str | None = None
    for_trl: bool = False

    def __str__(self) -> str:
        parts = (self.file, self.function, self.pattern)
        text = "trl:" * self.for_trl + ":".join(part for part in parts if part is not None)
        return text if self.weight == 1 and "@" not in text else f"{text}@{self.weight!r}"

    @property
    def portable(self) -> str:
        """Without its file, which may move. `reward_code` covers what is in that."""
        return str(replace(self, file=None))

    @property
    def needs_answer(self) -> bool:
        return self.file is None and self.pattern is None

    def located(self) -> "RewardSpec":
        """With its file's absolute path. The file is compiled, and not run."""
        if self.file is None:
            if self.function == "math":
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


def parse_rewards(texts: Sequence[str]) -> list[RewardSpec]:
    seen, specs = collections.Counter[str](), []
    for spec in map(_parse, texts):
        seen[spec.name] += 1
        specs.append(spec if seen[spec.name] == 1 else replace(spec, name=f"{spec.name}#{seen[spec.name]}"))
    return specs


def _parse(text: str) -> RewardSpec:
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
    if ".py" in body or body.startswith("trl:"):
        example = "trl:" * body.startswith("trl:") + "rewards.py:correct"
        raise ConfigError(f"--reward {text} must name a function and its file, as in {example} or {example}@0.5.")
    guess = nearest(body, [*_WITH_ANSWERS, "regex", *_OTHER_NAMES])
    raise ConfigError(
        f"There is no --reward {text}. The nearest is {_OTHER_NAMES.get(guess, guess)}. "
        f"Give {KINDS}, and any weight after an @."
    )
