"""Turns an episode's tokens into the text that rewards read."""

import contextlib
import functools
import itertools
from dataclasses import dataclass
from typing import Any

from shoal.rollouts._episodes import Episode


@dataclass(frozen=True)
class Reply:
    """An episode, as rewards are given it."""

    text: str
    tokens: list[int]  # As they were drawn, the stop token included.
    message: dict[str, Any] | None = None  # With reasoning and tool calls apart, if the tokenizer can parse it.


class ReplyDecoder:
    def __init__(self, tokenizer: Any, *, parses: bool) -> None:
        self._tokenizer, self._vocabulary = tokenizer, len(tokenizer)
        self._parses = parses and getattr(tokenizer, "response_template", None) is not None
        self._is_hidden = functools.cache(self._has_no_text)

    def reply(self, prompt: list[int], episode: Episode) -> Reply:
        tokens = episode.tokens
        text = self._text(tokens if episode.truncated else tokens[:-1])
        return Reply(text, tokens, self._message(prompt, tokens) if self._parses else None)

    def _text(self, tokens: list[int]) -> str:
        """Special tokens are left out. A line break takes their place, so that `4[/THINK]7` does not become 47."""
        text = ""
        for is_hidden, run in itertools.groupby(tokens, self._is_hidden):
            if not is_hidden and (part := self._tokenizer.decode(list(run), clean_up_tokenization_spaces=False)):
                is_apart = not text or text.endswith("\n") or part.startswith("\n")
                text += part if is_apart else f"\n{part}"
        return text

    def _has_no_text(self, token: int) -> bool:
        """A model may have more embeddings than its tokenizer has tokens."""
        decode = self._tokenizer.decode
        return token >= self._vocabulary or decode([token], skip_special_tokens=True) != decode([token])

    def _message(self, prompt: list[int], tokens: list[int]) -> dict[str, Any] | None:
        with contextlib.suppress(ValueError, TypeError):  # a model in training writes malformed tool calls
            message = self._tokenizer.parse_response([one for one in tokens if one < self._vocabulary], prefix=prompt)
            content = message.get("content") or ""
            if isinstance(content, str):
                content = content.removesuffix(self._tokenizer.eos_token or "")
            return {"role": "assistant", **message, "content": content}
        return None
