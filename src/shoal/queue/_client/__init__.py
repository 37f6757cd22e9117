"""The part of the queue that runs in producers and consumers."""

from typing import TYPE_CHECKING

from shoal._base import lazy_exports

if TYPE_CHECKING:
    from shoal.queue._client.batch_meta import BatchMeta
    from shoal.queue._client.client import QueueClient, connect
    from shoal.queue._client.controller_link import format_address
    from shoal.queue._client.dataset import QueueDataset
    from shoal.queue._client.samplers import MaxStaleness, TokenBalanced, WholeGroups
    from shoal.queue._client.snapshot import restore_snapshot
else:
    __getattr__ = lazy_exports(__name__)
