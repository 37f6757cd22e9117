"""Programs for TransferQueue, one for each feature that its README and tutorials show."""

import asyncio
import contextlib
import json
import multiprocessing
import random
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import transfer_queue as tq
from tensordict import NonTensorStack, TensorDict
from transfer_queue import GRPOGroupNSampler, RankAwareSampler, SeqlenBalancedSampler
from transfer_queue.dataloader import StreamingDataLoader, StreamingDataset
from transfer_queue.metadata import BatchMeta, KVBatchMeta
from transfer_queue.sampler import BaseSampler


def usual():
    """The peer takes seconds to start, so programs that clear nothing share a queue, each with its own partition."""
    tq.init()
    return tq.get_client()


@contextlib.contextmanager
def own_queue(backend=None, **controller):
    tq.close()
    config = tq.init({"controller": controller, "backend": backend or {}})
    try:
        yield tq.get_client(), config
    finally:
        tq.close()


def numbered(count, start=0):
    n = torch.arange(start, start + count)
    return TensorDict({"n": n, "tokens": n[:, None] * 10 + torch.arange(3)}, batch_size=count)


def numbers(client, meta):
    return client.get_data(meta)["n"].tolist() if meta.size else []


def plain(value):
    if isinstance(value, TensorDict):
        return {name: plain(value[name]) for name in sorted(value.keys())}
    if isinstance(value, torch.Tensor):
        return [plain(row) for row in value.unbind()] if value.is_nested else value.tolist()
    if isinstance(value, dict):
        return {name: plain(inner) for name, inner in value.items()}
    if isinstance(value, np.ndarray | np.generic | NonTensorStack):
        return plain(value.tolist())
    return [plain(item) for item in value] if isinstance(value, list | tuple) else value


def outcome(call, *kinds):
    try:
        call()
    except kinds as error:
        return next(kind.__name__ for kind in kinds if isinstance(error, kind))
    return "no error"


def program_put_and_get(folder):
    client = usual()
    put = client.put(data=numbered(4), partition_id="basic")
    meta = client.get_meta(data_fields=["tokens"], batch_size=4, partition_id="basic", task_name="train")
    data = client.get_data(meta)
    facts = [put.size, put.field_names, meta.field_names, meta.partition_ids, meta.is_ready, list(data.batch_size)]
    return [*facts, meta.global_indexes == put.global_indexes, data["tokens"].is_nested, plain(data)]


def program_arguments_by_position(folder):
    client = usual()
    meta = client.put(numbered(4), None, "positions")
    client.put(TensorDict({"score": torch.arange(4) / 2}, batch_size=4), meta)
    return [plain(client.get_data(client.get_meta(["n", "score"], 2, "positions", "fetch", "t"))) for _ in range(2)]


def program_each_task_gets_each_row_once(folder):
    client = usual()
    client.put(numbered(6), partition_id="tasks")
    asks = [("a", 3), ("b", 2), ("a", 3), ("b", 1)]
    return [numbers(client, client.get_meta(["n"], size, "tasks", task_name=task)) for task, size in asks]


def program_stages_add_columns(folder):
    client = usual()
    client.put(numbered(4), partition_id="stages")
    for part in reversed(client.get_meta(["tokens"], 4, "stages", task_name="score").chunk(2)):
        reward = torch.stack([row.sum() for row in client.get_data(part)["tokens"]])
        done = client.put(TensorDict({"reward": reward}, batch_size=2), metadata=part)
    meta = client.get_meta(["n", "reward"], 4, "stages", task_name="train")
    return [done.field_names, part.field_names, plain(client.get_data(meta))]


def program_force_fetch_uses_nothing_up(folder):
    client = usual()
    client.put(numbered(3), partition_id="force")
    seen = [sorted(numbers(client, client.get_meta(["n"], 2, "force", "force_fetch"))) for _ in range(2)]
    return [seen, numbers(client, client.get_meta(["n"], 3, "force", task_name="t"))]


def program_insert_then_fill(folder):
    client = usual()
    meta = client.get_meta(["n", "tokens"], 4, "insert", mode="insert")
    states = [meta.size, meta.is_ready, meta.field_names, client.check_production_status(["n"], "insert")]
    for start in (2, 0):
        client.put(numbered(2, start), meta.select_samples([start, start + 1]))
        states.append(client.get_production_status(["n", "tokens"], "insert")[1].tolist())
    states.append(client.check_production_status(["n", "tokens"], "insert"))
    return [states, numbers(client, client.get_meta(["n"], 4, "insert", task_name="t"))]


