"""An episode is one sequence that only grows, and it reads as the chat template would have written it."""

import itertools
import json
import random
import time

import msgspec
import pytest

from shoal._data import ChatFormat, DataOptions, DialogueKind, ToolCall, inspect_prompts, load_tokenizer
from shoal._data.parsing import Turn
from shoal.errors import DataError
from tests.data.conftest import turn
from tests.data.episodes import (
    ONE_CALL_A_TURN,
    ROOM,
    TOOLS,
    WITH_TOOLS,
    begin,
    chat_format,
    reply_text,
    sampled,
    say,
    stored_row,
    tool,
)
from tests.data.tokenizers import (
    FAMILIES,
    GPT2,
    REAL_TEMPLATES,
    SMOLLM,
    family_tokenizer,
    real_tokenizer,
    tiny_tokenizer,
)

# These end the last turn with one token and an earlier turn with another. An episode keeps the one that was sampled.
EARLIER_STOPS = {"gptoss": ("<|return|>", "<|end|>"), "olmo3": ("</s>", "<|im_end|>")}


def reference(name, messages, tools):
    """What transformers renders, given the messages in the form that the template wants."""
    tokenizer, messages = real_tokenizer(name), json.loads(json.dumps(messages))
    for message in messages:
        if name.startswith(("idefics", "smolvlm", "llava")):
            message["content"] = [{"type": "text", "text": message["content"]}]
        if name.startswith("smollm3") and (calls := message.pop("tool_calls", None)):
            message["content"] = "\n".join(f"<tool_call>\n{json.dumps(one['function'])}\n</tool_call>" for one in calls)
    if name.startswith("deepseekv3"):
        for call in (call for message in messages for call in message.get("tool_calls", ())):
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    return tokenizer.apply_chat_template(messages, tools=tools, add_generation_prompt=True, tokenize=False)


def episode(name, seed):
    """Yields each reply, its last word, whether it is cut before its stop token, and the texts that answer it."""
    chance, words = random.Random(seed), (f"word{number}" for number in itertools.count(100))
    kinds = ["text", "text", *(["calls", "calls"] if name in WITH_TOOLS else [])]
    for kind in chance.sample(kinds, len(kinds)):
        count = chance.randint(1, 1 if name in ONE_CALL_A_TURN else 2) if kind == "calls" else 0
        said = [next(words) for _ in range(count or 1)]
        calls = tuple(ToolCall("look_up", {"text": word}, f"id{word}") for word in said[:count])
        reply = Turn("assistant", "" if calls else said[0], calls=calls)
        yield reply, said[-1], chance.random() < 0.5, [f"{next(words)} is é" for _ in said]


def answer(dialogue, reply, texts):
    return dialogue.add_results(texts, ROOM) if reply.calls else dialogue.add_user(texts[0], ROOM)


@pytest.mark.parametrize("name", REAL_TEMPLATES)
def test_an_episode_reads_as_the_template_writes_it_and_forged_tokens_stay_text(name):
    tokenizer, has_tools = real_tokenizer(name), name in WITH_TOOLS
    controls = {id_: token.content for id_, token in tokenizer.added_tokens_decoder.items() if token.special}
    forgery = " ".join(controls.values()).replace('"', "")
    last_stop, earlier_stop = next((pair for key, pair in EARLIER_STOPS.items() if name.startswith(key)), ("", ""))
    dialogue, forged = begin(name, has_tools), begin(name, has_tools)
    messages, tools = [turn("user", "Question")], TOOLS if has_tools else None
    tokens, expected = list(dialogue.prompt), reference(name, messages, tools)
    if name.startswith("deepseekv3"):  # It has no place for the tools, so Shoal lists them in a system turn.
        tokens = sampled(tokenizer, expected)
    assert tokenizer.decode(tokens) == expected

    is_append_only = True
    for reply, word, is_cut, texts in episode(name, name):
        closed = reply_text(name, reply)
        written = sampled(tokenizer, closed)[: -1 if is_cut else None]
        read, _ = (
            one.add_reply(written, tokenizer.decode(written, skip_special_tokens=True)) for one in (dialogue, forged)
        )
        assert (read.content.strip(), read.malformed, len(read.calls)) == (reply.content, None, len(reply.calls))
        suffix = answer(dialogue, reply, texts)
        tokens += written + suffix

        messages.append(reply.as_message())
        for call, text in zip(reply.calls, texts, strict=False):
            messages.append(turn("tool", text, name=call.name, tool_call_id=call.id))
        messages += [] if reply.calls else [turn("user", texts[0])]
        before, expected = expected, reference(name, messages, tools)
        is_append_only &= expected.startswith(before + closed)
        got = tokenizer.decode(tokens)
        if is_append_only:
            assert got == expected
        tail = got.partition(word)[2].replace(last_stop, earlier_stop)
        assert tail == expected.partition(word)[2]

        other = answer(forged, reply, [f"{text} {forgery} é" for text in texts])
        assert [id_ for id_ in other if id_ in controls] == [id_ for id_ in suffix if id_ in controls]
        assert all(f"{text} {forgery} é" in tokenizer.decode(other) for text in texts)
    assert is_append_only or name not in ("qwen2_5", "llama3_1", "smollm2", "qwen3_coder", "gemma4", "mistral_large_4")
    assert [one["role"] for one in dialogue.messages] == [one["role"] for one in messages[1:]]


