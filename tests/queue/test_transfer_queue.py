"""TransferQueue's interface: what tests/porting cannot compare with the peer, such as failures and refusals."""

import asyncio
import os
import pickle
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import shoal.queue as tq
from shoal.errors import CheckpointError, ConfigError, UsageError
from tests.queue.rows import forks, rows
from tests.support import wait_for

pytestmark = forks


@pytest.fixture
def init():
    def init(count=0, **controller):
        config = tq.init({"controller": {"polling_mode": True, **controller}})
        if count:
            tq.get_client().put(rows(range(count)), partition_id="p")
        return tq.get_client(), config

    yield init
    tq.close()


def fetch(count=2, **config):
    client = tq.get_client()
    meta = client.get_meta(["n"], count, "p", task_name="t", sampling_config=config)
    return client.get_data(meta)["n"].tolist() if meta else []


def counts():
    status = tq.get_client().task_status("p", "t")
    return status.waiting, status.leased, status.acked


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def close_in_finally():
    try:
        raise KeyError("on purpose")
    finally:
        tq.close()


@pytest.mark.parametrize(
    ("end", "repeats"),
    [(die, True), (lambda: {}["on purpose"], True), (close_in_finally, True), (tq.close, False), (sys.exit, False)],
    ids=["killed", "exception", "finally", "close", "exit"],
)
def test_the_batch_in_hand_comes_again_only_if_its_consumer_fails(init, spawn, end, repeats):
    def consume():
        tq.init()
        assert [fetch(), fetch()] == [[0, 1], [2, 3]]
        end()

    init(6)
    spawn(consume).join(30)
    wait_for(lambda: not counts()[1], "the leases to end")
    repeats |= end is sys.exit and sys.version_info >= (3, 12)
    assert fetch() == ([2, 3] if repeats else [4, 5])


def test_a_next_batch_acknowledges_only_what_the_same_caller_has_read(init):
    async def take_two():
        for _ in range(2):
            await client.async_get_data(await client.async_get_meta(["n"], 2, "p", task_name="t"))

    client, _ = init(12)
    client.get_meta(["n"], 2, "p", task_name="t")
    fetch()
    with ThreadPoolExecutor(1) as other:
        other.submit(fetch).result()
    assert counts() == (6, 6, 0)
    asyncio.run(take_two())
    assert counts() == (2, 8, 2)
    assert fetch() == [10, 11] and counts() == (0, 8, 4)


def test_ranks_that_ask_at_once_share_one_sampler(init):
    def read(rank):
        return [fetch(dp_rank=rank, batch_index=n, task_name="t", partition_id="p") for n in range(10)]

    client, _ = init(40, sampler="RankAwareSampler")
    with ThreadPoolExecutor(4) as threads:
        first, again, second, also = threads.map(read, [0, 0, 1, 1])
    assert first == again and second == also
    assert sorted(number for batch in first + second for number in batch) == list(range(40))
    client.clear_partition("p")
    client.put(rows([50, 51]), partition_id="p")
    assert read(0)[0] == [50, 51]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_killed_streaming_loop_loses_neither_its_batch_nor_those_read_ahead(init, spawn, workers):
    def loader():
        return tq.StreamingDataLoader(tq.StreamingDataset(config, 2, 1, ["n"], "p", "t", 0, True), workers)

    def consume():
        for batch, _ in loader():
            if batch["n"].item() == 2:
                wait_for(lambda: counts()[1] >= 2 + 2 * workers, "the worker to read ahead")
                os.killpg(0, signal.SIGKILL)

    _, config = init(8)
    spawn(lambda: os.setsid() or consume()).join(30)
    wait_for(lambda: counts() == (6, 0, 2), "the rows to come back")
    assert [batch["n"].item() for batch, _ in loader()] == [2, 3, 4, 5, 6, 7] and counts() == (0, 0, 8)


def test_rows_that_are_expected_keep_a_partition_from_counting_as_done(init, monkeypatch):
    monkeypatch.setenv("TQ_PRE_ALLOC_SAMPLE_NUM", "4")
    client, _ = init(2)
    assert fetch() and client.get_consumption_status("t", "p")[1].tolist() == [1, 1, 0, 0]
    assert not client.check_consumption_status("t", "p") and not client.check_production_status(["n"], "p")
    client.put(rows([2, 3]), partition_id="p")
    assert fetch() and client.check_consumption_status("t", "p") and client.check_production_status(["n"], "p")


