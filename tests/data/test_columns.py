"""Columns beside the main ones reach the tokens, and marks keep text from being trained."""

import json

import pytest

from shoal.errors import DataError
from tests.data.conftest import chat, trained, turn, whole
from tests.data.tokenizers import THINKING, family_tokenizer, tiny_tokenizer

PAIR = {"question": "Q", "answer": "A"}
PROSE = "The ferry to the island leaves at nine on every weekday."


@pytest.fixture
def seen(look):
    """The turns of a row's last sequence, with what is trained in brackets."""

    def seen(row, **options):
        segments = look(family_tokenizer("chatml"), row, **options)[1][-1].segments
        text = "".join(f"[{text}]" if is_trained else text for text, is_trained in segments)
        return text.replace("<close>", "").replace("\n<open>", " ").replace("<open>", "").replace("\n", ":")

    return seen


@pytest.mark.parametrize(
    ("row", "options", "expected"),
    [
        (PAIR | {"passage": "P", "contexts": ["C", "D"]}, {}, "user:C::D::P::Q assistant:[A]"),
        (PAIR | {"context": {"title": "T"}}, {}, 'user:{"title": "T"}::Q assistant:[A]'),
        (PAIR | {"context": "C"}, {"ignore_column": ("Context",)}, "user:Q assistant:[A]"),
        (PAIR | {"more": {"notes": "N"}}, {"context_column": ("more.notes",)}, "user:N::Q assistant:[A]"),
        ({"instruction": "I", "input": "X", "context": "C", "output": "A"}, {}, "user:I::X::C assistant:[A]"),
        ({"messages": chat("C Q", "A"), "context": "C"}, {}, "user:C Q assistant:[A]"),
        (PAIR | {"history": [["q", "a"]], "system": "S"}, {}, "system:S user:q assistant:[a] user:Q assistant:[A]"),
        (PAIR | {"history": json.dumps(chat("q", "a"))}, {}, "user:q assistant:[a] user:Q assistant:[A]"),
        (PAIR | {"history": "[]", "context": ""}, {}, "user:Q assistant:[A]"),
        ({"messages": [turn("system", "T"), *chat("Q", "A")], "system": "S"}, {}, "system:S::T user:Q assistant:[A]"),
        (PAIR | {"reasoning": "R"}, {}, "user:Q assistant:[<think>:R:</think>::A]"),
        (PAIR | {"reasoning": "off"}, {}, "user:Q assistant:[A]"),
        ({"messages": chat("Q"), "response": "A"}, {}, "user:Q assistant:[A]"),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, {}, "user:Q assistant:[A]"),
        ({"prompt": "Q", "chosen": chat("Q", "A"), "rejected": chat("Q", "B")}, {}, "user:Q assistant:[A]"),
        ({"chosen": chat("q", "a", "Q", "A"), "rejected": []}, {}, "user:q assistant:a user:Q assistant:[A]"),
        ({"input": {"messages": chat("Q")}, "preferred_output": [turn("assistant", "A")]}, {}, "user:Q assistant:[A]"),
        (
            {"question": "Q", "answers": {"text": ["A"]}},
            {"completion_column": "answers.text.0"},
            "user:Q assistant:[A]",
        ),
        ({"question": "Q x y", "choices": ["x", "y"], "answer": "x"}, {}, "user:Q x y assistant:[x]"),
        ({"prompt": "Q", "completion": "A<close>\n"}, {}, "user:Q assistant:[A]"),
        ({"prompt": "Translate", "input": "a", "completion": "un"}, {}, "user:a::Translate assistant:[un]"),
        ({"instruction": "Sort", "input": "[]", "output": "A"}, {}, "user:Sort::[] assistant:[A]"),
        ({"instruction": "I", "prompt": "P", "response": "A"}, {}, "user:I::P assistant:[A]"),
        (PAIR | {"context": '{"from": "Al"}'}, {}, 'user:{"from": "Al"}::Q assistant:[A]'),
        (PAIR | {"context": chat("q", "a")}, {}, "user:q assistant:a user:Q assistant:[A]"),
        (PAIR | {"contexts": '["C", "D"]'}, {}, "user:C::D::Q assistant:[A]"),
        ({"prompt": '{"from": "Oban"}', "completion": "A"}, {}, 'user:{"from": "Oban"} assistant:[A]'),
        ({"messages": chat("Q", "B"), "chosen": chat("Q", "A")}, {}, "user:Q assistant:[A]"),
        ({"prompt": chat("q"), "chosen": chat("", "a", "Q", "A")[1:]}, {}, "user:q assistant:[a] user:Q assistant:[A]"),
        ({"prompt": chat("Q", "The sky"), "completion": " is blue"}, {}, "user:Q assistant:The sky[ is blue]"),
        ({"segments": [{"label": True, "text": "A"}, {"label": False, "text": "\n"}]}, {}, "<s>[A]"),
        ({"text": "yes", "label": False}, {}, "<s>[yes]"),
        ({"segments": [{"label": False, "text": "Q "}, {"label": True, "text": "A"}]}, {}, "<s>Q[ A]"),
    ],
)
def test_columns_reach_the_tokens(seen, row, options, expected):
    assert seen(row, **options) == expected


@pytest.mark.parametrize(
    "mark",
    [
        *(
            {key: off}
            for key in ("weight", "loss_weight", "loss_mask", "step_loss_mask", "loss_scale")
            for off in (0, 0.0, "0")
        ),
        *({key: off} for key in ("train", "training", "loss") for off in (False, "False")),
        {"masked": True},
        {"weight": 1, "train": False},
        {"content": [{"type": "text", "text": "a", "train": False}]},
        {"train_detail": [{"begin_offset": 0, "end_offset": 0, "train": False}]},
    ],
    ids=str,
)
def test_a_turn_that_is_marked_as_untrained(seen, mark):
    messages = [turn("user", "q"), turn("assistant", "a") | mark, turn("user", "Q", masked=False, weight=1)]
    assert seen([*messages, turn("assistant", "A", weight=1)]) == "user:q assistant:a user:Q assistant:[A]"


