"""The sample queue: a table whose rows are samples, and whose columns are filled in by different processes."""

from typing import TYPE_CHECKING

from shoal._base import lazy_exports
from shoal.errors import EndOfPartition, QueueClosedError, QueueTimeoutError, RowsLostError, StaleMetaError

if TYPE_CHECKING:
    from shoal.queue._client import BatchMeta, MaxStaleness, QueueClient, TokenBalanced, WholeGroups, connect
    from shoal.queue._dataset import QueueDataset
    from shoal.queue._sample_queue import SampleQueue
    from shoal.queue._stats import QueueStats, ShardStats, TaskStatus
else:
    __getattr__ = lazy_exports(__name__)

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
