"""Mutated input to each parser that Shoal wrote gives a value or one of Shoal's errors. `FUZZ=N` tries N times more."""

import contextlib
import json
import os
import random
import time

import msgspec
import numpy as np
import pytest
import torch
import xxhash
import zmq

from shoal import tune
from shoal._data.options import DataOptions
from shoal._data.prompt_rows import prepare_prompts
from shoal._data.training_rows import inspect
from shoal._runs.run_directory import RunDirectory
from shoal.cli import main
from shoal.engine import ModelAllocation, read_header
from shoal.errors import DataError, ShoalError, UsageError
from shoal.queue import _protocol as p
from shoal.queue._client import snapshot as _snapshot
from shoal.queue._client import values as _values
from shoal.queue._server.ledger import Ledger
from shoal.recipes._run import same_run
from shoal.recipes._run.config import TrainConfig, load_config
from shoal.train import Result, report
from shoal.train import _messages as m
from shoal.wire import Listener
from tests.data.tokenizers import family_tokenizer
from tests.released import make
from tests.released.conftest import ARCHIVES, unpack

_DEEP = "\ue000deep"
ODD = [None, True, 0, 1, 2, -1, 65, 2**31, 2**63 - 1, -0.5, 1e308, "", "x", "\0", "é" * 300, "..", [], {}, [[]], _DEEP]


def chances(count):
    for seed in range(count * int(os.environ.get("FUZZ", "1"))):
        print("seed", seed, end="\r")
        yield random.Random(seed)


def mutated(value, chance):
    """One part is replaced, removed, repeated or moved."""
    if not (isinstance(value, dict | list) and value) or chance.random() < 0.1:
        return chance.choice(ODD)
    copy = value.copy()
    one, other = chance.choices(list(copy if isinstance(copy, dict) else range(len(copy))), k=2)
    if (draw := chance.random()) < 0.1:
        del copy[one]
    else:
        copy[one] = copy[other] if draw < 0.2 else mutated(copy[one], chance)
    return copy


def scrambled(data, chance):
    start = chance.randrange(len(data) + 1)
    end = chance.choice([start, start + 1, len(data), chance.randrange(len(data) + 1)])
    return data[:start] + chance.randbytes(chance.randrange(3)) + data[end:]


def damaged(data, chance, codec=msgspec.json):
    if chance.random() < 0.2:
        return scrambled(data, chance)
    depth = chance.choice([70, 400, 100_000])
    deep = b"[" * depth + b"]" * depth if codec is msgspec.json else b"\x91" * depth + b"\x90"
    return codec.encode(mutated(codec.decode(data), chance)).replace(codec.encode(_DEEP), deep)


def test_a_listener_drops_malformed_messages_and_hears_the_next():
    sound = [m.Vote(3), m.Report({"a": [1]}, 2, None, "x"), m.Ready(1, m.Schedule(5, 1, None)), m.Alive(1)]
    with Listener(m.ToController) as listener, zmq.Context() as context, context.socket(zmq.DEALER) as peer:
        peer.routing_id, peer.linger, peer.curve_serverkey = b"a", 0, listener.address.secret.encode()
        peer.curve_publickey, peer.curve_secretkey = zmq.curve_keypair()
        peer.sndhwm = 0
        peer.connect(listener.address.endpoint)
        for chance in chances(1000):
            body = damaged(msgspec.msgpack.encode(chance.choice(sound)), chance, msgspec.msgpack)
            peer.send_multipart([b"more"] * (chance.random() < 0.05) + [body])
        peer.send(msgspec.msgpack.encode(last := m.Warn("last", "")))
        heard, deadline = [], time.monotonic() + 60
        while heard[-1:] != [("a", last)]:
            assert time.monotonic() < deadline
            heard += listener.receive(1)
    assert len(heard) > 20 and all(name == "a" and isinstance(one, m.Message) for name, one in heard)


def answer(ledger, client, number, body):
    ledger.request(client, number, body)
    answers, ledger.answers = ledger.answers, []
    return next((one for call, one in answers if call.number == number), None)


