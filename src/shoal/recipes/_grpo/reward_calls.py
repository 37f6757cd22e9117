"""Loads a reward, calls it, and checks what it returns."""

import asyncio
import importlib.machinery
import importlib.util
import inspect
import json
import math
import numbers
import reprlib
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from shoal import rewards
from shoal._data import PromptRow, column_key
from shoal.errors import ConfigError, UsageError
from shoal.recipes._grpo.reward_specs import RewardSpec
from shoal.recipes._grpo.texts import Reply

_OF_THE_RUN = ("completion_ids", "trainer_state", "log_metric", "log_extra")
"""A TRL reward is given these. One of Shoal's own gets those that it names."""


@dataclass(frozen=True)
class RunFacts:
    """
    Attributes:
        columns: The data's, the prompt's first.
        spellings: The file's own names for those that it does not spell in lower case.
        trainer_state: The fields of transformers' `TrainerState` that do not change.
    """

    columns: Sequence[str]
    spellings: Mapping[str, str] = field(default_factory=dict)
    steps_per_epoch: int = 1
    trainer_state: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Call:
    replies: list[Reply]
    row: PromptRow
    step: int = 0


@dataclass
class Verdict:
    """What one reward makes of one sample. With neither a value nor an error, the reward does not apply to it."""

    value: float | None = None
    error: str | None = None
    logged: dict[str, float] = field(default_factory=dict)
    extra: dict[str, str] = field(default_factory=dict)


Reward = Callable[[Call], list[Verdict]]


class CallFailed(Exception):
    """No sample of the call has a verdict. The text says why."""


def pin_sources(sources: Mapping[Path, bytes]) -> None:
    """From now on, this process and its forks import these files as given, whatever has been saved over them."""
    loader: Any = importlib.machinery.SourceFileLoader
    from_disk = loader.get_code

    def get_code(self: importlib.machinery.SourceFileLoader, name: str) -> CodeType:
        source = sources.get(Path(self.path).absolute())
        return from_disk(self, name) if source is None else compile(source, self.path, "exec", dont_inherit=True)

    loader.get_code = get_code


def load_rewards(specs: Sequence[RewardSpec], facts: RunFacts) -> list[Reward]:
    modules = {file: _import(Path(file)) for file in dict.fromkeys(spec.file for spec in specs) if file}
    runner = asyncio.Runner()  # one loop for good, since clients that users keep are bound to theirs
    return [
        _built_in(spec) if spec.file is None else _UsersReward(modules[spec.file], spec, facts, runner)
        for spec in specs
    ]


def _built_in(spec: RewardSpec) -> Reward:
    function = getattr(rewards, spec.function) if spec.pattern is None else rewards.regex(spec.pattern)
    if spec.function == "math":
        try:
            function(["x"], ["x"])  # its start must not count against --reward-timeout
        except UsageError as error:
            raise ConfigError(f"--reward math does not start. {error}") from None

    def reward(call: Call) -> list[Verdict]:
        texts = [reply.text for reply in call.replies]
        return [*map(Verdict, function(completions=texts, answer=[call.row.answer] * len(texts)))]

    return reward


def _import(file: Path) -> ModuleType:
    """As a script would be: what lies beside it can be imported."""
    sys.path.insert(0, str(file.parent))
    known = sys.modules.get(name := file.stem)
    if known is not None and getattr(known, "__file__", None) == str(file):
        return known
    spec = importlib.util.spec_from_file_location(name if known is None else f"{name}_{len(sys.modules)}", file)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise ConfigError(f"{_where(error, str(file))}: the reward does not import: {_described(error)}") from error
    return module


