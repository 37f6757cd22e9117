"""Joining a swarm through hivemind's DHT, which here asks for the swarm's secret."""

import asyncio
import logging
import re
from typing import Any

import hivemind.dht.node
from hivemind.p2p import P2P, P2PDaemonError

from shoal.errors import ClusterError
from shoal.swarm._addresses import P2P_DEFAULTS
from shoal.swarm._secret import p2p_with_secret

_log = logging.getLogger("shoal")


class SwarmDHT(hivemind.DHT):  # type: ignore[misc]
    """Given a secret, its own traffic and that of the averagers that use it is for members only."""

    def __init__(self, secret: str | None, **options: Any) -> None:
        self._p2p_class = P2P if secret is None else p2p_with_secret(secret)
        super().__init__(**options)
        self.run_coroutine(_keep_tasks)

    def run(self) -> None:
        hivemind.dht.node.P2P = self._p2p_class  # this is the DHT's own process, in which nothing else runs
        super().run()

    def shutdown(self) -> None:
        """After its grace period hivemind only sends SIGTERM, which Lightning's handler in the fork would swallow."""
        super().shutdown()
        self.kill()
        self.join()

    async def replicate_p2p(self) -> P2P:
        """Each averager calls this as its process starts."""
        await _keep_tasks()
        p2p = await super().replicate_p2p()
        p2p.__class__ = self._p2p_class
        return p2p


async def _keep_tasks(*_: object) -> None:
    """hivemind keeps no reference to most tasks, and one that is collected while it reads a stream never answers."""
    kept = set[asyncio.Task[Any]]()

    def create(loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
        kept.add(task := asyncio.Task(coroutine, loop=loop, **options))
        task.add_done_callback(kept.discard)
        return task

    asyncio.get_running_loop().set_task_factory(create)


def join(secret: str | None, options: dict[str, Any]) -> hivemind.DHT:
    peers, hosts = options["initial_peers"], options["host_maddrs"]
    relays = {"use_relay": True, "auto_nat": True} if options.get("use_auto_relay") else {}
    try:
        dht = SwarmDHT(secret, start=True, **P2P_DEFAULTS | relays | options)
    except P2PDaemonError as error:
        if peers and re.search("bootstrap|failed to start in", str(error)):
            fix = "Check that one is running, and that its port is open to this machine."
            raise ClusterError(f"Cannot reach any of the initial peers: {', '.join(peers)}. {fix}") from error
        raise ClusterError(f"Cannot listen on {', '.join(hosts)}: {error}. Choose other host_maddrs.") from error
    except RuntimeError as error:
        if "bootstrap failed" not in str(error):
            raise
        raise ClusterError(
            f"None of the initial peers let this one in: {', '.join(peers)}. Give every peer the same secret."
        ) from error
    if len(peers) > 1:
        reached = dht.run_coroutine(_connected)
        if missing := [peer for peer in peers if peer.rpartition("/")[2] not in reached]:
            _log.warning("Joined the swarm, but cannot reach %s.", ", ".join(missing))
    return dht


async def _connected(dht: hivemind.DHT, node: Any) -> list[str]:
    return [str(peer.peer_id) for peer in await node.p2p.list_peers()]
