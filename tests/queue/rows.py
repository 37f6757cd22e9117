"""Rows whose bytes follow from their numbers."""

import pytest
import torch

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


def room_in_use(client):
    stats = client.stats()
    return stats.bytes + stats.spilled_bytes + sum(shard.bytes for shard in stats.shards if shard.alive)
