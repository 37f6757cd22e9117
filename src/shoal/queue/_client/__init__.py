"""The part of the queue that runs in producers and consumers. It imports torch only at the first put or read."""

from shoal.queue._client.batch_meta import BatchMeta, Key
from shoal.queue._client.client import QueueClient, connect
from shoal.queue._client.controller_link import format_address
from shoal.queue._client.loader_client import LoaderClient
from shoal.queue._client.samplers import MaxStaleness, Sampler, TokenBalanced, WholeGroups
from shoal.queue._client.snapshot import restore_snapshot
