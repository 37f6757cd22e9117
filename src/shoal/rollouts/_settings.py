"""What the processes of a run need to know in order to sample and score."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar

if TYPE_CHECKING:
    from torch import nn

    from shoal._data import DataOptions, Prompts
    from shoal._lm import Scope
    from shoal.rollouts._sampler import Sampler
    from shoal.rollouts._scoring import RewardSpec
    from shoal.rollouts._user_code import CodeSpec

SAMPLER, REWARD = "sampler", "reward"
"""The roles of the two stages, as `shoal status` shows them."""
SAMPLER_ADVICE = "For sampling, lower --sampler-rows or --max-new-tokens."
PRELOAD = ("shoal.rollouts._reward_stage", "shoal.rollouts._training", "shoal.queue._client.values")

_Spec = TypeVar("_Spec", bound="CodeSpec")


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
        stop_ids: The tokens that end a turn of the model's.
        context: The most tokens that an episode may have, with its prompt. None is no limit.
        longest_prompt: How many tokens the longest prompt has, held out or not, before an environment adds any.
        eval_temperature: The temperature for held-out prompts.
        dtype: The precision of compute.
        reference: Whether episodes get their log-probabilities under a frozen model: the teacher if there is one, and
            otherwise the model that the run began with.
        rewards: The rewards, with their names and weights. The last is the environment's own, if there is one.
        environment: What `--env` names.
        tools: What `--tool` names.
        sources: The files of the user's code, as the driver read them.
        data_options: How the prompts were read, and so how further turns are rendered.
        model_folder: Where the driver has the model that the run began with.
        scope: Which of that model's weights are trained.
        load_model: Loads that model onto the process's device. With `True`, it adds the run's adapters.
        load_teacher: Loads the teacher there, if the run has one.
        load_tokenizer: Returns the model's tokenizer.
        make_sampler: Takes these settings and a function that gives the model, and returns a `Sampler`. In a worker
            that holds the whole model, that function gives the very model in training. None is the one that
            `--sampler` names.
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
    context: int | None
    longest_prompt: int
    eval_temperature: float
    dtype: Literal["float32", "bfloat16"]
    reference: bool = False
    rewards: Sequence["RewardSpec"]
    environment: "CodeSpec | None"
    tools: Sequence["CodeSpec"]
    sources: Mapping[Path, bytes] = field(repr=False)
    data_options: "DataOptions"
    model_folder: Path
    scope: "Scope"
    load_model: Callable[[bool], "nn.Module"]
    load_teacher: Callable[[], "nn.Module"] | None = None
    load_tokenizer: Callable[[], Any] = field(repr=False)
    make_sampler: Callable[["RolloutSettings", Callable[[], "nn.Module"]], "Sampler"] | None = None
    queue: str = field(default="", repr=False)

    @property
    def episode_code(self) -> list["CodeSpec"]:
        """The environment and the tools. With neither, an episode is one turn."""
        return [*filter(None, [self.environment]), *self.tools]

    @property
    def samplers_compute(self) -> bool:
        """Whether a separate sampler needs a device. One that only talks to the user's own server does not."""
        return self.reference or not self.config.sampler_url

    def code_on_this_node(self, specs: Sequence[_Spec]) -> tuple[list[_Spec], dict[Path, bytes]]:
        """Fetches the folders of this code. Returns the specs and `sources`, with the paths that they have here."""
        from shoal.rollouts._user_code import folders_of
        from shoal.train import fetch_input_folder

        folders = {folder: fetch_input_folder(folder) for folder in folders_of(specs)}

        def moved(path: Path) -> Path:
            return folders.get(path.parent, path.parent) / path.name

        sources = {moved(path): source for path, source in self.sources.items()}
        return [replace(spec, file=spec.file and str(moved(Path(spec.file)))) for spec in specs], sources
