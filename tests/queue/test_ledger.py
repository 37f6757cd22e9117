"""The queue's rules, with no process and no clock."""

import itertools
import tracemalloc
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import msgspec
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from benchmarks.sides import many_clients
from shoal.errors import (
    DataError,
    EndOfPartition,
    QueueClosedError,
    QueueTimeoutError,
    RowsLostError,
    StaleMetaError,
    UsageError,
)
from shoal.queue import _protocol as p
from shoal.queue._server.callers import WaitList
from shoal.queue._server.ledger import Ledger
from tests.queue.test_allocator import assert_apart

CAPACITY, SHARDS = 16 << 20, 3
A, B = ("a",), ("b",)
QUERIES = {"first": ([A], 1), "second": ([A, B], 1), "pairs": ([A], 2)}
picks, partitions, tasks = st.integers(0, 999), st.sampled_from("ppq"), st.sampled_from(list(QUERIES))
sizes = st.sampled_from([0, 1, 100, 5000, 1 << 20, 3 << 19])


def new_ledger(replicas=1, nodes="aaa", capacity=CAPACITY, spill_dir=None):
    return Ledger(p.Settings(SHARDS, capacity, replicas, spill_dir, 30, 30, 1 << 30, list(nodes)), "queue")


def column(name, size):
    return p.Column(name, p.Kind("dense", "uint8", 1, 1, (size,)), None)


def rows_of(partition, ids):
    return p.Rows("queue", partition, None, list(ids), [0] * len(ids))


def bytes_of(put):
    return put.rows * put.columns[0].kind.shape[0]


@dataclass(eq=False)
class Value:
    size: int
    places: frozenset


@dataclass
class Row:
    partition: str
    position: int
    values: dict = field(default_factory=dict)
    leases: dict = field(default_factory=dict)
    acks: Counter = field(default_factory=Counter)
    set_aside: set = field(default_factory=set)

    def is_free(self, task):
        return not (task in self.leases or self.acks[task] or task in self.set_aside)


