"""What the stages hand to each other: a request, its episodes and their scores. Together, those are a group."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Protocol

from msgspec import Struct

if TYPE_CHECKING:
    from torch import Tensor

Weights = Iterable[Mapping[str, "Tensor"]]
"""The trained tensors by name, some at a time. With LoRA, those are the adapters."""


class Request(Struct):
    """Asks a sampler for episodes of one prompt.

    Attributes:
        index: The prompt's position among the kept rows of its file.
        row: The row's columns, encoded, for the rewards.
        prompt: The prompt's tokens.
        count: How many episodes to sample.
        seed: With an episode's position in its group, this alone decides the episode's random stream.
        temperature: 0 is greedy.
        max_new_tokens: An episode is cut at this length.
        step: How many steps come before the one that trains on it, or before its evaluation.
        held_out: Whether it is for an evaluation.
    """

    index: int
    row: bytes
    prompt: list[int]
    count: int
    seed: list[int]
    temperature: float
    max_new_tokens: int
    step: int = 0
    held_out: bool = False


class Episode(Struct):
    """Everything that follows a prompt, whether that is one turn or many.

    Attributes:
        tokens: As they were drawn, with the stop token. Text is made from them, and never the other way round.
        loss_mask: For each token, whether the model drew it. Only those tokens are trained.
        logprobs: For each drawn token, at the request's temperature, under the weights that drew it.
        entropy: Summed over the drawn tokens.
        truncated: Whether it was cut at `max_new_tokens`.
        reference: Like `logprobs`, but under the model that the run began with. Empty unless the settings ask for it.
        version: How many steps the sampler's weights had had. A sampler need not set this or `reference`.
    """

    tokens: list[int] = []
    loss_mask: list[bool] = []
    logprobs: list[float] = []
    entropy: float = 0.0
    truncated: bool = False
    reference: list[float] = []
    version: int = 0


class Sampler(Protocol):
    """Turns requests into episodes. `RolloutSettings.make_sampler` makes one in each process that samples."""

    def load(self, weights: Weights) -> None:
        """Take the trained weights: dicts of tensors by name, perhaps flattened. It must read all of the dicts."""

    def sample(
        self, requests: Sequence[Request], deliver: Callable[[int, list[Episode]], None], check: Callable[[], None]
    ) -> None:
        """Call `deliver` with each request's index and its episodes. Call `check` often: it raises to end the work."""


class Score(Struct):
    """What the rewards made of one episode."""

    text: str  # The episode as the rewards read it.
    parts: list[float | None]  # Each reward's value, unweighted. None where it failed, or does not apply.
    error: str | None = None  # Why the first reward that failed did.
    failed: list[int] = []  # The indices of the rewards that failed.
    logged: dict[str, float] = {}  # What the rewards gave to `log_metric`.
    extra: dict[str, str] = {}  # What they gave to `log_extra`, each value as JSON.


class Group(Struct):
    """One prompt and its scored episodes. Each field is a column of the queue."""

    request: Request
    episodes: list[Episode]
    scores: list[Score]
    # By episode, the trainer's log-probabilities at the first step on a batch that is trained again.
    proximal: dict[int, list[float]] = {}
