import copy
import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AddedToken, AutoTokenizer, ByT5Tokenizer, GPT2Config

from shoal.errors import ConfigError, DataError
from shoal.recipes._data import DataOptions, inspect, load_tokenizer, prepare
from tests.recipes.tokenizers import (
    CHANNELS,
    FAMILIES,
    GPT2,
    SMOLLM,
    THINKING,
    family_tokenizer,
    tiny_tokenizer,
)

GSM8K = Path(__file__).parents[3] / "shared/data/gsm8k/test.jsonl"
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}


def turn(role: str, content: str, **more):
    return {"role": role, "content": content, **more}


def chat(*contents: str):
    return [turn("assistant" if index % 2 else "user", text) for index, text in enumerate(contents)]


def trained(view) -> list[str]:
    return [text for text, is_trained in view.segments if is_trained]


@pytest.fixture(scope="module")
def look(tmp_path_factory):
    path = tmp_path_factory.mktemp("targets") / "data.jsonl"

    def look(tokenizer, *rows, **options):
        lines = (json.dumps({"text" if isinstance(row, str) else "messages": row}) for row in rows)
        path.write_text("\n".join(lines))
        return inspect(path, tokenizer, DataOptions(**options), limit=10)

    return look


@pytest.fixture(scope="module")
def trained_in(look):
    def trained_in(tokenizer, messages) -> list[str]:
        _, [view] = look(tokenizer, messages)
        reference = tokenizer.apply_chat_template(messages)["input_ids"]
        assert view.input_ids == reference[: len(view.input_ids)]
        assert view.segments[-1][1]
        return trained(view)

    return trained_in


pieces = ["yes", "assistant", "7", " ", "\n", "é🙂", "<close>", "<open>assistant\n", "</s>", "[/Q]", "<bot>"]
contents = st.lists(st.sampled_from(pieces), max_size=4).map("".join)
exchanges = st.lists(st.tuples(contents, contents.filter(str.strip)), min_size=1, max_size=3)


@pytest.mark.parametrize("name", FAMILIES)
@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(exchanges, st.none() | contents, st.none() | contents)
def test_answers_are_trained_through_their_end_and_no_further(trained_in, name, pairs, system, unanswered):
    family = FAMILIES[name]
    messages = chat(*(text for pair in pairs for text in pair))
    if system is not None:
        messages.insert(0, turn("system", system))
    if unanswered is not None:
        messages.append(turn("user", unanswered))
    expected = [family.trained.format(answer.strip() if family.trims else answer) for _, answer in pairs]
    assert trained_in(family_tokenizer(name), messages) == expected


def test_a_template_that_rewrites_earlier_turns(trained_in):
    tokenizer = tiny_tokenizer(THINKING)
    thought = "<think>hmm</think>\n\n"
    assert trained_in(tokenizer, chat("a", thought + "b", "c", thought + "d")) == [
        "b<close>",
        "<think>hmm</think>d<close>",
    ]
    assert trained_in(tokenizer, chat("a", "b", "c", "d")) == ["b<close>", "<think></think>d<close>"]
    assert trained_in(tokenizer, chat("a", thought)) == ["<think>hmm</think><close>"]
    assert trained_in(tokenizer, chat("a", thought + "b", "<result>1</result>", "d")) == [
        "<think>hmm</think>b<close>",
        "<think></think>d<close>",
    ]


@pytest.mark.parametrize("result", ["2", ""])
def test_tool_calls_are_trained_and_their_results_are_not(trained_in, result):
    call = turn("assistant", "", tool_calls=[CALL], reasoning_content="hmm")
    messages = [turn("user", "a"), call, turn("tool", result), turn("assistant", "b"), *chat("c", "d")]
    assert trained_in(tiny_tokenizer(THINKING), messages) == [
        '[add{"a": 1}]<close>',
        "b<close>",
        "<think></think>d<close>",
    ]


