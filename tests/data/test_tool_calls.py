"""The calls that a chat template writes are read back as they were, and a broken one is an error for the model."""

import copy
import random
import time

import msgspec
import pytest

from shoal._data import ChatFormat, DataOptions, ToolCall
from shoal._data.dialogues.call_values import typed
from shoal._data.parsing import Turn, call_id
from shoal.errors import ConfigError
from tests.data.episodes import (
    ONE_CALL_A_TURN,
    ROOM,
    TOOLS,
    WITH_TOOLS,
    WITHOUT_TOOLS,
    begin,
    reply_text,
    sampled,
    say,
    stored_row,
)
from tests.data.tokenizers import FAMILIES, family_tokenizer, real_tokenizer, tiny_tokenizer

STRINGS = [
    *("", "12", "true", "None", "[1]", " padded ", "two\nlines\n", "é 日本 🙂", "back\\slash \\n", "a < b && c > d"),
    *('say "hi"', "it's", '{"a": 1}', "f(x), g(y)]", "</parameter> and </arg_value> and </param>.", "</tool_call> x"),
]
VALUES = {
    "count": [0, -7, 10**15],
    "share": [0.5, -1e-07, 3],
    "flag": [True, False],
    "rows": [[], [1, "it's", None, [True, 'a "b"\n']]],
    "table": [{}, {"key": {"inner": [1.5, "x, y: z}"]}, "on": False}],
}
SHAPES = [
    "qwen2_5",
    "llama3_1",
    "mistral_nemo",
    "gptoss",
    "qwen3_coder",
    "glm4moe",
    "lfm2_2_5",
    "olmo3_instruct",
    "gemma4",
]


def calling(*calls, **parts):
    numbered = (ToolCall(name, arguments, call_id(index)) for index, (name, arguments) in enumerate(calls))
    return Turn("assistant", calls=tuple(numbered), **parts)


def read(name, text):
    return say(begin(name), real_tokenizer(name), text)


def calls_of(reply):
    return reply.malformed or [(call.name, call.arguments) for call in reply.calls]


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_calls_are_read_back_as_they_were_written(name):
    chance = random.Random(name)
    calls = [("wait", {})]
    for text in STRINGS:
        keys = chance.sample(sorted(VALUES), chance.randint(0, 2))
        pairs = [("text", text), *((key, chance.choice(VALUES[key])) for key in keys)]
        calls.append(("look_up", dict(chance.sample(pairs, len(pairs)))))
    chance.shuffle(calls)
    size = 1 if name in ONE_CALL_A_TURN else 6
    for start in range(0, len(calls), size):
        some = calls[start : start + size]
        got = calls_of(read(name, reply_text(name, calling(*some))))
        assert msgspec.json.encode(got, order="sorted") == msgspec.json.encode(some, order="sorted")


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_a_call_that_is_cut_short_goes_back_to_the_model_as_an_error(name):
    tokenizer, dialogue = real_tokenizer(name), begin(name)
    reply = say(dialogue, tokenizer, reply_text(name, calling(("look_up", {"text": "abcXYZ"}))).partition("XYZ")[0])
    assert not reply.calls and reply.malformed.startswith("The tool call cannot be parsed: ")
    assert "The error" in tokenizer.decode(dialogue.add_results(["The error"], ROOM))


@pytest.mark.parametrize("name", SHAPES)
def test_no_damage_to_a_call_raises(name):
    tokenizer, chance = real_tokenizer(name), random.Random(name)
    tokens = sampled(tokenizer, reply_text(name, calling(("look_up", {"text": "a", "table": VALUES["table"][1]}))))
    for _ in range(100):
        damaged, at = list(tokens), chance.randrange(len(tokens))
        damaged[at : at + chance.randint(0, 3)] = chance.choices(tokens, k=chance.randint(0, 3))
        dialogue = begin(name)
        reply = dialogue.add_reply(damaged, "text")
        assert not (reply.calls and reply.malformed) and msgspec.msgpack.encode(dialogue.messages)