class _UsersReward:
    def __init__(self, module: ModuleType, spec: RewardSpec, facts: RunFacts, runner: asyncio.Runner) -> None:
        self._file, self._name, self._facts, self._runner = str(module.__file__), spec.function, facts, runner
        self._function: Any = getattr(module, self._name, None)
        if not callable(self._function):
            own = [key for key, one in vars(module).items() if getattr(one, "__module__", None) == module.__name__]
            raise ConfigError(f"{self._file} has no function {self._name}. It defines: {', '.join(own) or 'none'}.")
        if spec.for_trl:
            self._function = rewards.from_trl(self._function)
        code = getattr(inspect.unwrap(self._function), "__code__", None)
        self._place = self._file if code is None else f"{code.co_filename}, line {code.co_firstlineno}"
        self._columns, self._of_the_run = self._bind()
        if "trainer_state" in self._of_the_run:
            self._trainer_state(0)  # its import must not count against --reward-timeout

    def __call__(self, call: Call) -> list[Verdict]:
        completions, log = [reply.text for reply in call.replies], _Log()
        values = {"answer": call.row.answer, **call.row.columns, "prompts": call.row.prompt}
        arguments: dict[str, Any] = {
            name: list(completions) if key == "completions" else [deepcopy(values.get(key)) for _ in completions]
            for name, key in self._columns.items()
        }
        makers: dict[str, Callable[[], Any]] = {
            "completion_ids": lambda: [reply.tokens for reply in call.replies],
            "completion_messages": lambda: [reply.message for reply in call.replies],
            "trainer_state": lambda: self._trainer_state(call.step),
            "log_metric": lambda: log.metric,
            "log_extra": lambda: log.extra,
        }
        arguments |= {name: makers[name]() for name in self._of_the_run}
        try:
            result = self._function(**arguments)
            if inspect.isawaitable(result):
                result = self._runner.run(_awaited(result))
            if len(completions) == 1 and getattr(result, "ndim", None) == 0:  # as after `squeeze`
                result = [result]
            result = list(result) if isinstance(result, Iterator) else _plain(result)
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            where = _where(error, self._file) + self._hint(error, call.row)
            raise CallFailed(f"raised {_described(error)} ({where})") from error
        if not isinstance(result, list | tuple) or len(result) != len(completions):
            found = f"{len(result)} values" if isinstance(result, list | tuple) else reprlib.repr(result)
            raise self._wrong(f"returned {found} for {len(completions)} completions")
        return log.added_to([self._verdict(_plain(value)) for value in result])

    def _verdict(self, value: Any) -> Verdict:
        if value is None:
            return Verdict()
        if not isinstance(value, numbers.Number) or isinstance(value, complex):
            raise self._wrong(f"returned {reprlib.repr(value)} for a completion")
        try:
            found = float(value)  # type: ignore[arg-type]
        except OverflowError:
            found = math.inf
        # Beyond this, the squares of rewards would overflow.
        return Verdict(found) if abs(found) < 1e100 else Verdict(error=f"returned {found} ({self._place})")

    def _bind(self) -> tuple[dict[str, str], list[str]]:
        """The column for each argument, and the arguments that the run fills. Without `**`, only named ones count."""
        parameters, (prompt, *columns) = inspect.signature(self._function).parameters.values(), self._facts.columns
        offered, arguments, of_the_run = ["completions", "prompts", *columns], {}, []
        for one in parameters:
            key, by_name = column_key(one.name), one.kind != one.POSITIONAL_ONLY
            if one.kind in (one.VAR_POSITIONAL, one.VAR_KEYWORD):
                continue
            if by_name and key in (*offered, prompt, "answer"):
                arguments[one.name] = key
            elif by_name and one.name in _OF_THE_RUN:
                of_the_run.append(one.name)
            elif one.default is one.empty:
                raise ConfigError(
                    f"{self._place}: {self._name} needs {one.name!r}, and can be given only these, by name: "
                    f"{', '.join([*offered, prompt, *_OF_THE_RUN])}."
                )
        if isinstance(self._function, rewards.TRLReward):  # it passes on only what its function takes
            others = [key for key in self._facts.columns if key not in ("prompt", *arguments.values())]
            arguments |= {self._facts.spellings.get(key, key): key for key in others}
            arguments |= {"completions": "completions", "prompts": "prompts"}
            return arguments, [*_OF_THE_RUN, "completion_messages"]
        if any(one.kind is one.VAR_KEYWORD for one in parameters):
            arguments |= {key: key for key in offered if key not in arguments.values()}
        return arguments, of_the_run

    def _trainer_state(self, step: int) -> Any:
        from transformers import TrainerState

        return TrainerState(global_step=step, epoch=step / self._facts.steps_per_epoch, **self._facts.trainer_state)

    def _hint(self, error: BaseException, row: PromptRow) -> str:
        """For a function that takes a text for a list of messages."""
        if not isinstance(error, TypeError) or "string indices" not in str(error):
            return ""
        if not isinstance(self._function, rewards.TRLReward):
            return "; if it was written for TRL, put trl: before its file"
        return "; as in TRL, completions are messages only if the file's prompts are" * isinstance(row.prompt, str)

    def _wrong(self, problem: str) -> ConfigError:
        return ConfigError(f"{self._place}: {self._name} {problem}. Return a list with a number or None for each.")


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

    def added_to(self, verdicts: list[Verdict]) -> list[Verdict]:
        for column, values in self._extra.items():
            if len(values) != len(verdicts):
                raise CallFailed(f"gave log_extra {len(values)} values of {column!r} for {len(verdicts)} completions")
        for place, verdict in enumerate(verdicts):
            verdict.logged = {name: sum(values) / len(values) for name, values in self._metrics.items()}
            verdict.extra = {column: values[place] for column, values in self._extra.items()}
        return verdicts


async def _awaited(result: Any) -> Any:
    return await result


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _described(error: BaseException) -> str:
    traceback.print_exception(error)  # whole, in the log
    return f"{type(error).__name__}: {error}"[:300].encode(errors="backslashreplace").decode()


def _where(error: BaseException, file: str) -> str:
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    return f"{file}, line {lines[-1]}" if lines else file
