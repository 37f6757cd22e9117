import json

import pyarrow
import pyarrow.parquet
import pytest

from shoal._data.options import DataOptions
from shoal._data.training_rows import inspect
from shoal.errors import ConfigError, DataError
from tests.data.tokenizers import family_tokenizer

USER, ANSWER = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}
PAIR = "<open>user\nHi<close>\n<open>assistant\nYes<close>"


@pytest.fixture
def seen(tmp_path):
    def seen(*rows, **options):
        path = tmp_path / "data"
        path.write_text("\n".join(row if isinstance(row, str) else json.dumps(row) for row in rows))
        summary, views = inspect(path, family_tokenizer("chatml"), DataOptions(**options), limit=10)
        return summary, ["".join(text for text, _ in view.segments) for view in views]

    return seen


@pytest.mark.parametrize(
    ("row", "options", "row_format"),
    [
        ({"messages": [USER, ANSWER], "text": "other", "prompt": "other"}, {}, "messages"),
        ({"messages": json.dumps([USER, ANSWER])}, {}, "messages"),
        ({"messages": repr([USER, ANSWER])}, {}, "messages"),
        (
            {"messages": [{"Role": "User", "Content": [{"type": "text", "text": "Hi"}]}, ANSWER]},
            {},
            "messages",
        ),
        ({"messages": [USER, {**ANSWER, "tool_calls": None}], "tools": None}, {}, "messages"),
        (
            {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yes"}]},
            {},
            "sharegpt",
        ),
        ({"prompt": "Hi", "completion": "Yes", "tools": "hammer"}, {}, "prompt-completion"),
        ({"prompt": [USER], "completion": [ANSWER]}, {}, "prompt-completion"),
        ({"prompt": [USER], "completion": "Yes"}, {}, "prompt-completion"),
        ({"prompt": json.dumps([USER]), "completion": json.dumps([ANSWER])}, {}, "prompt-completion"),
        ({"Question": "Hi", " ANSWER ": "Yes"}, {}, "question-answer"),
        ({"instruction": "Hi", "input": "", "output": "Yes", "text": "other"}, {}, "alpaca"),
        ({"instruction": "Hi", "input": float("nan"), "output": "Yes"}, {}, "alpaca"),
        ({"q": "Hi", "a": "Yes"}, {"prompt_column": "Q", "completion_column": "a"}, "prompt-completion"),
        ({"question": "Hi", "answer": "no", "a": "Yes"}, {"completion_column": "a"}, "question-answer"),
        ({"chat": [USER, ANSWER]}, {"messages_column": "chat"}, "messages"),
        (
            {"messages": [], "question": "Hi", "answer": "Yes"},
            {"format": "question-answer"},
            "question-answer",
        ),
    ],
)
def test_every_shape_gives_the_same_conversation(seen, row, options, row_format):
    summary, texts = seen(row, **options)
    assert (summary.format, texts) == (row_format, [PAIR])


def test_an_instruction_takes_its_input_and_a_system_column(seen):
    _, [text] = seen({"system": "Be brief", "instruction": "Add", "input": "1 2", "output": "3"})
    assert text == "<open>system\nBe brief<close>\n<open>user\nAdd\n\n1 2<close>\n<open>assistant\n3<close>"


def test_text_is_named_by_a_flag(seen):
    assert seen({"question": "Hi", "answer": "Yes"}, text_column="answer")[1] == ["<s>Yes<close>"]


@pytest.mark.parametrize("literal", ["0", "72", "1.50", "1e3", "false"])
def test_numbers_are_trained_as_they_are_written(seen, literal):
    assert seen(f'{{"question": "Hi", "answer": {literal}}}')[1] == [PAIR.replace("Yes", literal)]


def test_an_answer_in_json_stays_literal(seen):
    answer = json.dumps([ANSWER])
    assert seen({"prompt": "Hi", "completion": answer})[1] == [PAIR.replace("Yes", answer)]


def test_a_sharegpt_function_call_becomes_a_tool_call(seen):
    call = {"from": "function_call", "value": '{"name": "add", "arguments": {"a": 1}}'}
    _, [text] = seen({"conversations": [USER, call], "tools": '[{"name": "add"}]'})
    assert text == '<open>tools\n[{"type": "function", "function": {"name": "add"}}]<close>\n' + PAIR.replace(
        "Yes", '[add{"a": 1}]'
    )


def test_parquet_gives_the_tokens_of_json(tmp_path):
    calls = [{"function": {"name": "f", "arguments": arguments}} for arguments in ({"a": 1}, {"b": 0.5})]
    rows = [{"messages": [USER, {"role": "assistant", "tool_calls": [call]}, ANSWER]} for call in calls]
    (tmp_path / "json").write_text(json.dumps(rows))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "parquet")
    from_json, from_parquet = (
        [view.input_ids for view in inspect(tmp_path / name, family_tokenizer("chatml"), DataOptions(), 2)[1]]
        for name in ("json", "parquet")
    )
    assert from_json == from_parquet


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "Hi", "text": "Yes"}, "the row has no 'answer'"),
        ({"question": "Hi", "answer": None}, "'answer' has no value"),
        ({"question": "Hi", "answer": float("nan")}, "'answer' has no value"),
        ({"question": "Hi", "answer": {"text": ["a"]}}, "'answer' must be text"),
        ({"question": "Hi", "answer": "\ud83d"}, "half of a Unicode character"),
        ({"question": [USER, "Yes"], "answer": "a"}, "message 2 of 'question' must have a role"),
        ({"question": [{"role": "usr", "content": "Hi"}], "answer": "a"}, "has the role 'usr'"),
        ({"question": [{"role": "user"}], "answer": "a"}, "content of message 1 .* has no value"),
        ({"question": [{"role": "user", "content": [{"type": "image"}]}], "answer": "a"}, "not text"),
    ],
)
def test_a_broken_row_is_named_by_its_line(seen, row, message):
    with pytest.raises(DataError, match=f"data, line 3: .*{message}"):
        seen({"question": "Hi", "answer": "Yes"}, "", row)


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ({"q": "Hi", "a": "Yes"}, {}, "has 'q', 'a', but needs .*--prompt-column"),
        ({"question": "Hi", "anwser": "Yes"}, {}, "Is 'anwser' meant for 'answer'"),
        ({"chat": [USER, ANSWER]}, {}, "give --messages-column chat"),
        ({"text": "Hi"}, {"text_column": "body"}, "has 'text', but needs 'body'"),
        ({"id": 1, "answer": "Yes"}, {}, r"but needs 'question' and 'answer'\."),
        ("", {}, "has no rows"),
        ("question,answer", {}, "has no rows"),
    ],
)
def test_unknown_columns_get_advice(seen, row, options, message):
    with pytest.raises(DataError, match=message):
        seen(row, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "csv"}, "--format is 'csv'. Use one of: auto, messages"),
        ({"text_column": "a", "prompt_column": "b"}, "--prompt-column and --text-column"),
        ({"format": "text", "messages_column": "a"}, "--messages-column and --format text"),
        ({"prompt_column": "a", "completion_column": "A"}, "both"),
        ({"text_column": " "}, "--text-column is empty"),
    ],
)
def test_options_that_cannot_work(options, message):
    with pytest.raises(ConfigError, match=message):
        DataOptions(**options)
