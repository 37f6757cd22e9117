"""What the processes of a run need to know in order to sample and score."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from torch import nn

    from shoal._data import Prompts
    from shoal.rollouts._episodes import Sampler
    from shoal.rollouts._rewards import RewardSpec

SAMPLER, REWARD = "sampler", "reward"
"""The roles of the two stages, as `shoal status` shows them."""
SAMPLER_ADVICE = "For sampling, lower --sampler-rows or --max-new-tokens."
PRELOAD = ("shoal.rollouts._reward_stage", "shoal.rollouts._training", "shoal.queue._client.values")


@dataclass(frozen=True, kw_only=True)
class RolloutSettings:
    """How a run samples and scores. A recipe's `train` function is given these.

    Attributes:
        prompts: The rows of `--data`.
        held_out: The rows of `--eval-data`, if there are any.
        eval_prefix: What the names of the held-out metrics begin with.
        steps: The length of the run.
        steps_per_epoch: How many steps one pass over the prompts takes.
        eval_every: Steps between evaluations, for the `trainer_state` that rewards get.
        checkpoint_every: Steps between checkpoints, for the same.
        seed: Fixes the order of the prompts, and the random stream of each episode.
        shuffle: Whether each epoch has the prompts in a new order.
        batch_size: Prompts in a batch.
        group_size: Episodes of each prompt.
        iterations: Steps that train on each batch.
        max_new_tokens: An episode is cut at this length.
        temperature: For training.
        eval_temperature: For held-out prompts.
        stop_ids: The tokens that end an episode.
        samplers: How many processes only sample. With 0, the trainer's workers sample.
        max_staleness: How many batches samplers may run ahead.
        sampler_rows: How many episodes a sampler works on at once.
        micro_batch_tokens: How many tokens are computed at once.
        offload: Whether workers that sample move what is idle off the device.
        deterministic: Whether the same episodes are always sampled together, which gives the same bits.
        device: "cpu" or "cuda".
        dtype: The precision of compute.
        lora: The rank of the adapters, or 0 if every weight is trained.
        reference: Whether episodes get their log-probabilities under the model that the run began with.
        rewards: The rewards, with their names and weights.
        reward_workers: How many processes call them.
        reward_timeout: Seconds for one call.
        saved_prompts: How many of a batch's groups are written to `samples/`.
        load_model: Loads the model that the run began with onto the device. With `True`, it adds the run's adapters.
        make_sampler: Takes these settings and a function that gives the model, and returns a `Sampler`. In a worker
            that holds the whole model, that function gives the very model in training. None is the built-in sampler.
        queue: The address of the run's sample queue, once that has started.
    """

    prompts: "Prompts"
    held_out: "Prompts | None"
    eval_prefix: str
    steps: int
    steps_per_epoch: int
    eval_every: int | None
    checkpoint_every: int | None
    seed: int
    shuffle: bool
    batch_size: int
    group_size: int
    iterations: int
    max_new_tokens: int
    temperature: float
    eval_temperature: float
    stop_ids: list[int]
    samplers: int
    max_staleness: int
    sampler_rows: int
    micro_batch_tokens: int
    offload: bool
    deterministic: bool
    device: str
    dtype: Literal["float32", "bfloat16"]
    lora: int
    reference: bool
    rewards: Sequence["RewardSpec"]
    reward_workers: int
    reward_timeout: float
    saved_prompts: int
    load_model: Callable[[bool], "nn.Module"]
    make_sampler: Callable[["RolloutSettings", Callable[[], "nn.Module"]], "Sampler"] | None = None
    queue: str = field(default="", repr=False)