def program_consumption_status_and_reset(folder):
    client = usual()
    seen = [client.check_consumption_status("t", "status"), client.get_consumption_status("t", "status")]
    client.put(numbered(4), partition_id="status")
    while not client.check_consumption_status(task_name="t", partition_id="status"):
        seen.append(numbers(client, client.get_meta(["n"], 2, "status", task_name="t")))
        seen.append(client.get_consumption_status("t", "status")[1].tolist())
    seen += [client.reset_consumption("status"), client.check_consumption_status("t", "status")]
    return plain([*seen, numbers(client, client.get_meta(["n"], 3, "status", task_name="t"))])


def program_custom_meta(folder):
    client = usual()
    meta = client.put(numbered(2), partition_id="custom")
    meta.update_custom_meta([{"uid": f"u{n}", "labels": ["a", n], "timing": {"s": 0.5}} for n in range(2)])
    client.set_custom_meta(meta)
    first = client.get_meta(["n"], 2, "custom", task_name="a")
    before = first.get_all_custom_meta()
    del first.custom_meta[0]["labels"]
    first.update_custom_meta([{"uid": "new"}, {}])
    client.put(TensorDict({"more": torch.ones(2)}, batch_size=2), first)
    return [before, client.get_meta(["n"], 2, "custom", task_name="b").custom_meta]


def program_parts_of_a_meta(folder):
    client = usual()
    client.put(numbered(5), partition_id="parts")
    meta = client.get_meta(["n", "tokens"], 5, "parts", task_name="t")
    meta.set_extra_info("epoch", 3)
    chunks = meta.chunk(chunks=2)
    joined = BatchMeta.concat(chunks[::-1])
    both = meta.select_fields(["n"]).union(meta.select_fields(["tokens", "absent"]))
    meta.reorder([4, 0, 3, 1, 2])
    parts = [*chunks, joined, meta, meta[1], meta[-2:], meta.select_samples([0, 2])]
    return [[numbers(client, part) for part in parts], both.field_names, joined.get_all_extra_info()]


def program_meta_made_by_hand(folder):
    schema = {"ids": {"dtype": torch.int64, "shape": (8,), "is_nested": False, "is_non_tensor": False}}
    meta = BatchMeta(global_indexes=[5, 6, 7], partition_ids=["p"] * 3, field_schema=schema)
    was_ready = meta.is_ready
    meta.add_fields(TensorDict({"logp": torch.zeros(3, 2)}, batch_size=3))
    sample, empty = meta.samples[1], BatchMeta.empty()
    errors = [outcome(call, ValueError) for call in (lambda: meta.reorder([0, 0, 1]), lambda: meta.select_samples([3]))]
    shown = [sample.global_index, str(sample.fields["logp"]["dtype"]), list(sample.fields["ids"]["shape"])]
    return [was_ready, meta.is_ready, meta.field_names, shown, empty.size, empty.is_ready, errors]


def program_ragged_rows_and_their_shapes(folder):
    client = usual()
    rows = torch.nested.nested_tensor([torch.arange(n) for n in (1, 3, 2)], layout=torch.jagged)
    client.put(TensorDict({"text": rows, "mask": torch.ones(3, 2, dtype=torch.bool)}, batch_size=3), None, "ragged")
    meta = client.get_meta(["text", "mask"], 3, "ragged", task_name="t")
    data = client.get_data(meta)
    shapes = plain([meta.get_shapes("text"), meta.get_shapes("mask"), meta[1:].get_shapes("text")])
    padded = data["text"].to_padded_tensor(-1).tolist()
    return [shapes, str(meta.get_dtypes("mask")), padded, data["mask"].offsets().tolist()]


def program_rows_of_another_width_later(folder):
    client = usual()
    for width in (2, 3):
        client.put(TensorDict({"x": torch.ones(2, width, dtype=torch.bfloat16)}, batch_size=2), partition_id="widths")
    meta = client.get_meta(["x"], 4, "widths", task_name="t")
    data = client.get_data(meta)
    return [meta.field_schema["x"]["is_nested"], str(data["x"].dtype), plain(data)]


