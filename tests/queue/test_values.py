"""What comes out is what went in, and it is the reader's own."""

import gc
import os
import random
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict

from shoal.errors import QueueClosedError
from shoal.queue import connect
from tests.queue.rows import MB, WIDE, forks, numbers_in, read, room_in_use, rows
from tests.support import wait_for

pytestmark = [forks, pytest.mark.filterwarnings("ignore:.*(nested tensors is in prototype|ComplexHalf)")]

NAMES = """bool uint8 int8 int16 int32 int64 uint16 uint32 uint64 float16 bfloat16 float32 float64 complex32 complex64
complex128 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu"""
DTYPES = [getattr(torch, name) for name in NAMES.split()]
OBJECTS = ["", "naïve 🐟", "\ud800", None, True, -0.0, 2**80, b"\0", [], [1, [2]], (1, ("a",)), {"a": {3: None}}, {}]


def noise(dtype, *shape):
    """Any bits at all, NaNs included."""
    size = (*shape[:-1], shape[-1] * dtype.itemsize)
    return torch.randint(2 if dtype == torch.bool else 256, size, dtype=torch.uint8).view(dtype)


def jagged(values, offsets, lengths=None):
    lengths = None if lengths is None else torch.tensor(lengths)
    return torch.nested.nested_tensor_from_jagged(values, torch.tensor(offsets), lengths)


def strided(*parts):
    return torch.nested.nested_tensor(list(parts))


def bits(tensor):
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype)
    flat.view(tensor.shape).copy_(tensor.detach())
    return tuple(tensor.shape), flat.view(torch.uint8).numpy().tobytes()


def assert_same(got, put, name=None):
    assert (got.dtype, got.layout, got.is_nested) == (put.dtype, put.layout, put.is_nested), name
    assert [bits(row) for row in got.unbind()] == [bits(row) for row in put.unbind()], name


def assert_round_trip(client, data):
    meta = client.put(data, "p")
    got, backwards = client.get_data(meta), client.get_data(meta[::-1])
    for name, value in data.items():
        assert_same(got[name], value, name)
        assert [bits(row) for row in backwards[name].unbind()] == [bits(row) for row in value.unbind()][::-1], name
    client.clear_partition("p")


def is_mapped(tensor):
    middle = tensor.data_ptr() + tensor.nbytes // 4
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(part, 16) for part in line.split()[0].split("-"))
        if start <= middle < end:
            return "shoal-queue" in line
    return False


def memory_of(shard):
    files = [file for file in Path(f"/proc/{shard}/fd").iterdir() if "memfd:shoal-queue" in os.path.realpath(file)]
    return files[0].stat().st_blocks * 512


def overwrite(client):
    """Clear everything, and have its memory used again."""
    client.clear_partition("p")
    for width in (WIDE, 3 * WIDE):
        client.put(rows(range(100, 108), width), "p")
        client.clear_partition("p")


@pytest.fixture
def either(queue, transport):
    with connect(queue.address, transport) as client:
        yield client


def test_every_dtype_keeps_its_bits_in_every_layout(either):
    for dtype in DTYPES:
        values = noise(dtype, 7, 3)
        data = {"dense": noise(dtype, 3, 5), "scalars": noise(dtype, 3), "jagged": jagged(values, [0, 2, 2, 7])}
        sizes = torch.tensor([[2, 3], [0, 3], [3, 5]])
        layout = torch._nested_compute_contiguous_strides_offsets(sizes)  # noqa: SLF001
        data["strided"] = torch._nested_view_from_buffer(values.flatten(), sizes, *layout)  # noqa: SLF001
        assert_round_trip(either, data)