def test_a_generation_prompt_that_opens_a_think_block(trained_in):
    tokenizer = tiny_tokenizer(THINKING.replace("assistant\n{% endif %}", "assistant\n<think>{% endif %}"))
    assert trained_in(tokenizer, chat("a", "<b>", "c", "<think>hmm</think>d")) == [
        "<b><close>",
        "hmm</think>d<close>",
    ]


def test_turns_that_end_with_different_tokens(trained_in, look):
    tokenizer = tiny_tokenizer(CHANNELS, "<final>")
    call = turn("assistant", "wait", tool_calls=[CALL])
    messages = [*chat("a", "b", "c"), call, turn("tool", "2"), turn("assistant", "d")]
    assert trained_in(tokenizer, messages) == [
        "b<close>",
        'wait<close><open>assistant<body>[add{"a": 1}]<call>',
        "d<final>",
    ]
    stop_ids = look(tokenizer, messages)[0].stop_ids
    assert tokenizer.convert_ids_to_tokens(stop_ids) == ["<close>", "<call>", "<final>"]


def test_tool_calls_that_the_template_drops_are_an_error(look):
    with pytest.raises(DataError, match=r"line 1: .* leaves out the tool calls of message 2"):
        look(family_tokenizer("headers"), [turn("user", "a"), turn("assistant", "", tool_calls=[CALL])])


def test_a_refusal_by_the_template_names_the_line(look):
    guard = "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}"
    with pytest.raises(DataError, match=r"line 2: .*No system role"):
        look(tiny_tokenizer(guard + THINKING), chat("a", "b"), [turn("system", "s"), *chat("a", "b")])


def test_a_template_with_no_end_of_turn_is_reported(look):
    template = "{% for m in messages %}{{ m.role }}={{ m.content }};{% endfor %}"
    tokenizer = tiny_tokenizer(template + "{% if add_generation_prompt %}assistant={% endif %}")
    summary, [view] = look(tokenizer, chat("a", "b", "c", "d"))
    assert trained(view) == ["b", "d"]
    assert "does not learn to stop" in summary.warnings()[0]


def test_turns_that_are_only_context(trained_in):
    greeting, rejected = turn("assistant", "hello"), turn("assistant", "no", weight=0)
    messages = [greeting, turn("user", "a"), rejected, *chat("b", "", "c", "yes")]
    assert trained_in(family_tokenizer("chatml"), messages) == ["yes<close>"]


def test_a_tokenizer_with_no_offsets(trained_in):
    tokenizer = ByT5Tokenizer(chat_template=FAMILIES["brackets"].template)
    answers = trained_in(tokenizer, chat("é", "b", "c", "d"))
    assert [answer.replace(" ", "") for answer in answers] == ["b</s>", "d</s>"]


def test_special_tokens_in_the_text_are_reported(look):
    summary, _ = look(family_tokenizer("chatml"), chat("a", "b"), chat("a", "b<close>"))
    assert "spells a special token of the model (line 2)" in summary.warnings()[0]


def test_empty_prompts_are_reported(look):
    summary, _ = look(family_tokenizer("chatml"), chat("a", "b"), chat(" ", "b"))
    assert "A prompt is empty in 1 row (line 2)" in summary.warnings()[0]


def test_a_role_token_that_swallows_whitespace_is_not_trained(trained_in):
    tokenizer = copy.deepcopy(family_tokenizer("document"))
    tokenizer.add_tokens(AddedToken("<bot>", rstrip=True, special=True), special_tokens=True)
    assert trained_in(tokenizer, chat("a", " b")) == ["b<close>"]


@pytest.mark.parametrize("adds_bos", [True, False])
def test_text_trains_all_but_its_first_token(look, adds_bos):
    tokenizer = tiny_tokenizer(None, "</s>", adds_bos)
    summary, [view] = look(tokenizer, "the answer is yes", " \n")
    assert view.input_ids == [*tokenizer.encode("the answer is yes"), tokenizer.eos_token_id]
    assert (summary.target_tokens, summary.dropped_lines) == (len(view.input_ids) - 1, (2,))
    assert not summary.fallback_template