def test_a_put_with_any_headers_is_refused_or_can_be_asked_for():
    strided = torch.nested.nested_tensor([torch.ones(n, 3 - n) for n in range(4)])
    puts = [_values.encode({name: value}) for name, value in (make.rows() | {"strided": strided}).items()]
    read = 0
    for chance in chances(3000):
        rows, columns, buffers = chance.choice(puts)
        data = damaged(msgspec.msgpack.encode(columns), chance, msgspec.msgpack)
        try:
            put = p.Reserve("p", rows, msgspec.msgpack.decode(data, type=list[p.Column]))
        except (ValueError, RecursionError):
            continue
        ledger = Ledger(p.Settings(1, 1 << 16, 1, None, 30, 30, 3), "queue")
        if isinstance(answer(ledger, client := ledger.connect(), 1, put), list):
            located = answer(ledger, client, 3, p.Locate(answer(ledger, client, 2, p.Commit(1)).rows, None, False))
            values = [np.resize(buffers[0], sum(segment.size for segment in column)) for column in located.segments]
            with contextlib.suppress(DataError):
                assert len(_values.decode(rows, located.fields, located.segments, values)) == rows
                read += 1
    assert read > 20


def test_no_request_breaks_the_ledger():
    rows, columns, _ = _values.encode(make.rows())
    query, meta = p.Query("p", "t", [("dense",)], 2, "g", "v", 0), p.Rows("queue", "p", "t", [0, 1], [0, 0])
    put = p.Reserve("p", rows, columns, keys=["a", "b", "c", None], tags=[{"v": 1, "g": 0}] * 4)
    sound = [
        put,
        p.Commit(2),
        p.Take(query, 2, 1),
        p.Peek(query, 2, 1, 0),
        p.TakeChosen(query, [0]),
        p.FindKeys("p", ["a"]),
    ]
    sound += [p.Locate(meta, [("more",)], True), p.Ack(meta), p.Release(meta, True), p.Clear(meta), p.Seal("p")]
    sound += [
        p.Reset("p", "t", False),
        p.BeginSnapshot(),
        p.NextChunk(3),
        p.Cancel(3),
        p.Cancel(3, [0]),
        p.DeleteKeys("p", ["b"]),
    ]
    for chance in chances(600):
        ledger = Ledger(p.Settings(2, 1 << 16, 1, None, 30, 30, 3), "queue")
        answer(ledger, client := ledger.connect(), 0, put)
        answer(ledger, client, 1, p.Commit(0))
        for number in range(2, 12):
            data = msgspec.msgpack.encode(chance.choice(sound))
            try:
                body = msgspec.msgpack.decode(
                    chance.choice([data, damaged(data, chance, msgspec.msgpack)]), type=p.Body
                )
            except (ValueError, RecursionError):
                continue
            answer(ledger, client, number, body)
        ledger.disconnect(client)
        ledger.fenced(client)
        for name in answer(ledger, other := ledger.connect(), 0, p.ListPartitions()):
            answer(ledger, other, 0, p.ClearPartition(name))
        assert ledger.storage.held == 0


def test_a_snapshots_chunk_is_checked_even_if_its_checksum_holds(tmp_path):
    rows, columns, buffers = _values.encode(make.rows())
    path, values, refused = tmp_path / "piece", b"".join(map(bytes, buffers)), 0
    for chance in chances(500):
        described = damaged(msgspec.msgpack.encode(p.Reserve("p", rows, columns)), chance, msgspec.msgpack)
        digest = xxhash.xxh3_128_digest(described + values)
        path.write_bytes(_snapshot.CHUNK_HEADER.pack(len(described), len(values), digest) + described + values)
        try:
            with path.open("rb") as file:
                request, parts = _snapshot.read_chunk(file, path)
            assert request is None or b"".join(map(bytes, parts)) == values
        except ShoalError as error:
            refused += "damaged" in str(error)
    assert refused > 100


