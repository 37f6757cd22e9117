"""Rows whose bytes follow from their numbers."""

import os
import signal

import psutil
import pytest
import torch

from tests.support import wait_for

MB = 1 << 20
WIDE = MB // 8
"""The width of a row of one megabyte."""

forks = pytest.mark.filterwarnings("ignore:.*use of fork.*:DeprecationWarning")


def rows(numbers, width=4):
    n = torch.tensor(list(numbers), dtype=torch.int64)
    return {"n": n, "x": n[:, None] * 1_000_003 + torch.arange(width)}


def numbers_in(batch):
    """The rows' numbers, once their bytes have been checked."""
    numbers = batch["n"].tolist()
    assert torch.equal(batch["x"], rows(numbers, batch["x"].shape[1])["x"])
    return numbers


def take(client, count, task="t", timeout=30, **options):
    return client.get_meta(["n", "x"], count, "p", task, timeout, **options)


def read(client, meta):
    return numbers_in(client.get_data(meta))


def lose_shard(client, number, how=signal.SIGKILL):
    """Signals the shard's parent as well as its own process, so that its memory is lost too."""
    before = client.stats()
    os.killpg(psutil.Process(before.shards[number].pid).ppid(), how)
    if how == signal.SIGKILL:
        wait_for(lambda: client.stats().shards_lost_total > before.shards_lost_total, "the loss to be noticed", 30)


def room_in_use(client):
    stats = client.stats()
    return stats.bytes + stats.spilled_bytes + sum(shard.bytes for shard in stats.shards if shard.alive)
