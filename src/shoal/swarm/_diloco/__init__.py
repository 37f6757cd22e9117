"""Low-communication training for the recipes: DiLoCo (Douillard et al., 2023), with no fixed set of peers.

A run's driver has a `Peer`, which holds the swarm's state and talks to other peers. Its workers have a `SwarmHook`.
"""

from typing import TYPE_CHECKING

from shoal._base import lazy_exports

if TYPE_CHECKING:
    from shoal.swarm._diloco.loop_hook import SwarmHook
    from shoal.swarm._diloco.peer import RoundConfig
    from shoal.swarm._diloco.service import PeerService, has_met_peers
else:
    __getattr__ = lazy_exports(__name__)