def test_odd_strides_gaps_and_empty_rows_come_back_as_they_were(either):
    values = torch.randn(12, 2, 3)
    data = {
        "transposed": torch.randn(5, 3).T,
        "stepped": torch.randn(6, 8)[::2, 1::3],
        "expanded": torch.randn(1, 4).expand(3, 4),
        "offset": torch.randn(5, 2)[2:],
        "conjugate": torch.randn(3, 2, dtype=torch.complex64).conj(),
        "with a gradient": torch.randn(3, 2, requires_grad=True),
        "no width": torch.empty(3, 0, 2),
        "gaps": jagged(values, [1, 4, 8, 12], [2, 0, 3]),
        "all empty": jagged(values[:0], [0, 0, 0, 0]),
        "ragged second": jagged(values, [0, 4, 5, 12]).transpose(1, 2),
        "ragged last": jagged(values, [0, 4, 5, 12]).transpose(1, 3),
        "strided, transposed": strided(torch.randn(2, 3), torch.randn(4, 1), torch.randn(0, 2)).transpose(1, 2),
        "strided, a part": strided(*(torch.randn(n, 4) for n in (1, 2, 3))).chunk(2, -1)[1],
        "strided, later rows": strided(*(torch.randn(n) for n in range(1, 6))).narrow(0, 2, 3),
        "strided, alike": strided(*torch.randn(3, 2)),
        "strided, empty": strided(*torch.empty(3, 0)),
        "strided scalars": strided(*torch.randn(3)),
    }
    assert_round_trip(either, data)


def test_large_columns_cross_shards_whole(either):
    offsets = [0, 1, 1, 700_001, 1_500_000, 3_000_003]
    data = {"odd": noise(torch.uint8, 5, 999_983), "jagged": jagged(noise(torch.float16, offsets[-1]), offsets)}
    assert_round_trip(either, {**data, "wide": noise(torch.complex128, 5, 70_001)})


def test_nested_keys_are_read_whole_or_by_leaf(either):
    data = TensorDict({"a": {"b": torch.arange(3), "c": {"d": torch.randn(3, 2)}}, "e": torch.ones(3)}, [3])
    assert (either.get_data(either.put(data, "p")) == data).all()
    for task, key, leaves in [("1", "a", 2), ("2", ("a", "c", "d"), 1), ("3", ["a", "c"], 1)]:
        got = either.get_data(either.get_meta([key], 3, "p", task, 30))
        assert len(list(got.keys(True, True))) == leaves
        assert_same(got["a", "c", "d"], data["a", "c", "d"])


def test_objects_come_back_with_their_types(either):
    count = len(OBJECTS)
    stack = NonTensorStack(*(NonTensorData(one, batch_size=[]) for one in OBJECTS))
    held = TensorDict({"stack": stack, "shared": NonTensorData("same", batch_size=[count])}, [count])
    meta = either.put({"list": OBJECTS, "pairs": [[1, 2]] * count, "held": held}, "p")
    got = either.get_data(meta)
    for batch in (got, either.get_data(either.put(got, "again"))):
        assert repr(batch.get("list").tolist()) == repr(batch.get(("held", "stack")).tolist()) == repr(OBJECTS)
        assert batch.get("pairs").tolist() == [[1, 2]] * count
        assert batch.get(("held", "shared")).tolist() == ["same"] * count
    assert either.get_data(meta[1]).get("list").tolist() == [OBJECTS[1]]


def test_numpy_arrays_become_tensors_or_strings(client):
    got = client.get_data(client.put({"a": np.arange(4, dtype=">i4")[::-2], "b": np.array(["x", "yz"])}, "p"))
    assert_same(got["a"], torch.tensor([3, 1], dtype=torch.int32))
    assert got.get("b").tolist() == ["x", "yz"]


def test_a_put_of_no_rows_settles_nothing(either):
    meta = either.put({"n": [], "x": torch.empty(0, 3), "j": jagged(torch.empty(0), [0])}, "p")
    assert len(meta) == len(either.get_data(meta)) == 0
    assert read(either, either.put(rows([1]), "p")) == [1]


def test_puts_of_other_shapes_are_read_together_as_nested(client):
    turned = [jagged(torch.randn(5, width), [0, 1, 5]).transpose(1, 2) for width in (2, 3)]
    parts = [{"dense": torch.randn(2, 4 + n), "turned": turned[n]} for n in range(2)]
    got = client.get_data(client.put(parts[0], "p") + client.put(parts[1], "p"))
    for name in parts[0]:
        assert [bits(row) for row in got[name].unbind()] == [bits(row) for one in parts for row in one[name].unbind()]


@pytest.mark.gpu
def test_cuda_tensors_are_read_on_the_cpu(either):
    data = {
        "dense": noise(torch.bfloat16, 5, 3).cuda().T,
        "jagged": jagged(torch.randn(7, 2), [0, 2, 2, 7]).cuda(),
        "strided": strided(*(torch.randn(n) for n in (1, 0, 3))).cuda(),
    }
    assert_round_trip(either, data)


