"""Each call, as a producer or a consumer makes it."""

import asyncio
import inspect
import itertools
import pickle
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from shoal.errors import ConfigError, DataError, UsageError
from shoal.queue import (
    BatchMeta,
    EndOfPartition,
    MaxStaleness,
    QueueClient,
    QueueClosedError,
    QueueDataset,
    StaleMetaError,
    TokenBalanced,
    WholeGroups,
    connect,
)
from shoal.queue._client.transport import Transport
from tests.queue.rows import MB, WIDE, forks, numbers_in, read, room_in_use, rows, take
from tests.support import ROOT, wait_for

pytestmark = forks


@pytest.fixture
def later():
    """Runs a call in a thread, as a future."""
    pool = ThreadPoolExecutor()
    yield pool.submit
    pool.shutdown(wait=False)


def until_waiting(client, gets=0, puts=0):
    wait_for(lambda: ((now := client.stats()).waiting_gets, now.waiting_puts) == (gets, puts), "the calls to wait", 20)


def test_a_stage_wakes_when_the_one_before_adds_its_column(client, later):
    client.put(rows(range(4)), "p")
    training = later(client.get_meta, ["n", "score"], 4, "p", "train", 30)
    until_waiting(client, gets=1)
    scored = client.put({"score": torch.arange(4.0)}, metadata=take(client, 4, "score"))
    assert set(client.get_data(scored).keys()) == {"n", "x", "score"}
    client.ack(scored)
    batch = client.get_data(training.result(30))
    assert set(batch.keys()) == {"n", "score"}
    assert batch["score"].tolist() == batch["n"].tolist() == [0, 1, 2, 3]


def test_tasks_go_through_the_rows_independently_and_can_be_reset(client):
    client.put(rows(range(6)), "p")
    first, second = take(client, 2), take(client, 3)
    client.ack(first)
    client.release(second[1:])
    status = client.task_status("p", "t")
    assert (status.rows, status.waiting, status.leased, status.acked, status.finished) == (6, 3, 1, 2, False)
    assert read(client, take(client, 3)) == [3, 4, 5]
    assert read(client, take(client, 6, "other")) == list(range(6))
    client.reset_task("p", "t")
    with pytest.raises(StaleMetaError):
        client.ack(second[0])
    assert read(client, take(client, 6)) == list(range(6))
    assert client.task_status("p", "other").leased == 6


def test_clearing_frees_rows_for_every_task_and_spares_other_partitions(client):
    meta, other = client.put(rows(range(4)), "p"), client.put(rows([9]), "q")
    client.clear_samples(meta[:2])
    assert read(client, take(client, 2)) == [2, 3]
    assert client.list_partitions() == ["p", "q"]
    client.clear_partition("p")
    assert client.list_partitions() == ["q"]
    assert not set(client.put(rows(range(4)), "p").row_ids) & {*meta.row_ids, *other.row_ids}
    assert read(client, other) == [9]


def test_a_wait_that_times_out_says_what_is_missing_and_leases_nothing(client):
    with pytest.raises(TimeoutError, match="no such partition"):
        take(client, 1, timeout=0)
    client.put({"n": torch.arange(3)}, "p")
    with pytest.raises(TimeoutError, match="No row has 'x'"):
        take(client, 1, timeout=0.05)
    assert client.task_status("p", "t").waiting == 3


def test_a_sealed_partition_gives_a_short_batch_and_then_its_end(client, later):
    client.put(rows(range(5)), "p")
    client.ack(take(client, 3))
    last = later(take, client, 3)
    until_waiting(client, gets=1)
    client.seal("p")
    assert read(client, last.result(30)) == [3, 4]
    client.ack(last.result())
    with pytest.raises(EndOfPartition):
        take(client, 3)
    with pytest.raises(DataError, match="sealed"):
        client.put(rows([5]), "p")
    assert client.task_status("p", "t").finished


def test_the_end_waits_for_rows_that_another_consumer_may_give_back(queue, client, later):
    client.put(rows(range(2)), "p")
    client.seal("p")
    with connect(queue.address) as other:
        take(other, 2)
        waiting = later(take, client, 2)
        until_waiting(client, gets=1)
    assert read(client, waiting.result(30)) == [0, 1]


def test_closing_a_client_ends_its_waits_and_refuses_further_calls(queue, client, later):
    other = connect(queue.address)
    waiting = later(take, other, 1)
    until_waiting(client, gets=1)
    other.close()
    other.close()
    assert isinstance(waiting.exception(30), QueueClosedError)
    with pytest.raises(QueueClosedError):
        other.stats()