def test_parts_of_a_turn_that_are_marked_as_untrained(seen, look):
    parts = [{"text": "no, ", "weight": 0}, {"text": "yes"}, {"text": " no", "train": False}]
    assert seen(chat("Q", parts)) == "user:Q assistant:no,[ yes] no[]"
    details = [{"begin_offset": 4, "end_offset": 6, "train": True}]
    assert seen([turn("user", "Q"), turn("assistant", "no, yes", train_detail=details)]) == "user:Q assistant:no,[ yes]"
    parts = [{"text": "\n<think>hmm</think>", "train": False}, {"text": "\n\nyes"}]
    _, [view] = look(tiny_tokenizer(THINKING), chat("Q", parts))
    assert whole(view).endswith("<think>hmm</think>yes<close>") and "hmm" not in "".join(trained(view))


@pytest.mark.parametrize(
    "mark", [{"label": False}, {"label": "FALSE"}, {"kto_tag": 0}, {"weight": 0}, {"train": False}, {"loss": False}]
)
def test_a_row_that_is_labelled_as_bad_is_left_out_and_counted(look, mark):
    summary, views = look(family_tokenizer("chatml"), PAIR | mark, PAIR | dict.fromkeys(mark, True))
    assert [view.line for view in views] == [2] and summary.findings == {"labelled_bad": (1, [1])}


@pytest.mark.parametrize(
    ("row", "message", "options"),
    [
        (PAIR | {"label": 0}, "may mark a bad answer", {"ignore_column": ("label",)}),
        (PAIR | {"images": ["a.png"]}, "text alone", {"ignore_column": ("images",)}),
        (PAIR | {"choices": ["x", "y"]}, "does not list", {"context_column": ("choices",)}),
        (PAIR | {"history": "We spoke."}, "list of messages", {"context_column": ("history",)}),
        ({"text": "yes", "labels": [-100, 4]}, "masks tokens", {"ignore_column": ("labels",)}),
        ([turn("user", "Q"), turn("assistant", "A", weight=0.5)], "fully or not at all", {"drop": ("weights",)}),
        ([turn("user", "Q", train=True), turn("assistant", "A")], "only the assistant's", {"drop": ("weights",)}),
    ],
)
def test_a_row_that_cannot_be_trained_as_meant_names_a_flag_that_works(seen, row, message, options):
    [(name, [value])] = options.items()
    with pytest.raises(DataError, match=f"line 1: .*{message}.*--{name.replace('_', '-')} {value}"):
        seen(row)
    assert "[" in seen(row, **options)


def test_a_column_of_prose_that_is_not_read_is_reported(look):
    rows = PAIR | {"id": "a-1", "copy": f"Q {PROSE} A"}, PAIR | {"timetable": PROSE}
    [warning] = look(family_tokenizer("chatml"), *rows)[0].warnings()
    assert "'timetable' holds text that is not used" in warning and "--context-column timetable" in warning
    assert not look(family_tokenizer("chatml"), *rows, ignore_column=("timetable",))[0].warnings()


def test_results_are_put_in_the_order_of_their_calls(seen):
    calls = [{"id": name, "function": {"name": name, "arguments": ""}} for name in "fg"]
    results = [turn("tool", name.upper(), tool_call_id=name) for name in "gf"]
    row = [turn("user", "Q"), turn("assistant", None, tool_calls=calls), *results, turn("assistant", "A")]
    assert seen(row) == "user:Q assistant:[[f{}][g{}]] tool:F tool:G assistant:[A]"


def test_marks_on_reasoning_and_on_a_call(seen, look):
    details = [{"begin_offset": 0, "end_offset": 2, "train": False}]
    row = [turn("user", "Q"), turn("assistant", "A", reasoning_content="hmm", reasoning_training_detail=details)]
    assert trained(*look(tiny_tokenizer(THINKING), row)[1]) == ["<think>", "</think>A<close>"]
    call = {"type": "tool_use", "name": "f", "input": {}, "weight": 0}
    assert seen([*chat("Q", [call]), turn("tool", "R"), turn("assistant", "A")]).endswith(":[f{}] tool:R assistant:[A]")
    with pytest.raises(DataError, match="marks a tool call as untrained"):
        seen(chat("Q", [{"text": "Wait."}, call]))


def test_reasoning_and_tools_in_less_usual_places(seen):
    call = {"from": "function_call", "value": '<think>\nR\n</think>\n\n{"name": "f", "arguments": {}}'}
    assert seen([turn("user", "Q"), call]) == "user:Q assistant:[<think>:R:</think>::[f{}]]"
    answer = turn("assistant", "A", reasoning_details=[{"type": "reasoning.text", "text": "R"}])
    text = seen([turn("system", "S", tools=[{"type": "code_interpreter"}]), turn("user", "Q"), answer])
    assert '"name": "code_interpreter"' in text and text.endswith("[<think>:R:</think>::A]")


@pytest.mark.parametrize("answer", ["Close it with </think> please", "Use <think> and </think> tags."])
def test_an_answer_that_speaks_of_the_reasoning_tags_stays_an_answer(look, answer):
    assert trained(*look(tiny_tokenizer(THINKING), chat("Q", answer))[1]) == [f"<think></think>{answer}<close>"]