@pytest.mark.parametrize("name", WITHOUT_TOOLS)
def test_a_template_without_tools_is_refused(name):
    with pytest.raises(ConfigError, match=r"has no place for tool calls.*an --env with a `step` method"):
        ChatFormat(real_tokenizer(name), DataOptions(), TOOLS)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("{{ c.function.arguments | tojson }}", " {{ c.function.arguments.values() | join(' ') }}", "cannot parse"),
        ("| tojson }}]", "| tojson | replace('<', '&lt;') }}]", "cannot parse"),
        ("{{ m.content }}", "{{ m.content if m.role != 'tool' }}", "leaves out the result"),
    ],
)
def test_a_template_whose_calls_would_be_misread_is_refused(old, new, cause):
    with pytest.raises(ConfigError, match=cause):
        ChatFormat(tiny_tokenizer(FAMILIES["chatml"].template.replace(old, new)), DataOptions(), TOOLS)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen2_5", '<tool_call>{"arguments":{"count":1},\n"name":"look_up"}</tool_call>'),
        ("qwen2_5", '<tool_call> {"name": "look_up", "arguments": "{\\"count\\": 1}"} </tool_call> Done.'),
        ("llama3_1", '<|python_tag|>{"type": "function", "name": "look_up", "parameters": {"count": 1}}<|eom_id|>'),
        ("gptoss", '<|channel|>commentary to=functions.look_up <|constrain|>json<|message|>{"count":1}<|call|>'),
        ("mistral_nemo", '[TOOL_CALLS] [ {"name": "look_up", "arguments": {"count": 1}} ]</s>'),
        ("qwen3_coder", "<tool_call><function=look_up><parameter=count> 1 </parameter></function></tool_call>"),
        ("glm4moe", "<tool_call>look_up<arg_key>count</arg_key> <arg_value>1</arg_value></tool_call>"),
        ("lfm2_2_5", "<|tool_call_start|>[ look_up( count = 1, ) ]<|tool_call_end|>"),
        ("gemma4", '<|tool_call>call:look_up{ "count": 1 }<tool_call|>'),
    ],
)
def test_the_spellings_that_models_vary_are_read(name, text):
    assert calls_of(read(name, text)) == [("look_up", {"count": 1})]


def test_a_bracket_in_prose_is_no_call_where_calls_are_only_in_brackets():
    chat = ChatFormat(tokenizer := family_tokenizer("chatml"), DataOptions(), TOOLS)
    texts = ("[wait{}]<close>", "[1, 2] is [f(x) for x in y]<close>")
    replies = [say(chat.begin(stored_row(Turn("user", "Q")), ""), tokenizer, text) for text in texts]
    assert [*map(calls_of, replies)] == [[("wait", {})], []]


def test_several_calls_are_answered_though_the_template_allows_a_turn_only_one():
    dialogue, tokenizer, call = begin("llama3_1"), real_tokenizer("llama3_1"), '{"name": "wait", "parameters": {}}'
    assert len(say(dialogue, tokenizer, f"{call}; {call}<|eot_id|>").calls) == 2
    assert tokenizer.decode(dialogue.add_results(["A", "B"], ROOM)).count("ipython") == 2


@pytest.mark.parametrize(
    ("name", "text", "problem"),
    [
        ("qwen2_5", "<tool_call>{'name': 'wait'}</tool_call>", "not valid JSON"),
        ("qwen2_5", '<tool_call>{"arguments": {}}</tool_call>', 'with "name" and "arguments"'),
        ("qwen2_5", '<tool_call>{"name": 3}</tool_call>', "a tool's name"),
        ("qwen2_5", '<tool_call>{"name": "wait", "arguments": [1]}</tool_call>', "not an object"),
        ("qwen2_5", '<tool_call>{"name": "wait"}}</tool_call>', "followed by </tool_call>"),
        ("qwen2_5", '<tool_call>{"name": "wait"}</tool_call><tool_call>', "not valid JSON"),
        ("qwen2_5", '<tool_call>{"name": "wait"}</tool_call>' * 129, "at most 128"),
        ("qwen3_coder", "<tool_call>wait</tool_call>", "must begin with <tool_call> <function="),
        ("lfm2_2_5", "<|tool_call_start|>[look_up(1)]<|tool_call_end|>", "needs a name"),
        ("olmo3_instruct", "<function_calls>look_up(count=1 + 1)</function_calls>", "not followed by ','"),
    ],
    ids=lambda value: value[:40],
)
def test_a_malformed_call_is_explained(name, text, problem):
    reply = read(name, text)
    assert not reply.calls and problem in reply.malformed


