"""The built-in rewards. Each takes and ignores further columns, so that it can be given a whole row."""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from shoal._base import require
from shoal.errors import ConfigError
from shoal.rewards import _math_process
from shoal.rewards._final_number import final_number, without_reasoning


def exact(completions: Sequence[str], answer: Sequence[Any], **_: Any) -> list[float | None]:
    """1 if a completion is its answer, apart from outer whitespace, and else 0. None where there is no answer."""
    return [None if right is None else float(text.strip() == right) for text, right in _pairs(completions, answer)]


def number(completions: Sequence[str], answer: Sequence[Any], **_: Any) -> list[float | None]:
    """1 if a completion's result is the same number as its answer's, and else 0. None where that is not one number.

    A result is what follows `####`, else what is in `\\boxed{}`, else what follows "the answer is", else the last
    number. It may be written in any usual way: `1,200`, `1.2e3`, `\\frac34`, `1 1/2`, `25 cm^2` or `seven`.
    """
    scores: list[float | None] = []
    for text, right in _pairs(completions, answer):
        if right is None or (expected := final_number(right, strict=True)) is None:
            scores.append(None)
        else:
            found = final_number(text)
            scores.append(float(found is not None and found.equals(expected)))
    return scores


def math(completions: Sequence[str], answer: Sequence[Any], **_: Any) -> list[float | None]:
    """1 if math-verify finds a completion's result equal to its answer, and else 0. None where it cannot read that.

    It compares expressions, equations, sets, intervals and matrices, and needs the `math` extra. Any thread may call
    it. A result that takes over 5 seconds of CPU time to compare, such as a tower of powers, gets 0.
    """
    require("math_verify", "math")
    return [None if right is None else _math_score(text, right) for text, right in _pairs(completions, answer)]


def regex(pattern: str | re.Pattern[str]) -> Callable[..., list[float | None]]:
    """A reward that is 1 if `re.search` finds the pattern in a completion, and else 0. It needs no answer."""
    try:
        reward = functools.partial(_search, re.compile(pattern))
    except (re.error, OverflowError, RecursionError, TypeError) as error:
        raise ConfigError(f"The regular expression {pattern!r} is not valid: {error}.") from None
    vars(reward)["__name__"] = "regex"
    return reward


def _math_score(completion: str, answer: str) -> float | None:
    """Two plain numbers are compared here, since math-verify misses signs in prose and takes `1e-5` for algebra."""
    expected = final_number(answer, strict=True)
    if expected is not None and (found := final_number(completion)) is not None:
        is_rounded = abs(found.value - expected.value) < abs(expected.value) / 1000
        if found.equals(expected) or not is_rounded:
            return float(found.equals(expected))
    return _math_process.score(without_reasoning(completion), without_reasoning(answer))


def _search(pattern: re.Pattern[str], /, completions: Sequence[str], **_: Any) -> list[float | None]:
    return [float(pattern.search(text) is not None) for text in _texts(completions)]


def _texts(completions: Sequence[str]) -> Sequence[str]:
    if isinstance(completions, str) or not all(isinstance(text, str) for text in completions):
        raise ConfigError("completions must be a list of texts. Of a message, give its content.")
    return completions


def _pairs(completions: Sequence[str], answers: Sequence[Any]) -> Iterator[tuple[str, str | None]]:
    """A column of answers may hold numbers, and NaN where it has none."""
    texts = _texts(completions)
    if isinstance(answers, str) or not hasattr(answers, "__len__") or len(answers) != len(texts):
        raise ConfigError(f"answer must be a list with an entry for each completion, {len(texts)} in all.")
    for text, answer in zip(texts, answers, strict=True):
        is_missing = answer is None or (isinstance(answer, float) and answer != answer)
        yield text, None if is_missing else str(answer).strip() or None
