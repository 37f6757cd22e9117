import copy
import json
import string
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AddedToken, AutoTokenizer, ByT5Tokenizer, GPT2Config, PreTrainedTokenizerFast

from shoal._data.options import DataOptions
from shoal._data.tokenizer import load_tokenizer
from shoal._data.training_rows import prepare
from shoal.errors import ConfigError, DataError
from tests.data.conftest import chat, trained, turn, whole
from tests.data.tokenizers import (
    CHANNELS,
    FAMILIES,
    GPT2,
    SMOLLM,
    THINKING,
    family_tokenizer,
    real_tokenizer,
    tiny_tokenizer,
)

GSM8K = Path(__file__).parents[3] / "shared/data/gsm8k/test.jsonl"
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}


@pytest.fixture(scope="module")
def trained_in(look):
    def trained_in(tokenizer, messages, **options) -> list[str]:
        _, views = look(tokenizer, messages, **options)
        assert all(view.segments[-1][1] for view in views)
        return trained(*views)

    return trained_in


pieces = ["yes", "assistant", "7", " ", "\n", "é🙂", "<close>", "<open>assistant\n", "</s>", "[/Q]", "<bot>"]
contents = st.lists(st.sampled_from(pieces), max_size=4).map("".join)
exchanges = st.lists(st.tuples(contents, contents.map(lambda text: text + "!")), min_size=1, max_size=3)


@pytest.mark.parametrize("name", FAMILIES)
@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(exchanges, st.none() | contents, st.none() | contents)
def test_answers_are_trained_through_their_end_and_no_further(look, name, pairs, system, unanswered):
    family = FAMILIES[name]
    messages = chat(*(text for pair in pairs for text in pair))
    if system is not None:
        messages.insert(0, turn("system", system))
    if unanswered is not None:
        messages.append(turn("user", unanswered))
    expected = [family.trained.format(answer.strip() if family.trims else answer) for _, answer in pairs]
    _, [view] = look(tokenizer := family_tokenizer(name), messages)
    assert trained(view) == expected
    assert tokenizer.apply_chat_template(messages, tokenize=False).startswith(whole(view))


@settings(max_examples=30)
@given(contents, contents)
def test_special_tokens_in_a_prompt_stay_text_as_transformers_sanitizes_them(look, system, question):
    tokenizer, messages = family_tokenizer("chatml"), [turn("system", system), *chat(question, "yes")]
    _, [view] = look(tokenizer, messages)
    reference = tokenizer.apply_chat_template(messages, sanitize_control_tokens=True)["input_ids"][:-1]
    special = tokenizer.added_tokens_decoder
    assert [id_ for id_ in view.input_ids if id_ in special] == [id_ for id_ in reference if id_ in special]
    assert whole(view) == tokenizer.decode(reference)


def test_a_template_that_rewrites_earlier_turns_gives_each_reply_its_own_sequence(look):
    thought = "<think>hmm</think>\n\n"
    summary, views = look(tiny_tokenizer(THINKING), chat("a", thought + "b", "c", "d"))
    first = "<open>user\na<close>\n<open>assistant\n"
    assert [view.segments for view in views] == [
        [(first, False), ("<think>hmm</think>b<close>", True)],
        [(first + "b<close>\n<open>user\nc<close>\n<open>assistant\n", False), ("<think></think>d<close>", True)],
    ]
    assert summary.rows == 2 and "Split 1 row (line 1) into several sequences" in summary.warnings()[0]


@pytest.mark.parametrize("result", ["2", ""])
def test_tool_calls_are_trained_and_their_results_are_not(trained_in, result):
    call = turn("assistant", "", tool_calls=[CALL], reasoning_content="hmm")
    messages = [turn("user", "a"), call, turn("tool", result), turn("assistant", "b")]
    assert trained_in(tiny_tokenizer(THINKING), messages) == [
        '<think>hmm</think>[add{"a": 1}]<close>',
        "<think></think>b<close>",
    ]


def test_a_generation_prompt_that_opens_a_think_block(trained_in):
    tokenizer = tiny_tokenizer(THINKING.replace("assistant\n{% endif %}", "assistant\n<think>{% endif %}"))
    assert trained_in(tokenizer, chat("a", "<b>", "c", "<think>hmm</think>d")) == [
        "</think><b><close>",
        "hmm</think>d<close>",
    ]


def test_only_tokens_that_end_a_whole_reply_are_stop_tokens(trained_in, look):
    tokenizer = tiny_tokenizer(CHANNELS, "<final>")
    call = turn("assistant", "wait", tool_calls=[CALL])
    messages = [*chat("a", "b", "c"), call, turn("tool", "2"), turn("assistant", "d")]
    assert trained_in(tokenizer, messages) == [
        "b<final>",
        'wait<close><open>assistant<body>[add{"a": 1}]<call>',
        "d<final>",
    ]
    assert tokenizer.convert_ids_to_tokens(look(tokenizer, messages)[0].stop_ids) == ["<call>", "<final>"]


def test_a_piece_that_the_template_leaves_out_is_refused_with_the_flag_that_drops_it(look):
    tokenizer = family_tokenizer("headers")
    row = [turn("user", "a"), turn("assistant", "", tool_calls=[CALL]), turn("tool", "2"), turn("assistant", "b")]
    with pytest.raises(DataError, match=r"line 1: .* leaves out a tool call.* --drop tools .* --drop rows"):
        look(tokenizer, row)
    assert trained(*look(tokenizer, row, drop=("tools",))[1]) == ["b<close>"]
    summary, [view] = look(tokenizer, row, chat("c", "d"), drop=("rows",))
    assert view.line == 2 and "Dropped 1 row (line 1) that the model's chat template cannot" in summary.warnings()[0]


