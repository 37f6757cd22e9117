"""What the tests of dialogues share: tools, rows, and replies as a model would sample them."""

import json
import re
from functools import cache

from shoal._base import encode_value
from shoal._data import ChatFormat, DataOptions, PromptRow
from shoal._data.parsing import Conversation, Turn, unmarked
from tests.data.tokenizers import REAL_TEMPLATES, real_tokenizer

ROOM = 100_000
# These write no tool call that Shoal gives them, and show no format for one.
WITHOUT_TOOLS = """
    cohere cohere2 deepseek_r1_distill deepseek_r1_distill_v2 deepseekv3_v3 gemma gemma3 idefics2 idefics3 lfm2 lfm2_v3
    llama3 llama3_1_v2 llava_next mistral mistral_v2 mistral_v3 olmo3_think olmo3_think_v2 olmo3_think_v3 phi3 phi3_5
    phi4 phi4_mini phi4_mini_reasoning qwen2 qwen2_5_vl qwen2_base smollm2 smolvlm smolvlm_v2 tinyllama
""".split()  # noqa: SIM905
WITH_TOOLS = [name for name in REAL_TEMPLATES if name not in WITHOUT_TOOLS]
ONE_CALL_A_TURN = ("gptoss", "llama3_1", "llama3_2")


def tool(name, **types):
    properties = {key: {"type": kind, "description": "An argument."} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": parameters}}


TOOLS = [
    tool("look_up", text="string", count="integer", share="number", flag="boolean", rows="array", table="object"),
    tool("wait"),
]


@cache
def chat_format(name, tools=True):
    return ChatFormat(real_tokenizer(name), DataOptions(), TOOLS if tools else [])


def stored_row(*turns):
    """A row as `prepare_prompts` stores it, which spares each test a file."""
    fields = json.loads(json.dumps(Conversation(turns), default=vars))
    return PromptRow("", None, {}, encode_value([fields, None]))


def begin(name, tools=True):
    return chat_format(name, tools).begin(stored_row(Turn("user", "Question")), "")


def reply_text(name, turn):
    """What a model writes for this turn, through its stop token. It is what supervised training would teach it."""
    if turn.calls and name.startswith("smollm3"):
        objects = (json.dumps({"name": call.name, "arguments": call.arguments}) for call in turn.calls)
        turn = turn.replace(
            calls=(), content=turn.content + "\n".join(f"<tool_call>\n{one}\n</tool_call>" for one in objects)
        )
    renderer = chat_format(name, tools=False).renderer
    [[_, reply]], _ = renderer.render(Conversation((Turn("user", "Question"), turn)))
    return unmarked(reply.text)


@cache
def _pieces(tokenizer):
    added = sorted(tokenizer.get_added_vocab(), key=len, reverse=True)
    return re.compile("|".join([*map(re.escape, added), "(?s:.)"])), cache(
        lambda piece: tokenizer.encode(piece, add_special_tokens=False)
    )


def sampled(tokenizer, text):
    """Tokens that the tokenizer would not choose: each character alone, and each control token as itself."""
    pattern, encode = _pieces(tokenizer)
    return [id_ for piece in pattern.findall(text) for id_ in encode(piece)]


def say(dialogue, tokenizer, text):
    tokens = sampled(tokenizer, text)
    return dialogue.add_reply(tokens, tokenizer.decode(tokens, skip_special_tokens=True))