def test_text_gets_no_second_bos_or_eos(look):
    _, [view] = look(tiny_tokenizer(None, "</s>"), "<s>yes</s>")
    assert view.segments == [("<s>", False), ("yes</s>", True)]


def test_truncation_keeps_a_prefix_that_ends_on_a_target(tmp_path):
    tokenizer, path = family_tokenizer("chatml"), tmp_path / "data"
    path.write_text(json.dumps({"messages": chat("a", "bcd", "e", "fgh", "i", "j")}))
    [whole] = prepare(path, tokenizer, DataOptions(), tmp_path / "cache")
    for limit in range(whole.targets.argmax() + 1, len(whole.targets) + 2):
        rows = prepare(path, tokenizer, DataOptions(max_length=limit), tmp_path / "cache")
        length = whole.targets[:limit].nonzero()[0][-1] + 1
        assert rows[0].input_ids.tolist() == whole.input_ids[:length].tolist()
        assert rows[0].targets.tolist() == whole.targets[:length].tolist()
        assert rows.summary.truncated == (limit < len(whole.targets))


def test_rows_with_nothing_to_train_are_counted(look):
    rows = chat("a", "b"), chat("a" * 50, "b"), chat("a"), chat("a", " "), [], chat("a", "b" * 50)
    summary, views = look(family_tokenizer("chatml"), *rows, max_length=20)
    assert [view.line for view in views] == [1, 6]
    assert (summary.rows, summary.dropped, summary.truncated) == (2, 4, 1)
    dropped, truncated = summary.warnings()
    assert "(lines 2, 3, 4, 5): 3 with no assistant answer and 1 whose prompt fills --max-length" in dropped
    assert "Truncated 1 row at --max-length 20" in truncated


def test_a_file_with_nothing_to_train_is_an_error(look):
    with pytest.raises(DataError, match=r"no row with anything to train.*Raise --max-length"):
        look(family_tokenizer("chatml"), chat("a", "b"), max_length=4)


@pytest.mark.skipif(not GSM8K.exists(), reason="needs GSM8K")
@pytest.mark.parametrize("model", [SMOLLM, GPT2])
def test_gsm8k_matches_the_chat_template(tmp_path, model):
    tokenizer = load_tokenizer(model)
    rows = prepare(GSM8K, tokenizer, DataOptions(), tmp_path)
    assert rows.summary.stop_ids == (tokenizer.eos_token_id,)
    for line, (input_ids, targets) in zip(GSM8K.read_bytes().splitlines(), rows, strict=True):
        messages = chat(*json.loads(line).values())
        prompt = tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True)["input_ids"]
        whole = tokenizer.apply_chat_template(messages)["input_ids"]
        end = whole.index(tokenizer.eos_token_id, len(prompt)) + 1
        assert input_ids.tolist() == whole[:end]
        assert targets.tolist() == [False] * len(prompt) + [True] * (end - len(prompt))


def test_the_fallback_template_is_stated_and_exported(tmp_path, look):
    load_tokenizer(GPT2).save_pretrained(tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    summary, [view] = look(tokenizer, chat("Hi", "Yes"))
    assert view.segments == [("User: Hi\n\nAssistant:", False), (" Yes<|endoftext|>", True)]
    assert "no chat template" in summary.warnings()[0]


def test_the_fallback_template_keeps_a_models_bos(look):
    _, [view] = look(tiny_tokenizer(None, "</s>"), chat("Hi", "Yes"))
    assert view.segments == [("<s>User: Hi\n\nAssistant:", False), (" Yes</s>", True)]


def test_models_with_no_tokenizer(tmp_path):
    GPT2Config().save_pretrained(tmp_path / "config-only")
    (tmp_path / "empty").mkdir()
    for name in ("missing", "empty", "config-only", "config-only/config.json"):
        with pytest.raises(ConfigError, match=f"--model .*{name}"):
            load_tokenizer(str(tmp_path / name))


def test_a_models_own_code_is_never_run(tmp_path):
    config = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(ConfigError, match="never runs"):
        load_tokenizer(str(tmp_path))
    assert not (tmp_path / "ran").exists()