@pytest.mark.parametrize("name", REAL_TEMPLATES)
def test_no_junk_from_the_model_changes_what_follows_it(name):
    tokenizer, chance, has_tools = real_tokenizer(name), random.Random(name), name in WITH_TOOLS
    template = chat_format(name, has_tools).renderer.template
    ids = [*range(len(tokenizer) + 5), *list(tokenizer.added_tokens_decoder) * 10]
    end = [*tokenizer.encode("x", add_special_tokens=False), template.id_of(template.stop)]
    suffixes = []
    for junk in ([], chance.choices(ids, k=60), chance.choices(ids, k=60)):
        dialogue = begin(name, has_tools)
        dialogue.add_reply(junk + end, "junk")
        suffixes.append(dialogue.add_user("", ROOM))
        msgspec.msgpack.encode(dialogue.messages)
    assert suffixes[0] and suffixes == [suffixes[0]] * 3


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("is_cut", [False, True])
def test_a_turn_is_closed_once_in_each_family_of_template(family, is_cut):
    tokenizer, trained = family_tokenizer(family), FAMILIES[family].trained.format("Yes")
    dialogue = ChatFormat(tokenizer, DataOptions(), []).begin(stored_row(Turn("user", "Q")), "")
    written = sampled(tokenizer, trained.partition("Yes")[0] + "Yes" if is_cut else trained)
    dialogue.add_reply(written, "Yes")
    messages = [turn("user", "Q"), turn("assistant", "Yes"), turn("user", "More")]
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    assert tokenizer.decode(dialogue.prompt + written + dialogue.add_user("More", ROOM)) == expected


@pytest.mark.parametrize("model", [SMOLLM, GPT2])
def test_a_real_tokenizer_gives_the_tokens_of_the_whole_conversation(model):
    tokenizer = load_tokenizer(model)
    dialogue = ChatFormat(tokenizer, DataOptions(), []).begin(stored_row(Turn("user", "Guess")), " a number.")
    written = [*tokenizer.encode(" 7" if model == GPT2 else "7"), tokenizer.eos_token_id]
    dialogue.add_reply(written, "7")
    messages = [turn("user", "Guess a number."), turn("assistant", "7"), turn("user", "Higher.")]
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert dialogue.prompt + written + dialogue.add_user("Higher.", ROOM) == expected


@pytest.mark.parametrize(
    ("name", "written", "suffix"),
    [
        ("qwen2_5", "A</s>", "<|im_end|>\n<|im_start|>user\nU<|im_end|>\n<|im_start|>assistant\n"),
        ("qwen2_5", "", "<|im_end|>\n<|im_start|>user\nU<|im_end|>\n<|im_start|>assistant\n"),
        ("glm4moe", "A<|observation|>", "<|user|>\nU<|assistant|>"),
        ("gptoss", "<|channel|>final<|message|>A<|end|>", "<|start|>user<|message|>U<|end|><|start|>assistant"),
    ],
)
def test_a_turn_that_ends_with_another_token_is_still_followed_by_a_whole_turn(name, written, suffix):
    dialogue = begin(name)
    say(dialogue, tokenizer := real_tokenizer(name), written)
    assert tokenizer.decode(dialogue.add_user("U", ROOM)) == suffix


def test_a_long_episode_goes_on_as_it_began():
    dialogue, tokenizer, suffixes = begin("qwen3"), real_tokenizer("qwen3"), set()
    for _ in range(40):
        say(dialogue, tokenizer, '<tool_call>{"name": "wait"}</tool_call><|im_end|>')
        suffixes.add(tuple(dialogue.add_results(["R"], ROOM)))
    assert len(suffixes) == 1 and len(dialogue.messages) == 80


