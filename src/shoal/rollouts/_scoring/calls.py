"""Loads a reward, calls it, and checks what it returns."""

import asyncio
import inspect
import json
import math
import numbers
import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

from shoal import rewards
from shoal._data import PromptRow, column_key
from shoal.errors import ConfigError, UsageError
from shoal.rollouts._scoring.specs import RewardSpec
from shoal.rollouts._scoring.texts import Reply, with_observation
from shoal.rollouts._user_code import ENV, copy_from_state, describe_error, load_code, raised_at, unwrap

_RUN_ARGUMENTS = ("completion_ids", "transcripts", "trainer_state", "log_metric", "log_extra")
"""Arguments that are not columns. A TRL reward is given all of them, and any other reward those that it names."""


@dataclass(frozen=True)
class RewardContext:
    """What rewards may learn of the run."""

    columns: Sequence[str]  # The names of the data's columns. The first is the prompt's.
    spellings: Mapping[str, str]  # The file's own names for those that it does not spell in lower case.
    trainer_state: Callable[[int], Any]  # Makes transformers' `TrainerState` for a step.
    has_environment: bool = False  # If so, `environments` is one more argument that the run fills.


@dataclass(frozen=True)
class Call:
    """The episodes of one prompt, for one call of a reward."""

    replies: list[Reply]
    row: PromptRow
    step: int = 0


@dataclass
class RewardValue:
    """What one reward makes of one sample. With neither a value nor an error, the reward does not apply to it."""

    value: float | None = None
    error: str | None = None
    logged: dict[str, float] = field(default_factory=dict)
    extra: dict[str, str] = field(default_factory=dict)


Reward = Callable[[Call], list[RewardValue]]


class CallFailed(Exception):
    """The call gave no value for any sample. The message says why."""


def load_rewards(specs: Sequence[RewardSpec], context: RewardContext) -> list[Reward]:
    runner = asyncio.Runner()  # One event loop serves every call, since a user's client is bound to its loop.

    def load(spec: RewardSpec) -> Reward:
        if spec.kind == ENV:
            if not spec.is_built_in:
                load_code(spec)  # so that the copies of its instances can be unpickled
            return lambda call: [RewardValue(reply.environment_reward) for reply in call.replies]
        if spec.is_built_in:
            return _built_in(spec)
        function = load_code(spec)
        return _UsersReward(rewards.from_trl(function) if spec.for_trl else function, spec, context, runner)

    return [*map(load, specs)]


def _built_in(spec: RewardSpec) -> Reward:
    function = getattr(rewards, spec.function) if spec.pattern is None else rewards.regex(spec.pattern)
    if spec.function == "math":
        try:
            function(["x"], ["x"])  # its start must not count against --reward-timeout
        except UsageError as error:
            raise ConfigError(f"--reward math does not start. {error}") from None

    def reward(call: Call) -> list[RewardValue]:
        texts = [reply.text for reply in call.replies]
        return [*map(RewardValue, function(completions=texts, answer=[call.row.answer] * len(texts)))]

    return reward


