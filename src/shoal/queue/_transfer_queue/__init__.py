"""TransferQueue's interface to the queue, so that a program written for it runs once its imports are changed."""

from typing import TYPE_CHECKING

from shoal._base import lazy_exports

if TYPE_CHECKING:
    from shoal.queue._transfer_queue.checkpoints import load_checkpoint, save_checkpoint
    from shoal.queue._transfer_queue.client import StorageKeyNotFoundError, TransferQueueClient
    from shoal.queue._transfer_queue.kv_calls import (
        async_kv_batch_get,
        async_kv_batch_get_by_meta,
        async_kv_batch_put,
        async_kv_clear,
        async_kv_list,
        async_kv_put,
        kv_batch_get,
        kv_batch_get_by_meta,
        kv_batch_put,
        kv_clear,
        kv_list,
        kv_put,
    )
    from shoal.queue._transfer_queue.kv_meta import KVBatchMeta
    from shoal.queue._transfer_queue.samplers import (
        BaseSampler,
        GRPOGroupNSampler,
        RankAwareSampler,
        SeqlenBalancedSampler,
        SequentialSampler,
    )
    from shoal.queue._transfer_queue.session import close, get_client, get_metrics_endpoint, init
    from shoal.queue._transfer_queue.streaming import (
        StreamingDataLoader,
        StreamingDataset,
        chunk_batch_fn,
        default_fetch_batch_fn,
    )
else:
    __getattr__ = lazy_exports(__name__)
