"""A round's arithmetic and its rules, with no network."""

import asyncio
import collections
import math
import random
from fractions import Fraction
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
import torch
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st

from shoal.swarm._diloco import outer_optimizer as outer
from shoal.swarm._diloco import rounds
from shoal.swarm._diloco.rounds import Apply, Split, Status, Version, Wait, decide


def unpacked(packed, size):
    return -outer.outer_step(np.zeros((2, size), np.float32), [(1, packed)], 1, 0)[0]


@given(st.integers(0, 2**32), st.integers(1, 600), st.integers(-42, 30))
def test_packing_loses_at_most_half_a_step_and_keeps_what_it_lost(seed, blocks, exponent):
    values = (np.random.default_rng(seed).standard_normal(blocks * outer.BLOCK) * 10.0**exponent).astype(np.float32)
    values[: outer.BLOCK] = 0
    packed = outer.pack(lost := values.copy())
    assert packed.nbytes == len(values) * 260 // 256 and outer.is_finite(packed)
    np.testing.assert_array_equal(values - unpacked(packed, len(values)), lost)
    assert np.abs(lost).max() <= max(np.abs(values).max() / 253, 2e-36)


def test_a_change_too_small_for_8_bits_gets_through_in_the_end():
    change, unsent, arrived = np.full(outer.BLOCK, 1e-3, np.float32), np.zeros(outer.BLOCK, np.float32), 0
    change[0] = 1
    for _ in range(100):
        unsent += change
        arrived += unpacked(outer.pack(unsent), outer.BLOCK)
    np.testing.assert_allclose(arrived, 100 * change, atol=1 / 253)


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_value_that_is_not_finite_shows(bad):
    values = np.ones(3 * outer.BLOCK, np.float32)
    values[300] = bad
    assert not outer.is_finite(outer.pack(values))


def test_the_outer_step_is_torchs_nesterov_on_the_mean_by_tokens():
    chance, size = np.random.default_rng(0), 700 * outer.BLOCK
    state = np.stack([chance.standard_normal(size), np.zeros(size)]).astype(np.float32)
    optimizer = torch.optim.SGD([weights := torch.tensor(state[0])], lr=0.7, momentum=0.9, nesterov=True)
    for _ in range(4):
        changes = [(tokens, outer.pack(chance.standard_normal(size, np.float32))) for tokens in (10, 30, 60)]
        weights.grad = torch.tensor(sum(tokens / 100 * unpacked(packed, size) for tokens, packed in changes))
        optimizer.step()
        state = outer.outer_step(state, changes, 0.7, 0.9)
    np.testing.assert_allclose(state[0], weights, atol=1e-5)


@given(st.integers(0, 2**32), st.integers(1, 600), st.integers(3, 7))
@settings(max_examples=30)
def test_the_parts_of_a_mean_make_the_whole_mean_and_keep_what_rounding_lost(seed, blocks, count):
    chance, size = np.random.default_rng(seed), blocks * outer.BLOCK
    changes = [(1 + index, outer.pack(chance.standard_normal(size, np.float32))) for index in range(count)]
    parts = [outer.part(size, index, count) for index in range(count)]
    means = [outer.packed_mean([(tokens, packed[part]) for tokens, packed in changes], None) for part in parts]
    mean, lost = map(np.concatenate, zip(*means, strict=True))
    exact = -outer.outer_step(np.zeros((2, size), np.float32), changes, 1, 0)[0]
    np.testing.assert_array_equal(exact - unpacked(mean, size), lost)
    np.testing.assert_array_equal(mean, outer.pack(exact))


def test_a_download_may_miss_one_round_and_is_then_waited_for():
    first, second = Version(5, 1, "first"), Version(9, 2, "second")

    def decision(version, newcomer, overdue):
        own = Status(version, offered="x", offers={"x": 4}, copies_whole=True)
        return decide("a", own, {"b": newcomer}, overdue=overdue)

    assert decision(first, Status(fetching=first), overdue=False) == Apply({"x": 4})
    for newcomer in (Status(fetching=first), Status(first, fetching=first)):
        assert decision(second, newcomer, overdue=True) == Wait(["b"])
    assert decision(first, Status(first, fetching=first), overdue=False) == Wait(["b"])
    assert decision(second, Status(first), overdue=True) == Apply({"x": 4})