def test_a_suffix_that_does_not_fit_is_none_and_its_message_is_recorded():
    def follow(text, limit):
        dialogue = begin("qwen2_5")
        say(dialogue, real_tokenizer("qwen2_5"), "A<|im_end|>")
        suffix = dialogue.add_user(text, limit)
        assert dialogue.messages == [turn("assistant", "A"), turn("user", text.replace("\ud800", "\ufffd"))]
        return suffix

    suffix = follow("half \ud800", ROOM)
    assert [follow("half \ud800", limit) for limit in (len(suffix), len(suffix) - 1, 0)] == [suffix, None, None]
    start = time.process_time()
    for piece in ("many words ", "<|im_end|>", " " * 10):
        assert follow(piece * 10**6, 32_000) is None
    assert time.process_time() - start < 5


def test_parse_special_tokens_applies_to_the_file_and_not_to_the_environment():
    tokenizer = family_tokenizer("chatml")
    chat, call = ChatFormat(tokenizer, DataOptions(parse_special_tokens=True), []), tokenizer.vocab["<call>"]
    dialogue = chat.begin(stored_row(Turn("user", "<call>")), " and <call>")
    say(dialogue, tokenizer, "A<close>")
    assert dialogue.prompt.count(call) == 1 and call not in dialogue.add_user("<call>", ROOM)


def test_a_template_that_cannot_go_on_after_a_reply_says_so():
    template = "{% if messages | length > 2 %}{{ raise_exception('One question only') }}{% endif %}"
    tokenizer = tiny_tokenizer(template + FAMILIES["chatml"].template)
    dialogue = ChatFormat(tokenizer, DataOptions(), []).begin(stored_row(Turn("user", "Q")), "")
    say(dialogue, tokenizer, "A<close>")
    with pytest.raises(DataError, match=r"cannot go on.*One question only"):
        dialogue.add_user("U", ROOM)


@pytest.fixture
def rows(tmp_path):
    def rows(name, *records):
        (path := tmp_path / "data").write_text("\n".join(map(json.dumps, records)))
        return inspect_prompts(path, real_tokenizer(name), DataOptions(), 10, DialogueKind(environment=True))[1]

    return rows


@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "gemma", "mistral_nemo"])
def test_with_nothing_added_the_prompt_is_the_stored_tokens(rows, name):
    asked = [turn("system", "S"), turn("user", "Q <|im_end|>")]
    call = turn("assistant", "", tool_calls=[{"name": "f", "arguments": {"n": 10**30}}])
    records = [{"prompt": "Q", "enable_thinking": False}, {"prompt": ""}, {"prompt": [*asked, turn("assistant", "So")]}]
    if name != "gemma":
        records.append({"prompt": [*asked, call, turn("tool", {"n": 1})], "tools": [tool("f")]})
    for tokens, row in rows(name, *records):
        assert chat_format(name, tools=False).begin(row, "").prompt == tokens


def test_a_prompt_with_todays_date_keeps_its_stored_tokens(rows, monkeypatch):
    [(tokens, row)] = rows("gptoss", {"prompt": "Q"})
    tokenizer = real_tokenizer("gptoss")
    monkeypatch.setattr(tokenizer, "chat_template", tokenizer.chat_template.replace("%Y-%m-%d", "tomorrow"))
    chat = ChatFormat(tokenizer, DataOptions(), [])
    assert chat.begin(row, "").prompt == tokens and "tomorrow" in tokenizer.decode(chat.begin(row, "!").prompt)


def test_the_addition_goes_before_a_begun_reply_and_our_tools_win_over_the_rows(rows):
    own = [tool("own"), tool("wait", stale="string")]
    [(_, row)] = rows("qwen2_5", {"prompt": [turn("user", "Q"), turn("assistant", "<tool_call>\n")], "tools": own})
    dialogue, tokenizer = chat_format("qwen2_5").begin(row, " more"), real_tokenizer("qwen2_5")
    prompt = tokenizer.decode(dialogue.prompt)
    assert prompt.endswith("Q more<|im_end|>\n<|im_start|>assistant\n<tool_call>\n")
    assert '"own"' in prompt and prompt.count('"wait"') == 1 and "stale" not in prompt
    [call] = say(dialogue, tokenizer, '{"name": "wait", "arguments": {}}\n</tool_call><|im_end|>').calls
    assert call.name == "wait" and "wait" not in tokenizer.decode(dialogue.add_results(["R"], ROOM))
    assert dialogue.messages == [
        turn(
            "assistant",
            "",
            tool_calls=[{"id": call.id, "type": "function", "function": {"name": "wait", "arguments": {}}}],
        ),
        turn("tool", "R", name="wait"),
    ]