class LedgerAgainstAModel(RuleBasedStateMachine):
    @initialize(replicas=st.sampled_from([1, 2, 2, 3]), nodes=st.sampled_from(["aaa", "aab", "abc"]))
    def begin(self, replicas, nodes):
        self.ledger, self.numbers = new_ledger(replicas, nodes), itertools.count(1)
        self.replicas, self.nodes, self.apart = replicas, dict(enumerate(nodes)), len(set(nodes)) >= replicas
        self.coming, self.copying, self.rows_lost, self.holders = [], {}, 0, {}
        self.clients = [self.ledger.connect() for _ in range(3)]
        self.rows, self.positions, self.sealed, self.lost = {}, Counter(), set(), set()
        self.waiting, self.reservations, self.pins, self.taken = {}, {}, {}, []
        self.unfenced, self.trims, self.ids = [], [], set()
        self.put(0, "p", 4, 100, commit=True)

    def send(self, client, body, then=None):
        """`then` brings the model up to date with the answer, before the waits that it ended are looked at."""
        number = next(self.numbers)
        self.waiting[number] = client, body
        self.ledger.request(client, number, body)
        for call, answer in self.ledger.answers:
            if call.number == number and then:
                then(number, answer)
        self.listen()
        return number

    def listen(self):
        answers, self.ledger.answers = self.ledger.answers, []
        for call, answer in answers:
            client, body = self.waiting.pop(call.number)
            if isinstance(body, p.Reserve) and isinstance(answer, list):
                self.reservations[call.number] = client, body, values_of(body, answer)
            elif isinstance(body, p.Take) and isinstance(answer, p.Batch):
                self.on_lease(client, call.number, body, answer.rows)
            elif isinstance(answer, EndOfPartition):
                self.on_end(client, body.query)
        self.trims += self.ledger.storage.take_trimmable().items()

    def on_lease(self, client, number, take, meta):
        query, holder = take.query, self.holders.get(client, client)
        assert not (client.frozen or holder.frozen or holder.closed)
        assert set(meta.ids) <= set(self.ready(query))
        assert len(set(meta.ids)) == len(meta.ids) == min(take.count, len(self.ready(query)))
        assert len(meta.ids) == take.count or query.partition in self.sealed
        if query.group_size == 1:
            assert meta.ids == self.ready(query)[: take.count]
        else:
            groups = [self.rows[row].position // 2 for row in meta.ids]
            assert groups[::2] == groups[1::2]
        for row in meta.ids:
            self.rows[row].leases[query.task] = holder, number if holder is client else None, meta.leases[0]
        self.taken.append(meta)

    def on_end(self, client, query):
        rows = self.of(query.partition).values()
        holders = {row.leases[query.task][0] for row in rows if query.task in row.leases}
        assert query.partition in self.sealed
        assert not self.ready(query)
        assert not holders or self.holders.get(client, client) in holders
        for row in rows if not holders else ():
            if row.is_free(query.task) and row.values.keys() >= set(query.fields):
                assert query.group_size > 1
                row.set_aside.add(query.task)

    def of(self, partition):
        return {id: row for id, row in self.rows.items() if row.partition == partition}

    def ready(self, query):
        groups = defaultdict(list)
        for id, row in self.of(query.partition).items():
            if row.is_free(query.task) and row.values.keys() >= set(query.fields):
                groups[row.position // query.group_size].append(id)
        return [id for group in groups.values() if len(group) == query.group_size for id in group]

    def end_leases(self, matches):
        for row in self.rows.values():
            row.leases = {task: lease for task, lease in row.leases.items() if not matches(*lease[:2])}

    def is_lost(self, value):
        return all(shard in self.lost for shard, _ in value.places)

    def held(self):
        stored = [value for row in self.rows.values() for value in row.values.values()]
        return stored + [value for *_, values in self.reservations.values() for value in values]

    @rule(who=picks, partition=partitions, count=st.integers(0, 7), size=sizes, commit=st.integers(0, 3))
    def put(self, who, partition, count, size, commit):
        self.reserve(who, p.Reserve(partition, count, [column(A, size)]), commit)

    @precondition(lambda self: self.rows)
    @rule(who=picks, at=picks, name=st.sampled_from([B, B, A]), size=sizes, commit=st.integers(0, 3))
    def put_a_column(self, who, at, name, size, commit):
        meta = self.some_rows(at)
        self.reserve(who, p.Reserve(meta.partition, len(meta.ids), [column(name, size)], target=meta), commit)

    def reserve(self, who, put, commit):
        if (number := self.send(pick(self.clients, who), put)) in self.reservations and commit:
            self.commit(list(self.reservations).index(number))

    def some_rows(self, at):
        first = pick(self.rows, at)
        partition = self.rows[first].partition
        return rows_of(partition, [id for id in self.of(partition) if id >= first][: at % 5 + 1][:: at % 2 * 2 - 1])

    @precondition(lambda self: self.reservations)
    @rule(at=picks)
    def commit(self, at):
        client, put, values = self.reservations[number := pick(self.reservations, at)]
        if client in self.unfenced:
            return

        def then(_, answer):
            if any(map(self.is_lost, values)):
                assert answer is None
            elif put.target and not self.rows.keys() >= set(put.target.ids):
                assert isinstance(answer, StaleMetaError)
            elif not put.target and put.rows and put.partition in self.sealed:
                assert isinstance(answer, DataError)
            else:
                del self.reservations[number]
                for id, value in zip(answer.rows.ids, values, strict=True):
                    if not put.target:
                        assert id not in self.ids
                        self.ids.add(id)
                        self.rows[id] = Row(put.partition, self.positions[put.partition])
                        self.positions[put.partition] += 1
                    self.rows[id].values[put.columns[0].field] = value

        self.send(client, p.Commit(number), then)

    @rule(who=picks, partition=partitions, task=tasks, count=st.integers(1, 4))
    def take(self, who, partition, task, count):
        fields, size = QUERIES[task]
        self.send(pick(self.clients, who), p.Take(p.Query(partition, task, fields, size), count * size, None))

    @precondition(lambda self: self.taken)
    @rule(who=picks, at=picks, part=st.sampled_from([slice(None), slice(1), slice(1, None)]), ack=st.booleans())
    def settle(self, who, at, part, ack):
        whole = pick(self.taken[::-1], at)
        meta = p.Rows("queue", whole.partition, whole.task, whole.ids[part], whole.leases[part])
        leases = [self.rows[id].leases.get(meta.task) if id in self.rows else None for id in meta.ids]

        def then(_, answer):
            if not all(lease and lease[2] == whole.leases[0] for lease in leases):
                assert isinstance(answer, StaleMetaError)
                return
            assert answer is None
            for id in meta.ids:
                del self.rows[id].leases[meta.task]
                self.rows[id].acks[meta.task] += ack

        self.send(pick(self.clients, who), p.Ack(meta) if ack else p.Release(meta, True), then)

    @precondition(lambda self: self.rows)
    @rule(who=picks, at=picks)
    def pin(self, who, at):
        client, meta = pick(self.clients, who), self.some_rows(at)
        values = [self.rows[id].values[A] for id in meta.ids]

        def then(number, answer):
            if lost := [id for id, value in zip(meta.ids, values, strict=True) if self.is_lost(value)]:
                assert isinstance(answer, RowsLostError)
                assert answer.row_ids == lost
                return
            found = [
                {(shard, offset + n * segment.size // segment.rows) for shard, offset in segment.copies}
                for segment in answer.segments[0]
                for n in range(segment.rows)
            ]
            assert found == [{place for place in value.places if place[0] not in self.lost} for value in values]
            self.pins[number] = client, values

        self.send(client, p.Locate(meta, [A], True), then)

    @precondition(lambda self: self.pins)
    @rule(at=picks)
    def unpin(self, at):
        number = pick(self.pins, at)
        self.send(self.pins.pop(number)[0], p.Cancel(number, [0]))

    @precondition(lambda self: self.rows)
    @rule(who=picks, at=picks)
    def clear(self, who, at):
        meta = self.some_rows(at)
        for id in meta.ids:
            del self.rows[id]
        self.send(pick(self.clients, who), p.Clear(meta))

    @rule(who=picks, partition=partitions, task=tasks, what=st.sampled_from(["reset", "seal", "drop"]))
    def reset_seal_or_drop(self, who, partition, task, what):
        client = pick(self.clients, who)
        if what == "reset":
            for row in self.of(partition).values():
                row.leases.pop(task, None)
                row.set_aside.discard(task)
                row.acks[task] = 0
            self.send(client, p.Reset(partition, task, False))
        elif what == "seal":
            self.sealed.add(partition)
            self.send(client, p.Seal(partition))
        else:
            self.rows = {id: row for id, row in self.rows.items() if row.partition != partition}
            self.send(client, p.ClearPartition(partition))
            self.sealed.discard(partition)
            del self.positions[partition]

    @rule(at=picks)
    def cancel(self, at):
        holders = {lease[1]: lease for row in self.rows.values() for lease in row.leases.values() if lease[1]}
        holders |= self.waiting | self.reservations | self.pins
        if holders and (client := holders[number := pick(holders, at)][0]) not in self.unfenced:
            self.reservations.pop(number, None)
            self.pins.pop(number, None)
            self.end_leases(lambda _, request: request == number)
            self.send(client, p.Cancel(number))
            assert number not in self.waiting

    @precondition(lambda self: self.waiting)
    @rule(at=picks)
    def time_out(self, at):
        number = pick(self.waiting, at)
        self.ledger.expire(self.waiting[number][0].calls[number])
        assert isinstance(self.ledger.answers[0][1], QueueTimeoutError)
        self.listen()

    @rule(who=picks, dies=st.booleans())
    def freeze_or_die(self, who, dies):
        client = pick(self.clients, who)
        self.end_leases(lambda holder, _: holder is client)
        if dies:
            self.clients[self.clients.index(client)] = self.ledger.connect()
            self.pins = {number: pin for number, pin in self.pins.items() if pin[0] is not client}
            self.unfenced.append(client)
        (self.ledger.disconnect if dies else self.ledger.freeze)(client)
        self.listen()
        for helper in self.clients if dies else ():
            if self.holders.get(helper) is client:
                assert helper.closed and not helper.calls
                self.freeze_or_die(self.clients.index(helper), dies=True)

    @rule(who=picks, holder=picks)
    def start_a_helper(self, who, holder):
        self.freeze_or_die(who, dies=True)
        client, holder = pick(self.clients, who), pick(self.clients, holder)
        if holder is not client and holder not in self.holders:
            self.holders[client] = holder
            self.send(client, p.LeaseFor(holder.id))

    @rule(who=picks, rival=picks, task=tasks, dies=st.booleans(), late_ack=st.booleans())
    def lose_a_lease_that_another_waits_for(self, who, rival, task, dies, late_ack):
        """Chance alone seldom takes these steps in a row."""
        fields, size = QUERIES[task]
        count, before = len(self.ready(p.Query("p", task, fields, size))) // size or 1, len(self.taken)
        self.take(who, "p", task, count)
        self.take(rival, "p", task, count)
        self.freeze_or_die(who, dies)
        if late_ack and len(self.taken) > before:
            self.settle(who, len(self.taken) - before - 1, slice(None), ack=True)

    @rule(who=picks)
    def beat(self, who):
        self.send(pick(self.clients, who), p.Heartbeat())

    @precondition(lambda self: self.unfenced or self.trims)
    @rule()
    def hear_from_the_shards(self):
        while self.unfenced:
            client = self.unfenced.pop()
            self.reservations = {number: one for number, one in self.reservations.items() if one[0] is not client}
            self.ledger.fenced(client)
            self.listen()
        while self.trims:
            where, extents = self.trims.pop()
            self.ledger.trimmed(*where, extents)
            self.listen()

    @precondition(lambda self: self.nodes and self.rows)
    @rule(at=picks)
    def lose_a_shard(self, at):
        def lost_rows():
            return sum(any(map(self.is_lost, row.values.values())) for row in self.rows.values())

        before, shard = lost_rows(), pick(self.nodes, at)
        del self.nodes[shard]
        self.lost.add(shard)
        self.coming.append(shard + SHARDS)
        self.rows_lost += lost_rows() - before
        self.ledger.rebuilder.lose_shard(shard)
        self.listen()

    @precondition(lambda self: self.coming)
    @rule(node=st.sampled_from("abcd"))
    def replace_a_shard(self, node):
        self.nodes[shard := self.coming.pop()] = node
        self.ledger.rebuilder.replace_shard(shard, node)
        self.listen()

    @precondition(lambda self: self.lost and not self.copying)
    @rule()
    def begin_copies(self):
        """Finds each value's new place from the extents alone, as a shard would move its bytes."""
        live = self.live()
        for copy in self.ledger.rebuilder.begin_copies():
            pairs = list(zip(copy.from_extents, copy.to_extents, strict=True))
            moved = self.copying[copy] = {
                value: to + at - start
                for value in live
                for (start, size), (to, _) in pairs
                for shard, at in value.places
                if value.size and shard == copy.source and start <= at < start + size
            }
            assert sum(value.size for value in moved) == sum(size for _, size in copy.to_extents)

    @precondition(lambda self: self.copying)
    @rule(at=picks, succeeded=st.booleans())
    def end_a_copy(self, at, succeeded):
        copy = pick(self.copying, at)
        succeeded = succeeded and copy.source not in self.lost
        for value, offset in self.copying.pop(copy).items():
            if succeeded:
                value.places |= {(copy.target, offset)}
        if succeeded:  # an empty value has no bytes by which to follow it
            for value, (block, index) in self.cells():
                for copied, base, _ in copy.blocks:
                    if copied is block and not value.size:
                        value.places |= {(copy.target, base + block.starts[index])}
        self.ledger.rebuilder.end_copy(copy, succeeded)
        self.listen()

    @precondition(lambda self: self.lost)
    @rule()
    def rebuild(self):
        """Once the copying is over, every value that is not lost has as many copies as the shards allow."""
        while self.copying:
            self.end_a_copy(0, succeeded=True)
        for _ in range(SHARDS):
            self.begin_copies()
            while self.copying:
                self.end_a_copy(0, succeeded=True)
        possible = min(self.replicas, len(set(self.nodes.values())) if self.apart else len(self.nodes))
        copies = [len(self.homes(value)) for row in self.rows.values() for value in row.values.values()]
        assert set(copies) <= {0, possible}
        stats = ask(self.ledger, self.ledger.connect(), p.GetStats())
        assert stats.values_lacking_copies == sum(0 < count < self.replicas for count in copies)
        assert (stats.rows_lost_total, stats.shards_lost_total) == (self.rows_lost, len(self.lost))

    def cells(self):
        for id, row in self.rows.items():
            places = self.ledger._partitions[row.partition].table.rows[id].cells.places  # noqa: SLF001
            yield from ((value, (places[name][0], id - places[name][1])) for name, value in row.values.items())

    def homes(self, value):
        return [shard for shard, _ in value.places if shard not in self.lost]

    def live(self):
        pinned = [value for _, some in self.pins.values() for value in some]
        return {*self.held(), *pinned, *(value for moved in self.copying.values() for value in moved)}

    @invariant()
    def copies_are_apart(self):
        for homes in map(self.homes, self.held()):
            assert len({self.nodes[shard] if self.apart else shard for shard in homes}) == len(homes) <= self.replicas

    @invariant()
    def live_extents_are_apart_and_counted(self):
        live = self.live()
        for shard in self.nodes:
            extents = [(at, value.size) for value in live for home, at in value.places if home == shard]
            for moved in (moved for copy, moved in self.copying.items() if copy.target == shard):
                extents += [(at, value.size) for value, at in moved.items()]
            extents += [extent for where, some in self.trims if where[0] == shard for extent in some]
            assert_apart(extents)
            assert self.ledger.storage.memory[shard].used == sum(size for _, size in extents)
        assert self.ledger.storage.held == sum(value.size for value in self.held())

    @invariant()
    def nobody_waits_who_could_be_served(self):
        puts = [body for _, body in self.waiting.values() if isinstance(body, p.Reserve)]
        for put in puts if self.nodes else ():
            if put.target or put is puts[0]:
                assert self.ledger.storage.held + bytes_of(put) > CAPACITY * (1.25 if put.target else 1)
        for client, take in self.waiting.values():
            if isinstance(take, p.Take) and not (client.frozen or self.holders.get(client, client).frozen):
                query, rows = take.query, self.of(take.query.partition).values()
                assert len(self.ready(query)) < take.count
                complete = all(row.values.keys() >= set(query.fields) for row in rows if row.is_free(query.task))
                if query.partition in self.sealed and complete:
                    assert not self.ready(query)
                    holders = {row.leases[query.task][0] for row in rows if query.task in row.leases}
                    assert holders and self.holders.get(client, client) not in holders

    def teardown(self):
        """A new consumer gets exactly the rows that are unfinished, and then nothing is left."""
        if not hasattr(self, "ledger"):
            return
        for who in range(3):
            self.freeze_or_die(who, dies=True)
        self.hear_from_the_shards()
        while self.coming:
            self.replace_a_shard("d")
        self.rebuild()
        for partition, task in itertools.product("pq", ["first", "second"]):
            query = p.Query(partition, task, QUERIES[task][0])
            for _ in self.ready(query):
                self.take(0, partition, task, 1)
                self.settle(0, 0, slice(None), ack=True)
            rows = [row for row in self.of(partition).values() if row.values.keys() >= set(query.fields)]
            assert all(row.acks[task] == 1 for row in rows)
            assert ask(self.ledger, self.clients[0], p.GetStatus(partition, task)).acked == len(rows)
        for partition in "pq":
            self.reset_seal_or_drop(0, partition, None, "drop")
        stats = ask(self.ledger, self.clients[0], p.GetStats())
        assert (stats.rows, stats.bytes, stats.lent_bytes, stats.waiting_puts, stats.waiting_gets) == (0, 0, 0, 0, 0)
        assert (stats.table_bytes, stats.values_lacking_copies) == (0, 0)
        self.hear_from_the_shards()
        assert not any(space.used for space in self.ledger.storage.memory.values())


def pick(things, at):
    return list(things)[at % len(things)]


def values_of(put, destinations):
    size = put.columns[0].kind.shape[0]
    return [
        Value(size, frozenset((shard, offset + n * size) for shard, offset in destination.copies))
        for destination in destinations
        for n in range(destination.size // size if size else put.rows)
    ]


def ask(ledger, client, body, number=0):
    ledger.request(client, number, body)
    answers, ledger.answers = ledger.answers, []
    return next(answer for call, answer in answers if call.body is body)


TestLedger = LedgerAgainstAModel.TestCase
TestLedger.settings = settings(max_examples=200, stateful_step_count=60)


@pytest.fixture
def filled():
    """A ledger with 200 rows, and its client."""
    ledger = new_ledger()
    client = ledger.connect()
    ask(ledger, client, p.Reserve("p", 200, [column(A, 8)]), 1)
    ask(ledger, client, p.Commit(1))
    return ledger, client


def test_rows_that_get_a_field_out_of_order_are_all_found(filled):
    ledger, client = filled
    for number, (given_b, expected) in enumerate([([199, 130], [130, 199]), ([3, 140], [3, 140])], 2):
        ask(ledger, client, p.Reserve("p", 2, [column(B, 8)], target=rows_of("p", given_b)), 1)
        ask(ledger, client, p.Commit(1))
        assert ask(ledger, client, p.Take(p.Query("p", "t", [A, B]), 2, None), number).rows.ids == expected


def put_rows(ledger, client, put):
    """Returns False if the put would have to wait. It arrives decoded, with objects of its own, as it would by wire."""
    put = msgspec.msgpack.decode(msgspec.msgpack.encode(put), type=p.Reserve)
    if call := ledger.request(client, 1, put):
        ledger.expire(call)
    ledger.answers.clear()
    return call is None and isinstance(ask(ledger, client, p.Commit(1)), p.Batch)


@pytest.mark.parametrize("shape", ["plain", "one row a put", "ragged", "tags", "keys", "scored out of order"])
def test_the_estimate_of_the_controllers_memory_is_close(shape):
    ledger, count = new_ledger(), 1 if shape == "one row a put" else 100
    client = ledger.connect()
    tracemalloc.start()
    for step in range(1000 if count == 1 else 50):
        put = p.Reserve("p", count, [column(A, 8)])
        if shape == "ragged":
            put.columns = [p.Column(A, p.Kind("object", "uint8", 1, 1), [(300 + n,) for n in range(count)])]
        put.tags = [{"version": step, "group": f"group {n}"} for n in range(count)] if shape == "tags" else None
        put.keys = [f"{step}/{n}" for n in range(count)] if shape == "keys" else None
        assert put_rows(ledger, client, put)
        if shape == "scored out of order":
            meta = ask(ledger, client, p.Take(p.Query("p", "t", [A]), count, None), 2).rows
            meta.ids.reverse()
            assert put_rows(ledger, client, p.Reserve("p", count, [column(B, 8)], target=meta))
            ask(ledger, client, p.Ack(meta))
    taken = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert 0.85 < ask(ledger, client, p.GetStats()).table_bytes / taken < 1.6
    assert shape != "plain" or taken / 5000 < 200
    ask(ledger, client, p.ClearPartition("p"))
    assert ask(ledger, client, p.GetStats()).table_bytes == 0


@pytest.mark.parametrize("spill_dir", [None, "spill"])
def test_a_full_table_holds_up_only_new_rows_and_reservations_count_too(spill_dir):
    ledger = new_ledger(capacity=1 << 20, spill_dir=spill_dir)
    client, tags = ledger.connect(), [{"text": "x" * 1000}] * 30_000
    one, many = p.Reserve("p", 1, [column(A, 1)]), p.Reserve("p", len(tags), [column(A, 1)], tags=tags)
    assert isinstance(ask(ledger, client, many, 5), list)  # nothing could make more room than an empty queue has
    assert not put_rows(ledger, client, one)
    ask(ledger, client, p.Commit(5))
    assert not put_rows(ledger, client, one)
    assert put_rows(ledger, client, p.Reserve("p", 1, [column(B, 1)], target=rows_of("p", [0])))
    assert put_rows(ledger, client, p.Reserve("q", 1, [column(A, 1)], saved=[p.SavedRow(1 << 20, 0, {})]))
    waiting = ledger.request(client, 6, one)
    ledger.request(client, 7, p.Clear(rows_of("p", range(10_000))))
    assert waiting in [call for call, answer in ledger.answers if isinstance(answer, list)]


def test_values_spill_until_the_table_alone_fills_the_capacity():
    ledger = new_ledger(capacity=8 << 20, spill_dir="spill")
    client, put = ledger.connect(), p.Reserve("p", 1000, [column(A, 4096)], tags=[{"text": "x" * 1000}] * 1000)
    assert not all(put_rows(ledger, client, put) for _ in range(40))
    stats = ask(ledger, client, p.GetStats())
    assert 38 << 20 < stats.table_bytes < 41 << 20 and stats.spilled_bytes > 10 * stats.capacity_bytes
    ledger.expire(ledger.request(client, 1, put))
    assert "cannot be spilled" in str(ledger.answers[0][1])


def test_a_helper_needs_an_open_holder_that_is_no_helper(filled):
    ledger, holder = filled
    helper, other = ledger.connect(), ledger.connect()
    assert ask(ledger, helper, p.LeaseFor(holder.id)) is None
    for client, wanted in ((other, helper), (other, other), (holder, other), (helper, other)):
        assert isinstance(ask(ledger, client, p.LeaseFor(wanted.id)), UsageError)
    ledger.disconnect(holder)
    assert isinstance(ask(ledger, other, p.LeaseFor(holder.id)), QueueClosedError)


def test_requests_that_no_client_would_make_change_nothing(filled):
    ledger, client = filled
    query = p.Query("p", "t", [A])
    ask(ledger, client, p.Take(query, 1, None), 1)
    assert isinstance(ask(ledger, client, p.Take(query, 1, None), 1), UsageError)
    assert ask(ledger, client, p.TakeChosen(query, []), 2) is None
    for body in (p.Commit(9), p.NextChunk(9), p.Ack(p.Rows("queue", "p", "t", [0, 1], [0]))):
        assert isinstance(ask(ledger, client, body), UsageError)
    for put in (
        p.Reserve("p", 1, [column(B, 1), column(B, 1)]),
        p.Reserve("p", 1, [column(B, 1), column(("b", "c"), 1)]),
        p.Reserve("p", 1, [column(A, 1)], keys=[]),
        p.Reserve("p", 1, [column(A, 1)], saved=[p.SavedRow(0, 0, {})]),
    ):
        assert isinstance(ask(ledger, client, put), DataError)
    ask(ledger, client, p.ClearPartition("p"))
    ledger.disconnect(client)
    assert ledger.storage.held == 0


@pytest.mark.parametrize("scene", [many_clients.consumers_wait, many_clients.producers_wait])
def test_a_row_takes_as_many_attempts_however_many_clients_wait(scene, monkeypatch):
    def attempts(count):
        row, tried, candidates = scene(count), [], WaitList.candidates
        with monkeypatch.context() as patch:
            patch.setattr(WaitList, "candidates", lambda self: (tried.append(one) or one for one in candidates(self)))
            row()
        return len(tried)

    assert attempts(4) == attempts(256) > 0


def test_the_end_reaches_a_holder_that_waits_behind_others(filled):
    ledger, first = filled
    second, third, take = ledger.connect(), ledger.connect(), p.Take(p.Query("p", "t", [A]), 100, None)
    for client in (first, third):
        ask(ledger, client, take, 1)
    waiting = [ledger.request(client, 2, take) for client in (second, third)]
    ledger.request(first, 3, p.Seal("p"))
    assert [call for call, answer in ledger.answers if isinstance(answer, EndOfPartition)] == waiting[1:]


def test_after_a_restore_the_last_stage_learns_of_the_end_even_if_it_asks_first():
    ledger, x, y = new_ledger(), ("x",), ("y",)
    client, origin = ledger.connect(), p.SavedRow(0, 0, {"first": p.Progress("set_aside")})
    ask(ledger, client, p.Reserve("p", 1, [column(A, 8)], saved=[origin]), 1)
    ask(ledger, client, p.Commit(1))
    ask(ledger, client, p.Seal("p", writes={"first": [x], "second": [y]}))
    for number, (task, needs) in enumerate({"third": y, "first": A, "second": x}.items(), 2):
        ledger.request(client, number, p.Take(p.Query("p", task, [needs]), 1, None))
    assert sorted(call.number for call, answer in ledger.answers if isinstance(answer, EndOfPartition)) == [2, 3, 4]
