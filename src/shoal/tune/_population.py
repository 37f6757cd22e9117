"""Population-based training (Jaderberg et al., 2017): which trial copies which, and how the copy is changed."""

import math
import numbers
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from shoal.errors import ConfigError
from shoal.tune._schedulers import PopulationBasedTraining
from shoal.tune._search import Computed, Space, choice, copy_containers, is_domain, without_numpy


class Population:
    """A higher score is better, and trials are known by number. Its random choices depend on no order of events."""

    def __init__(self, settings: PopulationBasedTraining, seed: int) -> None:
        self.settings, self._seed = settings, seed
        self._scores: dict[int, float] = {}  # of the trials that have not ended
        self.times: dict[int, float] = {}
        """When each trial was last scored."""

    def is_due(self, number: int, time: float) -> bool:
        settings = self.settings
        return time >= max(settings.burn_in_period, self.times.get(number, 0) + settings.perturbation_interval)

    def score(self, number: int, time: float, score: float) -> None:
        self.times[number], self._scores[number] = time, -math.inf if math.isnan(score) else score

    def ended(self, number: int) -> None:
        self._scores.pop(number, None)

    def donor_for(self, number: int) -> int | None:
        """The trial that this one should copy, if it is among the poor."""
        ranked = sorted(self._scores, key=lambda other: (self._scores[other], other))
        count = min(math.ceil(len(ranked) * self.settings.quantile_fraction), len(ranked) // 2)
        good = [other for other in ranked[len(ranked) - count :] if self._scores[other] > -math.inf]
        return self._random("donor", number).choice(good) if good and number in ranked[:count] else None

    def explore(self, number: int, donor: int, config: dict[str, Any]) -> dict[str, Any]:
        """Returns a changed copy of the donor's config. The trial's time becomes the donor's."""
        mutations, generator = self.settings.hyperparam_mutations, self._random("config", number)
        changed: dict[str, Any] = self._mutated(copy_containers(config), mutations, generator)
        if (custom := self.settings.custom_explore_fn) and not isinstance(changed := custom(changed), dict):
            raise ConfigError(f"custom_explore_fn must return the config, not {changed!r}.")
        self.times[number] = self.times[donor]
        return dict(without_numpy(changed))

    def _random(self, purpose: str, number: int) -> random.Random:
        return random.Random(f"{self._seed}:{purpose}:{number}:{self.times[number]}")

    def _mutated(self, value: Any, mutation: Any, generator: random.Random) -> Any:
        if isinstance(mutation, Mapping):
            return value | {key: self._mutated(value[key], one, generator) for key, one in mutation.items()}
        resamples = generator.random() < self.settings.resample_probability
        if isinstance(mutation, Sequence):
            if resamples or value not in mutation:
                return generator.choice(mutation)
            return mutation[min(max(mutation.index(value) + generator.choice((-1, 1)), 0), len(mutation) - 1)]
        if not resamples and isinstance(value, numbers.Real):
            new = value * generator.choice(self.settings.perturbation_factors)
        elif is_domain(mutation):
            space = Space({"value": mutation})
            new = space.config(space.draw(generator.getrandbits(32), 0))["value"]
        else:
            new = mutation()
        return type(value)(round(new)) if type(value) in (int, bool) and isinstance(new, float) else new


def with_first_values(tree: Mapping[str, Any], mutations: Mapping[str, Any]) -> dict[str, Any]:
    """The search space, with a search for each of the mutations that it has no value for."""
    filled = dict(tree)
    for key, mutation in mutations.items():
        if isinstance(mutation, Mapping):
            if isinstance(inner := tree.get(key, {}), Mapping):
                filled[key] = with_first_values(inner, mutation)
        elif key not in tree:
            is_list = isinstance(mutation, Sequence)
            filled[key] = mutation if is_domain(mutation) else choice(mutation) if is_list else _drawn_by(mutation)
    return filled


def _drawn_by(function: Callable[[], Any]) -> Computed:
    return Computed(lambda: function())  # The function itself would get the config if it had an optional argument.
