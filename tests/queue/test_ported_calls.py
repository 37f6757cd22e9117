"""What a program from TransferQueue does with the client of `connect`."""

import os
import signal

import numpy as np
import pytest
import torch
from tensordict import NonTensorData, TensorDict

from shoal.errors import ConfigError, DataError, UsageError
from shoal.queue import connect
from tests.queue.rows import forks, read, rows, take


def test_a_mode_is_never_taken_for_a_tasks_name(client):
    client.put(rows(range(4)), "p")
    for arguments in (["force_fetch"], ["insert"], ["fetch", "train"]):
        with pytest.raises(ConfigError, match=f"does not support {arguments[0]} as its fourth argument"):
            client.get_meta(["n"], 2, "p", *arguments)
    with pytest.raises(ConfigError, match="does not support sampling_config"):
        take(client, 2, sampling_config={"dp_rank": 0})
    assert [read(client, take(client, 2, mode="force_fetch")) for _ in range(2)] == [[0, 1, 2, 3]] * 2
    assert read(client, client.get_meta(["n", "x"], 2, "p", task_name="insert")) == [0, 1]


def test_a_put_takes_a_meta_as_its_second_argument_and_stores_its_new_tags(client):
    meta = client.put(rows([0, 1]), None, "p", tags={"old": 1})
    meta.update_custom_meta([{"uid": "a"}, {"uid": "b"}])
    assert client.put({"y": [1, 2]}, meta, tags={"new": 2}).field_names == ["n", "x", "y"]
    assert take(client, 2).custom_meta == [{"old": 1, "uid": uid, "new": 2} for uid in "ab"]
    assert client.check_consumption_status("t", "p") and client.check_production_status(["y"], "p")


def test_a_tensordicts_arrays_of_text_have_a_value_for_each_row(client):
    uids = np.array(["a", "b"], dtype=object)
    shared = NonTensorData("both", batch_size=[2])
    data = TensorDict({"objects": uids, "text": uids.astype(str), "bytes": uids.astype(bytes), "shared": shared}, 2)
    got = client.get_data(client.put(data, "p"))
    assert [list(got[name]) for name in data.keys()] == [["a", "b"], ["a", "b"], [b"a", b"b"], ["both"] * 2]  # noqa: SIM118


def test_objects_may_hold_tensors_arrays_and_sets(client):
    pixels, ragged = torch.rand(2, 3).bfloat16().T, np.array([[1], None], dtype=object)
    sent = {
        "pixels": pixels,
        "none": torch.ones(0, 2),
        "rest": (np.arange(2), np.float32(1.5), {("tensor", 1)}, ragged),
    }
    got = client.get_data(client.put({"x": [sent]}, "p"))["x"][0]
    assert torch.equal(got["pixels"], pixels) and repr(got) == repr(sent)


def test_tags_change_alone_and_rows_without_fields_survive_a_snapshot(start, client, tmp_path):
    meta = client.kv_put("a", {"x": torch.ones(1, 2)}, "p", tags={"status": "running"})
    client.kv_put(["a", "b"], {}, "p", tags={"status": "done"})
    client.put(None, metadata=meta, tags={"steps": [1, (2,)], "prompt": "?" * 2000})
    with pytest.raises(DataError, match="64 KiB"):
        client.kv_put("a", None, "p", tags={"prompt": "?" * 70_000})
    client.snapshot(tmp_path / "snapshot")
    with connect(start(restore=tmp_path / "snapshot").address) as restored:
        tags = {"a": {"status": "done", "steps": [1, (2,)], "prompt": "?" * 2000}, "b": {"status": "done"}}
        assert restored.kv_list("p") == tags and list(restored.kv_list("p", {"steps": [1, (2,)]})) == ["a"]
        assert restored.kv_get("a", "p")["x"].tolist() == [[1, 1]]


def test_a_put_past_max_rows_is_refused_whole(start):
    with connect(start(max_rows=3).address) as client:
        meta = client.put(rows([0, 1]), "p")
        with pytest.raises(UsageError, match="capacity of 3"):
            client.put(rows([2, 3]), "other")
        client.put({"y": [1, 2]}, metadata=meta)
        assert client.list_partitions() == ["p"] and len(client.put(rows([2]), "p")) == 1


def test_a_client_that_never_acknowledged_is_warned_as_it_closes(queue, client, caplog):
    client.put(rows(range(4)), "p")
    with connect(queue.address) as consumer:
        take(consumer, 2)
    assert "never called ack, so the 2 rows" in caplog.text
    caplog.clear()
    with connect(queue.address) as consumer:
        consumer.ack(take(consumer, 2))
        take(consumer, 2)
    assert not caplog.text


@forks
def test_the_next_consumer_is_warned_if_one_ends_that_never_acknowledged(client, spawn, caplog):
    client.put(rows(range(2)), "p")
    spawn(lambda: take(client, 2) and os.kill(os.getpid(), signal.SIGKILL)).join(30)
    assert read(client, take(client, 2)) == [0, 1] and "ended before it called ack" in caplog.text
