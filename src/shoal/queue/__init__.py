"""The sample queue: a table whose rows are samples, and whose columns are filled in by different processes."""

from typing import TYPE_CHECKING

from shoal._base import lazy_exports, refusing_names, stand_in_for
from shoal.errors import EndOfPartition, QueueClosedError, QueueTimeoutError, RowsLostError, StaleMetaError

if TYPE_CHECKING:
    from shoal.queue._client import BatchMeta, MaxStaleness, QueueClient, TokenBalanced, WholeGroups, connect
    from shoal.queue._dataset import QueueDataset
    from shoal.queue._sample_queue import SampleQueue
    from shoal.queue._stats import QueueStats, ShardStats, TaskStatus
    from shoal.queue._transfer_queue import (
        BaseSampler,
        GRPOGroupNSampler,
        KVBatchMeta,
        RankAwareSampler,
        SeqlenBalancedSampler,
        SequentialSampler,
        StorageKeyNotFoundError,
        StreamingDataLoader,
        StreamingDataset,
        TransferQueueClient,
        async_kv_batch_get,
        async_kv_batch_get_by_meta,
        async_kv_batch_put,
        async_kv_clear,
        async_kv_list,
        async_kv_put,
        chunk_batch_fn,
        close,
        default_fetch_batch_fn,
        get_client,
        get_metrics_endpoint,
        init,
        kv_batch_get,
        kv_batch_get_by_meta,
        kv_batch_put,
        kv_clear,
        kv_list,
        kv_put,
        load_checkpoint,
        save_checkpoint,
    )
else:
    __getattr__ = refusing_names(
        __name__,
        {
            "TransferQueueController SimpleStorageUnit process_zmq_server_info ZMQServerInfo get_placement_group": (
                "init() starts the queue's processes, and get_client() connects to them."
            ),
            "StorageManager StorageManagerFactory KVStorageManager AsyncSimpleStorageManager StorageClientFactory "
            "StorageKVClient": "The queue has one backend, its own shards.",
            "AsyncTransferQueueClient": "Use TransferQueueClient, which has the async_ calls too.",
            "get_logger": "Use logging.getLogger.",
        },
        lazy_exports(__name__),
    )

__all__ = [
    "BaseSampler",
    "BatchMeta",
    "EndOfPartition",
    "GRPOGroupNSampler",
    "KVBatchMeta",
    "MaxStaleness",
    "QueueClient",
    "QueueClosedError",
    "QueueDataset",
    "QueueStats",
    "QueueTimeoutError",
    "RankAwareSampler",
    "RowsLostError",
    "SampleQueue",
    "SeqlenBalancedSampler",
    "SequentialSampler",
    "ShardStats",
    "StaleMetaError",
    "StorageKeyNotFoundError",
    "StreamingDataLoader",
    "StreamingDataset",
    "TaskStatus",
    "TokenBalanced",
    "TransferQueueClient",
    "WholeGroups",
    "async_kv_batch_get",
    "async_kv_batch_get_by_meta",
    "async_kv_batch_put",
    "async_kv_clear",
    "async_kv_list",
    "async_kv_put",
    "chunk_batch_fn",
    "close",
    "connect",
    "default_fetch_batch_fn",
    "get_client",
    "get_metrics_endpoint",
    "init",
    "kv_batch_get",
    "kv_batch_get_by_meta",
    "kv_batch_put",
    "kv_clear",
    "kv_list",
    "kv_put",
    "load_checkpoint",
    "save_checkpoint",
]
stand_in_for(__name__, "client controller dataloader interface metadata sampler storage")
stand_in_for(__name__, "utils utils.common utils.logging_utils utils.zmq_utils")
