"""The layouts of preference rows, and which tokens of a pair are compared."""

import pytest

from shoal._data import DataOptions, inspect
from shoal._data.parsing.pairs import _plain_pair
from shoal.errors import DataError
from tests.cli.conftest import write_rows
from tests.data.tokenizers import family_tokenizer

Q, GOOD, BAD = (
    {"role": "user", "content": "Q"},
    {"role": "assistant", "content": "yes"},
    {"role": "assistant", "content": "no"},
)
LAYOUTS = {
    "trl": {"prompt": "Q", "chosen": "yes", "rejected": "no"},
    "trl's messages": {"prompt": [Q], "chosen": [GOOD], "rejected": [BAD]},
    "implicit": {"chosen": [Q, GOOD], "rejected": [Q, BAD]},
    "ultrafeedback": {
        "prompt": "Q",
        "chosen": [Q, GOOD],
        "rejected": [Q, BAD],
        "messages": [Q, GOOD],
        "score_chosen": 8,
    },
    "orca": {"system": "", "question": "Q", "chosen": "yes", "rejected": "no"},
    "alpaca": {"instruction": "Q", "input": "", "chosen": "yes", "rejected": "no"},
    "argilla": {"instruction": "Q", "chosen_response": "yes", "rejected_response": "no"},
    "sharegpt": {
        "conversations": [{"from": "human", "value": "Q"}],
        "chosen": {"from": "gpt", "value": "yes"},
        "rejected": {"from": "gpt", "value": "no"},
    },
    "openai": {"input": {"messages": [Q]}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
    "swift": {"messages": [Q, GOOD], "rejected_response": "no"},
    "swift's messages": {"messages": [Q, GOOD], "rejected_messages": [Q, BAD]},
}


@pytest.fixture
def pairs(tmp_path):
    def read(*rows, **options):
        path = write_rows(tmp_path / "rows.jsonl", rows)
        summary, views = inspect(path, family_tokenizer("chatml"), DataOptions(**options), 10, pairs=True)
        shown = ["".join(f"[{text}]" if trained else text for text, trained in view.segments) for view in views]
        return shown, summary.warnings()

    return read


def answered(text):
    return f"<open>user\nQ<close>\n<open>assistant\n[{text}<close>]"


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_gives_the_same_pair(pairs, name):
    assert pairs(LAYOUTS[name]) == ([answered("yes"), answered("no")], [])


def test_columns_may_be_named(pairs):
    options = {"prompt_column": "Ask", "chosen_column": "a.text", "rejected_column": "B"}
    assert pairs({"ask": "Q", "a": {"text": "yes"}, "b": "no"}, **options)[0] == [answered("yes"), answered("no")]
    swapped = {"chosen_column": "rejected", "rejected_column": "chosen"}
    assert pairs(LAYOUTS["trl"], **swapped)[0] == [answered("no"), answered("yes")]


def test_only_what_follows_the_shared_turns_is_compared(pairs):
    (chosen, rejected), _ = pairs({"chosen": [Q, BAD, Q, GOOD, Q, GOOD], "rejected": [Q, BAD, Q, BAD]})
    assert (chosen.count("[yes"), chosen.count("[no"), rejected.count("[no")) == (2, 0, 1)


def test_plain_texts_that_hold_their_prompt(pairs):
    start = "Human: Q\n\nAssistant:"
    (chosen, rejected), _ = pairs({"chosen": f"{start} yes", "rejected": f"{start} yet no"})
    assert chosen.startswith(f"<s>{start}[ yes") and rejected.startswith(f"<s>{start}[ yet no")


def test_answers_that_begin_alike_do_not_make_another_prompt():
    def prompt(question, opening):
        sides = (f"Human: {question}\n\nAssistant: {opening}{word}" for word in ("yes", "no"))
        return _plain_pair(*sides, DataOptions()).prompt

    assert prompt("Q", "I think ") == prompt("Q", "") != prompt("R", "")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "Q", "chosen": "yes", "rejected": "yes "}, "line 1: the chosen and the rejected .* --drop ties"),
        ({"chosen": [Q, GOOD], "rejected": [Q | {"content": "R"}, BAD]}, "follow different prompts"),
        ({"prompt": "Q", "completion": "yes"}, "a pair needs 'chosen' and 'rejected'. Name other columns"),
        ({"prompt": "Q", "chosen": "yes", "rejected": None}, "'rejected' has no value"),
        ({"ask": "Q", "chosen": "yes", "rejected": "no"}, "no prompt. Name its column with --prompt-column"),
        ({"ask": "Q", "chosen": "It is 4", "rejected": "It is 5"}, "no prompt. Name its column with --prompt-column"),
        ({"chosen": [GOOD], "rejected": [BAD]}, "no prompt. Name its column with --prompt-column"),
    ],
)
def test_a_bad_pair_is_refused(pairs, row, message):
    with pytest.raises(DataError, match=message):
        pairs(row)


def test_what_is_left_out_is_counted(pairs):
    def row(chosen, rejected):
        return {"prompt": "Q", "chosen": chosen, "rejected": rejected}

    long = "word " * 100
    rows = row("yes", "no"), row("a", "a"), row(long + "a", long + "b"), row("", "no"), row(long, "no")
    shown, warnings = pairs(*rows, drop=("ties",), max_length=40)
    assert len(shown) == 4
    for expected in (
        "2) whose two answers are equal",
        "3) whose two answers differ only",
        "4) with nothing",
        "5) at --max",
    ):
        assert sum(f"1 row (line {expected}" in warning for warning in warnings) == 1