def test_a_peer_that_did_not_end_on_the_last_state_says_where_to_get_it():
    pytest.importorskip("hivemind")
    from shoal.swarm._diloco.peer import Peer

    links, told = SimpleNamespace(own=Status(Version(9, 2, "last")), others={}), []
    asyncio.run(Peer(links, None, lambda *event: told.append(event)).wait_for_other_peers())
    ((event, text, is_warning),) = told
    assert event == "digest_differs" and is_warning and text.endswith("Take that from another peer's model/.")


class World:
    """Peers that act in any order, on news that may be old. Parts and offers arrive one at a time."""

    ROUNDS = 4

    def __init__(self, chance, count):
        self.chance, self.live, self.views, self.made, self.downloads = chance, {}, {}, set(), 0
        self.cut = set()  # the pairs of peers that cannot reach each other
        self.traffic = collections.Counter()  # what each peer has sent and received, in whole offers
        for _ in range(count):
            self.join(Version(0, 0, "first"))
        for name in self.live:
            self.hear(name)

    def join(self, version=None, name=None):
        name = name or f"{self.chance.random()}"
        self.live[name] = Status(version)
        self.hear(name)

    def reach(self, name, peer):
        return None if frozenset((name, peer)) in self.cut else self.live.get(peer)

    def hear(self, name, peers=None):
        view = self.views.setdefault(name, {})
        for peer in sorted({*view, *self.live} - {name}) if peers is None else peers:
            view.pop(peer, None)
            if status := self.reach(name, peer):
                view[peer] = msgspec.msgpack.decode(msgspec.msgpack.encode(status), type=Status)

    def train(self, name, idle=False):
        own = self.live[name]
        own.version = own.version or Version(0, 0, "first")
        if own.offered is None and own.version.step < self.ROUNDS:
            own.offered = "" if idle else f"{name} at {own.version.digest} {self.chance.random()}"
            own.offers |= {} if idle else {own.offered: self.chance.randint(1, 9)}

    def read(self, name, peer, key, share):
        there = self.reach(name, peer) or Status()
        kept = there.used.mean_names() if isinstance(there.used, Split) else there.used
        if found := key in {*there.offers, *there.parts, *kept}:
            self.traffic.update({name: share, peer: share})
        return found

    def act(self, name, overdue=False):
        own = self.live[name]
        match decide(name, own, self.views[name], overdue=overdue):
            case rounds.Choose(split):
                assert not own.copies_whole and not (split and own.split)
                own.split, own.copies_whole = split or own.split, split is None
            case rounds.Fetch(offers):
                key, (peer, tokens) = self.chance.choice(list(offers.items()))
                if self.read(name, peer, key, 1):
                    own.offers[key] = tokens
            case rounds.FetchParts(split, parts):
                key, source = self.chance.choice(list(parts.items()))
                if self.read(name, source.peer, source.offer or key, Fraction(1, len(split.offers))):
                    own.parts.add(key)
            case rounds.Average(split, index):
                assert set(split.input_names()) - own.parts == {split.input_names()[index]}
                assert split.offers[index].digest == own.offered
                own.parts.add(split.mean_names()[index])
            case Apply(used, expected):
                self.apply(name, used, expected)
            case rounds.Download(peer) if (there := self.reach(name, peer)) and there.version:
                self.live[name], self.downloads = Status(there.version), self.downloads + 1

    def apply(self, name, used, expected):
        own = self.live[name]
        if isinstance(used, Split):
            keys, tokens = used.mean_names(), sum(offer.tokens for offer in used.offers)
            assert set(keys) <= own.parts
        else:
            keys, tokens = sorted(used), sum(used.values())
            assert used.items() <= own.offers.items()
        digest = xxhash.xxh64_hexdigest(repr((own.version.digest, keys)).encode())
        version = Version(own.version.tokens + tokens, own.version.step + 1, digest)
        assert expected in (None, version) and version > own.version
        self.live[name] = Status(version, parent=own.version, used=used)
        self.made.add((name, version, len(keys)))

    def stir(self, rough):
        name, luck = self.chance.choice(list(self.live)), self.chance.random()
        if luck < 0.1:
            self.train(name, idle=rough and self.chance.random() < 0.1)
        elif luck < 0.5:
            self.hear(name, {self.chance.choice([*self.views])} - {name})
        elif luck < 0.98 or not rough:
            self.act(name, overdue=rough and self.chance.random() < 0.2)
        elif luck < 0.985:
            self.join()
        elif luck < 0.988:  # it is started again
            self.join(self.live[name].version, name)
        elif luck < 0.994:  # a link is cut, as to a frozen peer, or mended
            self.cut ^= {frozenset((name, self.chance.choice(list(self.live))))}
        elif len(self.live) > 1:
            del self.live[name]

    def settle(self):
        for _ in range(40 * self.ROUNDS):
            for name in self.chance.sample(list(self.live), len(self.live)):
                self.hear(name)
                self.train(name)
                self.act(name)
            if len(versions := {one.version for one in self.live.values()}) == 1 and max(versions).step == self.ROUNDS:
                return
        pytest.fail(f"The peers are stuck: {self.live}")


