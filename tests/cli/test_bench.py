import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from shoal._base import process_limits
from shoal._base.process_limits import available_memory
from shoal.cli._bench import queue as queue_bench
from shoal.cli._bench import queue_rounds
from shoal.cli._bench.queue_rounds import make_payload, run_rounds
from shoal.cli._bench.queue_sizes import SIZES, Size
from shoal.errors import DataError
from shoal.queue import QueueClient
from tests.support import wait_for


@pytest.fixture
def bench(shoal, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *words, expect=0: shoal("bench", "queue", *words, expect=expect)


@pytest.mark.parametrize("flags", [[], ["--transport=tcp", "--shards=2"]], ids=["defaults", "tcp"])
def test_records(bench, flags):
    done = bench("--config=tiny", "--output=out.json", *flags)
    records = json.loads(Path("out.json").read_text())
    assert [record["operation"] for record in records] == ["PUT", "GET"]
    for record in records:
        assert set(record) == {"scenario", "setting", "data_volume", "operation", "payload_gb", "stats_gbps"}
        assert (record["setting"], record["data_volume"], record["payload_gb"]) == ("tiny", "1.57 MB", 0.001572864)
        assert ("2 shards, transport tcp" if flags else "8 shards, transport auto") in record["scenario"]
        stats = record["stats_gbps"]
        assert 0 < stats["min"] <= stats["mean"] <= stats["max"] and stats["min"] <= stats["p99"] <= stats["max"]
        assert f"{stats['mean']:.2f}" in done.out
    assert "20 rounds" in done.out and not list(Path().glob("*.flag"))


def test_by_default_every_size_that_fits_runs(bench, monkeypatch):
    monkeypatch.setattr(queue_bench, "available_memory", lambda: SIZES["tiny"].memory_needed(1, "auto"))
    done = bench("--rounds=1", "--shards=1", "--output=out.json")
    assert [record["setting"] for record in json.loads(Path("out.json").read_text())] == ["debug"] * 2 + ["tiny"] * 2
    assert re.findall(r"(\w+) needs", done.err) == ["small", "medium", "large", "xlarge", "huge"]


def test_a_size_that_does_not_fit_is_refused(bench, monkeypatch):
    monkeypatch.setattr(queue_bench, "available_memory", lambda: 16 * 10**9)
    assert "large needs 21.70 GB of memory, and 16.00 GB" in bench("--config=large", "--transport=tcp", expect=2).err


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--rounds=0", "--rounds must be 1 or more"),
        ("--shards=0", "--shards must be 1 or more"),
        ("--config=vast", "xlarge"),
        ("--transport=rdma", "tcp"),
        ("--output=absent/out.json", "Cannot write absent/out.json"),
        ("--round=3", "The nearest is --rounds"),
    ],
)
def test_bad_flags(bench, flag, words):
    done = bench("--config=debug", flag, expect=2)
    assert words in done.err and not done.out