@pytest.mark.parametrize("name", ["qwen3", "qwen3_6", "glm5", "gptoss", "muse_spark", "inkling", "gemma4", "smollm3"])
def test_reasoning_is_kept_apart_and_a_call_in_it_is_no_call(name):
    mention = reply_text(name, calling(("wait", {}))).rpartition("</think>")[2].strip()
    mention = mention[: mention.rindex("<")].rpartition("<|message_model|>")[2].removesuffix("<|end_message|>")
    text = reply_text(name, Turn("assistant", "Answer", "THOUGHT"))
    reply = read(name, text.replace("THOUGHT", f"Perhaps {mention} or not"))
    assert (reply.content, calls_of(reply)) == ("Answer", [])
    assert reply.reasoning.startswith("Perhaps") and reply.reasoning.endswith("or not")
    reply = read(name, text.partition("THOUGHT")[0] + f"Perhaps {mention}")
    assert (reply.content, calls_of(reply)) == ("", [])
    reply = read(name, reply_text(name, calling(("look_up", {"text": "a"}), reasoning="Thought")))
    assert (reply.content, reply.reasoning, calls_of(reply)) == ("", "Thought", [("look_up", {"text": "a"})])


def test_text_beside_a_call_is_content_and_json_alone_is_no_call():
    reply = read("qwen3", 'Wait.\n<tool_call>{"name": "f", "arguments": {"text": "<think>a</think>"}}</tool_call>')
    assert (reply.content, calls_of(reply)) == ("Wait.", [("f", {"text": "<think>a</think>"})])
    assert calls_of(read("llama3_1", '{"name": "Ada", "born": 1815}<|eot_id|>')) == []
    assert calls_of(say(begin("qwen2_5", tools=False), real_tokenizer("qwen2_5"), "<tool_call>{")) == []


@pytest.mark.parametrize(
    ("text", "schema", "value"),
    [
        ("1", {"type": "string"}, "1"),
        ("1", {"type": ["integer", "string"]}, 1),
        ("true", {"anyOf": [{"type": "integer"}, {"type": "string"}]}, "true"),
        ("None", {"type": "string", "nullable": True}, None),
        ("1", {"type": "string", "nullable": True}, "1"),
        ("1 or 2", {"type": "integer"}, "1 or 2"),
        ("[1, 'a']", None, [1, "a"]),
    ],
)
def test_a_value_without_quotes_is_typed_by_its_schema(text, schema, value):
    assert repr(typed(text, schema)) == repr(value)


def test_a_tool_gets_a_huge_integer_and_the_messages_fit_in_msgpack():
    dialogue = begin("qwen2_5")
    text = f'<tool_call>{{"name": "f", "arguments": {{"n": {10**30}, "\\ud800": "\\udc00"}}}}</tool_call>'
    [call] = say(dialogue, real_tokenizer("qwen2_5"), text).calls
    assert call.arguments == {"n": 10**30, "\ufffd": "\ufffd"} and dialogue.add_results(["\ud800"], 0) is None
    [message, _] = msgspec.msgpack.decode(msgspec.msgpack.encode(dialogue.messages))
    assert message["tool_calls"][0]["function"]["arguments"]["n"] == str(10**30)


@pytest.mark.parametrize("name", SHAPES)
def test_adversarial_text_is_read_quickly(name):
    tokenizer, whole = real_tokenizer(name), reply_text(name, calling(("look_up", {"rows": 777})))
    start, _, end = whole.partition("777")
    for piece in ("[", '{"a":', " ", "9", "'", '"\\', "<think>", "</parameter> ", start, whole):
        tokens = (
            sampled(tokenizer, start) + sampled(tokenizer, piece) * (30_000 // len(piece)) + sampled(tokenizer, end)
        )
        dialogue, began = begin(name), time.process_time()
        dialogue.add_reply(tokens, "text")
        assert time.process_time() - began < 1, piece
        msgspec.msgpack.encode(dialogue.messages)


def test_a_response_template_reads_the_calls_if_the_tokenizer_has_one():
    tokenizer = copy.deepcopy(real_tokenizer("qwen2_5"))
    call = {"open_pattern": "<tool_call>|CALL", "close": "</tool_call>", "repeats": True, "content": "json"}
    tokenizer.response_template = {
        "start_anchor": "<|im_start|>assistant\n",
        "fields": {
            "tool_calls": {**call, "transform": {"type": "function", "function": "{content}"}},
            "content": {"close": "<|im_end|>", "content": "text"},
        },
    }
    chat = ChatFormat(tokenizer, DataOptions(), TOOLS)

    def read(text):
        return say(chat.begin(stored_row(Turn("user", "Q")), ""), tokenizer, text + "<|im_end|>")

    reply = read('Now CALL{"name": "wait", "arguments": {}}</tool_call>')
    assert (reply.content, calls_of(reply)) == ("Now", [("wait", {})])
    assert "not valid JSON" in read("<tool_call>{</tool_call>").malformed
    assert "followed by </tool_call>" in read('<tool_call>{"name": "wait", "arguments": {}}').malformed
    assert (read("Hello").content, calls_of(read("Hello"))) == ("Hello", [])
