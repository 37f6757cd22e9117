"""The Lightning strategy that trains with hivemind's optimizer."""

from typing import TYPE_CHECKING

from shoal._base import lazy_exports

if TYPE_CHECKING:
    from shoal.swarm._lightning.scheduler import HiveMindScheduler
    from shoal.swarm._lightning.strategy import HivemindStrategy
else:
    __getattr__ = lazy_exports(__name__)
