"""Load a model's tokenizer, and give it a chat template if it has none."""

import json
import re
from pathlib import Path
from typing import Any

import xxhash

from shoal._base import cached_side_files, cause_of, expand, model_folder
from shoal.errors import ConfigError

_VOCABULARY_FILES = ("tokenizer.json", "tekken.json", "vocab.*", "*.model")
_MAX_TEMPLATE_BYTES = 16 << 20  # A tokenizer_config.json may hold one, beside thousands of tokens.
_NO_FILES = "--model {} has no tokenizer files. Save the tokenizer beside the model."

# The space belongs to the answer, not to the generation prompt, since tokenizers join it to the next word.
_FALLBACK_TEMPLATE = (
    "{% for message in messages %}"
    "{{ message['role'] | capitalize }}: {{ message['content'] }}"
    "{% if message['role'] == 'assistant' %}{{ eos_token }}{% endif %}"
    "{{ '\\n\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)


def load_tokenizer(
    model: str, revision: str | None = None, ask_processor: bool = True, chat_template: str | None = None
) -> Any:
    """The tokenizer of a Hugging Face model, by name or folder. Code that ships with a model is never run.

    `chat_template` is the text of a template to use in place of its own.
    """
    from transformers import AutoTokenizer

    folder = model_folder(model)
    # A resume need not wait for the Hub. Without a tokenizer.json, transformers needs its listing to find the files.
    is_cached = folder is None and "tokenizer.json" in (cached_side_files(model, revision) or ())
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            str(folder or model), revision=revision, trust_remote_code=False, local_files_only=is_cached
        )
    except Exception as error:  # The hub client, transformers and tokenizers share no narrower base.
        raise ConfigError(_explain(model, folder, error)) from error
    # From a folder with a config and no vocabulary, transformers builds a tokenizer that knows no words.
    if not set(tokenizer.encode("a", add_special_tokens=False)) - set(tokenizer.all_special_ids):
        raise ConfigError(_NO_FILES.format(model))
    if chat_template is not None:
        tokenizer.chat_template = chat_template
        _check_given_template(tokenizer)
    if ask_processor and not tokenizer.chat_template:
        tokenizer.chat_template = _processor_template(str(folder or model), revision)
    if not tokenizer.chat_template:
        if tokenizer.eos_token is None:
            raise ConfigError(
                f"The tokenizer of {tokenizer.name_or_path} has no chat template and no end-of-sequence token, "
                "so nothing could end an answer. Give --model a causal language model."
            )
        tokenizer.chat_template = ("{{ bos_token }}" if adds_bos(tokenizer) else "") + _FALLBACK_TEMPLATE
    return tokenizer


def read_chat_template(name: str) -> str:
    """The template that `--chat-template` names: a file of Jinja, a JSON file that has one, or another model."""
    if not (path := expand(name)).is_file():
        if path.suffix.lower() in (".jinja", ".j2", ".json", ".txt") or "{" in name:
            raise ConfigError(
                f"--chat-template {name:.80} does not exist. Give a file, or a model whose template it is."
            )
        try:
            donor = load_tokenizer(name)
        except ConfigError as error:
            raise ConfigError(str(error).replace("--model", "--chat-template")) from error
        if uses_fallback(donor):
            raise ConfigError(f"--chat-template {name} has no chat template. Give a model that has one, or a file.")
        return str(donor.get_chat_template())
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_TEMPLATE_BYTES + 1)
        if len(data) > _MAX_TEMPLATE_BYTES:
            raise ConfigError(f"--chat-template {name} is over the limit of {_MAX_TEMPLATE_BYTES >> 20} MiB.")
        text = data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
        text = json.loads(text)["chat_template"] if path.suffix.lower() == ".json" else text
        return text if isinstance(text, str) else {one["name"]: str(one["template"]) for one in text}["default"]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise ConfigError(
            f"--chat-template {name} cannot be read ({cause_of(error)}). Give Jinja in UTF-8, or JSON with the key "
            "chat_template."
        ) from error


def _check_given_template(tokenizer: Any) -> None:
    """A template of another family may end a reply with a token that this model lacks, and so could never stop at."""
    answer = "Shoal's trial answer"
    messages = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": answer}]
    try:
        _, found, end = tokenizer.apply_chat_template(messages, tokenize=False).partition(answer)
    except Exception as error:  # A template is a program, and can raise anything.
        raise ConfigError(f"--chat-template cannot render a question and its answer: {cause_of(error)}") from error
    if not found:
        raise ConfigError("--chat-template leaves the answer out. It must write the content of each of `messages`.")
    if (marker := re.match(r"\s*(<[^<>\s]+>)", end)) and marker[1] not in tokenizer.get_vocab():
        raise ConfigError(
            f"--chat-template ends a reply with {marker[1]}, which is no token of this model, so it could not stop "
            "there. Write {{ eos_token }} in its place, or add the token to the model and its tokenizer."
        )


def _processor_template(model: str, revision: str | None) -> Any:
    """Models with a vision tower may keep their chat template in a file that only their processor reads."""
    from transformers.utils import cached_file

    try:
        file = cached_file(model, "chat_template.json", revision=revision, _raise_exceptions_for_missing_entries=False)
        return file and json.loads(Path(file).read_bytes())["chat_template"]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise ConfigError(f"The chat_template.json of --model {model} cannot be read: {error}") from error


def uses_fallback(tokenizer: Any) -> bool:
    return str(tokenizer.chat_template).endswith(_FALLBACK_TEMPLATE)


def adds_bos(tokenizer: Any) -> bool:
    return bool(tokenizer.encode("a")[:1] == [tokenizer.bos_token_id])


def fingerprint(tokenizer: Any) -> str:
    """A hash of all that decides which ids a row gets, and not of where the tokenizer was loaded from."""
    # Encoding first also clears any padding and truncation that an earlier call left in the backend.
    probe = tokenizer.encode("A probe, 123.\n")
    rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else tokenizer.get_vocab()
    parts = [probe, rules, tokenizer.chat_template, tokenizer.special_tokens_map]
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True, default=str).encode())


def _explain(model: str, folder: Path | None, error: Exception) -> str:
    if "trust_remote_code" in str(error):
        return (
            f"--model {model} needs code of its own to load, which Shoal never runs. "
            "Use a model that transformers supports."
        )
    if folder is not None and not any(any(folder.glob(pattern)) for pattern in _VOCABULARY_FILES):
        return _NO_FILES.format(model)
    fix = "Check its tokenizer files" if folder else "Check the network, and for a gated model `hf auth login`"
    return f"No tokenizer could be loaded for --model {model}. {fix}. The cause: {cause_of(error)}"
