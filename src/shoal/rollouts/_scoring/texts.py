"""Turns an episode's tokens into the text that rewards read."""

import contextlib
import functools
import itertools
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from shoal.rollouts._episodes import Episode


@dataclass(frozen=True)
class Reply:
    """An episode, as rewards are given it."""

    text: str  # Of the model's last turn.
    tokens: list[int]  # As they were drawn, the stop token included.
    transcript: list[dict[str, Any]] = field(default_factory=list)  # The messages that follow the prompt.
    observation: str = ""
    environment_reward: float | None = None
    state: bytes = b""  # The environment's.


def with_observation(prompt: Any, observation: str) -> Any:
    """A row's prompt, which is a text or messages, with what the environment's `reset` added to it."""
    if isinstance(prompt, str):
        return prompt + observation
    last = max((n for n, one in enumerate(prompt) if one["role"] != "assistant"), default=-1)
    return [{**one, "content": one["content"] + observation} if n == last else one for n, one in enumerate(prompt)]


class ReplyDecoder:
    def __init__(self, tokenizer: Any, stop_ids: Collection[int], *, parses: bool = False) -> None:
        """If it `parses`, a message has its reasoning and tool calls apart, provided that the tokenizer can do that."""
        self._tokenizer, self._vocabulary, self._stop_ids = tokenizer, len(tokenizer), stop_ids
        self._parses = parses and getattr(tokenizer, "response_template", None) is not None
        self._is_hidden = functools.cache(self._has_no_text)

    def reply(self, episode: Episode) -> Reply:
        if (turns := episode.turns) is not None:
            return Reply(turns.last_text, episode.tokens, turns.messages, turns.observation, turns.reward, turns.state)
        text = self.text(episode.tokens)
        message = self._message(episode.prompt, episode.tokens) if self._parses else None
        return Reply(text, episode.tokens, [message or {"role": "assistant", "content": text}])

    def text(self, turn: list[int]) -> str:
        """The text of one turn of the model's, without its stop token."""
        return self._text(turn[:-1] if turn and turn[-1] in self._stop_ids else turn)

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