def test_a_row_that_keeps_failing_is_set_aside_and_reported(start, caplog):
    with connect(start(max_attempts=2).address) as client:
        (bad, _) = client.put(rows(range(2)), "p").row_ids
        client.seal("p")
        for failed in (False, False, True, True):
            meta = take(client, 1)
            assert meta.row_ids == [bad]
            client.release(meta, failed=failed)
        client.ack(client.put({"score": torch.ones(1)}, metadata=take(client, 1)))
        assert f"Set aside row {bad}: failed 2 times" in caplog.text
        assert list(client.task_status("p", "t").set_aside) == [bad]
        with pytest.raises(EndOfPartition, match="1 set aside"):
            take(client, 1)
        assert len(client.get_meta(["score"], 2, "p", "next stage", 30)) == 1
        client.reset_task("p", "t", only_set_aside=True)
        assert take(client, 2).row_ids == [bad]


def test_only_the_stages_that_write_a_field_can_end_the_wait_for_it(start):
    with connect(start(max_attempts=1).address) as client:
        client.put(rows(range(2)), "p")
        client.seal("p")
        client.release(client.get_meta(["n"], 2, "p", "bystander"))
        with pytest.raises(TimeoutError):
            client.get_meta(["b"], 2, "p", "last", 0)
        first = client.get_meta(["n"], 2, "p", "writes a")
        client.ack(client.put({"a": [1]}, metadata=first[0]))
        client.ack(client.put({"b": [1]}, metadata=client.get_meta(["a"], 1, "p", "writes b")))
        with pytest.raises(TimeoutError):
            client.get_meta(["b"], 2, "p", "last", 0)
        client.release(first[1])
        assert len(client.get_meta(["b"], 2, "p", "last", 0)) == 1
        assert client.clear_dropped("p", "writes a") == 1 == client.stats().rows


def test_a_slow_stage_gets_room_though_a_quick_one_has_taken_it_all(start, later):
    with connect(start(capacity_bytes=400).address) as client:
        meta, column = client.put({"x": torch.ones(4, 25)}, "p"), torch.ones(1, 25)
        client.put({"quick": column}, metadata=meta[0])
        batch = later(client.get_meta, ["quick", "slow"], 1, "p")
        until_waiting(client, gets=1)
        with pytest.raises(TimeoutError):
            client.put({"quick": column}, metadata=meta[1], timeout=0)
        client.put({"slow": column}, metadata=meta[0], timeout=0)
        assert batch.result(30).row_ids == meta[0].row_ids


def test_a_batch_that_keeps_breaking_a_datasets_loop_is_set_aside(start, caplog):
    queue = start(max_attempts=2)
    with connect(queue.address) as client:
        client.put(rows([7]), "p")
        client.seal("p")
    dataset = QueueDataset(queue.address, ["n"], 1, "p", timeout=30)
    assert [len(list(itertools.islice(dataset, 1))) for _ in range(3)] == [1, 1, 0]
    assert "1 set aside" in caplog.text


def test_an_empty_chunk_has_the_fields_of_the_others(client):
    text = torch.nested.nested_tensor([torch.ones(2)], layout=torch.jagged)
    empty = client.get_data(client.put({"x": torch.ones(1, 3), "text": text, "name": ["a"]}, "p").chunk(2)[1])
    assert set(empty.keys()) == {"x", "text", "name"} and empty["x"].shape == (0, 3) and not len(empty["text"])


def test_the_manuals_example_runs(capsys):
    (example,) = re.findall("```python(.*?)```", (ROOT / "docs" / "queue.md").read_text(), re.S)
    exec(example, {})
    assert capsys.readouterr().out.startswith("tensor(")


def test_the_controller_and_the_shards_import_neither_numpy_nor_torch():
    code = "import sys, shoal.queue._server.controller, shoal.queue._server.shard; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not loaded & {"numpy", "torch", "shoal.queue._client"}


def test_the_three_stage_example_trains_every_row():
    done = subprocess.run([sys.executable, ROOT / "examples" / "three_stages.py"], capture_output=True, timeout=120)
    assert done.stdout.endswith(b"32 rows trained\n"), done.stderr


def test_a_meta_is_sliced_chunked_and_joined(client):
    client.put(rows(range(7)), "p", tags=[{"i": n} for n in range(7)])
    meta = take(client, 4) + take(client, 3)
    parts = meta.chunk(3)
    assert [read(client, part) for part in parts] == [[0, 1, 2], [3, 4], [5, 6]]
    assert BatchMeta.concat(parts) == BatchMeta.concat(meta) == meta
    assert read(client, meta[-1] + meta[torch.tensor([4, 0])] + meta[torch.tensor(2)]) == [6, 4, 0, 2]
    assert meta[5:].tags == [{"i": 5}, {"i": 6}]
    with pytest.raises(UsageError, match="mask"):
        meta[torch.arange(7) > 3]
    with pytest.raises(UsageError, match="same queue, partition and task"):
        meta + take(client, 1, "other")
    client.ack(parts[1])
    assert client.task_status("p", "t").leased == 5


