"""What a sampler is: it continues tokens, one turn at a time. It knows nothing of episodes, tools or rewards."""

import abc
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from torch import Tensor

Weights = Iterable[Mapping[str, "Tensor"]]
"""The trained tensors by name, some at a time. With LoRA, those are the adapters."""


class StopRule:
    """What ends a turn. The token that meets the rule is the turn's last.

    Attributes:
        ids: A turn ends with any of these tokens.
        texts: It also ends once its text contains one of these.
    """

    def __init__(self, ids: Iterable[int], texts: Sequence[str] = (), tokenizer: Any = None) -> None:
        self.ids, self.texts, self._tokenizer = frozenset(ids), tuple(texts), tokenizer
        self._vocabulary = len(tokenizer) if texts else 0
        # A token has at least one byte. One more gives the context that some tokenizers need for a leading space.
        self._tail = 1 + max((len(text.encode()) for text in texts), default=0)

    def is_met(self, tokens: Sequence[int]) -> bool:
        """Whether a turn that has gone on until now ends with the last of these tokens."""
        if tokens[-1] in self.ids or not self.texts:
            return tokens[-1] in self.ids
        known = [token for token in tokens[-self._tail :] if token < self._vocabulary]
        tail = self._tokenizer.decode(known, clean_up_tokenization_spaces=False)
        return any(text in tail for text in self.texts)


@dataclass(frozen=True, eq=False)
class Request:
    """Asks for completions of some tokens.

    Attributes:
        prompt: All the tokens before the turn, earlier turns included.
        seeds: One for each completion. It alone should decide that completion's random stream.
        temperature: 0 is greedy.
        top_p: Only the likeliest tokens whose probabilities add up to this may be drawn. 1 allows all.
        max_new_tokens: A completion is cut at this length.
        stop: What ends it before that.
    """

    prompt: list[int]
    seeds: list[list[int]]
    temperature: float
    top_p: float
    max_new_tokens: int
    stop: StopRule

    @property
    def length(self) -> int:
        """The most tokens that the prompt and a completion have together."""
        return len(self.prompt) + self.max_new_tokens


@dataclass
class Completion:
    """One turn of the model's.

    Attributes:
        tokens: As they were drawn, with the one that ended it. There is at least one.
        logprobs: For each token, the log of the probability with which it was drawn, after temperature and top-p.
        entropy: Summed over the tokens. Minus the sum of `logprobs` is a fair estimate.
    """

    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    entropy: float = 0.0


class Requests(Protocol):
    """A sampler's work. More requests come as environments and tools answer. Use it from one thread only."""

    @property
    def unfinished(self) -> int:
        """How many episodes have yet to end. Each waits for at most one completion at a time."""

    def take(self, timeout: float) -> list[Request]:
        """The new requests, after a wait of up to `timeout` seconds if there are none. It also calls `check`."""

    def deliver(self, request: Request, number: int, completion: Completion) -> None:
        """Hand over the completion for `request.seeds[number]`."""

    def check(self) -> None:
        """Raises to end the work. A sampler that calls none of these three methods for too long counts as hung."""


class SamplerLost(Exception):
    """Raise this from `Sampler.sample` if a server is lost. Unfinished prompts go to any sampler that is prepared."""


class Sampler(abc.ABC):
    """Continues tokens. `RolloutSettings.make_sampler` makes one in each process that samples."""

    @abc.abstractmethod
    def load(self, weights: Weights) -> None:
        """Take the trained weights: dicts of tensors by name, perhaps flattened. It must read all of the dicts."""

    @abc.abstractmethod
    def sample(self, requests: Requests) -> None:
        """Take requests and deliver their completions, until `requests.unfinished` is 0."""

    def prepare(self, check: Callable[[], None]) -> None:  # noqa: B027
        """Return once it can sample, and call `check` while it waits. This is called before it is given any work."""

    def sleep(self) -> None:  # noqa: B027
        """Free the device, on which a worker is about to train. `load` is the next call."""

    def close(self) -> None:  # noqa: B027
        """End what it has started."""
