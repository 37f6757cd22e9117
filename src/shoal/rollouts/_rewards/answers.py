"""Checks that the built-in rewards can use a file's answers, before anything is sampled."""

import logging
import reprlib
from collections.abc import Sequence
from pathlib import Path

from shoal import rewards
from shoal._data import ANSWER_COLUMNS, PromptRow, Prompts, count_rows
from shoal.errors import DataError
from shoal.rollouts._rewards.specs import RewardSpec

_log = logging.getLogger("shoal")


def check_answers(specs: Sequence[RewardSpec], prompts: Prompts, path: Path, *, resuming: bool) -> None:
    names, unanswered = [spec.function for spec in specs if spec.needs_answer], prompts.summary.unanswered
    if names and unanswered == len(prompts):
        raise DataError(
            f"--reward {names[0]} needs answers, and {path} has none. Name their column with "
            f"--completion-column, or call it one of: {', '.join(ANSWER_COLUMNS)}."
        )
    if "number" in names:
        _check_numbers(prompts, path, resuming)
    if names and unanswered:
        _log.warning(
            "%s: --reward %s does not apply to %s with no answer.", path.name, names[0], count_rows(unanswered)
        )


def _check_numbers(prompts: Prompts, path: Path, resuming: bool) -> None:
    def answer(index: int) -> str | None:
        return PromptRow.decode(prompts.row(index)).answer

    unread = [n for n in range(len(prompts)) if (text := answer(n)) and rewards.number([""], [text]) == [None]]
    if not unread:
        return
    problem = (
        f"--reward number cannot read the answer {reprlib.repr(answer(unread[0]))} as one number. It would leave "
        f"{len(unread):,} of {count_rows(len(prompts))} unscored."
    )
    if resuming:  # A resumed run may change neither its rewards nor its data, so the user could not fix it.
        _log.warning("%s: %s", path.name, problem)
        return
    problem += (
        " Use --reward math for algebra, or --reward exact for words. Or end a worked solution with #### and its "
        "number, or leave the answer empty in rows that are for another reward."
    )
    place = prompts.place(unread[0], path)
    raise DataError(f"{path}: {problem}") if place is None else place.error(problem)