def test_a_meta_is_finished_in_another_process_and_its_lease_stays_with_its_taker(queue, client, spawn):
    def finish(sent):
        theirs, meta = pickle.loads(sent)
        assert read(theirs, meta) == [0, 1]
        theirs.ack(meta)

    client.put(rows(range(4)), "p")
    with connect(queue.address) as taker:
        meta = take(taker, 4)
        assert queue.address.rpartition("/")[2].encode() not in pickle.dumps(meta)
        (process := spawn(finish, pickle.dumps((client, meta[:2])))).join(30)
        assert process.exitcode == 0
        assert client.task_status("p", "t").leased == 2
    with pytest.raises(StaleMetaError):
        client.ack(meta[2:])
    assert read(client, take(client, 2)) == [2, 3]


def test_every_call_has_an_async_version_that_works_in_a_new_loop(client, tmp_path):
    calls = {name for name in vars(QueueClient) if not name.startswith(("_", "async_"))}

    def run(name, *args):
        calls.discard(name)
        method = getattr(client, f"async_{name}")
        assert inspect.iscoroutinefunction(method)
        return asyncio.run(method(*args))

    run("put", rows(range(3)), "p")
    meta = run("get_meta", ["n", "x"], 3, "p")
    assert numbers_in(run("get_data", meta)) == [0, 1, 2]
    run("ack", meta[0])
    run("release", meta[1])
    run("clear_samples", meta[2])
    assert run("clear_dropped", "p") == 0
    run("seal", "p")
    assert run("task_status", "p").acked == 1
    run("reset_task", "p")
    with pytest.raises(StaleMetaError):
        run("ack", meta[0])
    run("kv_put", "k", rows([7]), "q")
    assert numbers_in(run("kv_get", "k", "q")) == [7]
    assert run("kv_list", "q") == {"k": {}}
    run("kv_delete", "k", "q")
    run("snapshot", tmp_path / "snapshot")
    run("clear_partition", "q")
    assert (run("list_partitions"), run("stats").rows) == (["p"], 2)
    run("close")
    assert not calls


def test_many_async_waiters_do_not_hold_up_the_puts_that_they_wait_for(client):
    async def main():
        waiters = asyncio.gather(*(client.async_get_meta(["n", "x"], 1, "p", timeout=30) for _ in range(100)))
        await asyncio.to_thread(until_waiting, client, gets=100)
        await asyncio.gather(*(client.async_put(rows([n]), "p") for n in range(100)))
        return await waiters

    assert sorted(read(client, BatchMeta.concat(asyncio.run(main())))) == list(range(100))


def test_a_cancelled_call_leaves_no_wait_lease_or_room(start):
    async def cancel(call, turns):
        task = asyncio.create_task(call)
        for _ in range(turns):
            await client.async_stats()
        task.cancel()
        (outcome,) = await asyncio.gather(task, return_exceptions=True)
        if isinstance(outcome, BatchMeta):
            client.release(outcome, failed=False)
        wait_for(lambda: not client.task_status("p").leased, "the lease to end", 10)
        until_waiting(client)

    with connect(start(capacity_bytes=50).address) as client:
        client.put(rows([0]), "p")
        for turns in [0, 1, 2, 3] * 10:
            asyncio.run(cancel(client.async_get_meta(["n"], 1, "p"), turns))
            asyncio.run(cancel(client.async_get_meta(["n"], 2, "p"), turns))
            asyncio.run(cancel(client.async_put(rows([1]), "p"), turns))
        assert (client.task_status("p").waiting, client.stats().bytes) == (1, 40)


def test_a_put_that_is_cancelled_while_it_copies_adds_no_row(client, monkeypatch):
    copying, cancelled = threading.Event(), threading.Event()
    monkeypatch.setattr(Transport, "write", lambda *_: (copying.set(), cancelled.wait(30)))

    async def main():
        task = asyncio.create_task(client.async_put(rows([0]), "p"))
        await asyncio.to_thread(copying.wait, 30)
        task.cancel()

    asyncio.run(main())
    cancelled.set()
    wait_for(lambda: not room_in_use(client), "the reservation to be freed", 10)
    assert client.stats().rows_put_total == 0


