"""The searchers, where a Ray Tune script imports them from."""

from shoal._base import refusing_names, stand_in_for
from shoal.tune._config import ConcurrencyLimiter, OptunaSearch
from shoal.tune._search import grid_search
from shoal.tune._unsupported import SEARCHERS

__all__ = ["ConcurrencyLimiter", "OptunaSearch", "grid_search"]
__getattr__ = refusing_names(__name__, SEARCHERS)
stand_in_for(__name__, "ax basic_variant bayesopt bohb concurrency_limiter hebo hyperopt nevergrad optuna zoopt")
