"""The settings that `shoal grpo` and `shoal distill` both add to those of `shoal sft`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from shoal import _data  # whose exports load at their first use
from shoal.errors import ConfigError
from shoal.recipes._parse_settings import about
from shoal.recipes._run import DataConfig, TrainConfig
from shoal.rollouts import ENV, TOOL, CodeSpec, RewardSpec, parse_code, parse_server_url

MAX_PROCESSES = 4096
_FIXED = (
    *("group_size", "max_new_tokens", "temperature", "top_p", "drop_truncated", "max_turns"),
    *("iterations", "clip_low", "clip_high", "max_importance"),
)


@dataclass(frozen=True, kw_only=True)
class PromptConfig(DataConfig):
    """What decides which prompts are kept. `shoal data --prompts` takes these too."""

    max_new_tokens: Annotated[int | None, about("the most tokens in a turn of the model's (default: 256)", ge=1)] = None
    env: Annotated[str | CodeSpec | None, about("an environment, which answers the model's turns", "FILE.py:CLASS")] = (
        None
    )
    tool: Annotated[
        Sequence[str | CodeSpec], about("a function that the model may call; may be repeated", "FILE.py:FUNCTION")
    ] = ()

    @property
    def dialogue(self) -> "_data.DialogueKind":
        """Who answers the model. Whether an environment has tools too is known only once its code has run."""
        return _data.DialogueKind(environment=self.env is not None, tools=bool(self.tool))


@dataclass(frozen=True, kw_only=True)
class SamplingSettings:
    """The settings that sampling adds, and those that it defines in its own way."""

    max_length: Annotated[
        int | None, about("the most tokens in an episode; prompts with no room for a turn are left out", ge=2)
    ] = None
    batch_size: Annotated[int, about("prompts in a step, over all workers", ge=1)] = 8
    schedule: Annotated[Literal["cosine", "linear", "constant"], about("the decay after warm-up")] = "constant"

    group_size: Annotated[int, about("completions of each prompt", ge=1, lt=1 << 16)] = 4
    temperature: Annotated[float, about("the temperature of sampling, which the loss uses too", ge=0.01)] = 1.0
    top_p: Annotated[float, about("draw only the likeliest tokens whose chances add up to this", gt=0, le=1)] = 1.0
    stop: Annotated[Sequence[str], about("also end a turn once it has this text; may be repeated", "TEXT")] = ()
    drop_truncated: Annotated[bool, about("leave truncated completions out of the loss")] = False

    max_turns: Annotated[
        int | None, about("the most turns of the model's in an episode (default: 8 with --env or --tool)", ge=1)
    ] = None
    env_timeout: Annotated[
        float, about("give up an episode if a call of its environment or a tool takes this long", "SECONDS", gt=0)
    ] = 30.0

    iterations: Annotated[int, about("steps trained on each batch of samples", ge=1)] = 1
    clip_low: Annotated[float, about("how far below 1 the ratio is clipped", ge=0, lt=1)] = 0.2
    clip_high: Annotated[float, about("how far above 1 the ratio is clipped", ge=0)] = 0.28
    max_importance: Annotated[float, about("the cap on the correction for stale samples", ge=1)] = 2.0

    sampler: Annotated[
        Literal["builtin", "vllm"] | None, about("what samples (default: builtin, unless a flag for vLLM is given)")
    ] = None
    vllm_command: Annotated[
        str | None, about("the vllm program, and any further arguments for its server (default: vllm)", "COMMAND")
    ] = None
    sampler_url: Annotated[
        Sequence[str], about("a vLLM server that already runs, in place of Shoal's own; may be repeated", "URL")
    ] = ()
    sampler_folder: Annotated[
        str | None, about("a folder that the servers of --sampler-url can read too, for the weights", "DIR")
    ] = None
    samplers: Annotated[
        int | None, about("processes that only sample (default: none; the workers do it)", ge=0, lt=MAX_PROCESSES)
    ] = None
    max_staleness: Annotated[
        int | None, about("batches that samplers may run ahead (default: 1 with --samplers)", ge=0, lt=1024)
    ] = None
    sampler_rows: Annotated[int, about("completions that a sampler works on at once", ge=1)] = 64
    offload: Annotated[
        bool | None, about("move what is idle off the device while workers sample or train (default: on a GPU)")
    ] = None
    reward_workers: Annotated[
        int, about("processes that turn episodes into text, and call any rewards", ge=1, lt=MAX_PROCESSES)
    ] = 2
    saved_prompts: Annotated[int, about("prompts of each batch whose completions go to samples/", ge=0)] = 16


@dataclass(frozen=True, kw_only=True)
class RolloutConfig(SamplingSettings, PromptConfig, TrainConfig):
    def __post_init__(self) -> None:
        super().__post_init__()
        code = [*filter(None, [self.environment]), *self.tools]
        if (self.max_turns or 1) > 1 and not code:
            raise ConfigError("--max-turns needs --env or --tool: without one, nothing answers the model's first turn.")
        if self.env_timeout != SamplingSettings.env_timeout and not code:
            raise ConfigError("--env-timeout needs --env or --tool. A reward's limit is --reward-timeout.")
        if self.max_staleness and self.samplers == 0:
            raise ConfigError("--max-staleness needs --samplers: workers that sample for themselves cannot run ahead.")
        if self.max_staleness and self.deterministic:
            raise ConfigError("--deterministic needs --max-staleness 0, or timing would decide which weights sample.")
        if self.lora_dropout:
            raise ConfigError(
                "With --lora-dropout, training would not score tokens as they were sampled. Leave it out."
            )
        self._check_vllm()

    def _check_vllm(self) -> None:
        urls = [parse_server_url(url) for url in self.sampler_url]
        if self.sampler_folder is not None and not urls:
            raise ConfigError("--sampler-folder needs --sampler-url: Shoal's own servers are beside their samplers.")
        if self.sampler == "builtin" and (urls or self.vllm_command is not None):
            raise ConfigError(
                f"{'--sampler-url' if urls else '--vllm-command'} is not for --sampler builtin. Drop one."
            )
        if self.uses_vllm and self.quantize is not None:
            raise ConfigError("vLLM would sample from the model before --quantize. Leave that out, or vLLM.")
        if self.uses_vllm and self.deterministic:
            raise ConfigError("With vLLM, timing decides which rows are computed together. Leave out --deterministic.")
        if urls and self.vllm_command is not None:
            raise ConfigError("--vllm-command starts servers, and --sampler-url uses those that run. Give only one.")
        if len(set(urls)) < len(urls):
            raise ConfigError(f"--sampler-url {max(urls, key=urls.count)} is given twice. Give each server once.")
        if urls and self.samplers is not None and not 1 <= self.samplers <= len(urls):
            raise ConfigError(
                f"Each server of --sampler-url has a sampler to itself, so --samplers must be from 1 to {len(urls)}, "
                f"not {self.samplers}. Leave it out to use every server."
            )

    @property
    def uses_vllm(self) -> bool:
        """Whether `sampler` names vLLM, or another setting implies it."""
        return self.sampler == "vllm" or self.vllm_command is not None or bool(self.sampler_url)

    @property
    def environment(self) -> CodeSpec | None:
        """What `env` names."""
        return None if self.env is None else parse_code(ENV, self.env)

    @property
    def tools(self) -> list[CodeSpec]:
        """What the entries of `tool` name."""
        return [parse_code(TOOL, entry) for entry in self.tool]

    @property
    def rewards(self) -> list[RewardSpec]:
        """The rewards, each with its name and its weight, apart from the environment's own."""
        return []

    def recorded(self) -> dict[str, Any]:
        return super().recorded() | {"tool": [*map(str, self.tool)]} | ({"env": str(self.env)} if self.env else {})

    def identity(self) -> dict[str, Any]:
        return {
            **super().identity(),
            **{name: getattr(self, name) for name in _FIXED},
            "stop": list(self.stop),
            "env": self.environment and self.environment.portable,
            "tool": [spec.portable for spec in self.tools],
        }