def program_rows_that_are_ragged_in_their_last_dimension(folder):
    client = usual()
    for lengths in ([3, 5], [6, 6], [2]):
        rows = torch.nested.as_nested_tensor([torch.arange(4 * n).view(4, n) for n in lengths], layout=torch.jagged)
        client.put(TensorDict({"positions": rows}, batch_size=len(lengths)), partition_id="rope")
    data = client.get_data(client.get_meta(["positions"], 5, "rope", task_name="t"))
    return [plain(data), data["positions"].offsets().tolist()]


def program_text_and_other_objects(folder):
    client = usual()
    columns = {
        "uid": np.array(["a", "b"], dtype=object),
        "source": np.array(["gsm8k", "math"]),
        "weights": np.array([[0.5, 1.0], [1.5, 2.0]]),
        "chat": NonTensorStack([{"role": "user", "content": "hi"}], [{"role": "user", "content": "bye"}]),
        "extra": NonTensorStack({"truth": 4}, None),
    }
    data = client.get_data(client.put(TensorDict(columns, batch_size=2), partition_id="objects"))
    return plain(data)


def program_tensors_inside_objects(folder):
    client = usual()
    images = [{"pixels": torch.full([n, 2], n), "grid": np.array([1, n])} for n in (1, 2)]
    meta = client.put(TensorDict({"images": NonTensorStack(*images)}, batch_size=2), partition_id="images")
    rows = list(client.get_data(meta)["images"])
    return [[type(row[name]).__name__ for row in rows for name in ("pixels", "grid")], plain(rows)]


def program_objects_of_another_class(folder):
    usual()
    tq.kv_put("k", "other class", {"verdict": SimpleNamespace(score=0.5)})
    return tq.kv_batch_get("k", "other class")["verdict"][0].score


def program_data_parser(folder):
    def load(columns):
        return {"image": [torch.full([2], size) for size in columns["image"]]}

    client = usual()
    meta = client.put(TensorDict({"image": NonTensorStack(3, 4)}, batch_size=2), None, "parsed", data_parser=load)
    return plain(client.get_data(meta))


def program_keys_fields_and_tags(folder):
    usual()
    first = tq.kv_put(key="a", partition_id="kv", fields={"ids": torch.tensor([1, 2]), "text": "hi"}, tag={"step": 0})
    tq.kv_batch_put(["b", "c"], "kv", TensorDict({"ids": torch.tensor([[3], [4]])}, batch_size=2), [{"step": 1}] * 2)
    later = tq.kv_put("a", "kv", TensorDict({"reward": torch.tensor([0.5])}, batch_size=1))
    reads = [tq.kv_batch_get("a", "kv"), tq.kv_batch_get(["c", "a"], "kv"), tq.kv_batch_get(["a"], "kv", "reward")]
    return [first.fields, later.fields, later.tags, plain(reads), tq.kv_list("kv")]


def program_a_field_with_rows_of_several_kinds(folder):
    usual()
    for key, image in (("a", torch.ones(3)), ("b", None), ("c", torch.zeros(2))):
        tq.kv_put(key, "kinds", {"image": image})
    return [plain(tq.kv_batch_get(keys, "kinds")) for keys in (["a", "b"], ["c", "a"])]


def program_only_tags_change(folder):
    usual()
    tq.kv_put("a", "tags", {"x": torch.ones(2)}, {"status": "running", "version": 1})
    meta = tq.kv_put("a", "tags", tag={"status": "done"})
    tq.kv_batch_put(["b"], "tags", tags=[{"status": "planned"}])
    return [meta.tags, meta.fields, tq.kv_list(partition_id="tags"), plain(tq.kv_batch_get("a", "tags"))]


def program_missing_keys_and_bad_calls(folder):
    usual()
    meta = tq.kv_batch_put(["a", "b"], "missing", numbered(2))
    calls = [
        lambda: tq.kv_batch_get("z", "missing"),
        lambda: tq.kv_batch_get("a", "nowhere"),
        lambda: tq.kv_put("a", "missing"),
        lambda: tq.kv_batch_put(["a"], "missing", numbered(2)),
        lambda: tq.kv_batch_get_by_meta(meta, "absent"),
    ]
    some = plain(tq.kv_batch_get(["b", "z"], "missing", ["n", "absent"]))
    return [[outcome(call, ValueError) for call in calls], some, tq.kv_list("nowhere")]


