"""How a process finds the queue that another has started with `init`: through Ray, or else through its environment."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

from shoal.queue._transfer_queue.config import Config, address_in

_VARIABLE = "SHOAL_QUEUE_ADDRESS"
# Programs for TransferQueue look this actor up themselves, to call its `get_config`.
_ACTOR = {"name": "TransferQueueController", "namespace": "transfer_queue"}


class _ConfigHolder:
    def __init__(self, config: Config) -> None:
        self._config = config

    def get_config(self) -> Config:
        return self._config


class Announcement:
    """Tells this process's later children, and every process of its Ray cluster, where the queue is."""

    def __init__(self) -> None:
        self._actor: Any = None

    def publish(self, config: Config) -> bool:
        """Return False if another process of the Ray cluster has published a queue first."""
        if (ray := _joined_ray()) is not None:
            try:
                self._actor = ray.remote(_ConfigHolder).options(num_cpus=0, **_ACTOR).remote(config)
            except ValueError:
                return False
        os.environ[_VARIABLE] = address_in(config)
        return True

    def withdraw(self) -> None:
        os.environ.pop(_VARIABLE, None)
        if (ray := _joined_ray()) is not None and self._actor is not None:
            with contextlib.suppress(ray.exceptions.RayError, ValueError):  # It ended with an earlier cluster.
                ray.kill(self._actor)


def published_addresses() -> Iterator[str]:
    """Yield the addresses at which a queue has been announced. It may have ended since."""
    if _VARIABLE in os.environ:
        yield os.environ[_VARIABLE]
    if (ray := _joined_ray()) is not None:
        try:
            config = ray.get(ray.get_actor(**_ACTOR).get_config.remote())
        except (ValueError, ray.exceptions.RayActorError):
            return
        yield address_in(config)


def _joined_ray() -> Any:
    ray = sys.modules.get("ray")
    return ray if ray is not None and ray.is_initialized() else None
