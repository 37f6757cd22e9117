"""Calls a reward that was written for TRL's `GRPOTrainer` in the way that it expects."""

import inspect
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

from shoal.errors import ConfigError


def from_trl(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make a Shoal reward of one that was written for TRL. If that is `async`, so is the result.

    Where the prompt is a list of messages, `function` gets each completion as a list of messages. It also gets
    `prompts`, `completion_ids`, `trainer_state`, `log_metric`, `log_extra`, any `environments`, and the row's columns.
    """
    if not callable(function) or inspect.isclass(function) or hasattr(function, "forward"):
        what = getattr(function, "__name__", type(function).__name__)
        raise ConfigError(
            f"from_trl takes a reward function, and {what} is none. "
            "To use a reward model or a class, write a function that calls it."
        )
    return function if isinstance(function, TRLReward) else TRLReward(function)


class TRLReward:
    """What `from_trl` returns."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.__wrapped__ = function
        self.__name__ = getattr(getattr(function, "func", function), "__name__", type(function).__name__)

    def __call__(
        self,
        /,
        completions: Sequence[Any],
        prompts: Sequence[Any] | None = None,
        *,
        transcripts: Sequence[list[dict[str, Any]]] | None = None,
        **columns: Any,
    ) -> Any:
        """`transcripts` are the completions as messages, with any reasoning, tool calls and replies to them."""
        unknown = [None] * len(completions)
        prompts, given = unknown if prompts is None else prompts, []
        for prompt, text, messages in zip(prompts, completions, transcripts or unknown, strict=True):
            is_chat = isinstance(prompt, list | tuple) and isinstance(text, str)
            given.append((messages or [{"role": "assistant", "content": text}]) if is_chat else text)
        arguments = {
            # A run replaces these four. They let a test call the reward with texts alone.
            "completion_ids": unknown,
            "trainer_state": SimpleNamespace(global_step=0, max_steps=1, epoch=0.0),
            "log_metric": lambda name, value: None,
            "log_extra": lambda column, values: None,
            **columns,
            "prompts": list(prompts),
            "completions": given,
        }
        parameters = inspect.signature(self.__wrapped__).parameters
        if not any(one.kind is one.VAR_KEYWORD for one in parameters.values()):
            arguments = {name: value for name, value in arguments.items() if name in parameters}
        return self.__wrapped__(**arguments)
