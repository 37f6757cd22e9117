"""Random search, which stops no trial early. `Study` overrides these methods for TPE and successive halving."""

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

    def early_end(self, number: int, row: dict[str, Any], count: int) -> Outcome | None:
        """How the trial should end, if this report, its `count`-th, is to be its last."""
        return None

    def ended(self, number: int, outcome: Outcome, rows: list[dict[str, Any]]) -> None:
        """The trial will not run again."""