@pytest.mark.parametrize(
    ("line", "folder", "limit", "usage", "cache", "unlimited"),
    [
        ("0::/job/step", "", "memory.max", "memory.current", "inactive_file", "max"),
        (
            "4:memory:/job/step",
            "memory",
            "memory.limit_in_bytes",
            "memory.usage_in_bytes",
            "total_inactive_file",
            2**62,
        ),
    ],
    ids=["v2", "v1"],
)
@pytest.mark.parametrize("limited", ["job/step", "job", ""])
def test_a_containers_limit_counts(tmp_path, monkeypatch, line, folder, limit, usage, cache, unlimited, limited):
    for name in ("", "job", "job/step"):
        (group := tmp_path / folder / name).mkdir(exist_ok=True)
        (group / limit).write_text(f"{5000 if name == limited else unlimited}\n")
        (group / usage).write_text("3000\n")
        (group / "memory.stat").write_text(f"anon 2500\n{cache} 500\n")
    (tmp_path / "own").write_text(f"1:cpu:/\n{line}\n")
    monkeypatch.setattr(process_limits, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(process_limits, "_GROUPS", tmp_path)
    assert available_memory() == 2500


def test_a_profiler_is_waited_for_in_the_first_round(bench, monkeypatch):
    calls = []
    for call in (QueueClient.put, QueueClient.get_meta):

        def noted(*arguments, call=call, **options):
            calls.append(call.__name__)
            return call(*arguments, **options)

        monkeypatch.setattr(QueueClient, call.__name__, noted)
    steps = {"init_ready": "put_start", "put_done": "get_prepare", "get_ready": "get_start"}

    def profiler():
        seen = []
        for stage, answer in steps.items():
            wait_for(Path(f"{stage}.flag").exists, stage)
            seen.append((len(list(Path().glob("*.flag"))), *calls))
            Path(f"{answer}.flag").touch()
        return seen

    Path("get_ready.flag").touch()  # from an earlier run
    with ThreadPoolExecutor() as pool:
        seen = pool.submit(profiler)
        done = bench("--config=debug", "--rounds=2", "--shards=1", "--profile")
    assert seen.result() == [(1,), (2, "put"), (3, "put")]
    assert re.findall(r"Waiting for (\w+)\.flag", done.err) == list(steps.values())


def test_payload():
    size = Size(16, 8, 6)
    columns = list(make_payload(size).values())
    dtypes = [torch.float32, torch.int64, torch.float64, torch.int32, torch.float16, torch.float32]
    assert [column.dtype for column in columns] == dtypes
    assert [column.shape for column in columns[::2]] == [(16, 8)] * 3
    for column in columns[1::2]:
        lengths = [len(row) for row in column.unbind()]
        assert len(lengths) == 16 and sum(lengths) == 16 * 8 and 0 < min(lengths) < max(lengths)
    assert size.bytes == 16 * 8 * 30


class Shelf:
    """A queue that returns what `fault` makes of all the batches put so far."""

    def __init__(self, fault):
        self.fault, self.batches = fault, []

    def put(self, data, partition_id):
        self.batches.append(data.clone())

    def get_data(self, meta):
        return self.fault(self.batches)

    def get_meta(self, **_):
        pass

    clear_partition = get_meta


def changed_in(round_number):
    def fault(batches):
        if len(batches) == round_number:
            batches[-1]["field_1"].values()[-1] ^= 1
        return batches[-1]

    return fault


@pytest.mark.parametrize(
    "fault", [changed_in(1), changed_in(3), lambda batches: batches[0]], ids=["first", "last", "stale"]
)
def test_wrong_contents_are_noticed(fault):
    with pytest.raises(DataError, match=r"not what went in: .*field_1"):
        list(run_rounds(Shelf(fault), make_payload(SIZES["debug"]), 3))


def test_a_gets_time_has_the_read_and_nothing_else(monkeypatch):
    clock, read = [0], queue_rounds.read

    def spend(seconds):
        clock[0] += seconds
        return True

    monkeypatch.setattr(queue_rounds, "time", type("Clock", (), {"perf_counter": lambda: clock[0]}))
    monkeypatch.setattr(queue_rounds, "read", lambda column: spend(1))
    monkeypatch.setattr(queue_rounds, "is_same", lambda *_: spend(100))
    rounds = run_rounds(Shelf(lambda batches: batches[-1]), make_payload(SIZES["tiny"]), 3, lambda stage: spend(100))
    assert list(rounds) == [(0, 4)] * 3
    assert [read(torch.ones(count, 2, dtype=torch.int64)) for count in (4, 1 << 20)] == [8, 2 << 20]


@pytest.mark.parametrize("engine", ["fsdp", "megatron"])
def test_the_offload_benchmark_reports_memory_and_rates(shoal, model, tmp_path, engine):
    flags = ["--engine", engine, "--model", model, "--cycles", 1, "--offload-dir", tmp_path / "state"]
    done = shoal("bench", "offload", *flags, "--output", tmp_path / "figures.json")
    record = json.loads((tmp_path / "figures.json").read_text())
    assert list(record["memory_gb"]) == ["before", "offloaded", "restored"] and record["state_gb"] > 0
    assert len(record["gb_per_s"]) >= 2
    for side, (down, up) in record["gb_per_s"].items():
        assert down > 0 and up > 0 and f"{side:<24}{down:>8.2f}{up:>8.2f}" in done.out
    assert "--cycles must be 1 or more" in shoal("bench", "offload", "--cycles", 0, expect=2).err
