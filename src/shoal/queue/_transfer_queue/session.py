"""`init` and `close`, and the one queue that this process uses between them."""

import atexit
import contextlib
import os
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import cloudpickle

from shoal.errors import QueueClosedError, UsageError
from shoal.queue import _protocol as p
from shoal.queue._client import ControllerLink
from shoal.queue._sample_queue import SampleQueue
from shoal.queue._transfer_queue.client import SETUP_NOTE, TransferQueueClient, is_open, setup_of, shared_client
from shoal.queue._transfer_queue.config import Config, QueueAddress, Setup, address_in, read_setup
from shoal.queue._transfer_queue.discovery import Announcement, published_addresses
from shoal.queue._transfer_queue.shared_sampler import store_sampler


@dataclass
class _Session:
    client: TransferQueueClient | None = None
    owned: tuple[int, contextlib.ExitStack] | None = None  # the process that started the queue, and what stops it


_session = _Session()
_locks: dict[int, threading.RLock] = {}  # by process, since a lock may be held at a fork


def init(conf: Mapping[str, Any] | None = None) -> Config:
    """Start a queue for the `kv_` functions and `get_client`, or join the one that is running.

    A process joins the queue of its parent, or that of its Ray cluster. A running queue keeps its own config.

    Args:
        conf: A dict or an OmegaConf config, with TransferQueue's keys.

    Returns:
        The queue's config, which is what a `StreamingDataset` takes.
    """
    setup = read_setup(conf)
    given = [] if setup.config.controller.zmq_info is None else [address_in(setup.config)]
    with _lock():
        if (client := _join(given)) is None:
            close()  # what is left of a queue that has ended
            client = _start(setup) or _join([])
        if client is None:
            raise UsageError("This Ray cluster's queue has ended. Call close() in the process that started it.")
        return setup_of(client).config


def close() -> None:
    """Close the client of `get_client`. If this process started the queue, stop that too."""
    with _lock():
        client, owned, _session.client, _session.owned = _session.client, _session.owned, None, None
        if client is not None:
            client.close()
        if owned is not None and owned[0] == os.getpid():
            owned[1].close()


def get_client() -> TransferQueueClient:
    """Return this process's client of the queue that `init` started, here or in another process."""
    with _lock():
        if (client := _join([])) is not None:
            return client
        if _session.client is not None:
            return _session.client  # Its calls say how the queue ended.
    raise UsageError("There is no queue yet. Call init() first.")


def get_metrics_endpoint() -> None:
    """Return None, as TransferQueue does with metrics off. `get_client().stats().prometheus()` gives their text."""


def _lock() -> threading.RLock:
    return _locks.setdefault(os.getpid(), threading.RLock())


def _join(addresses: list[str]) -> TransferQueueClient | None:
    if _session.client is not None and is_open(_session.client):
        return _session.client
    for source in (addresses, published_addresses()):
        for address in source:
            with contextlib.suppress(QueueClosedError):
                _session.client = shared_client(address)
                return _session.client
    return None


def _start(setup: Setup) -> TransferQueueClient | None:
    """Return None if another process has started a queue meanwhile."""
    sampler, options = setup.sampler, setup.start_options()
    with contextlib.ExitStack() as stack:
        queue = stack.enter_context(SampleQueue.start(**options))
        setup.config.controller.zmq_info = QueueAddress(queue.address)
        link = ControllerLink(queue.address)
        link.call(p.SetNote(p.Note(SETUP_NOTE, 0, cloudpickle.dumps(setup))), bool)
        store_sampler(link, sampler)
        link.call(p.Goodbye(failed=False), int)
        if not (announcement := Announcement()).publish(setup.config):
            return None
        stack.callback(announcement.withdraw)
        atexit.register(close)  # Otherwise its cluster would end first, and the queue would warn of lost shards.
        stack.callback(atexit.unregister, close)
        _session.client = shared_client(queue.address)
        _session.owned = os.getpid(), stack.pop_all()
        return _session.client