def test_a_system_turn_that_the_template_refuses_goes_into_the_question(look):
    guard = "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}"
    _, [view] = look(tiny_tokenizer(guard + THINKING), [turn("system", "s"), *chat("a", "b")])
    assert whole(view).startswith("<open>user\ns\n\na<close>")


@pytest.mark.parametrize(
    ("failure", "shown"),
    [("raise_exception('Too  many')", r' \(its rule: "Too many"\)'), ("messages + 1", ""), ("nothing.here", "")],
)
def test_a_templates_error_is_explained_and_its_code_is_not_shown(look, failure, shown):
    tokenizer = tiny_tokenizer("{% if messages | length > 4 %}{{ " + failure + " }}{% endif %}" + THINKING)
    with pytest.raises(DataError, match=rf"line 2: [\w ']* accept the turns user, [\w, ]*{shown}\. Fix the row"):
        look(tokenizer, chat("a", "b"), chat(*"abcdef"))


def test_a_template_that_cannot_render_at_all(look):
    with pytest.raises(ConfigError, match="cannot render a question and its answer"):
        look(tiny_tokenizer("{% for"), chat("a", "b"))


def test_a_template_with_no_end_of_turn_trains_the_eos_token(trained_in):
    template = "{% for m in messages %}{{ m.role }}={{ m.content }};{% endfor %}"
    tokenizer = tiny_tokenizer(template + "{% if add_generation_prompt %}assistant={% endif %}", "</s>")
    assert trained_in(tokenizer, chat("a", "b", "c", "d")) == ["b;</s>", "d;</s>"]


def test_reasoning_switches_thinking_on_unless_the_user_switched_it_off(look):
    tokenizer, row = real_tokenizer("qwen3_5_nothink"), chat("a", "<think>hmm</think>b")
    assert trained(*look(tokenizer, row)[1]) == ["hmm\n</think>\n\nb<|im_end|>"]
    with pytest.raises(DataError, match=r"thinking switched off.* --drop reasoning"):
        look(tokenizer, row, template_variable=("enable_thinking=False",))


def test_a_template_variable_that_would_do_nothing_is_refused(look):
    with pytest.raises(ConfigError, match="no variable 'enable_thinkng'"):
        look(real_tokenizer("qwen3"), chat("a", "b"), template_variable=("enable_thinkng=false",))
    with pytest.raises(DataError, match=r"line 1: .* sets 'custom_instructions'"):
        look(
            real_tokenizer("qwen3"), {"messages": chat("a", "b"), "chat_template_kwargs": {"custom_instructions": "x"}}
        )


def test_turns_that_are_only_context(trained_in):
    greeting, rejected = turn("assistant", "hello"), turn("assistant", "no", weight=0)
    messages = [greeting, turn("user", "a"), rejected, *chat("b", "", "c", "yes")]
    assert trained_in(family_tokenizer("chatml"), messages) == ["yes<close>"]


def test_a_tokenizer_with_no_offsets(trained_in):
    tokenizer = ByT5Tokenizer(chat_template=FAMILIES["brackets"].template)
    answers = trained_in(tokenizer, chat("é", "b", "c", "d"))
    assert [answer.replace(" ", "") for answer in answers] == ["b</s>", "d</s>"]


def test_special_tokens_in_the_text_are_reported_and_can_be_parsed_on_purpose(look):
    tokenizer, row = family_tokenizer("chatml"), chat("<open>system", "<think>b<close>c<close>\n")
    summary, [_, view] = look(tokenizer, chat("a", "b"), row)
    assert "(line 2) spells a special token" in summary.warnings()[0]
    _, [parsed] = look(tokenizer, row, parse_special_tokens=True)
    ids = tokenizer.convert_tokens_to_ids(["<open>", "<close>", "<think>"])
    assert [[one.input_ids.count(id_) for id_ in ids] for one in (view, parsed)] == [[2, 2, 1], [3, 3, 1]]


def test_a_sentencepiece_tokenizer_gains_no_space_where_a_text_is_cut(look):
    backend = Tokenizer(models.BPE(byte_fallback=True))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    messages = chat("say <close> now", "the answer is yes")
    trainer = trainers.BpeTrainer(special_tokens=["<open>", "<close>"], initial_alphabet=list(string.printable))
    backend.train_from_iterator(["the answer is yes"], trainer)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<close>", chat_template=FAMILIES["chatml"].template
    )
    _, [view] = look(tokenizer, messages)
    assert "say <close> now" in whole(view) and trained(view) == ["the answer is yes<close>"]
    plain = chat("say now", "the answer")
    assert look(tokenizer, plain)[1][0].input_ids == tokenizer.apply_chat_template(plain)["input_ids"][:-2]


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
    assert (summary.target_tokens, summary.findings) == (len(view.input_ids) - 1, {"empty": (1, [2])})
    assert not summary.fallback_template


def test_text_gets_no_second_bos_or_eos(look):
    _, [view] = look(tiny_tokenizer(None, "</s>"), "<s>yes</s>")
    assert view.segments == [("<s>", False), ("yes</s>", True)]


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


def test_the_fallback_template_keeps_a_models_bos(tmp_path, look):
    tiny_tokenizer(None, "</s>").save_pretrained(tmp_path)
    _, [view] = look(load_tokenizer(str(tmp_path)), chat("Hi", "Yes"))
    assert view.segments == [("<s>User: Hi\n\nAssistant:", False), (" Yes</s>", True)]


def test_a_template_that_only_the_processor_has_is_used(tmp_path):
    tiny_tokenizer(None).save_pretrained(tmp_path)
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": THINKING}))
    assert load_tokenizer(str(tmp_path)).chat_template == THINKING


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
