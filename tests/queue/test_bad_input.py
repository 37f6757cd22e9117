"""A mistake raises a clear error and changes nothing. A broken peer is dropped."""

import contextlib
import socket
import struct

import msgspec
import numpy as np
import pytest
import torch

from shoal.errors import ConfigError, DataError, UsageError
from shoal.queue import QueueClosedError, StaleMetaError, TokenBalanced, WholeGroups, connect
from shoal.queue import _protocol as p
from shoal.queue._client.controller_link import parse_address
from shoal.wire import Stream, frame
from tests.queue.rows import read, rows, take


@contextlib.contextmanager
def refused(client, error, words):
    def state():
        stats = client.stats()
        return stats.rows, stats.bytes, stats.tasks, [shard.bytes for shard in stats.shards], client.list_partitions()

    before = state()
    with pytest.raises(error, match=words):
        yield
    assert state() == before


def test_mismatched_row_counts_are_refused(client):
    meta, two = client.put(rows(range(3)), "p"), rows([0, 1])
    for call in (
        lambda: client.put({"a": torch.ones(2), "b": ["x"] * 3}, "p"),
        lambda: client.put(two, metadata=meta),
        lambda: client.put(two, "p", tags=[{}] * 3),
        lambda: client.kv_put(["a", "b", "c"], two, "p"),
    ):
        with refused(client, DataError, "2.* 3"):
            call()
    with refused(client, DataError, "twice"):
        client.put(two, metadata=meta[[0, 0]])
    with refused(client, DataError, "twice"):
        client.kv_put(["a", "a"], two, "p")


def test_a_put_larger_than_the_capacity_is_refused_at_once(start):
    with connect(start(capacity_bytes=100).address) as client, refused(client, DataError, "120 bytes.*capacity is 100"):
        client.put(rows(range(3)), "p")


def test_unsupported_values_are_refused_by_their_fields_name(client):
    cycle = []
    cycle.append(cycle)
    objects = [object(), range(2), torch.ones(2, 2).to_sparse(), cycle, {(1, 2): 3}, {2**70: 1}, np.zeros(1, "i,i")]
    tensors = [torch.ones(1, 2).to_sparse(), torch.ones(1, device="meta"), torch.tensor(1), np.ones(1, np.longdouble)]
    tensors.append(torch.ones([1] * 65))
    for value in [*([one] for one in objects), *tensors, "text", 3]:
        with refused(client, DataError, "'bad'"):
            client.put({"good": torch.ones(1), "bad": value}, "p")
    for data in ({}, [1], {1: [1]}):
        with refused(client, DataError, "field|TensorDict"):
            client.put(data, "p")
    with refused(client, DataError, "tag 'a'"):
        client.put(rows([0]), "p", tags={"a": [object()]})


def test_a_field_keeps_its_kind_within_a_partition(client):
    client.put(rows([0]), "p")
    for value in (torch.ones(1), torch.ones(1, 1, dtype=torch.int64), ["text"], {"inner": torch.ones(1)}):
        with refused(client, DataError, "'n'"):
            client.put({"n": value}, "p")


def test_a_stale_meta_is_refused_whole(start, client):
    put = client.put(rows(range(4)), "p")
    old = take(client, 4)
    client.release(old[:2])
    take(client, 2)
    for call in (client.ack, client.release, client.clear_samples, lambda meta: client.put(rows(range(4)), None, meta)):
        with refused(client, StaleMetaError, "rows 0, 1"):
            call(old)
    with refused(client, UsageError, "no lease"):
        client.ack(put)
    client.clear_samples(put[3])
    for call in (client.get_data, client.clear_samples, lambda meta: client.put(rows(range(4)), None, meta)):
        with refused(client, StaleMetaError, "row 3"):
            call(put)
    with connect(start().address) as other:
        other.put(rows(range(4)), "p")
        with refused(other, StaleMetaError, "another queue"):
            other.clear_samples(put)