def test_groups_come_whole_and_an_incomplete_one_is_set_aside_at_the_end(client):
    client.put(rows(range(6)), "p", tags=[{"group": name} for name in "abcbda"])
    client.ack(meta := take(client, 4, sampler=WholeGroups(2)))
    assert sorted([read(client, part) for part in meta.chunk(2)]) == [[0, 5], [1, 3]]
    with pytest.raises(TimeoutError):
        take(client, 2, sampler=WholeGroups(2), timeout=0)
    client.put(rows([6]), "p", tags={"group": "d"})
    client.seal("p")
    client.ack(meta := take(client, 4, sampler=WholeGroups(2)))
    assert read(client, meta) == [4, 6]
    with pytest.raises(EndOfPartition, match="1 set aside"):
        take(client, 4, sampler=WholeGroups(2))


def test_rows_that_are_too_stale_are_dropped(client):
    client.put(rows(range(6)), "p", tags=[{"version": version} for version in (0, 2, 1, 3, 0, 2)])
    assert read(client, take(client, 3, sampler=MaxStaleness(3, 1))) == [1, 3, 5]
    assert client.task_status("p", "t").stale == 3
    client.put(rows([6]), "p")
    with pytest.raises(DataError, match="'version'"):
        take(client, 1, sampler=MaxStaleness(3, 1))


def put_text(client, lengths, **options):
    text = torch.nested.nested_tensor([torch.ones(length) for length in lengths], layout=torch.jagged)
    client.put({**rows(range(len(lengths))), "text": text}, "p", **options)


def test_token_balanced_chunks_have_nearly_equal_lengths(client):
    put_text(client, [100, 90, 80, 70, 60, 50, 5, 4, 3, 2, 1, 15])
    meta = client.get_meta(["n", "text"], 12, "p", timeout=30, sampler=TokenBalanced(3, "text"))
    loads = [len(client.get_data(part)["text"].values()) for part in meta.chunk(3)]
    assert sum(loads) == 480
    assert max(loads) - min(loads) <= 15


def test_samplers_combine(client):
    put_text(client, [1, 1, 9, 9, 8, 8, 2, 2, 1, 1], tags=[{"version": int(n > 0)} for n in range(10)])
    samplers = [WholeGroups(2), MaxStaleness(1), TokenBalanced(2, "text")]
    meta = client.get_meta(["n", "x", "text"], 8, "p", timeout=30, sampler=samplers)
    assert sorted(read(client, part) for part in meta.chunk(2)) == [[2, 3, 8, 9], [4, 5, 6, 7]]
    assert client.task_status("p").stale == 2


def test_a_users_sampler_sees_far_enough_and_waits_for_what_it_wants(client, later):
    def good(ready, count):
        found = [index for index, tags in enumerate(ready.tags) if tags.get("good")]
        return found[:count][::-1] if len(found) >= count else None

    client.put(rows(range(600)), "p", tags=[{"good": n == 590} for n in range(600)])
    waiting = later(take, client, 2, sampler=good)
    until_waiting(client, gets=1)
    client.put(rows([600]), "p", tags={"good": True})
    assert read(client, waiting.result(30)) == [600, 590]
    with pytest.raises(UsageError, match="twice"):
        take(client, 2, sampler=lambda ready, count: [0, 0])
    client.seal("p")
    with pytest.raises(EndOfPartition):
        take(client, 2, sampler=good)


def test_a_users_sampler_times_out_in_a_busy_partition(client):
    def never(ready, count):
        client.clear_samples(client.put(rows([1]), "p"))

    client.put(rows([0]), "p")
    with pytest.raises(TimeoutError):
        take(client, 1, sampler=never, timeout=0.05)


def test_a_users_sampler_chooses_again_if_another_is_quicker(client):
    def first(ready, count):
        if len(ready) == 3:
            take(client, 1)
        return [0]

    client.put(rows(range(3)), "p")
    assert read(client, take(client, 1, sampler=first)) == [1]


def test_a_dataset_offers_again_the_batch_that_its_loop_broke_off(queue, client):
    client.put(rows(range(5)), "p")
    client.seal("p")
    dataset = QueueDataset(queue.address, ["n", "x"], 2, "p", timeout=30, clear=True)
    for batch in dataset:
        if numbers_in(batch) == [2, 3]:
            break
    assert [numbers_in(batch) for batch in dataset] == [[2, 3], [4]]
    assert client.stats().rows == 0