def _open_run(run):
    Result.from_path(run).metrics_dataframe  # noqa: B018
    same_run.check_ours(RunDirectory(run))


def _open_sweep(sweep):
    tune.ResultGrid.from_path(sweep).get_dataframe()
    tune.Tuner.restore(sweep, make.count)


@pytest.mark.parametrize(
    ("pattern", "read"),
    [
        ("sft/status.json", _open_run),
        ("sft/identity.json", _open_run),
        ("sft/model/.shoal-model.json", _open_run),
        ("plain/checkpoints/*/.shoal-checkpoint.json", _open_run),
        ("grpo/metrics.jsonl", _open_run),
        ("grpo/events.jsonl", _open_run),
        ("grpo/samples/*.jsonl", _open_run),
        ("fsdp/checkpoints/*/engine.json", lambda run: read_header(next(run.glob("checkpoints/*")))),
        ("sft/config.toml", lambda run: load_config(TrainConfig, run / "config.toml", {})),
        ("sweep/sweep.json", _open_sweep),
        ("sweep/trials/*/trial.json", _open_sweep),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_file_is_read_or_refused(tmp_path, pattern, read):
    path = min(unpack(ARCHIVES[-1], tmp_path).glob(pattern))
    sound, top = path.read_bytes(), tmp_path / pattern.partition("/")[0]
    for chance in chances(10):
        if path.suffix == ".jsonl":
            lines = sound.splitlines()
            at = chance.randrange(len(lines))
            lines[at] = damaged(lines[at], chance)
            path.write_bytes(b"\n".join([*lines, b""]))
        else:
            path.write_bytes((damaged if path.suffix == ".json" else scrambled)(sound, chance))
        with contextlib.suppress(ShoalError):
            read(top)
        assert {main([command, str(top)]) for command in ("status", "report")} <= {0, 2}


def test_an_allocation_that_is_accepted_reads_back():
    for chance in chances(2000):
        text = scrambled(chance.choice([b"fsdp:d4t2r2", b"megatron:d2p2t9999999"]), chance).decode("latin-1")
        with contextlib.suppress(ShoalError):
            assert ModelAllocation.from_str(str(found := ModelAllocation.from_str(text))) == found


CALL = {"type": "function", "function": {"name": "f", "arguments": {"a": [1]}}}
TURNS = [{"role": "user", "content": [{"text": "q"}]}, {"role": "assistant", "content": "a", "tool_calls": [CALL]}]
ROWS = [
    {"messages": TURNS, "tools": [CALL], "system": "s"},
    {"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a", "weight": 1}]},
    {"prompt": TURNS[:1], "completion": TURNS[1:], "answer": 3},
    {"instruction": "i", "input": "c", "output": "o"},
    {"text": "t"},
]


def test_any_row_is_trained_or_refused_with_its_file(tmp_path):
    path, tokenizer, options, kept = tmp_path / "rows", family_tokenizer("chatml"), DataOptions(max_length=512), 0
    for chance in chances(300):
        row = chance.choice(ROWS)
        data = damaged(json.dumps(row).encode(), chance)
        if chance.random() < 0.3:  # lists as a table's cells spell them
            cells = {name: damaged(json.dumps(value).encode(), chance).decode("latin-1") for name, value in row.items()}
            data = json.dumps(row | dict([chance.choice(list(cells.items()))])).encode()
        path.write_bytes(data)
        try:
            if chance.random() < 0.3:
                kept += len(prepare_prompts(path, tokenizer, options, tmp_path / "cache", lambda rows: None))
            else:
                kept += inspect(path, tokenizer, options, 1)[0].rows
        except DataError as error:
            assert str(path) in str(error)
    assert kept > 20


def test_values_that_are_nested_too_deep_are_refused_by_their_sender():
    value = [0]
    for _ in range(64):
        value = {"a": value}
    report({"deep": value["a"]})
    with pytest.raises(UsageError, match="limit of 64 deep"):
        report({"deep": value})
    with pytest.raises(DataError, match="limit of 64 deep"):
        _values.encode({"deep": value})
