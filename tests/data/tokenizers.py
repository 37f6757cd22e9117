"""Small tokenizers, with chat templates that have the structure of the common model families."""

import copy
import importlib.util
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "distilbert/distilgpt2"

_SPECIAL = ["<s>", "</s>", "<open>", "<close>", "<user>", "<bot>", "<body>", "<call>", "<final>"]
_CALLS = "{% for c in m.tool_calls or [] %}[{{ c.function.name }}{{ c.function.arguments | tojson }}]{% endfor %}"


@dataclass(frozen=True)
class Family:
    """A template, its EOS, and what a turn that says `answer` must train: `trained.format(answer)`."""

    template: str
    eos: str
    trained: str
    trims: bool = False


FAMILIES = {
    # ChatML: a newline follows the end of the turn, and the pad token is the EOS.
    "chatml": Family(
        "{% if tools %}<open>tools\n{{ tools | tojson }}<close>\n{% endif %}"
        "{% for m in messages %}<open>{{ m.role }}\n{{ m.content }}" + _CALLS + "<close>\n{% endfor %}"
        "{% if add_generation_prompt %}<open>assistant\n{% endif %}",
        eos="<close>",
        trained="{}<close>",
    ),
    # Generation tags that take in the header and the newline.
    "tagged": Family(
        "{% for m in messages %}{% if m.role == 'assistant' %}"
        "{% generation %}<open>assistant\n{{ m.content }}<close>\n{% endgeneration %}"
        "{% else %}<open>{{ m.role }}\n{{ m.content }}<close>\n{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<open>assistant\n{% endif %}",
        eos="<close>",
        trained="{}<close>",
    ),
    # Llama 3 and Gemma: a BOS, trimmed content, and an end of turn that is not the EOS.
    "headers": Family(
        "{{ bos_token }}{% for m in messages %}<open>{{ m.role }}<body>{{ m.content | trim }}<close>"
        "{% endfor %}{% if add_generation_prompt %}<open>assistant<body>{% endif %}",
        eos="</s>",
        trained="{}<close>",
        trims=True,
    ),
    # Phi-3: an EOS after the last turn's own end.
    "document": Family(
        "{% for m in messages %}{{ '<bot>' if m.role == 'assistant' else '<user>' }}{{ m.content }}<close>\n"
        "{% endfor %}{{ '<bot>' if add_generation_prompt else eos_token }}",
        eos="</s>",
        trained="{}<close>",
    ),
    # Llama 2 and Mistral: no generation prompt, and a space on each side of the answer.
    "brackets": Family(
        "{% for m in messages %}{% if m.role == 'assistant' %} {{ m.content | trim }} {{ eos_token }}"
        "{% else %}{{ bos_token }}[Q] {{ m.content | trim }} [/Q]{% endif %}{% endfor %}",
        eos="</s>",
        trained=" {} </s>",
        trims=True,
    ),
    # Command R: two tokens end a turn.
    "nested": Family(
        "{% for m in messages %}<open>{{ m.role }}<body>{{ m.content }}<final><close>{% endfor %}"
        "{% if add_generation_prompt %}<open>assistant<body>{% endif %}",
        eos="<close>",
        trained="{}<final><close>",
    ),
    # Early Llama 3: the generation prompt is added whether or not it is asked for.
    "eager": Family(
        "{% for m in messages %}<open>{{ m.role }}<body>{{ m.content }}<close>{% endfor %}<open>assistant<body>",
        eos="</s>",
        trained="{}<close>",
    ),
}

# Qwen3: turns before the last question lose their reasoning, and the last turn always has a think block.
THINKING = (
    "{% set last = namespace(question=0) %}"
    "{% for m in messages %}{% if m.role == 'user' and not m.content.endswith('</result>') %}"
    "{% set last.question = loop.index %}{% endif %}{% endfor %}"
    "{% for m in messages %}<open>{{ m.role }}\n"
    "{% if m.role == 'assistant' %}"
    "{% set thought, _, answer = m.content.rpartition('</think>') %}"
    "{% set thought = m.reasoning_content or thought.replace('<think>', '') %}"
    "{% if loop.index > last.question and (thought or loop.last) %}"
    "<think>{{ thought | trim }}</think>{% endif %}"
    "{{ answer.lstrip() }}" + _CALLS + "{% else %}{{ m.content }}{% endif %}<close>\n{% endfor %}"
    "{% if add_generation_prompt %}<open>assistant\n{% endif %}"
)

# gpt-oss: a call, an earlier answer and the last answer each end with a token of their own.
CHANNELS = (
    "{% for m in messages %}<open>{{ m.role }}<body>"
    "{% if m.tool_calls %}{{ m.content }}<close><open>assistant<body>" + _CALLS + "<call>"
    "{% else %}{{ m.content }}{{ '<final>' if loop.last and m.role == 'assistant' else '<close>' }}"
    "{% endif %}{% endfor %}{% if add_generation_prompt %}<open>assistant<body>{% endif %}"
)


@cache
def tiny_tokenizer(template: str | None, eos: str = "<close>", adds_bos: bool = True):
    """A byte-level BPE tokenizer with few merges. Callers share it, and must not change it."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=300,
        special_tokens=_SPECIAL,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(["user assistant system the answer is yes"], trainer)
    backend.add_tokens([AddedToken("<think>", special=False), AddedToken("</think>", special=False)])
    if adds_bos:
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token=eos, pad_token=eos, chat_template=template
    )


def family_tokenizer(name: str):
    return tiny_tokenizer(FAMILIES[name].template, FAMILIES[name].eos)


# Real chat templates, which TRL's wheel carries as data. Those named `_training` are TRL's own variants.
# A GPU machine may lack it, and needs only the other tokenizers.
_TRL = Path(getattr(importlib.util.find_spec("trl"), "origin", "trl/")).with_name("chat_templates")
REAL_TEMPLATES = sorted(path.stem for path in _TRL.glob("*.jinja") if "_training" not in path.stem)

_CONTROL_TOKEN = re.compile(
    r"""<\|"\|>|<[|\uff5c][\w\u2581]+[|\uff5c]?>|<\w+\|>|\[/?[A-Z_]{4,}\]|<(?:start|end)_of_\w+>"""
    r"|</?(?:think|tool_call|tool_response|arg_key|arg_value|assistant)>"
)
_BUILT_FROM_ROLES = ["<|system|>", "<|user|>", "<|assistant|>", "<|tool|>"]
_EOS = ["<|im_end|>", "<|eot_id|>", "<\uff5cend\u2581of\u2581sentence\uff5c>", "<|return|>", "<|END_OF_TURN_TOKEN|>"]


@cache
def real_tokenizer(name: str, base: str | None = None):
    """A real template, with its control tokens added to the tiny tokenizer or to `base`."""
    template = (_TRL / f"{name}.jinja").read_text()
    eos = next((token for token in _EOS if token in template and "olmo" not in name), "</s>")
    tokenizer = AutoTokenizer.from_pretrained(base) if base else copy.deepcopy(tiny_tokenizer(None, "</s>", False))
    tokens = sorted({*_CONTROL_TOKEN.findall(template), *(_BUILT_FROM_ROLES if "'<|' +" in template else ())})
    tokenizer.add_special_tokens({"eos_token": eos, "extra_special_tokens": tokens})
    tokenizer.chat_template = template
    return tokenizer
