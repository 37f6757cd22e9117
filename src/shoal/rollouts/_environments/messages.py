"""What a sampling process and an episode's process send each other."""

from typing import Any, NamedTuple


class Call(NamedTuple):
    """Asks for a method of `EpisodeHost`. The answer is its result, or the `Failed` or `ConfigError` it raises."""

    method: str
    arguments: tuple[Any, ...] = ()


class Interface(NamedTuple):
    """What the environment and the tools offer."""

    tools: list[dict[str, Any]]  # Their JSON schemas.
    has_step: bool
    has_reward: bool


class ToolResult(NamedTuple):
    text: str
    is_error: bool = False
    rejection: str | None = None  # What the tool raised, if it rejected a call that was well formed.


class Failed(Exception):
    """The episode cannot go on. The message says why."""


class ProcessLost(Failed):
    """The episode's process has ended."""


def error_text(message: str) -> str:
    """What the model reads of a call that went wrong. It has the form that TRL gives it."""
    return str({"error": message})
