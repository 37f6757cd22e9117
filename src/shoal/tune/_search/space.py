"""Search spaces. A trial's *draws* give each dimension a number, a quantile, or the index of one of its values."""

import math
import numbers
import random
import statistics
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from shoal._base import check_count, check_positive, check_range, refuses
from shoal.errors import ConfigError

Draws = dict[str, int | float]
_MAX_DEPTH = 32
_MAX_VALUES = 1 << 20
_OTHERS_SEARCHES = ("ray.tune.search", "optuna.distributions", "hyperopt.")
_refuses_base = refuses(base=(10, "Every base gives the same distribution. Leave it out."))


class _Sampled:
    def sample(self) -> Any:
        """One value, drawn at random."""
        space = Space({"value": self})
        return space.config(space.draw(random.getrandbits(64), 0))["value"]


@dataclass(frozen=True)
class Options(_Sampled):
    kind: Literal["grid_search", "choice"]
    values: tuple[Any, ...]

    def draw(self, fraction: float) -> int:
        return int(fraction * len(self.values))

    def __repr__(self) -> str:
        return f"{self.kind}({list(self.values)!r})"


@dataclass(frozen=True)
class Range(_Sampled):
    kind: Literal["uniform", "loguniform", "randint"]
    lower: float
    upper: float

    def draw(self, fraction: float) -> float:
        if self.kind == "randint":
            return min(self.lower + int(fraction * (self.upper - self.lower)), self.upper - 1)
        if self.kind == "loguniform":
            value = math.exp(math.log(self.lower) * (1 - fraction) + math.log(self.upper) * fraction)
        else:
            value = self.lower * (1 - fraction) + self.upper * fraction
        return min(max(value, self.lower), self.upper)

    def __repr__(self) -> str:
        return f"{self.kind}({self.lower!r}, {self.upper!r})"


@dataclass(frozen=True)
class Distribution(_Sampled):
    """A range whose draw is a quantile, so that TPE searches it as it would `uniform(0, 1)`."""

    kind: str
    arguments: tuple[float, ...]
    """The two bounds, or the mean and the standard deviation. A third is what the value is a multiple of."""

    def draw(self, fraction: float) -> float:
        return fraction

    def value(self, quantile: float) -> float:
        (first, second), step = self.arguments[:2], next(iter(self.arguments[2:]), None)
        if self.kind.endswith("randn"):
            normal = first + second * statistics.NormalDist().inv_cdf(min(max(quantile, 1e-12), 1 - 1e-12))
            return normal if step is None else round(normal / step) * step
        lowest, highest = self.multiples()
        if self.kind == "qrandint":
            return Range("randint", lowest, highest + 1).draw(quantile) * (step or 1)
        if self.kind.endswith("randint"):
            return min(int(Range("loguniform", lowest, highest + 1).draw(quantile)), highest) * (step or 1)
        steps = Range("loguniform" if "log" in self.kind else "uniform", lowest, highest).draw(quantile)
        return round(steps) * (step or 1.0)

    def multiples(self) -> tuple[int, int]:
        """The lowest and the highest value, in steps. Whole numbers in steps of 1 leave out the upper bound."""
        lower, upper, step = (*self.arguments, 1)[:3]
        is_open = self.kind.endswith("randint") and step == 1
        return math.ceil(round(lower / step, 9)), math.floor(round(upper / step, 9)) - is_open

    def __repr__(self) -> str:
        return f"{self.kind}{self.arguments!r}"


@dataclass(frozen=True)
class Computed:
    """It has no draw, and stays in a config until `with_computed` replaces it."""

    function: Callable[..., Any]

    def __repr__(self) -> str:
        return f"sample_from({getattr(self.function, '__name__', type(self.function).__name__)})"


Domain = Options | Range | Distribution


def is_domain(value: object) -> bool:
    return isinstance(value, Domain)


def grid_search(values: Iterable[Any]) -> Options:
    """Try every one of these values, crossed with every other grid, `num_samples` times."""
    return _options("grid_search", values)


def choice(categories: Iterable[Any]) -> Options:
    """Draw one of these values for each trial. They may hold further ranges and choices."""
    return _options("choice", categories)


def uniform(lower: float, upper: float) -> Range:
    """Draw a float from `lower` to `upper`."""
    return _range("uniform", lower, upper)


