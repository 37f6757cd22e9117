"""What to try next, and what to give up. Random search needs no more than the space; the rest is Optuna's."""

from typing import Any, Literal

from shoal.tune._config import TuneConfig
from shoal.tune._search.space import Draws, Space

Outcome = Literal["finished", "pruned", "stopped", "failed"]


class Search:
    """Trials are known by their numbers."""

    def __init__(self, space: Space, config: TuneConfig) -> None:
        self._space, self._config = space, config

    def propose(self, number: int) -> Draws:
        return self._space.draw(self._config.seed, number)

    def recall(self, number: int, draws: Draws, rows: list[dict[str, Any]]) -> None:
        """An earlier `fit()` began this trial."""

    def judge(self, number: int, row: dict[str, Any], count: int) -> Outcome | None:
        """How the trial should end, if this report, its `count`-th, is to be its last."""
        return None

    def ended(self, number: int, outcome: Outcome, rows: list[dict[str, Any]]) -> None:
        """It will not run again."""


def search_for(space: Space, config: TuneConfig, begun: int) -> Search:
    if not (config._tpe or config._halving):
        return Search(space, config)
    from shoal.tune._search.optuna_study import Study  # which takes a second

    return Study(space, config, begun)
