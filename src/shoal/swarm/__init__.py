"""Training between peers that have no cluster in common. hivemind is imported only when a swarm is joined."""

from shoal.swarm._scheduler import HiveMindScheduler
from shoal.swarm._strategy import HivemindStrategy

__all__ = ["HiveMindScheduler", "HivemindStrategy"]