def test_a_checkpoint_has_the_sampler_and_a_bad_one_changes_nothing(init, tmp_path):
    batch = {"dp_rank": 0, "task_name": "t", "partition_id": "p"}
    init(4, sampler=tq.RankAwareSampler())
    for _ in range(2):
        tq.save_checkpoint(path := tmp_path / "checkpoint")
        assert fetch(batch_index=0, **batch) == [0, 1]
    (tmp_path / "mine").write_text("notes")
    with pytest.raises(ConfigError, match="would be lost"):
        tq.save_checkpoint(tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["checkpoint", "mine"]  # noqa: PTH208
    tq.close()
    init(sampler=tq.RankAwareSampler())
    tq.load_checkpoint(path)
    assert [fetch(batch_index=n, **batch) for n in (1, 0)] == [[2, 3], [0, 1]]
    (path / "queue.snapshot").write_bytes((path / "queue.snapshot").read_bytes()[:-1])
    with pytest.raises(CheckpointError, match="damaged"):
        tq.load_checkpoint(path)
    assert counts()[0] == 0 and tq.get_client().stats().rows == 4


@pytest.mark.parametrize(
    ("conf", "words"),
    [
        ({"metrics": {"enabled": True}}, "does not support metrics"),
        ({"backend": {"storage_backend": "MooncakeStore"}}, "does not support storage_backend.*MooncakeStore"),
        ({"backend": {"SimpleStorage": {"required_node_resource": "ssd"}}}, "not support required_node_resource"),
        ({"backend": {"SimpleStorage": {"ssd_offload": {"threshold_bytes": 1}}}}, "does not support threshold_bytes"),
        ({"backend": {"SimpleStorage": {"ssd_offload": {"enabled": True}}}}, "needs a path"),
        ({"backend": {"SimpleStorage": {"num_data_storage_units": 0}}}, "num_data_storage_units must be"),
        ({"controller": {"sampler": "Sequential"}}, "controller.sampler must be"),
        ({"controller": True}, "controller must be a dict"),
    ],
)
def test_a_config_is_refused_before_anything_starts(conf, words):
    with pytest.raises(ConfigError, match=words):
        tq.init(conf)
    with pytest.raises(UsageError, match="init"):
        tq.get_client()


def test_what_is_lacking_is_refused_by_name(init, tmp_path):
    client, config = init()
    for name, call in {
        "TransferQueueController": lambda: tq.TransferQueueController,
        "storage_manager": lambda: client.storage_manager,
        "save_storage_checkpoint": lambda: client.save_storage_checkpoint(tmp_path),
        "include_storage": lambda: tq.save_checkpoint(tmp_path, include_storage=False),
        "zmq_io_threads": lambda: tq.TransferQueueClient("c", config.controller.zmq_info, zmq_io_threads=2),
        "Yuanrong": lambda: client.initialize_storage_manager("Yuanrong", {}),
        "mode": lambda: client.get_meta(["n"], 1, "p", "train"),
        "partition_ids": lambda: tq.BatchMeta([0, 1], ["a", "b"]),
        "range": lambda: tq.kv_put("a", "p", {"x": range(2)}),
    }.items():
        with pytest.raises(ConfigError, match=f"does not support {name}"):
            call()
    assert tq.kv_list() == {}


def test_init_joins_a_running_queue_and_shows_no_secret(init, caplog):
    client, config = init()
    tq.kv_put("a", "p", {"x": torch.ones(2)})
    assert tq.init({"controler": {}}) == config and "controler" in caplog.text
    assert tq.get_client() is client is pickle.loads(pickle.dumps(client))
    assert "shoal-queue" not in repr(config) and config.backend.SimpleStorage.num_data_storage_units == 2
    client.close()
    assert tq.kv_list() == {"p": {"a": {}}}
    tq.close()
    assert init()[0].get_partition_list() == []


def test_rows_of_several_dtypes_keep_them_through_a_checkpoint(init, tmp_path):
    init()
    values = {"a": torch.ones(3, dtype=torch.int8), "b": torch.full([2, 2], 0.5, dtype=torch.float64), "c": "text"}
    for key, value in values.items():
        tq.kv_put(key, "p", {"x": value})
    tq.save_checkpoint(tmp_path / "saved")
    tq.load_checkpoint(tmp_path / "saved")
    *tensors, text = tq.kv_batch_get([*values], "p")["x"]
    torch.testing.assert_close(tensors, [values["a"], values["b"]])
    assert text == "text"
