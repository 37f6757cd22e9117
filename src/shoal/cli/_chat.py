"""`shoal chat`: answers `--prompt`, or each line of standard input in one conversation."""

import contextlib
import logging
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig, TextStreamer

from shoal._base import Screen, has_bfloat16, require, visible
from shoal._data import DataOptions, chat_prompter, load_tokenizer
from shoal._lm import describe_model, fetch_weights, read_model
from shoal.errors import ConfigError, DataError
from shoal.recipes import ChatConfig, load_config, stop_ids, usable_model

_AFRESH = "/new"

_log = logging.getLogger("shoal")


def run(model: str, config: Path | None, **flags: Any) -> None:
    settings = load_config(ChatConfig, config, flags)
    if settings.top_p < 1 and not settings.temperature:
        raise ConfigError("--top-p needs a --temperature above 0.")
    # Standard output has the answers and nothing else.
    with Screen(), usable_model(model, settings.step, lambda text: print(visible(text), file=sys.stderr)) as usable:
        chat = _Chat(usable.name, settings, (*usable.template_variable, *settings.template_variable))
        opening = [] if settings.system is None else [{"role": "system", "content": settings.system}]
        messages = opening
        for text in _lines() if settings.prompt is None else [settings.prompt]:
            if text == _AFRESH and settings.prompt is None:
                messages = opening
                continue
            asked = [*messages, {"role": "user", "content": text}]
            try:
                messages = [*asked, {"role": "assistant", "content": chat.answer(asked)}]
            except DataError as error:
                if settings.prompt is not None or not sys.stdin.isatty():
                    raise
                _log.warning("%s", error)


def _lines() -> Iterator[str]:
    if is_typed := sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 - which gives `input` its editing keys
        print(f"Type a message. {_AFRESH} starts afresh, and Ctrl-D leaves.", file=sys.stderr)
    try:
        while True:
            if text := input("> " * is_typed).strip():
                yield text
    except EOFError:
        return
    except UnicodeDecodeError as error:
        raise DataError(f"Standard input is not valid text ({error}). Give it as UTF-8.") from None


class _Printer(TextStreamer):  # type: ignore[misc]
    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        print(visible(text) if sys.stdout.isatty() else text, end="\n" * stream_end, flush=True)


class _Chat:
    def __init__(self, name: str, settings: ChatConfig, variables: tuple[str, ...]) -> None:
        self._settings, source = settings, describe_model(name)
        self._context, self._tokenizer = source.context, load_tokenizer(name, source.revision)
        self._tokens_of, stop = chat_prompter(self._tokenizer, DataOptions(template_variable=variables))
        if settings.device == "cuda" and not torch.cuda.is_available():
            raise ConfigError("--device cuda was asked for, but torch sees no GPU here. Use --device cpu.")
        device = torch.device("cuda" if settings.device != "cpu" and torch.cuda.is_available() else "cpu")
        auto = "bfloat16" if device.type == "cuda" and has_bfloat16(device) else "float32"
        if settings.quantize is not None:
            require("bitsandbytes", "quantize")
        fetch_weights(name, source)
        dtype = getattr(torch, auto if settings.dtype == "auto" else settings.dtype)
        self._model = read_model(str(source.folder), dtype, quantize_on=device if settings.quantize else None)
        self._model.to(device).eval()
        self._stops = stop_ids(source.folder, self._tokenizer.eos_token_id, stop)
        # The model's own defaults, such as a repetition penalty, would make it answer otherwise than it was evaluated.
        self._model.generation_config = GenerationConfig(eos_token_id=self._stops, pad_token_id=stop)
        torch.manual_seed(settings.seed)

    def answer(self, messages: list[dict[str, str]]) -> str:
        """Prints the answer as it is written, and returns it."""
        settings, prompt = self._settings, self._tokens_of(messages)
        if self._context is not None and len(prompt) >= self._context:
            raise DataError(
                f"The conversation has {len(prompt):,} tokens, and the model has {self._context:,} positions. "
                f"Shorten the message, or start afresh with {_AFRESH}."
            )
        room = min(settings.max_new_tokens, (self._context or sys.maxsize) - len(prompt))
        sampling = {"temperature": settings.temperature, "top_p": settings.top_p, "top_k": 0, "do_sample": True}
        ids = torch.tensor([prompt], device=self._model.device)
        written = self._model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=room,
            streamer=_Printer(self._tokenizer, skip_prompt=True, skip_special_tokens=True),
            **(sampling if settings.temperature else {"do_sample": False}),
        )[0, len(prompt) :].tolist()
        if written[-1] not in self._stops:
            limit = f"--max-new-tokens {room}" if room == settings.max_new_tokens else "the model's last position"
            _log.warning("The answer was cut off at %s.", limit)
        return str(self._tokenizer.decode(written, skip_special_tokens=True))
