"""Real processes, killed and frozen."""

import itertools
import os
import random
import resource
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch

from shoal._base.fault_points import fault_hooks
from shoal.cluster import LocalCluster
from shoal.errors import CheckpointError
from shoal.queue import EndOfPartition, QueueClosedError, RowsLostError, StaleMetaError, connect
from shoal.wire import Stream
from tests.queue.rows import MB, WIDE, forks, lose_shard, numbers_in, read, room_in_use, rows, take
from tests.support import is_alive, run_with_own_mounts, wait_for

pytestmark = forks


def until_rebuilt(client, replaced):
    def is_whole():
        return (stats := client.stats()).shards_replaced_total == replaced and not stats.values_lacking_copies

    wait_for(is_whole, "the shard to be replaced and the copies to be rebuilt", 30)


def test_each_row_is_acknowledged_once_per_task_while_processes_are_killed(start, spawn, tmp_path):
    queue, total, kills = start(max_attempts=None), 1600, 40
    client = connect(queue.address)

    def produce(transport, half):
        with connect(queue.address, transport) as own:
            done = own.kv_list("p")
            for first in range(8 * half, total, 16):
                if str(first) not in done:
                    numbers = range(first, first + 8)
                    own.kv_put(map(str, numbers), rows(numbers, WIDE // 32), "p")

    def consume(transport, task):
        def log(event, numbers):
            with (tmp_path / f"{task} {event}").open("a") as file:
                file.write("".join(f"{number}\n" for number in numbers))

        with connect(queue.address, transport) as own:
            while True:
                try:
                    meta = own.get_meta(["n", "x", "score"][: 2 + (task == "train")], 5, "p", task)
                except EndOfPartition:
                    return
                numbers = numbers_in(batch := own.get_data(meta))
                if task == "score":
                    own.put({"score": -batch["n"]}, metadata=meta)
                else:
                    assert torch.equal(batch["score"], -batch["n"])
                log("read", numbers)
                own.ack(meta)
                log("acked", numbers)

    def progress():
        return (stats := client.stats()).rows_put_total + stats.rows_acked_total

    roles = [(produce, "auto", 0), (produce, "tcp", 1)]
    roles += [(consume, *pair) for pair in itertools.product(["auto", "tcp"], ["score", "train"])]
    processes, chance = [spawn(*role) for role in roles], random.Random(0)
    shards_killed = set()
    for turn, mark in enumerate(sorted(chance.sample(range(1, 3 * total), kills))):
        wait_for(lambda mark=mark: progress() >= mark, "progress", 60)
        if turn % 4 == 0 and (shard := chance.choice(client.stats().shards).pid) not in shards_killed:
            os.kill(shard, signal.SIGKILL)
            shards_killed.add(shard)
        victim = chance.randrange(len(roles))
        processes[victim].kill()
        processes[victim].join()
        assert processes[victim].exitcode in (0, -signal.SIGKILL)
        processes[victim] = spawn(*roles[victim])
    wait_for(lambda: client.stats().rows == total, "the last row", 60)
    client.seal("p")
    for process in processes:
        process.join(60)
        assert process.exitcode == 0
    for task in ("score", "train"):
        seen, acked = ((tmp_path / f"{task} {event}").read_text().split() for event in ("read", "acked"))
        assert set(map(int, seen)) == set(range(total))
        assert len(set(acked)) == len(acked) >= total - 5 * kills  # a consumer may die between its ack and its log
        assert client.task_status("p", task).acked == total
    assert (client.stats().rows_put_total, client.stats().rows_acked_total) == (total, 2 * total)
    wait_for(lambda: client.stats().shard_restarts_total == len(shards_killed), "each restart to be counted", 30)
    client.clear_partition("p")
    wait_for(lambda: not room_in_use(client), "all the room to be free")


def test_a_dead_consumers_rows_come_back_though_its_child_lives(queue, client, spawn):
    reader, writer = os.pipe()

    def consume():
        take(client, 3)
        if not os.fork():
            os.close(writer)
            os.read(reader, 1)
            os._exit(0)
        os.kill(os.getpid(), signal.SIGKILL)

    client.put(rows(range(3)), "p")
    spawn(consume)
    try:
        wait_for(lambda: client.stats().rows_returned_total == 3, "the rows to come back")
    finally:
        os.close(reader)
        os.close(writer)
    assert read(client, take(client, 3)) == [0, 1, 2]


def test_a_frozen_consumer_loses_its_rows_but_not_its_tensors_and_a_busy_one_keeps_both(start, spawn):
    def consume():
        batch = client.get_data(meta := take(client, 4))
        os.kill(os.getpid(), signal.SIGSTOP)
        with pytest.raises(StaleMetaError):
            client.ack(meta)
        assert numbers_in(batch) == [1, 2, 3, 4]
        assert read(client, take(client, 4)) == [5, 6, 7, 8]

    queue = start(lease_timeout_s=1)
    with connect(queue.address) as client, connect(queue.address) as busy:
        client.put(rows(range(5), WIDE), "p")
        kept, process = take(busy, 1), spawn(consume)
        wait_for(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED, "the consumer to stop")
        client.ack(meta := take(client, 4))
        client.clear_samples(meta)
        client.put(rows(range(5, 9), WIDE), "p")
        os.kill(process.pid, signal.SIGCONT)
        process.join(30)
        assert process.exitcode == 0
        busy.ack(kept)


def test_a_producer_killed_in_the_middle_of_a_put_leaves_nothing(queue, client, spawn, transport):
    def produce():
        send, copies = Stream.send_bytes, itertools.count()

        def die_at_the_second_copy():
            if next(copies):
                os.kill(os.getpid(), signal.SIGKILL)

        def send_half_and_die(stream, buffers):
            if len(buffers[-1]) > MB:
                send(stream, [*buffers[:-1], buffers[-1][:MB]])
                os.kill(os.getpid(), signal.SIGKILL)
            send(stream, buffers)

        fault_hooks["queue.copying_into_new_pages"], Stream.send_bytes = die_at_the_second_copy, send_half_and_die
        connect(queue.address, transport).put(rows(range(100, 116), WIDE), "p")

    (process := spawn(produce)).join(30)
    assert process.exitcode == -signal.SIGKILL
    wait_for(lambda: not room_in_use(client), "the reservation to be freed")
    assert client.list_partitions() == []
    assert read(client, client.put(rows(range(16), WIDE), "p")) == list(range(16))


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_shards_process_is_replaced_with_all_its_rows(start, tmp_path, caplog, how):
    queue = start(shards=1, capacity_bytes=5 * MB, spill_dir=tmp_path, heartbeat_timeout_s=3)
    with connect(queue.address, "tcp") as remote, connect(queue.address) as local:
        meta = remote.put(rows(range(4), WIDE), "p") + local.put(rows(range(4, 8), WIDE), "p")
        before, mapped = local.stats(), local.get_data(meta[:2])
        assert before.spilled_bytes
        os.kill(before.shards[0].pid, how)
        meta += remote.put(rows([8], WIDE), "p")
        with connect(queue.address) as new:
            assert read(remote, meta) == read(local, meta) == read(new, meta) == list(range(9))
        assert numbers_in(mapped) == [0, 1]
        wait_for(lambda: "shard 0 died or froze" in caplog.text, "the warning", 30)
        after = local.stats()
        assert (after.shard_restarts_total, after.shards_lost_total, after.rows_lost_total) == (1, 0, 0)
        assert is_alive(after.shards[0].pid) and not is_alive(before.shards[0].pid) and queue.failure is None
    queue.close()
    wait_for(lambda: not is_alive(after.shards[0].pid), "the new process to end with the queue", 30)


LOSSES = pytest.mark.parametrize(
    ("transport", "how"), [("auto", signal.SIGKILL), ("tcp", signal.SIGKILL), ("tcp", signal.SIGSTOP)]
)


@LOSSES
def test_with_replicas_losing_a_shard_loses_nothing(start, transport, how):
    queue = start(shards=3, replicas=2, heartbeat_timeout_s=2)
    with connect(queue.address, transport) as client, connect(queue.address, transport) as new:
        meta = client.put(rows(range(9), WIDE), "p")
        lose_shard(client, 0, how)
        with ThreadPoolExecutor() as pool:  # one has a connection to the shard, and the other has yet to make it
            reading = pool.submit(read, new, meta)
            more = client.put(rows(range(9, 18), WIDE), "p")
            assert reading.result(15) == list(range(9))
        until_rebuilt(client, 1)
        assert read(client, meta + more) == list(range(18))


def test_copies_are_rebuilt_after_each_loss_in_memory_and_on_disk(start, tmp_path):
    with connect(start(replicas=2, capacity_bytes=9 * MB, spill_dir=tmp_path).address) as client:
        meta = client.put(rows(range(8), WIDE), "p") + client.put(rows(range(8, 16), WIDE), "p")
        client.clear_samples(meta[[0, 2, 9, 15]])
        kept, before = [n for n in range(16) if n not in (0, 2, 9, 15)], client.stats()
        for losses, number in enumerate([0, 1, 0], 1):
            lose_shard(client, number)
            until_rebuilt(client, losses)
            assert read(client, meta[kept]) == kept
        stats = client.stats()
        assert (stats.shards_lost_total, stats.rows_lost_total, stats.bytes) == (3, 0, before.bytes)
        assert stats.bytes_rebuilt_total == 3 * (stats.bytes + stats.spilled_bytes) > 3 * stats.bytes
        client.clear_partition("p")
        wait_for(lambda: not room_in_use(client), "all the room to be free", 30)


def test_on_several_nodes_a_row_has_two_copies_and_outlives_three_nodes(start, caplog):
    with LocalCluster(nodes=[{"cpus": 0}, *[{"cpus": 1}] * 3]) as cluster:
        data = rows(range(8), WIDE)
        size = sum(column.nbytes for column in data.values())
        with connect(start(cluster=cluster, capacity_bytes=size).address) as client:
            meta = client.put(data, "p", timeout=0)
            for losses in (1, 2, 3):
                first, second = client.stats().shards
                assert first.node != second.node and first.bytes == second.bytes == client.stats().bytes == size
                cluster.remove_node((first, second)[losses % 2].node)
                if losses > 1:
                    wait_for(lambda: "It needs a node" in caplog.text, "the owner to ask for a node", 30)
                    caplog.clear()
                    assert client.stats().values_lacking_copies == 16 and read(client, meta) == list(range(8))
                    cluster.add_node()
                until_rebuilt(client, losses)
            assert read(client, meta) == list(range(8))
        assert "replicas=1" not in caplog.text
        start(cluster=cluster, capacity_bytes=1 << 40)
        assert "pass replicas=1" in caplog.text
        with connect(start(cluster=cluster, replicas=1).address) as client:
            client.put(data, "p")
            assert sum(shard.bytes for shard in client.stats().shards) == size


@LOSSES
def test_without_replicas_the_lost_rows_are_named_and_the_rest_go_on(start, transport, how):
    queue = start(heartbeat_timeout_s=2)
    with connect(queue.address, transport) as client, connect(queue.address, transport) as reader:
        meta = client.put(rows(range(8), WIDE), "p")
        lose_shard(client, 1, how)
        with pytest.raises(RowsLostError, match="lost rows 4, 5, 6, 7,") as caught:
            reader.get_data(meta)
        assert caught.value.row_ids == meta.row_ids[4:] and client.stats().rows_lost_total == 4
        assert read(reader, meta[:4]) == [0, 1, 2, 3]
        client.put(rows(range(4, 8), WIDE), metadata=meta[4:])
        assert read(reader, meta) == list(range(8))
        wait_for(lambda: "shard 1 ended" in (queue.failure or ""), "the owner to name the shard", 30)


def test_a_put_waits_for_a_shard_unless_none_can_come(start):
    with LocalCluster(nodes=[{"cpus": 0}, {"cpus": 1}]) as cluster:
        node = cluster.nodes[1]
        with connect(start(shards=1, cluster=cluster, node=node).address) as client:
            lose_shard(client, 0)
            assert read(client, client.put(rows([0]), "p", timeout=30)) == [0]
            cluster.remove_node(node)
            wait_for(lambda: not client.stats().shards[0].alive, "the loss to be noticed", 30)
            with pytest.raises(QueueClosedError, match="Every shard"):
                client.put(rows([1]), "p", timeout=30)


def test_when_the_controller_dies_every_call_fails_and_the_snapshot_restores(start, queue, client, tmp_path):
    meta = client.put(rows(range(4)), "p")
    client.ack(take(client, 1))
    queue.snapshot(tmp_path / "snapshot")
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(take, client, 9)
        stats = wait_for(lambda: (now := client.stats()).waiting_gets and now, "the call to wait")
        os.kill(stats.controller_pid, signal.SIGKILL)
        assert isinstance(waiting.exception(60), QueueClosedError)
    for call in (lambda: client.get_data(meta), lambda: client.put(rows([4]), "p"), lambda: connect(queue.address)):
        with pytest.raises(QueueClosedError):
            call()
    wait_for(lambda: not any(is_alive(shard.pid) for shard in stats.shards), "the shards to end")
    wait_for(lambda: "controller ended" in (queue.failure or ""), "the owner to name the controller, and no shard")
    with connect(start(restore=tmp_path / "snapshot").address) as restored:
        assert read(restored, take(restored, 3)) == [1, 2, 3]


def test_a_spill_that_fails_is_an_error_and_changes_nothing(start, tmp_path):
    with connect(start(capacity_bytes=MB, spill_dir=tmp_path).address) as client:

        def limit_files_to(size):
            for shard in client.stats().shards:
                resource.prlimit(shard.pid, resource.RLIMIT_FSIZE, (size, 100 * MB))

        limit_files_to(3 * MB)
        with pytest.raises(CheckpointError, match="cannot spill"):
            client.put(rows(range(16), WIDE), "p")
        wait_for(lambda: not room_in_use(client), "the reservation to be freed")
        assert client.stats().rows == 0
        limit_files_to(100 * MB)  # while the shards trim the freed part of their files, new rows go beyond it
        assert read(client, client.put(rows(range(2), WIDE), "p")) == [0, 1]


OWNER = """
from shoal.queue import SampleQueue
queue = SampleQueue.start()
print(queue.address, flush=True)
input()
"""


def test_nothing_is_left_when_the_owner_is_killed(tmp_path):
    def mapped():
        return Path("/proc/self/maps").read_text().count("memfd:shoal-queue")

    pipes, before = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}, mapped()
    with subprocess.Popen([sys.executable, "-c", OWNER], env={**os.environ, "TMPDIR": str(tmp_path)}, **pipes) as owner:
        client = connect(owner.stdout.readline())
        client.put(rows(range(8), WIDE), "p")
        family = psutil.Process(owner.pid).children(recursive=True)
        assert len(family) >= 3
        assert not any(" /dev/shm/" in Path(f"/proc/{one.pid}/maps").read_text() for one in family)
        owner.kill()
    wait_for(lambda: not any(is_alive(one.pid) for one in family), "the queue's processes to end")
    wait_for(lambda: mapped() <= before, "the client to let go of the memory")


SMALL_SHM = """
import subprocess
subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", "/dev/shm"], check=True)
from shoal.queue import SampleQueue, connect
from tests.queue.rows import WIDE, read, rows
with SampleQueue.start() as queue, connect(queue.address) as client:
    assert read(client, client.put(rows(range(32), WIDE), "p")) == list(range(32))
"""


def test_a_tiny_dev_shm_is_no_limit(tmp_path):
    result = run_with_own_mounts(SMALL_SHM, tmp_path)
    assert result.returncode == 0, result.stderr
