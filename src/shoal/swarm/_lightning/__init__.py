"""The Lightning strategy that trains with hivemind's optimizer."""

from shoal.swarm._lightning.scheduler import HiveMindScheduler
from shoal.swarm._lightning.strategy import HivemindStrategy
