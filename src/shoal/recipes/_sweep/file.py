"""A sweep's file: a recipe's `--config` file in which any value may be a search, and a `[tune]` table."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from shoal import tune
from shoal.errors import ConfigError
from shoal.recipes._api import RECIPES
from shoal.recipes._parse_settings import Setting, about, check_table, nearest, parse_toml, settings_of
from shoal.recipes._run import ALIASES, Recipe

_SHARED_BY_TRIALS = ("out", "cluster", "interface", "encrypt_bulk")
_LISTS = {"grid": tune.grid_search, "grid_search": tune.grid_search, "choice": tune.choice}
_RANGES: dict[str, Any] = {"uniform": tune.uniform, "loguniform": tune.loguniform, "randint": tune.randint}
_ALIASES = {"samples": "num_samples", "trials": "num_samples", "search": "search_alg", "direction": "mode"}


@dataclass(frozen=True, kw_only=True)
class TuneTable:
    recipe: Annotated[str | None, about("by default, the one that the other settings imply")] = None
    metric: Annotated[str | None, about("a key of metrics.jsonl")] = None
    mode: Annotated[Literal["min", "max"] | None, about("which end is best")] = None
    num_samples: Annotated[int, about("trials for each point of the grid", ge=-1)] = 1
    max_concurrent_trials: Annotated[int | None, about("by default, as many as fit", ge=1)] = None
    time_budget_s: Annotated[float | None, about("save and stop after this long", gt=0)] = None
    seed: Annotated[int, about("fixes the random draws", ge=0, le=2**63 - 1)] = 0
    search_alg: Annotated[Literal["random", "tpe"], about("how configs are chosen")] = "random"
    n_startup_trials: Annotated[int, about("random trials before TPE takes over", ge=1)] = 10
    scheduler: Annotated[Literal["asha"] | None, about("stop poor trials early")] = None
    grace_period: Annotated[int, about("the step of the first rung", ge=1)] = 10
    reduction_factor: Annotated[int, about("one in this many passes a rung", ge=2)] = 4


@dataclass(frozen=True)
class SweepFile:
    recipe: Recipe
    space: dict[str, Any]
    """The settings of each trial's run."""
    shared: dict[str, Any]
    """The settings that say where the sweep is, and what it runs on."""
    tuning: tune.TuneConfig


def read_sweep(path: Path, out: str | None) -> SweepFile:
    table = parse_toml(path, "the sweep file")
    if not isinstance(own := table.pop("tune", {}), dict):
        raise ConfigError(f"{path}: tune must be a table. Write [tune] on a line, and the sweep's settings below it.")
    of_runs = {name for recipe in RECIPES.values() for name in settings_of(recipe.config)}
    for key in own.keys() & of_runs - settings_of(TuneTable).keys():
        raise ConfigError(f"{path}: {key} is a setting of the runs. Move it above the line [tune].")
    for key in table.keys() & settings_of(TuneTable).keys() - of_runs:
        raise ConfigError(f"{path}: {key} is a setting of the sweep. Move it below a line [tune], at the end.")
    options = TuneTable(**check_table(f"{path}, [tune]", own, TuneTable, _ALIASES))
    keys = set(map(str.lower, table))
    implied = "distill" if "teacher" in keys else "grpo" if keys & {"reward", "env"} else "sft"
    implied = "dpo" if implied == "sft" and keys & {"beta", "chosen_column", "rejected_column"} else implied
    if (recipe := RECIPES.get(options.recipe or implied)) is None:
        raise ConfigError(f"{path}, [tune]: recipe must be one of {', '.join(RECIPES)}, not {options.recipe!r}.")
    space = check_table(str(path), table, recipe.config, ALIASES, _domain) | ({"out": out} if out else {})
    if missing := [name for name in ("model", "data", "out") if name not in space]:
        raise ConfigError(f'{path} must give {", ".join(missing)}, in a line such as: {missing[0]} = "..."')
    if "swarm" in space:
        raise ConfigError(f"{path}: a sweep's trials train different things, and cannot share a swarm. Remove swarm.")
    shared = {name: space.pop(name) for name in _SHARED_BY_TRIALS if name in space}
    return SweepFile(recipe, space, shared, _tuning(path, options, space))


def _domain(setting: Setting, table: dict[str, Any], where: str) -> Any:
    if setting.name in _SHARED_BY_TRIALS:
        raise ConfigError(f"{where} is the whole sweep's, and cannot be searched. Give it one value.")
    kind, values = next(iter(table.items()), ("grid", None))
    if kind not in _LISTS | _RANGES:
        guess = nearest(kind, _LISTS | _RANGES, {})
        raise ConfigError(f"{where}: there is no search {kind!r}. The nearest is {guess!r}.")
    if len(table) > 1 or not isinstance(values, list) or (kind in _RANGES and len(values) != 2):
        raise ConfigError(f"{where} must be one search, as in {{ grid = [1, 2, 4] }} or {{ uniform = [0, 0.1] }}.")
    if kind in _LISTS:
        values = [setting.check(value, where) for value in values]
    elif setting.type is not float and not (kind == "randint" and (setting.type is int or setting.name == "workers")):
        fix = "randint, grid or choice" if setting.type is int else "grid or choice"
        raise ConfigError(f"{where} cannot take the values of {kind}. Use {fix}.")
    try:
        domain = _LISTS[kind](values) if kind in _LISTS else _RANGES[kind](*values)
    except ConfigError as error:
        raise ConfigError(f"{where}: {error}") from None
    for bound in (values[0], values[1] - (kind == "randint")) if kind in _RANGES else ():
        setting.check(bound, where)
    return domain


def _tuning(path: Path, options: TuneTable, space: dict[str, Any]) -> tune.TuneConfig:
    aim = "reward" if space.keys() & {"reward", "env"} and "teacher" not in space else "loss"
    if not isinstance(space.get("beta", 0.0), float):
        aim = "reward_accuracy"  # DPO's loss has another scale for each beta.
    metric = options.metric or ("eval_" if "eval_data" in space else "") + aim
    usual: Any = {"loss": "min", "reward": "max", "reward_accuracy": "max"}.get(
        metric.removeprefix("eval_").partition("/")[0]
    )
    if (mode := options.mode or usual) is None:
        raise ConfigError(f'{path}: is a lower or a higher {metric} better? Add mode = "min" or "max" to [tune].')
    if metric.startswith("eval_") and "eval_data" not in space:
        raise ConfigError(f"{path}: the metric {metric} needs eval_data, since no rows are held out unless given.")
    if metric.startswith("eval_") and options.scheduler and not space.keys() & {"eval_every", "keep_best"}:
        raise ConfigError(f"{path}: the scheduler would see {metric} only when a trial ends. Set eval_every.")
    rungs: dict[str, Any] = {"grace_period": options.grace_period, "reduction_factor": options.reduction_factor}
    return tune.TuneConfig(
        metric=metric,
        mode=mode,
        num_samples=options.num_samples,
        max_concurrent_trials=options.max_concurrent_trials,
        search_alg=tune.OptunaSearch(options.n_startup_trials) if options.search_alg == "tpe" else None,
        scheduler=tune.ASHAScheduler(time_attr="step", **rungs) if options.scheduler else None,
        time_budget_s=options.time_budget_s,
        seed=options.seed,
    )
