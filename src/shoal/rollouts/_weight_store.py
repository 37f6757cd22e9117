"""Weights on their way to samplers. They go through the queue: shared memory on its host, and TCP elsewhere."""

from collections.abc import Callable

import torch

from shoal.errors import StaleMetaError
from shoal.queue import QueueClient
from shoal.rollouts._sampler import Weights

_INDEX, _LATEST, _PREFIX = "weights", "latest", "weights-"


class WeightStore:
    """Holds the latest version, and for a moment the one before. Several workers may publish the same one at once."""

    def __init__(self, client: QueueClient) -> None:
        self._client = client
        self._loaded: str | None = None

    def has(self, restart_count: int, version: int) -> bool:
        return self._client.kv_list(_INDEX).get(_LATEST, {}).get("name") == _name(restart_count, version)

    def publish(self, restart_count: int, version: int, weights: Weights, dtype: str) -> None:
        client, name, count = self._client, _name(restart_count, version), 0
        for count, chunk in enumerate(weights, 1):
            rows = {key: tensor.detach().to(getattr(torch, dtype)).reshape(1, -1) for key, tensor in chunk.items()}
            client.kv_put(str(count - 1), rows, name)
        client.kv_put(_LATEST, {"mark": [None]}, _INDEX, tags={"name": name, "version": version, "chunks": count})
        for partition in client.list_partitions():
            if partition.startswith(_PREFIX) and partition != name:
                client.clear_partition(partition)

    def update(self, load: Callable[[Weights], None]) -> int:
        """Calls `load` with the latest version, unless it has had that one. Returns the version."""
        while True:
            latest = self._client.kv_list(_INDEX)[_LATEST]
            try:
                if latest["name"] != self._loaded:
                    self._loaded = None
                    load(self._client.kv_get(str(index), latest["name"]) for index in range(latest["chunks"]))
            except StaleMetaError:  # a newer one has replaced it
                continue
            self._loaded = latest["name"]
            return int(latest["version"])


def _name(restart_count: int, version: int) -> str:
    return f"{_PREFIX}{restart_count}-{version}"
