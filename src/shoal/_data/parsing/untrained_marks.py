"""The ways in which data marks a turn, a part of a turn or a row as not to be trained."""

import re
import reprlib
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from shoal._data.cell_values import RowError, as_dicts, as_number, is_blank
from shoal._data.parsing.text_markers import MASK_END, MASK_START, masked

# The value of each key that means "train this".
TRAINED_WHEN = {
    "weight": 1,  # OpenAI, and Axolotl's ShareGPT
    "train": 1,  # Axolotl
    "training": 1,
    "loss_weight": 1,  # LLaMA-Factory
    "masked": 0,  # torchtune
    "mask": 0,
    "loss": 1,
    "loss_scale": 1,
    "loss_mask": 1,
    "step_loss_mask": 1,
}
Part = tuple[str, bool | None]
"""A text, and whether it is marked as trained. None means that it has no mark."""


def read_marks(fields: Mapping[str, Any], what: str, drop_weights: bool) -> bool | None:
    """Returns whether these fields mark their turn or row as trained, or None if unmarked. Any "no" wins."""
    marks = []
    for key in TRAINED_WHEN.keys() & fields.keys():
        if is_blank(value := fields[key]):
            continue
        if (number := as_number(value)) is None:
            raise RowError(f"{key!r} of {what} is {reprlib.repr(value)}. Write true or false, or 1 or 0.")
        if number not in (0, 1) and not (drop_weights and number > 0):
            raise RowError(
                f"{key!r} of {what} is {value}, and Shoal trains a token either fully or not at all. "
                "Write 1 or 0, or give --drop weights to treat every weight above 0 as 1."
            )
        marks.append(bool(number) == TRAINED_WHEN[key])
    return all(marks) if marks else None


def parts_by_offsets(text: str, details: Any, what: str) -> list[Part]:
    """Splits a text by Axolotl's inclusive ranges of characters. Text outside every range is not trained."""
    trained = [False] * len(text)
    for detail in as_dicts(details, f"the training details of {what}"):
        begin, end, train = detail.get("begin_offset"), detail.get("end_offset"), as_number(detail.get("train"))
        if type(begin) is not int or type(end) is not int or not 0 <= begin <= end or train is None:
            raise RowError(
                f"{what} has the training detail {reprlib.repr(detail)}. Give it a begin_offset, an end_offset "
                "that is not before it, and train."
            )
        trained[begin : end + 1] = [bool(train)] * len(trained[begin : end + 1])
    runs = groupby(zip(text, trained, strict=True), key=lambda pair: pair[1])
    return [("".join(character for character, _ in run), is_trained) for is_trained, run in runs]


def join_parts(parts: Sequence[Part]) -> str:
    """One text, with markers around the parts that are not trained."""
    text = "".join(masked(text) if trained is False else text for text, trained in parts)
    if MASK_START not in text:
        return text
    # Templates trim a message, and can do so only if its outer whitespace is outside the markers.
    text = re.sub(rf"\A(\s*){MASK_START}(\s*)", rf"\1\g<2>{MASK_START}", text)
    body, _, after = text.rpartition(MASK_END)
    return text if after.strip() else body.rstrip() + MASK_END + body[len(body.rstrip()) :] + after