@_refuses_base
def loguniform(lower: float, upper: float) -> Range:
    """Draw a float from `lower` to `upper`, as likely in each decade as in the next."""
    return _range("loguniform", lower, upper)


def randint(lower: int, upper: int) -> Range:
    """Draw an int from `lower` up to, but not including, `upper`."""
    return _range("randint", lower, upper)


def quniform(lower: float, upper: float, q: float) -> Distribution:
    """As `uniform`, rounded to a multiple of `q`."""
    return _in_steps("quniform", _range("uniform", lower, upper), q)


@_refuses_base
def qloguniform(lower: float, upper: float, q: float) -> Distribution:
    """As `loguniform`, rounded to a multiple of `q`."""
    return _in_steps("qloguniform", _range("loguniform", lower, upper), q)


def qrandint(lower: int, upper: int, q: int = 1) -> Distribution:
    """Draw a multiple of `q` from `lower` to `upper`. That includes `upper`, unless `q` is 1."""
    return _in_steps("qrandint", _range("randint", lower, upper), q)


@_refuses_base
def lograndint(lower: int, upper: int) -> Distribution:
    """As `randint`, but as likely in each decade as in the next."""
    return qlograndint(lower, upper, 1)


@_refuses_base
def qlograndint(lower: int, upper: int, q: int) -> Distribution:
    """As `qrandint`, but as likely in each decade as in the next."""
    check_count("The lower bound of lograndint", lower)
    return _in_steps("qlograndint", _range("randint", lower, upper), q)


def randn(mean: float = 0.0, sd: float = 1.0) -> Distribution:
    """Draw a float from the normal distribution with this mean and standard deviation."""
    check_range("randn's sd", sd)
    if not isinstance(mean, numbers.Real) or not math.isfinite(mean):
        raise ConfigError(f"randn's mean must be a finite number, not {mean!r}.")
    return Distribution("randn", (float(mean), float(sd)))


def qrandn(mean: float, sd: float, q: float) -> Distribution:
    """As `randn`, rounded to a multiple of `q`."""
    check_positive("qrandn's q", q)
    return Distribution("qrandn", (*randn(mean, sd).arguments, float(q)))


def sample_from(func: Callable[..., Any]) -> Computed:
    """Call `func(config)` once for each trial, in the tuner's process. It may read the config's other values."""
    if not callable(func):
        raise ConfigError(f"sample_from takes a function, not {func!r}.")
    return Computed(func)


def _in_steps(kind: str, bounds: Range, step: Any) -> Distribution:
    whole = bounds.kind == "randint"
    (check_count if whole else check_positive)(f"{kind}'s q", step)
    domain = Distribution(kind, (bounds.lower, bounds.upper, int(step) if whole else float(step)))
    lowest, highest = domain.multiples()
    if lowest > highest:
        raise ConfigError(f"{domain} is empty, since no multiple of {step} is between its bounds. Lower q.")
    return domain


def _options(kind: Literal["grid_search", "choice"], given: Any) -> Options:
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        raise ConfigError(f"{kind} takes a list of values, not {given!r}.")
    if isinstance(given, set | frozenset):
        given = sorted(given, key=repr)  # a set's order differs between processes
    listed = given.tolist() if hasattr(given, "tolist") else given
    values = tuple(value for value, _ in zip(listed, range(_MAX_VALUES + 1), strict=False))
    if not values:
        raise ConfigError(f"{kind} is empty, so there is nothing to try. Give it at least one value.")
    if len(values) > _MAX_VALUES:
        raise ConfigError(f"{kind} has over {_MAX_VALUES:,} values. Use randint or uniform.")
    return Options(kind, values)


def _range(kind: Literal["uniform", "loguniform", "randint"], lower: Any, upper: Any) -> Range:
    whole = kind == "randint"
    for bound in (lower, upper):
        fits = isinstance(bound, numbers.Integral if whole else numbers.Real) and not isinstance(bound, bool)
        if not (fits and abs(bound) < (1 << 63 if whole else math.inf)):
            raise ConfigError(f"{kind} takes two {'whole' if whole else 'finite'} numbers, not {bound!r}.")
    if lower > upper:
        raise ConfigError(f"{kind}({lower!r}, {upper!r}) is reversed: its lower bound is above its upper. Swap them.")
    domain = Range(kind, int(lower), int(upper)) if whole else Range(kind, float(lower), float(upper))
    if kind == "loguniform" and lower <= 0:
        raise ConfigError(f"{domain} needs a lower bound above 0. Raise it, or use uniform.")
    if kind == "randint" and lower == upper:
        raise ConfigError(f"{domain} is empty, since the upper bound is left out. Raise that by one.")
    return domain


