"""The part of the queue that runs in producers and consumers. It imports torch only at the first put or read."""

from shoal.queue._client.async_calls import async_version, caller
from shoal.queue._client.base_client import PUT_TIMEOUT_S, BaseClient, key_names, partition_name, row_count
from shoal.queue._client.batch_meta import (
    BatchMeta,
    Key,
    add_columns,
    described_meta,
    even_slices,
    meta_of,
    rows_of,
    with_schemas,
)
from shoal.queue._client.client import QueueClient, connect
from shoal.queue._client.controller_link import ControllerLink, format_address
from shoal.queue._client.extra_info import joined_extra_info
from shoal.queue._client.loader_client import LoaderClient
from shoal.queue._client.objects import NeedsPickling, decode_tags
from shoal.queue._client.samplers import MaxStaleness, Sampler, TokenBalanced, WholeGroups
from shoal.queue._client.snapshot import read_snapshot, restore_snapshot, save_snapshot
from shoal.queue._client.transport import Transport
