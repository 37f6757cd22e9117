import pytest
import torch

from shoal._base.fault_points import fault_hooks
from shoal.errors import CheckpointError, ConfigError
from shoal.queue import EndOfPartition, RowsLostError, StaleMetaError, WholeGroups, connect
from tests.queue.rows import MB, WIDE, lose_shard, numbers_in, read, room_in_use, rows, take


@pytest.fixture
def path(tmp_path):
    return tmp_path / "snapshot"


@pytest.fixture
def midway(monkeypatch):
    """Has something happen once a snapshot has written its first chunk."""
    actions = []
    monkeypatch.setitem(fault_hooks, "queue.snapshot_chunk_written", lambda: actions and actions.pop()())
    return actions.append


@pytest.mark.parametrize("shards", [1, 3])
def test_a_snapshot_restores_rows_and_progress_under_another_shard_count(start, path, shards):
    with connect(start(max_attempts=1).address) as client:
        client.clear_samples(client.put(rows(range(-1, 8), WIDE), "p")[0])
        client.ack(take(client, 2))
        client.release(take(client, 1))
        old = take(client, 2)
        text = torch.nested.nested_tensor([torch.arange(3), torch.arange(0)], layout=torch.jagged)
        client.put({"more": {"text": text}, "name": ["a", None]}, metadata=old)
        client.seal("p")
        client.kv_put("key", rows([9]), "q", tags={"version": 3})
        client.snapshot(path)
    with connect(start(shards=shards, restore=path).address) as client:
        status = client.task_status("p", "t")
        assert (status.acked, len(status.set_aside), status.waiting, status.sealed) == (2, 1, 5, True)
        with pytest.raises(StaleMetaError, match="restore"):
            client.get_data(old)
        assert read(client, take(client, 8)) == [3, 4, 5, 6, 7]
        with pytest.raises(EndOfPartition):
            take(client, 8)
        assert read(client, take(client, 8, "pairs", sampler=WholeGroups(2))) == [1, 2, 3, 4, 5, 6]
        batch = client.get_data(client.get_meta(["more", "name"], 2, "p", "extras", 30))
        assert [row.tolist() for row in batch["more", "text"].unbind()] == [[0, 1, 2], []]
        assert batch.get("name").tolist() == ["a", None]
        assert (client.kv_list("q"), numbers_in(client.kv_get("key", "q"))) == ({"key": {"version": 3}}, [9])
        assert client.put(rows([10]), "q").row_ids[0] > max(old.row_ids)


def test_a_snapshot_is_of_one_moment(start, client, path, midway):
    def change():
        client.clear_partition("p")
        client.put(rows(range(10, 20)), "p")

    client.put(rows([0]), "first")
    client.put(rows(range(10)), "p")
    midway(change)
    client.snapshot(path)
    client.clear_partition("first")
    client.clear_partition("p")
    assert not room_in_use(client)
    with connect(start(restore=path).address) as restored:
        assert read(restored, take(restored, 10)) == list(range(10))


def test_a_snapshot_that_fails_leaves_the_last_one_whole(client, path, midway):
    client.put(rows([0]), "first")
    client.put(rows(range(8), WIDE), "p")
    client.snapshot(path)
    before = path.read_bytes()
    with pytest.raises(CheckpointError, match="Cannot write"):
        client.snapshot(path / "under a file")
    midway(lambda: lose_shard(client, 0))
    with pytest.raises(RowsLostError):
        client.snapshot(path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_a_queue_that_new_columns_have_overfilled_restores_in_the_same_capacity(start, path):
    with connect(start(capacity_bytes=400).address) as client:
        client.put({"score": torch.arange(10)}, metadata=client.put(rows(range(10)), "p"))
        client.snapshot(path)
    with connect(start(capacity_bytes=400, restore=path).address) as client:
        assert read(client, take(client, 10)) == list(range(10))


def test_a_snapshot_that_does_not_fit_needs_a_spill_folder(start, queue, client, path):
    client.put(rows(range(4), WIDE), "p")
    queue.snapshot(path)
    with pytest.raises(ConfigError, match="capacity_bytes"):
        start(capacity_bytes=MB, restore=path)
    with connect(start(capacity_bytes=MB, restore=path, spill_dir=path.parent).address) as restored:
        assert read(restored, take(restored, 4)) == list(range(4))


def test_damaged_newer_and_missing_files_are_refused(start, client, path):
    client.put(rows(range(100)), "p")
    client.snapshot(path)
    good = path.read_bytes()
    version, middle = good.index(b"\n") + 1, len(good) // 2
    for content, words in [
        (good[:middle] + bytes([good[middle] ^ 1]) + good[middle + 1 :], "damaged"),
        (good[:-33], "cut short"),
        (good[:version] + b"\2" + good[version + 1 :], "Upgrade"),
        (b"", "not a queue's snapshot"),
    ]:
        path.write_bytes(content)
        with pytest.raises(CheckpointError, match=words):
            start(restore=path)
    with pytest.raises(CheckpointError, match="Cannot read"):
        start(restore=path.with_name("missing"))