def test_rows_of_many_puts_and_shards_are_read_in_any_order(start, transport):
    with connect(start(shards=3).address, transport) as client:
        metas = [client.put(rows(range(*ends), WIDE // 2 + 3), "p") for ends in [(0, 1), (1, 17), (17, 22), (22, 40)]]
        assert all(shard.bytes for shard in client.stats().shards)
        meta, chance = sum(metas[1:], metas[0]), random.Random(0)
        orders = [range(40), range(5, 33), [*range(20, 40), *range(20)], chance.sample(range(40), 40), [3, 3, 4, 5, 3]]
        for order in orders:
            assert read(client, meta[order]) == list(order)


def test_a_large_read_is_mapped_and_private(queue, client):
    meta = client.put(rows(range(8), WIDE), "p")
    mine, other = client.get_data(meta), client.get_data(meta)
    assert is_mapped(mine["x"])
    mine["x"].zero_()
    with connect(queue.address, "tcp") as remote:
        copied = remote.get_data(meta)
    assert not is_mapped(copied["x"])
    assert numbers_in(other) == numbers_in(copied) == read(client, meta) == list(range(8))


def test_a_mapped_tensor_outlives_its_rows_its_client_and_its_queue(queue, client):
    with connect(queue.address) as reader:
        batch = reader.get_data(client.put(rows(range(8), WIDE), "p"))
        overwrite(client)
        assert is_mapped(batch["x"])
        assert numbers_in(batch) == list(range(8))
    del reader
    gc.collect()
    overwrite(client)
    assert numbers_in(batch) == list(range(8))
    queue.close()
    assert numbers_in(batch) == list(range(8))


def test_memory_is_lent_until_the_last_view_of_it_goes(client):
    view = client.get_data(client.put(rows(range(8), WIDE), "p"))["x"][3]
    overwrite(client)
    assert torch.equal(view, rows([3], WIDE)["x"][0])
    assert client.stats().lent_bytes == 8 * MB
    del view
    wait_for(lambda: not room_in_use(client) and not client.stats().lent_bytes, "the loan to end", 20)


def test_a_forked_child_keeps_the_tensors_that_its_parent_drops(client, spawn, tmp_path):
    batches = [client.get_data(client.put(rows(range(8), WIDE), "p"))]

    def child():
        wait_for((tmp_path / "reused").exists, "the parent")
        assert numbers_in(batches[0]) == list(range(8))

    process = spawn(child)
    batches.clear()
    overwrite(client)
    (tmp_path / "reused").touch()
    process.join(30)
    assert process.exitcode == 0


def test_a_mapped_tensor_survives_a_controller_that_was_given_up_for_dead(start):
    queue = start(heartbeat_timeout_s=2)
    client = connect(queue.address)
    batch, controller = client.get_data(client.put(rows(range(8), WIDE), "p")), client.stats().controller_pid
    os.kill(controller, signal.SIGSTOP)
    with pytest.raises(QueueClosedError, match="silent for 2 s"):
        client.stats()
    os.kill(controller, signal.SIGCONT)
    with connect(queue.address) as other:
        wait_for(lambda: other.stats().clients == 1, "the controller to drop the client", 20)
        overwrite(other)
    assert numbers_in(batch) == list(range(8))


def test_readers_that_keep_everything_never_starve_a_producer(start):
    with connect(start(capacity_bytes=17 * MB).address) as client:
        kept = []
        for first in range(0, 64, 8):
            kept.append(client.get_data(client.put(rows(range(first, first + 8), WIDE), "p", timeout=0)))
            client.clear_partition("p")
        assert [is_mapped(batch["x"]) for batch in kept] == [True] + [False] * 7
        assert [number for batch in kept for number in numbers_in(batch)] == list(range(64))


@pytest.mark.parametrize("kept", [1, 2], ids=["one put at a time", "puts that overlap"])
def test_memory_stays_level_and_close_to_the_payload(either, kept):
    data = rows(range(8), WIDE + 3)
    for step in range(60):
        either.clear_partition(str(step - kept))
        assert len(either.get_data(either.put(data, str(step)))) == 8
    payload = either.stats().bytes
    resident = sum(memory_of(shard.pid) for shard in either.stats().shards)
    assert kept * 8 * MB <= payload <= resident <= 1.15 * payload
