"""What the processes of a run need to know in order to sample and score."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from torch import nn

    from shoal._data import Prompts
    from shoal.rollouts._episodes import Sampler
    from shoal.rollouts._scoring import RewardSpec

SAMPLER, REWARD = "sampler", "reward"
"""The roles of the two stages, as `shoal status` shows them."""
SAMPLER_ADVICE = "For sampling, lower --sampler-rows or --max-new-tokens."
PRELOAD = ("shoal.rollouts._reward_stage", "shoal.rollouts._training", "shoal.queue._client.values")


@dataclass(frozen=True, kw_only=True)
class RolloutSettings:
    """How a run samples and scores. A recipe's `train` function is given these.

    Attributes:
        config: The run's settings, such as `group_size` and `temperature`, with their defaults filled in.
        prompts: The rows of `--data`.
        held_out: The rows of `--eval-data`, if there are any.
        eval_prefix: What the names of the held-out metrics begin with.
        steps: The length of the run.
        steps_per_epoch: How many steps one pass over the prompts takes.
        seed: Fixes the order of the prompts, and the random stream of each episode.
        stop_ids: The tokens that end an episode.
        dtype: The precision of compute.
        reference: Whether episodes get their log-probabilities under the model that the run began with.
        rewards: The rewards, with their names and weights.
        load_model: Loads the model that the run began with onto the device. With `True`, it adds the run's adapters.
        make_sampler: Takes these settings and a function that gives the model, and returns a `Sampler`. In a worker
            that holds the whole model, that function gives the very model in training. None is the built-in sampler.
        queue: The address of the run's sample queue, once that has started.
    """

    config: Any
    prompts: "Prompts"
    held_out: "Prompts | None"
    eval_prefix: str
    steps: int
    steps_per_epoch: int
    seed: int
    stop_ids: list[int]
    dtype: Literal["float32", "bfloat16"]
    reference: bool
    rewards: Sequence["RewardSpec"]
    load_model: Callable[[bool], "nn.Module"]
    make_sampler: Callable[["RolloutSettings", Callable[[], "nn.Module"]], "Sampler"] | None = None
    queue: str = field(default="", repr=False)
