"""What the stages hand to each other: a request, its episodes and their scores. Together, those are a group."""

from typing import Any

from msgspec import Struct


class GroupRequest(Struct):
    """Asks the sampling stage for the episodes of one prompt."""

    index: int  # The prompt's position among the kept rows of its file.
    row: bytes  # The row's columns, encoded.
    prompt: list[int]
    count: int
    seed: list[int]  # With an episode's position in its group, this alone decides the episode's random streams.
    step: int = 0  # How many steps come before the one that trains on it, or before its evaluation.
    held_out: bool = False


class Turns(Struct):
    """What happened in an episode with an environment or tools.

    Attributes:
        observation: What the environment's `reset` added to the prompt.
        messages: The turns that follow the prompt, in OpenAI's layout.
        last_text: The text of the model's last turn.
        count: How many turns the model took.
        tool_calls: How many calls it made, malformed ones included.
        tool_errors: How many of those were answered with an error.
        rejection: The first `ValueError` that a tool raised, if any did.
        reward: The environment's own, if it gave one.
        state: The environment's pickled attributes, if a reward may read them.
    """

    observation: str = ""
    messages: list[dict[str, Any]] = []
    last_text: str = ""
    count: int = 0
    tool_calls: int = 0
    tool_errors: int = 0
    rejection: str | None = None
    reward: float | None = None
    state: bytes = b""


class Episode(Struct):
    """A prompt and everything that follows it, whether that is one turn or many.

    Attributes:
        prompt: The prompt's tokens.
        tokens: The model's turns as they were drawn, and between them the replies of an environment or a tool.
            Text is made from drawn tokens, and never the other way round.
        loss_mask: For each of `tokens`, whether the model drew it. Only those are trained.
        logprobs: For each drawn token, the log of the probability with which it was drawn.
        versions: For each drawn token, how many steps the weights that drew it had had.
        reference: For each drawn token, its log-probability under the teacher, or under the model that the run began
            with. Empty unless the settings ask for it.
        entropy: Summed over the drawn tokens.
        truncated: Whether a turn was cut at `max_new_tokens`, or the episode outgrew the context.
        turns: None unless the run has an environment or tools.
        error: Why its environment or a tool failed. Such an episode is neither scored nor trained.
        weights_seconds: How long its sampler had taken to load the weights.
    """

    prompt: list[int] = []
    tokens: list[int] = []
    loss_mask: list[bool] = []
    logprobs: list[float] = []
    versions: list[int] = []
    reference: list[float] = []
    entropy: float = 0.0
    truncated: bool = False
    turns: Turns | None = None
    error: str | None = None
    weights_seconds: float = 0.0


class Score(Struct):
    """What the rewards made of one episode."""

    text: str  # The episode as the rewards read it.
    parts: list[float | None]  # Each reward's value, unweighted. None where it failed, or does not apply.
    error: str | None = None  # Why the episode failed, or else the first reward that did.
    failed: list[int] = []  # The indices of the rewards that failed.
    logged: dict[str, float] = {}  # What the rewards gave to `log_metric`.
    extra: dict[str, str] = {}  # What they gave to `log_extra`, each value as JSON.


class Group(Struct):
    """One prompt and its scored episodes. Each field is a column of the queue."""

    request: GroupRequest
    episodes: list[Episode]
    scores: list[Score]
    # By episode, the trainer's log-probabilities at the first step on a batch that is trained again.
    proximal: dict[int, list[float]] = {}
