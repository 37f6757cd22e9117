import json

import pytest

from shoal._base import encode_value
from shoal._data import DialogueKind
from shoal._data.options import DataOptions
from shoal._data.prompt_rows import PromptRow, inspect_prompts, prepare_prompts
from shoal.errors import ConfigError, DataError
from tests.data.tokenizers import family_tokenizer, real_tokenizer

USER, ANSWER = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "4"}

ONE_TURN, WITH_ENVIRONMENT = DialogueKind(), DialogueKind(environment=True)


@pytest.fixture
def read(tmp_path):
    def read(*rows, family="chatml", dialogue=ONE_TURN, **options):
        (path := tmp_path / "data").write_text(
            "\n".join(row if isinstance(row, str) else json.dumps(row) for row in rows)
        )
        return prepare_prompts(
            path,
            family_tokenizer(family),
            DataOptions(**options),
            tmp_path / "cache",
            lambda _: None,
            dialogue=dialogue,
        )

    return read


@pytest.mark.parametrize(
    ("rows", "options", "prompt", "answer"),
    [
        ([{"prompt": "Hi"}], {}, "Hi", None),
        ([{"question": "Hi", "answer": 4}], {}, "Hi", "4"),
        ([{"problem": "Hi", "solution": " 4\n"}], {}, "Hi", "4"),
        ([{"text": "Hi", "label": "4"}], {}, "Hi", "4"),
        ([{"prompt": [USER], "ground_truth": "4"}], {}, [USER], "4"),
        ([{"messages": [USER, ANSWER]}], {}, [USER], "4"),
        ([{"conversations": [{"from": "human", "value": "Hi"}]}], {}, [USER], None),
        ([{"prompt": "Hi", "answer": ["a", "b"]}], {}, "Hi", None),
        ([{"ask": "Hi", "gold": "4"}], {"prompt_column": "ask", "completion_column": "gold"}, "Hi", "4"),
        ([{"ask": "Hi"}], {"prompt_column": "ask"}, "Hi", None),
        ([{"messages": [USER], "completion": "4"}], {}, [USER], "4"),
        ([{"prompt": "Hi", "response": "5", "answer": "4"}], {}, "Hi", "4"),
        ([{"prompt": "Hi", "label": False, "weight": 0.5}], {}, "Hi", "false"),
        ([{"prompt": "?", "completion": "5", "label": False}, {"prompt": "Hi", "completion": "4"}], {}, "Hi", "4"),
        (["Prompt", "Hi"], {}, "Hi", None),
        (["Question;Answer", "Hi;4"], {}, "Hi", "4"),
    ],
)
def test_a_row_needs_only_a_prompt_which_becomes_a_user_turn(read, rows, options, prompt, answer):
    prompts = read(*rows, **options)
    row = PromptRow.decode(prompts.row(0))
    expected = family_tokenizer("chatml").apply_chat_template([USER], add_generation_prompt=True, return_dict=False)
    assert (prompts.tokens(0), row.prompt, row.answer) == (expected, prompt, answer)


def test_other_columns_reach_rewards_as_they_were_written(read):
    columns = {"prompt": "Hi", "tests": [{"in": 1, "out": 2.5}], "big": 10**30, "none": None, "flag": True}
    assert PromptRow.decode(read({"prompt": "other"}, columns).row(1)).columns == columns


def test_the_end_of_a_turn_is_a_stop_token_though_it_is_not_the_eos(read):
    assert (
        read({"prompt": "Hi"}, family="headers").summary.stop_ids == family_tokenizer("headers").encode("<close>")[1:]
    )


def test_long_and_empty_prompts_are_dropped_and_reported(read):
    prompts = read({"prompt": "?" * 40}, {"prompt": "Hi"}, {"prompt": " "}, max_length=30)
    long, empty = prompts.summary.warnings()
    assert (
        len(prompts) == 1 and "(line 1) whose prompt is too long" in long and "(line 3) whose prompt is empty" in empty
    )


@pytest.mark.parametrize(
    ("rows", "message"),
    [([{"prompt": "?" * 40}], "no prompt to train on.*Raise --max-length"), ([{"prompt": "a"}, {"x": 1}], "line 2")],
)
def test_a_file_that_cannot_be_trained_on_is_refused(read, rows, message):
    with pytest.raises(DataError, match=message):
        read(*rows, max_length=30)


