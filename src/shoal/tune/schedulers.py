"""The schedulers, where a Ray Tune script imports them from and with Ray Tune's defaults."""

from dataclasses import dataclass

from shoal._base import refusing_names, stand_in_for
from shoal.tune._schedulers import ASHAScheduler as _Unlimited
from shoal.tune._schedulers import MedianStoppingRule, PopulationBasedTraining, refuses_brackets
from shoal.tune._unsupported import SCHEDULERS

__all__ = ["ASHAScheduler", "AsyncHyperBandScheduler", "MedianStoppingRule", "PopulationBasedTraining"]


@refuses_brackets
@dataclass(frozen=True, kw_only=True)
class AsyncHyperBandScheduler(_Unlimited):
    """An `ASHAScheduler` whose `max_t` is 100 by default, as in Ray Tune."""

    max_t: float | None = 100


ASHAScheduler = AsyncHyperBandScheduler
__getattr__ = refusing_names(__name__, SCHEDULERS)
stand_in_for(__name__, "async_hyperband hb_bohb hyperband median_stopping_rule pb2 pbt")
