"""Training between peers that have no cluster in common. hivemind is imported only when a swarm is joined."""

from typing import TYPE_CHECKING

from shoal._base import lazy_exports
from shoal.swarm._lightning import HiveMindScheduler, HivemindStrategy

if TYPE_CHECKING:
    from shoal.swarm._addresses import addresses
    from shoal.swarm._diloco import PeerService, RoundConfig, SwarmHook, has_met_peers
    from shoal.swarm._secret import make_secret
else:
    __getattr__ = lazy_exports(__name__)

__all__ = ["HiveMindScheduler", "HivemindStrategy"]
