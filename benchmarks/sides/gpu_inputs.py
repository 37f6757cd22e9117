"""Writes a random model, its tokenizer and equally long rows: `gpu_inputs FOLDER SHAPE ROWS PROMPT ANSWER`.

The last two are numbers of words, and each word is one token.
"""

import itertools
import json
import random
import string
import sys
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen3Config

_NAMES = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim"
SHAPES = {"0.6B": (151936, 1024, 3072, 28, 16, 8, 128), "tiny": (1024, 32, 64, 2, 4, 2, 16)}
_SPECIAL = ["<|pad|>", "<|im_start|>", "<|im_end|>"]
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_SPACE = "Ġ"  # as a byte-level tokenizer writes it


def make_tokenizer(size: int) -> tuple[PreTrainedTokenizerFast, list[str]]:
    """Its tokens are the bytes, and then the shortest words of small letters, each after a space. Returns those too."""
    tokens = [*_SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    spelt = (letters for n in itertools.count(1) for letters in itertools.product(string.ascii_lowercase, repeat=n))
    words = ["".join(letters) for letters in itertools.islice(spelt, size - len(tokens))]
    vocabulary = {token: index for index, token in enumerate([*tokens, *(_SPACE + word for word in words)])}
    core = Tokenizer(models.BPE(vocabulary, [(_SPACE + word[:-1], word[-1]) for word in words]))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(_SPECIAL)
    special = {"pad_token": _SPECIAL[0], "eos_token": _SPECIAL[2]}
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=_TEMPLATE, **special), words


def main(folder: Path, shape: str, count: int, prompt_words: int, answer_words: int) -> None:
    sizes = dict(zip(_NAMES.split(), SHAPES[shape], strict=True))
    config = Qwen3Config(**sizes, tie_word_embeddings=True, pad_token_id=0, bos_token_id=None, eos_token_id=2)
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder / "model")
    tokenizer, words = make_tokenizer(config.vocab_size)
    tokenizer.save_pretrained(folder / "model")

    chance = random.Random(0)

    def text(length: int) -> str:
        return "A " + " ".join(chance.choices(words, k=length - 1))

    rows = [{"question": text(prompt_words), "answer": text(answer_words)} for _ in range(count)]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    chats = [[{"role": "user", "content": r["question"]}, {"role": "assistant", "content": r["answer"]}] for r in rows]
    (length,) = set(map(len, tokenizer.apply_chat_template(chats, return_dict=False)))
    Path("figures.json").write_text(json.dumps({"tokens_in_row": length}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], *map(int, sys.argv[3:]))