def program_kv_metas_pass_between_stages(folder):
    usual()
    meta = tq.kv_batch_put(list("abcde"), "kv metas", numbered(5), [{"rank": n} for n in range(5)])
    parts = []
    for part in meta.chunk(2):
        double = tq.kv_batch_get_by_meta(part, select_fields="n")["n"] * 2
        parts.append(tq.kv_batch_put(part.keys, part.partition_id, TensorDict({"double": double}, len(part))))
    joined = KVBatchMeta.concat(parts).select_keys(["e", "a", "c"])
    joined.reorder([1, 2, 0])
    by_hand = KVBatchMeta(keys=["b"], tags=[{}], partition_id="kv metas", fields=["double"])
    return [joined.keys, joined.tags, joined.fields, [plain(tq.kv_batch_get_by_meta(one)) for one in (joined, by_hand)]]


def program_keys_and_the_client_together(folder):
    client = usual()
    tq.kv_batch_put(["a", "b", "c"], "mixed", numbered(3), [{"g": n} for n in range(3)])
    meta = client.get_meta(["n"], 2, "mixed", task_name="t")
    by_key = client.kv_retrieve_meta(["c", "a"], "mixed")
    keys = client.kv_retrieve_keys(meta.global_indexes, "mixed")
    return [keys, meta.custom_meta, by_key.field_names, numbers(client, by_key), client.kv_list("mixed")]


def program_async_calls(folder):
    async def main(client):
        await asyncio.gather(*(tq.async_kv_put(key=f"k{n}", partition_id="async kv", fields={"v": n}) for n in (1, 2)))
        values = await tq.async_kv_batch_get(keys=["k2", "k1"], partition_id="async kv")
        await client.async_put(numbered(2), partition_id="async")
        meta = await client.async_get_meta(["n"], 2, "async", task_name="t")
        done = await client.async_check_consumption_status("t", "async")
        keys = sorted((await tq.async_kv_list("async kv"))["async kv"])
        return [plain(values), plain(await client.async_get_data(meta)), done, keys]

    return asyncio.run(main(usual()))


def program_too_few_rows_raise(folder):
    client = usual()
    client.put(numbered(1), partition_id="few")
    return outcome(lambda: client.get_meta(["n"], 2, "few", task_name="t"), RuntimeError)


def program_clearing(folder):
    with own_queue() as (client, _):
        meta = client.put(numbered(4), partition_id="train")
        tq.kv_batch_put(["a", "b"], "val", numbered(2))
        seen = [meta.global_indexes, client.get_partition_list()]
        for _ in range(2):
            client.clear_samples(meta[:2])
            tq.kv_clear(["a", "unknown"], "val")
        seen += [outcome(lambda: client.get_data(meta), tq.StorageKeyNotFoundError), tq.kv_list()]
        seen.append(numbers(client, client.get_meta(["n"], 2, "train", task_name="t")))
        client.clear_partition("train")
        return [*seen, client.get_partition_list()]


def program_polling_and_a_size_limit(folder):
    backend = {"SimpleStorage": {"total_storage_size": 4, "num_data_storage_units": 1}}
    with own_queue(backend, polling_mode=True) as (client, _):
        seen = []
        for start in (0, 2):
            meta = client.get_meta(["n"], 3, "p", task_name="t")
            seen.append([meta.size, list(client.get_data(meta).keys())])
            client.put(numbered(2, start), partition_id="p")
        seen.append(numbers(client, client.get_meta(["n"], 3, "p", task_name="t")))
        return [*seen, outcome(lambda: client.put(numbered(1), partition_id="p"), RuntimeError)]


def _consume(config, results):
    client = tq.TransferQueueClient("consumer", config.controller.zmq_info)
    client.initialize_storage_manager("SimpleStorage", config.backend.SimpleStorage)
    results.put(numbers(client, client.get_meta(["n"], 2, "p", task_name="t")))


def program_consumers_in_other_processes(folder):
    with own_queue() as (client, config):
        client.put(numbered(4), partition_id="p")
        context = multiprocessing.get_context("fork")
        results, seen = context.SimpleQueue(), []
        for _ in range(2):
            (process := context.Process(target=_consume, args=(config, results))).start()
            process.join()
            seen.append(results.get() if process.exitcode == 0 else None)
        return [seen, client.check_consumption_status("t", "p")]


