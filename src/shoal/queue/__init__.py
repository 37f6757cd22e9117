"""The sample queue: a table whose rows are samples, and whose columns are filled in by different stages."""

from typing import TYPE_CHECKING

from shoal._base.lazy import lazy_names
from shoal.errors import EndOfPartition, QueueClosedError, QueueTimeoutError, RowsLostError, StaleMetaError

if TYPE_CHECKING:
    from shoal.queue._client import QueueClient, connect
    from shoal.queue._dataset import QueueDataset
    from shoal.queue._meta import BatchMeta
    from shoal.queue._queue import SampleQueue
    from shoal.queue._samplers import MaxStaleness, TokenBalanced, WholeGroups
    from shoal.queue._stats import QueueStats, ShardStats, TaskStatus

__all__ = [
    "BatchMeta",
    "EndOfPartition",
    "MaxStaleness",
    "QueueClient",
    "QueueClosedError",
    "QueueDataset",
    "QueueStats",
    "QueueTimeoutError",
    "RowsLostError",
    "SampleQueue",
    "ShardStats",
    "StaleMetaError",
    "TaskStatus",
    "TokenBalanced",
    "WholeGroups",
    "connect",
]

# On first use, so that the controller and the shards need neither NumPy nor torch.
_LAZY = {
    "_client": ("QueueClient", "connect"),
    "_dataset": ("QueueDataset",),
    "_meta": ("BatchMeta",),
    "_queue": ("SampleQueue",),
    "_samplers": ("MaxStaleness", "TokenBalanced", "WholeGroups"),
    "_stats": ("QueueStats", "ShardStats", "TaskStatus"),
}

if not TYPE_CHECKING:
    __getattr__ = lazy_names(__name__, {name: module for module, names in _LAZY.items() for name in names})
