"""hivemind's DHT, with a secret, and with its tasks kept from the garbage collector."""

import asyncio
from typing import Any

import hivemind.dht.node
from hivemind.p2p import P2P

from shoal.swarm._guard import guarded_p2p


class SwarmDHT(hivemind.DHT):  # type: ignore[misc]
    """Given a secret, its own traffic and that of the averagers that use it is for members only."""

    def __init__(self, secret: str | None, **options: Any) -> None:
        self._p2p_class = P2P if secret is None else guarded_p2p(secret)
        super().__init__(**options)
        self.run_coroutine(_keep_tasks)

    def run(self) -> None:
        hivemind.dht.node.P2P = self._p2p_class  # this is the DHT's own process, in which nothing else runs
        super().run()

    async def replicate_p2p(self) -> P2P:
        """Each averager calls this as its process starts."""
        await _keep_tasks()
        p2p = await super().replicate_p2p()
        p2p.__class__ = self._p2p_class
        return p2p


async def _keep_tasks(*_: object) -> None:
    """hivemind keeps no reference to most, and one that is collected while it reads a stream never answers."""
    kept = set[asyncio.Task[Any]]()

    def create(loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
        kept.add(task := asyncio.Task(coroutine, loop=loop, **options))
        task.add_done_callback(kept.discard)
        return task

    asyncio.get_running_loop().set_task_factory(create)