class Space:
    """Dicts, lists and tuples with domains among their values. A dimension's name is its path, as in "opt/lr"."""

    def __init__(self, tree: Mapping[str, Any]) -> None:
        if not isinstance(tree, Mapping):
            raise ConfigError(f"param_space must be a dict, not {tree!r}.")
        self.tree = dict(tree)
        self.dimensions: dict[str, Domain] = {}
        _replace(self.tree, (), self._add)
        self._grids = {
            name: len(domain.values)
            for name, domain in self.dimensions.items()
            if isinstance(domain, Options) and domain.kind == "grid_search"
        }
        self.grid_size = math.prod(self._grids.values())
        self.first_grid_fastest = True
        """Whether the grid with the first name changes from each trial to the next, or that with the last."""

    def grid_point(self, number: int) -> Draws:
        """Trials go through the whole grid before they sample any point of it again."""
        point: Draws = {}
        for name, size in sorted(self._grids.items(), reverse=not self.first_grid_fastest):
            number, point[name] = divmod(number, size)
        return point

    def draw(self, seed: int, number: int) -> Draws:
        """Each draw depends on the seed, the trial's number and the dimension's name alone."""
        drawn = {
            name: domain.draw(random.Random(f"{seed}:{number}:{name}").random())
            for name, domain in self.dimensions.items()
        }
        return drawn | self.grid_point(number)

    def config(self, draws: Draws) -> dict[str, Any]:
        return dict(self._fill(draws, {}))

    def searched(self, draws: Draws) -> dict[str, Any]:
        """The part of the config that differs between trials, by name."""
        found: dict[str, Any] = {}
        self._fill(draws, found)
        return {name: value for name, value in found.items() if "[" not in name}

    def _fill(self, draws: Draws, found: dict[str, Any]) -> Any:
        def value(path: tuple[str, ...], domain: Domain) -> Any:
            drawn = draws[name := "/".join(path)]
            if isinstance(domain, Options):
                drawn = _replace(domain.values[int(drawn)], (*path, f"[{drawn}]"), value)
            elif isinstance(domain, Distribution):
                drawn = domain.value(drawn)
            found[name] = drawn
            return drawn

        return _replace(self.tree, (), value)

    def _add(self, path: tuple[str, ...], domain: Domain, *, within: bool = False) -> Domain:
        if (name := "/".join(path)) in self.dimensions:
            raise ConfigError(f"param_space has two entries whose path is {name!r}. Rename one.")
        if within and domain.kind == "grid_search":
            raise ConfigError(f"{name} is a grid_search inside another's values. Use choice, or list every value.")
        self.dimensions[name] = domain
        for index, value in enumerate(domain.values if isinstance(domain, Options) else ()):
            _replace(value, (*path, f"[{index}]"), lambda path, inner: self._add(path, inner, within=True))
        return domain


def _replace(value: Any, path: tuple[str, ...], replacement: Callable[[tuple[str, ...], Domain], Any]) -> Any:
    """The value with each domain replaced. What holds no domain stays the same object."""
    if isinstance(value, dict) and value.keys() == {"grid_search"} and path:  # Ray Tune's other spelling
        value = grid_search(value["grid_search"])
    if isinstance(value, Domain):
        return replacement(path, value)
    if type(value).__module__.startswith(_OTHERS_SEARCHES):
        raise ConfigError(
            f"Shoal does not support {type(value).__module__}.{type(value).__name__}, which param_space has for "
            f"{'/'.join(path)}. Use shoal.tune's function for it, such as uniform, quniform, choice or sample_from."
        )
    if not isinstance(value, dict | list | tuple):
        return value
    if len(path) >= _MAX_DEPTH:
        raise ConfigError(f"param_space is nested over {_MAX_DEPTH} deep at {'/'.join(path[:4])}, or holds itself.")
    before = dict(value.items() if isinstance(value, dict) else enumerate(value))
    after = {key: _replace(item, (*path, str(key)), replacement) for key, item in before.items()}
    if all(after[key] is item for key, item in before.items()):
        return value
    if isinstance(value, dict):
        return after
    return type(value)(*after.values()) if hasattr(value, "_fields") else type(value)(after.values())