class _UsersReward:
    def __init__(self, function: Any, spec: RewardSpec, context: RewardContext, runner: asyncio.Runner) -> None:
        self._function, self._name, self._context, self._runner = function, spec.function, context, runner
        code, bound = unwrap(inspect.unwrap(function))
        self._file = spec.file or (code.co_filename if code else spec.name)
        self._location = f"{code.co_filename}, line {code.co_firstlineno}" if code else self._file
        columns, self._run_arguments = self._bind()
        self._columns = {name: key for name, key in columns.items() if name not in bound}
        if "trainer_state" in self._run_arguments:
            context.trainer_state(0)  # its import must not count against --reward-timeout

    def __call__(self, call: Call) -> list[RewardValue]:
        completions, log = [reply.text for reply in call.replies], _Log()
        values = {"answer": call.row.answer, **call.row.columns}
        of_replies = {
            "completions": completions,
            "prompts": [with_observation(call.row.prompt, reply.observation) for reply in call.replies],
        }
        arguments: dict[str, Any] = {
            name: [*map(deepcopy, of_replies.get(key) or [values.get(key)] * len(completions))]
            for name, key in self._columns.items()
        }
        makers: dict[str, Callable[[], Any]] = {
            "completion_ids": lambda: [reply.tokens for reply in call.replies],
            "transcripts": lambda: [deepcopy(reply.transcript) for reply in call.replies],
            # The run makes no copies if the rewards' code shows that they read none.
            "environments": lambda: [copy_from_state(one.state) if one.state else None for one in call.replies],
            "trainer_state": lambda: self._context.trainer_state(call.step),
            "log_metric": lambda: log.metric,
            "log_extra": lambda: log.extra,
        }
        try:
            arguments |= {name: makers[name]() for name in self._run_arguments}
            result = self._function(**arguments)
            if inspect.isawaitable(result):
                result = self._runner.run(asyncio.wait_for(result, None))  # `run` takes only coroutines
            if len(completions) == 1 and getattr(result, "ndim", None) == 0:  # as after `squeeze`
                result = [result]
            result = list(result) if isinstance(result, Iterator) else _plain(result)
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            where = raised_at(error, self._file) + self._hint(error, call.row)
            raise CallFailed(f"raised {describe_error(error)} ({where})") from error
        if not isinstance(result, list | tuple) or len(result) != len(completions):
            found = f"{len(result)} values" if isinstance(result, list | tuple) else reprlib.repr(result)
            raise self._bad_result(f"returned {found} for {len(completions)} completions")
        return log.added_to([self._checked(_plain(value)) for value in result])

    def _checked(self, value: Any) -> RewardValue:
        if value is None:
            return RewardValue()
        if not isinstance(value, numbers.Number) or isinstance(value, complex):
            raise self._bad_result(f"returned {reprlib.repr(value)} for a completion")
        try:
            found = float(value)  # type: ignore[arg-type]
        except OverflowError:
            found = math.inf
        # Beyond this, the squares of rewards would overflow.
        return RewardValue(found) if abs(found) < 1e100 else RewardValue(error=f"returned {found} ({self._location})")

    def _bind(self) -> tuple[dict[str, str], list[str]]:
        """The column for each argument, and the arguments that the run fills. Without `**`, only named ones count."""
        parameters, (prompt, *columns) = inspect.signature(self._function).parameters.values(), self._context.columns
        offered, arguments, run_arguments = ["completions", "prompts", *columns], {}, []
        of_run = [*_RUN_ARGUMENTS, *(["environments"] if self._context.has_environment else [])]
        for one in parameters:
            key, by_name = column_key(one.name), one.kind != one.POSITIONAL_ONLY
            if one.kind in (one.VAR_POSITIONAL, one.VAR_KEYWORD):
                continue
            if by_name and key in (*offered, prompt, "answer"):
                arguments[one.name] = key
            elif by_name and one.name in of_run:
                run_arguments.append(one.name)
            elif one.default is one.empty:
                raise ConfigError(
                    f"{self._location}: {self._name} needs {one.name!r}, and can be given only these, by name: "
                    f"{', '.join([*offered, prompt, *of_run])}."
                )
        if isinstance(self._function, rewards.TRLReward):  # it passes on only what its function takes
            others = [key for key in self._context.columns if key not in ("prompt", *arguments.values())]
            arguments |= {self._context.spellings.get(key, key): key for key in others}
            arguments |= {"completions": "completions", "prompts": "prompts"}
            return arguments, [name for name in of_run if name not in arguments]
        if any(one.kind is one.VAR_KEYWORD for one in parameters):
            arguments |= {key: key for key in offered if key not in arguments.values()}
        return arguments, run_arguments

    def _hint(self, error: BaseException, row: PromptRow) -> str:
        """Advice for a function that mistakes a text for a list of messages, or a copy for the environment itself."""
        if isinstance(error, AttributeError) and "environments" in self._run_arguments:
            return "; `environments` are copies, without attributes that cannot be pickled or are over 1 MiB"
        if not isinstance(error, TypeError) or "string indices" not in str(error):
            return ""
        if not isinstance(self._function, rewards.TRLReward):
            return "; if it was written for TRL, put trl: before its file, or wrap it in from_trl"
        is_text = isinstance(row.prompt, str)
        return "; as in TRL, completions are messages only if the file's prompts are" if is_text else ""

    def _bad_result(self, problem: str) -> ConfigError:
        return ConfigError(f"{self._location}: {self._name} {problem}. Return a list with a number or None for each.")


class _Log:
    """What one call gives to `log_metric` and `log_extra`."""

    def __init__(self) -> None:
        self._metrics: dict[str, list[float]] = {}
        self._extra: dict[str, list[str]] = {}

    def metric(self, name: str, value: float) -> None:
        self._metrics.setdefault(str(name), []).append(float(value))

    def extra(self, column: str, values: Sequence[Any]) -> None:
        texts = [json.dumps(_plain(value), default=str, skipkeys=True) for value in _plain(values)]
        self._extra.setdefault(str(column), []).extend(texts)

    def added_to(self, results: list[RewardValue]) -> list[RewardValue]:
        for column, values in self._extra.items():
            if len(values) != len(results):
                raise CallFailed(f"gave log_extra {len(values)} values of {column!r} for {len(results)} completions")
        for index, result in enumerate(results):
            result.logged = {name: sum(values) / len(values) for name, values in self._metrics.items()}
            result.extra = {column: values[index] for column, values in self._extra.items()}
        return results


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value