def test_a_prompt_that_the_model_has_no_room_for_is_refused_unless_a_limit_is_given(read):
    with pytest.raises(DataError, match=r"line 2: the prompt has 5\d tokens.* room for 30"):
        read({"prompt": "Hi"}, {"prompt": "?" * 45}, context=30)


def test_with_tools_sampling_also_stops_after_a_call(tmp_path):
    (path := tmp_path / "data").write_text(json.dumps({"prompt": [USER], "tools": [{"name": "f"}]}))
    summary, _ = inspect_prompts(path, tokenizer := real_tokenizer("gptoss"), DataOptions(), 0)
    assert tokenizer.convert_ids_to_tokens(summary.stop_ids) == ["<|return|>", "<|call|>"]


def test_a_dialogue_with_tools_stops_after_a_call_and_needs_a_template_that_has_them(tmp_path, read):
    (path := tmp_path / "data").write_text(json.dumps({"prompt": "Hi"}))
    summary, _ = inspect_prompts(path, tokenizer := real_tokenizer("gptoss"), DataOptions(), 0, WITH_ENVIRONMENT)
    assert tokenizer.convert_ids_to_tokens(summary.stop_ids) == ["<|return|>", "<|call|>"]
    assert len(read({"prompt": "Hi"}, family="headers", dialogue=WITH_ENVIRONMENT)) == 1
    with pytest.raises(ConfigError, match="cannot be given tools"):
        read({"prompt": "Hi"}, family="headers", dialogue=DialogueKind(tools=True))


def test_only_the_rows_of_a_dialogue_store_their_conversation(read):
    plain, kept = read({"prompt": "Hi"}), read({"prompt": "Hi"}, dialogue=WITH_ENVIRONMENT)
    assert plain.row(0) == encode_value(["Hi", None, {"prompt": "Hi"}])
    assert PromptRow.decode(kept.row(0)).dialogue and plain.tokens(0) == kept.tokens(0)


def _rendered(text):
    return family_tokenizer("chatml").apply_chat_template(
        [{"role": "user", "content": text}], add_generation_prompt=True, return_dict=False
    )


@pytest.mark.parametrize("row", [{"prompt": ""}, {"prompt": None}, {"prompt": []}, {"messages": []}])
def test_a_dialogue_keeps_a_row_whose_prompt_is_empty(read, row):
    prompts = read(row, dialogue=WITH_ENVIRONMENT)
    assert prompts.tokens(0) == _rendered("") and not prompts.summary.warnings()


@pytest.mark.parametrize(
    ("rows", "options", "answer"),
    [
        ([{}], {}, None),
        ([{"promt": "Hi", "answer": 4}], {}, "4"),
        (["seed,target", "1,4"], {}, "4"),
        (["seed", "1"], {}, None),
        ([{"segments": 3, "chosen": "a", "context": "secret", "weight": 0, "history": [["a", "b"]]}], {}, None),
        ([{"input": "secret", "gold": 4}], {"ignore_column": ("input",), "completion_column": "gold"}, "4"),
    ],
)
def test_a_dialogue_needs_no_prompt_column_and_warns_that_there_is_none(read, rows, options, answer):
    prompts = read(*rows, dialogue=WITH_ENVIRONMENT, **options)
    [warning], row = prompts.summary.warnings(), PromptRow.decode(prompts.row(0))
    assert (prompts.tokens(0), row.prompt, row.answer) == (_rendered(""), "", answer)
    assert "Found no prompt in 1 row" in warning and "--prompt-column" in warning and "prompt" not in row.columns


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([{"seed": 1}], {"prompt_column": "ask"}, "needs 'ask'"),
        ([{"seed": 1}, {"prompt": "Hi"}], {}, "line 2: the row has a prompt"),
        ([{"data": [{"prompt": "Hi"}]}], {}, "save that array alone"),
    ],
)
def test_a_file_that_has_prompts_is_not_taken_for_one_without(read, rows, options, message):
    with pytest.raises(DataError, match=message):
        read(*rows, dialogue=WITH_ENVIRONMENT, **options)


def test_a_dialogue_leaves_the_environments_columns_alone(read):
    row = {"prompt": "Hi", "image": "python:3", "options": ["x"], "history": [[0, 1]], "system": {"a": 1}, "tools": "{"}
    prompts = read(row, dialogue=WITH_ENVIRONMENT)
    assert prompts.tokens(0) == _rendered("Hi") and not prompts.summary.warnings()
    assert PromptRow.decode(prompts.row(0)).columns == row