def test_rows_are_put_read_listed_and_deleted_by_key(client):
    client.kv_put(["a", "b"], rows([0, 1]), "p", tags=[{"kind": "x", "step": 1}, {"kind": "y"}])
    client.kv_put(["c", "a"], rows([2, 3]), "p", tags={"step": 2.5})
    assert numbers_in(client.kv_get(["c", "b", "a"], "p")) == [2, 1, 3]
    assert list(client.kv_get("a", "p", ["n"]).keys()) == ["n"]
    assert client.kv_list("p", {"step": 2.5}) == {"a": {"kind": "x", "step": 2.5}, "c": {"step": 2.5}}
    client.kv_delete(["a", "unknown"], "p")
    assert (list(client.kv_list("p")), client.stats().bytes) == (["b", "c"], 80)
    with pytest.raises(StaleMetaError, match="no key 'a'"):
        client.kv_get(["a", "b"], "p")


def test_a_full_queue_makes_producers_wait_in_turn_but_takes_new_columns(start, later):
    with connect(start(capacity_bytes=400).address) as client:
        meta = client.put(rows(range(9)), "p")
        with pytest.raises(TimeoutError, match="No room"):
            client.put(rows([9, 10]), "p", timeout=0.05)
        large = later(client.put, rows(range(9, 14)), "p")
        until_waiting(client, puts=1)
        small = later(client.put, rows([14]), "p")
        until_waiting(client, puts=2)
        client.put({"score": torch.zeros(9, dtype=torch.int64)}, metadata=meta, timeout=0)
        client.clear_samples(meta)
        assert read(client, large.result(30) + small.result(30)) == list(range(9, 15))


def test_the_controllers_memory_counts_against_the_capacity(start):
    with connect(start(capacity_bytes=8 * MB).address) as client:
        controller, data = psutil.Process(client.stats().controller_pid), {"x": torch.zeros(10_000, dtype=torch.int8)}
        before = controller.memory_info().rss
        with pytest.raises(TimeoutError, match="controller's record of the rows"):
            for _ in range(100):
                client.put(data, "p", timeout=0)
        stats, grown = client.stats(), controller.memory_info().rss - before
        assert stats.rows > 200_000 and 6 * MB < stats.bytes <= 8 * MB
        assert 0.7 < grown / stats.table_bytes < 1.3
        client.clear_partition("p")
        assert (client.stats().bytes, client.stats().table_bytes) == (0, 0)
        client.put(data, "p", timeout=0)


def test_what_does_not_fit_is_spilled_and_read_back(start, transport, tmp_path):
    queue = start(capacity_bytes=5 * MB, spill_dir=tmp_path / "spill")
    with connect(queue.address, transport) as client:
        meta = client.put(rows(range(4), WIDE), "p", timeout=0) + client.put(rows(range(4, 12), WIDE), "p", timeout=0)
        assert (client.stats().bytes // MB, client.stats().spilled_bytes // MB) == (4, 8)
        assert read(client, meta) == list(range(12))
        assert read(client, meta[[11, 0, 5, 2]]) == [11, 0, 5, 2]
        client.clear_partition("p")
        wait_for(lambda: not room_in_use(client), "all the room to be free", 20)
    queue.close()
    assert not list((tmp_path / "spill").iterdir())


def test_counters_follow_the_calls_and_print_for_prometheus(client):
    client.put(rows(range(4)), "p")
    meta = take(client, 4, 'a "b"\n')
    read(client, meta)
    client.ack(meta[:2])
    client.release(meta[2])
    with pytest.raises(TimeoutError):
        take(client, 9, timeout=0.05)
    stats = client.stats()
    assert (stats.rows, stats.bytes, stats.bytes_put_total, stats.bytes_read_total) == (4, 160, 160, 160)
    assert (stats.rows_put_total, stats.rows_acked_total, stats.rows_returned_total) == (4, 2, 1)
    assert (stats.get_waits_total, stats.clients) == (1, 1)
    assert stats.oldest_lease_seconds >= stats.get_wait_seconds_total >= 0.04
    lines = stats.prometheus().splitlines()
    assert {"shoal_queue_rows 4", "# TYPE shoal_queue_rows_put_total counter"} <= set(lines)
    assert r'shoal_queue_task_rows{partition="p",task="a \"b\"\n",state="acked"} 2' in lines
    assert all(re.fullmatch(r"# (HELP|TYPE) \w+ .+|\w+(\{.+\})? [\d.e-]+", line) for line in lines)


@pytest.mark.parametrize(
    "options",
    [{"shards": 0}, {"replicas": 3}, {"capacity_bytes": -1}, {"lease_timeout_s": 0}, {"spill_dir": "/dev/null/x"}],
    ids=str,
)
def test_a_bad_setting_is_named(start, options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        start(**options)
