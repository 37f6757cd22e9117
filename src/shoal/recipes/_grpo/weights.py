"""Weights on their way to samplers. They go through the queue: shared memory on its host, and TCP elsewhere."""

from collections.abc import Callable

from shoal.errors import StaleMetaError
from shoal.queue import QueueClient
from shoal.recipes._run import Weights

_INDEX, _LATEST, _PREFIX = "weights", "latest", "weights-"


class WeightStore:
    """It holds the latest version, and for a moment the one before. Several may publish the same one at once."""

    def __init__(self, client: QueueClient) -> None:
        self._client = client
        self._fetched: str | None = None

    def has(self, era: int, version: int) -> bool:
        return self._client.kv_list(_INDEX).get(_LATEST, {}).get("name") == _name(era, version)

    def publish(self, era: int, version: int, weights: Weights) -> None:
        client, name, count = self._client, _name(era, version), 0
        for count, chunk in enumerate(weights, 1):
            client.kv_put(str(count - 1), {key: tensor.detach().reshape(1, -1) for key, tensor in chunk.items()}, name)
        client.kv_put(_LATEST, {"mark": [None]}, _INDEX, tags={"name": name, "version": version, "chunks": count})
        for partition in client.list_partitions():
            if partition.startswith(_PREFIX) and partition != name:
                client.clear_partition(partition)

    def update(self, load: Callable[[Weights], None]) -> int:
        """Have `load` take the latest version, unless it has done so. Returns that version."""
        while True:
            latest = self._client.kv_list(_INDEX)[_LATEST]
            try:
                if latest["name"] != self._fetched:
                    self._fetched = None
                    load(self._client.kv_get(str(index), latest["name"]) for index in range(latest["chunks"]))
            except StaleMetaError:  # a newer one has replaced it
                continue
            self._fetched = latest["name"]
            return int(latest["version"])


def _name(era: int, version: int) -> str:
    return f"{_PREFIX}{era}-{version}"