def program_grpo_groups(folder):
    with own_queue(sampler=GRPOGroupNSampler(n_samples_per_prompt=2), polling_mode=True) as (client, _):
        meta, seen = client.put(numbered(6), partition_id="p"), []
        for rows in ([0, 3], [2, 5], [1, 4]):
            client.put(TensorDict({"reward": torch.ones(2)}, batch_size=2), meta.select_samples(rows))
            seen.append(numbers(client, client.get_meta(["n", "reward"], 2, "p", task_name="t")))
        return [*seen, outcome(lambda: client.get_meta(["n"], 3, "p", task_name="odd"), RuntimeError)]


def program_lengths_balanced_over_ranks(folder):
    with own_queue(sampler=SeqlenBalancedSampler(n_samples_per_prompt=2, dp_size=3), polling_mode=True) as (client, _):
        meta, chance = client.put(numbered(24), partition_id="p"), random.Random(0)
        meta.update_custom_meta([{"total_lengths": chance.randrange(1, 9)} for _ in range(24)])
        client.set_custom_meta(meta)
        config = {"task_name": "t", "partition_id": "p", "batch_index": 0}
        metas = [client.get_meta(["n"], 8, "p", "fetch", "t", config | {"dp_rank": rank}) for rank in (1, 0, 2, 1)]
        return [meta.global_indexes for meta in metas]


def program_a_sampler_of_my_own(folder):
    class Replay(BaseSampler):
        def __init__(self):
            super().__init__()
            self._states["chance"] = random.Random(1)

        def sample(self, ready_indexes, batch_size, use_up=0, **kwargs):
            chosen = self._states["chance"].sample(ready_indexes, batch_size)
            return chosen, chosen[:use_up]

    with own_queue(sampler=Replay) as (client, _):
        client.put(numbered(6), partition_id="p")
        configs = [None, None, {"use_up": 1}, {"use_up": 2}, None]
        seen = [numbers(client, client.get_meta(["n"], 3, "p", "fetch", "t", config)) for config in configs]
        return [seen, client.get_consumption_status("t", "p")[1].tolist()]


def program_streaming_to_ranks(folder):
    with own_queue(sampler=RankAwareSampler, polling_mode=True) as (client, config):
        client.put(numbered(16), partition_id="p")
        ranks = [iter(StreamingDataLoader(StreamingDataset(config, 4, 2, ["n"], "p", "t", n))) for n in (0, 0, 1)]
        return [[next(rank)[0]["n"].tolist() for rank in ranks] for _ in range(4)]


def program_streaming_epochs_and_steps(folder):
    def read(loader):
        return [[plain(batch["tokens"]), meta.size] for batch, meta in loader]

    with own_queue(polling_mode=True) as (client, config):
        for step in range(3):
            client.put(numbered(4, 4 * step), partition_id=f"step {step}")
        options = {"data_fields": ["tokens"], "task_name": "t", "dp_rank": 0, "should_check_consumption_status": True}
        loader = StreamingDataLoader(StreamingDataset(config, 2, 1, partition_id="step 0", **options))
        seen = [read(loader), read(loader), len(loader.get_buffer())]
        loader.reset()
        seen.append(read(loader))
        loader.step("step 1")
        with_worker = StreamingDataLoader(StreamingDataset(config, 4, 2, partition_id="step 2", **options), 1)
        return [*seen, read(loader), read(with_worker)]


def program_checkpoint(folder):
    path = Path(folder, "checkpoint")
    with own_queue() as (client, _):
        tq.kv_batch_put(list("abcd"), "p", numbered(4), [{"step": [n]} for n in range(4)])
        client.get_meta(["n"], 2, "p", task_name="t")
        tq.save_checkpoint(path, metadata={"step": 7})
        tq.kv_put("late", "other", {"x": 1})
        tq.load_checkpoint(path)
        rest = numbers(client, client.get_meta(["n"], 2, "p", task_name="t"))
        missing = outcome(lambda: tq.load_checkpoint(Path(folder, "none")), FileNotFoundError)
        return [rest, tq.kv_list(), json.loads((path / "metadata.json").read_text()), missing]


def program_metrics_endpoint(folder):
    tq.close()
    tq.init({"metrics": {"enabled": True}})
    try:
        return tq.get_metrics_endpoint() is not None
    finally:
        tq.close()