@settings(max_examples=100)
@given(st.integers(), st.integers(1, 5), st.integers(0, 800))
def test_with_no_faults_every_round_has_every_peer_and_each_sends_under_two_offers(seed, count, moves):
    world = World(random.Random(seed), count)
    for _ in range(moves):
        world.stir(rough=False)
    world.settle()
    assert [used for *_, used in world.made] == [count] * count * World.ROUNDS and not world.downloads
    each_way = Fraction(2 * (count - 1), count)
    assert [world.traffic[name] for name in world.live] == [2 * each_way * World.ROUNDS] * count


@settings(max_examples=150)
@given(st.integers(), st.integers(3, 5), st.integers(0, 600))
def test_a_death_at_any_point_of_a_split_leaves_the_others_on_one_state_in_every_round(seed, count, moves):
    world = World(random.Random(seed), count)
    for _ in range(moves):
        world.stir(rough=False)
    del world.live[world.chance.choice(list(world.live))]
    for _ in range(300):
        world.stir(rough=False)
    world.settle()
    made = {(version, used) for name, version, used in world.made if name in world.live}
    assert len(made) == World.ROUNDS and all(used >= count - 1 for _, used in made) and not world.downloads


@settings(max_examples=50)
@given(st.integers(), st.integers(3, 5))
def test_two_peers_that_cannot_reach_each_other_do_not_stop_the_rounds(seed, count):
    world = World(random.Random(seed), count)
    world.cut.add(frozenset(world.chance.sample(list(world.live), 2)))
    world.settle()


def test_no_peer_joins_a_split_that_leaves_out_an_offer_that_it_can_see():
    """The first peer has no link to the second, so its split is of the other three."""
    first = Version(0, 0, "first")
    statuses = {name: Status(first, offered=name, offers={name: 1}) for name in "abcd"}
    split = statuses["a"].split = Split(tuple(rounds.Offer(name, name, 1) for name in "acd"))
    own = statuses.pop("c")
    assert decide("c", own, statuses, overdue=False) == rounds.Choose(None)
    del statuses["b"]
    assert decide("c", own, statuses, overdue=False) == rounds.Choose(split)


def test_a_part_that_does_not_come_in_time_ends_the_split():
    pytest.importorskip("hivemind")
    from shoal.swarm._diloco.exchange import Exchange

    async def read(*_):
        raise TimeoutError

    async def fetch():
        announced = asyncio.Event()
        links = SimpleNamespace(read=read, others={}, announce=announced.set)
        Exchange(links, lambda *_: None).fetch_parts(own, split, {"part": rounds.Source("b", 0, "b")})
        await announced.wait()

    split = Split(tuple(rounds.Offer(name, name, 1) for name in "abc"))
    own = Status(Version(0, 0, "first"), size=3 * outer.BLOCK, split=split)
    asyncio.run(fetch())
    assert own.copies_whole


@settings(max_examples=200)
@given(st.integers(), st.integers(1, 5), st.integers(0, 800))
def test_after_any_deaths_joins_cuts_and_timeouts_all_end_on_one_state(seed, count, moves):
    world = World(random.Random(seed), count)
    for _ in range(moves):
        world.stir(rough=True)
    world.cut.clear()
    world.settle()