def test_bad_arguments_are_refused_and_the_client_goes_on(client):
    meta = client.put(rows([0]), "p")
    for words, call in {
        "batch_size": lambda: take(client, 0),
        "timeout": lambda: take(client, 1, timeout=float("nan")),
        "task_name": lambda: take(client, 1, None),
        "partition_id": lambda: client.put(rows([1]), "\ud800"),
        "field's name": lambda: client.put({"a" * 2000: [1]}, "p"),
        "multiple": lambda: take(client, 3, sampler=WholeGroups(2)),
        "data_fields": lambda: take(client, 1, sampler=TokenBalanced(2, "text")),
        "sampler": lambda: take(client, 1, sampler="grpo"),
        "transport": lambda: connect("", "rdma"),
        "address": lambda: connect("nonsense"),
    }.items():
        with refused(client, ConfigError, words):
            call()
    with refused(client, DataError, "'absent' has not been put"):
        client.get_data(meta, ["absent"])
    assert read(client, meta) == [0]


@pytest.mark.parametrize(
    "address",
    [None, "shoal-queue://127.0.0.1:99999/ab", "shoal-queue://127.0.0.1/ab", "shoal-queue://127.0.0.1:1/", "x://a:1/b"],
)
def test_a_malformed_address_is_refused(address):
    with pytest.raises(ConfigError, match="not a queue's address"):
        parse_address(address)


def test_a_number_out_of_range_is_refused_with_the_range_and_any_whole_number_will_do(client):
    client.put(rows(range(4)), "p")
    for count in (True, 1.5, "2", float("inf"), 2**70):
        with refused(client, ConfigError, "batch_size must be a whole number from 1 to 1,048,576, not"):
            take(client, count)
    with refused(client, ConfigError, "timeout must be 0 seconds or more, or None, not -1"):
        take(client, 1, timeout=-1)
    assert [len(take(client, count, timeout=np.float64(30))) for count in (2.0, np.int64(2))] == [2, 2]


def test_a_wrong_secret_is_refused_and_not_shown(queue):
    with pytest.raises(QueueClosedError, match="secret") as caught:
        connect(queue.address + "0")
    assert queue.address.rpartition("/")[2] not in str(caught.value)


def assert_dropped(connection):
    connection.settimeout(20)
    with contextlib.suppress(ConnectionResetError):
        while connection.recv(4096):
            pass


@pytest.mark.parametrize("listener", ["controller", "shard", "shard's unix socket"])
def test_broken_peers_are_dropped_while_others_are_served(queue, client, listener):
    host, port, secret = parse_address(queue.address)
    with contextlib.closing(Stream.connect((host, port), secret)) as stream:
        shard = stream.receive(msgspec.msgpack.Decoder(p.Welcome)).shards[0]
    endpoint = {"controller": (host, port), "shard": (shard.host, shard.port)}.get(listener, shard.local)
    hello = b"" if listener == "controller" else frame(p.Hello(10_000))
    with contextlib.ExitStack() as stack:

        def peer(data, *, greets=True):
            stream = Stream.connect(endpoint, secret) if greets else Stream.dial(endpoint)
            stack.callback(stream.close)
            stream.send_bytes([hello + data if greets else data])
            return stream.socket

        with pytest.raises(ConnectionError):
            Stream.connect(endpoint, "0" * 32)
        assert_dropped(peer(frame(p.Request(1, p.ClearPartition("p"))).ljust(128), greets=False))
        stalled = [peer(b"half", greets=False), peer(b"\1"), peer(struct.pack("<I", 100) + b"half")]
        for data in (
            struct.pack("<I", 2**32 - 1),
            struct.pack("<I", 0),
            struct.pack("<I", 3) + b"\xc1\xc1\xc1",
            frame({"no": "request"}),
            frame(p.Request(1, p.Take(p.Query("p", "t", [], 0), 1, None))),
            frame(p.Request(1, p.Take(p.Query("p", "t", []), 1, float("nan")))),
            frame(p.Request(1, p.Reserve("p", 1, [], tags=[{"a": [[]]}]))),
            frame(p.Request(1, p.Reserve("p", 1, [p.Column((), p.Kind("dense", "uint8", 1, 0, ()), None)]))),
            frame(p.Write([(1 << 50, 1)])),
            frame(p.Read([(p.DISK, 1)])),
        ):
            assert_dropped(peer(data))
        with connect(queue.address, "tcp") as remote, connect(queue.address) as local:
            assert read(local, remote.put(rows([1]), "p")) == read(remote, local.put(rows([1]), "p")) == [1]
        for connection in stalled:
            connection.shutdown(socket.SHUT_WR)
            assert_dropped(connection)
    assert read(client, take(client, 2)) == [1, 1]
    assert all(shard.alive for shard in client.stats().shards)
