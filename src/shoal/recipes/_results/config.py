"""The settings of `shoal export`, `shoal eval` and `shoal chat`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

from shoal.errors import ConfigError
from shoal.recipes._parse_settings import about
from shoal.recipes._rollouts import PromptConfig
from shoal.recipes._run import ComputeSettings
from shoal.rollouts import REWARD_KINDS, RewardSpec

_STEP = "N|best|last"
_MODEL = "a run's directory, an export, or any model or adapter by name or folder"


@dataclass(frozen=True, kw_only=True)
class _OfStep:
    step: Annotated[str | None, about("which of a run's kept steps (default: last)", _STEP)] = None

    def __post_init__(self) -> None:
        if self.step is not None and not re.fullmatch("best|last|[0-9]{1,18}", self.step):
            raise ConfigError(f"--step must be best, last or a step's number, not {self.step!r}.")


@dataclass(frozen=True, kw_only=True)
class ExportConfig(_OfStep):
    to: Annotated[str, about("the folder to write; an earlier export there is replaced", "DIR")]
    dtype: Annotated[
        Literal["float32", "fp32", "bfloat16", "bf16", "float16", "fp16"] | None,
        about("what to store the weights in (default: float32 for those that were trained)"),
    ] = None
    adapter: Annotated[bool, about("write LoRA's adapter alone, and not the merged model")] = False
    model: Annotated[str | None, about("the model that the run began with, if it has moved", "NAME_OR_DIR")] = None


@dataclass(frozen=True, kw_only=True)
class EvalSettings(_OfStep):
    """Those that evaluation has in its own way. None leaves a setting to the default of `shoal grpo`."""

    model: Annotated[str, about(_MODEL, "NAME_OR_DIR")]
    reward: Annotated[
        Sequence[str | RewardSpec], about(f"measure this, and not the loss: {REWARD_KINDS}", "REWARD[@WEIGHT]")
    ] = ()
    temperature: Annotated[float | None, about("for a reward, that of sampling (default: 0, greedy)", ge=0)] = None
    seed: Annotated[int, about("fixes what is sampled", ge=0, le=2**63 - 1)] = 0
    stop: Annotated[Sequence[str], about("also end a turn once it has this text; may be repeated", "TEXT")] = ()
    max_turns: Annotated[int | None, about("with --env or --tool, the most turns (default: 8)", ge=1)] = None
    reward_timeout: Annotated[
        float | None, about("give up a reward's call after this (default: 30)", "SECONDS", gt=0)
    ] = None
    env_timeout: Annotated[float | None, about("the same for an environment or a tool", "SECONDS", gt=0)] = None
    sampler: Annotated[Literal["builtin", "vllm"] | None, about("what samples (default: builtin)")] = None
    vllm_command: Annotated[str | None, about("the vllm program, and any further arguments", "COMMAND")] = None
    sampler_rows: Annotated[int | None, about("completions to work on at once (default: 64)", ge=1)] = None


@dataclass(frozen=True, kw_only=True)
class EvalConfig(EvalSettings, ComputeSettings, PromptConfig):
    pass


@dataclass(frozen=True, kw_only=True)
class ChatConfig(_OfStep):
    prompt: Annotated[str | None, about("answer this, and exit", "TEXT")] = None
    system: Annotated[str | None, about("the system turn", "TEXT")] = None
    temperature: Annotated[float, about("the temperature of sampling; 0 is greedy", ge=0)] = 0.0
    top_p: Annotated[float, about("draw only the likeliest tokens whose chances add up to this", gt=0, le=1)] = 1.0
    max_new_tokens: Annotated[int, about("the most tokens in an answer", ge=1)] = 512
    seed: Annotated[int, about("fixes what is sampled", ge=0, le=2**63 - 1)] = 0
    template_variable: Annotated[
        Sequence[str], about("for the chat template (default: a run's own); may be repeated", "NAME=VALUE")
    ] = ()
    device: Annotated[Literal["auto", "cpu", "cuda"], about("auto uses a GPU if there is one")] = "auto"
    dtype: Annotated[Literal["auto", "float32", "bfloat16"], about("auto is bfloat16 on a GPU that has it")] = "auto"
    quantize: Annotated[Literal["nf4"] | None, about("hold the linear layers in 4 bits")] = None
