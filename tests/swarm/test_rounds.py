"""A round's arithmetic and its rules, with no network."""

import asyncio
import copy
import math
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shoal.swarm._diloco import outer_optimizer as outer
from shoal.swarm._diloco.rounds import Apply, Download, Fetch, Status, Version, Wait, decide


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


def test_a_download_may_miss_one_round_and_is_then_waited_for():
    first, second = Version(5, 1, "first"), Version(9, 2, "second")

    def decision(version, newcomer, overdue):
        return decide("a", Status(version, offered="x", offers={"x": 4}), {"b": newcomer}, overdue=overdue)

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
    """Peers that act in any order, on news that may be old."""

    ROUNDS = 4

    def __init__(self, chance, count):
        self.chance, self.live, self.views, self.made, self.downloads = chance, {}, {}, set(), 0
        for _ in range(count):
            self.join(Version(0, 0, "first"))
        for name in self.live:
            self.hear(name)

    def join(self, version=None):
        name = f"{self.chance.random()}"
        self.live[name] = Status(version)
        self.hear(name)

    def hear(self, name, peers=None):
        view = self.views.setdefault(name, {})
        for peer in peers or {*view, *self.live} - {name}:
            view.pop(peer, None)
            if peer in self.live:
                view[peer] = copy.deepcopy(self.live[peer])

    def train(self, name):
        own = self.live[name]
        own.version = own.version or Version(0, 0, "first")
        if own.offered is None and own.version.step < self.ROUNDS:
            own.offered = f"{name} at {own.version.digest}"
            own.offers[own.offered] = self.chance.randint(1, 9)

    def act(self, name, overdue=False):
        own, gone = self.live[name], Status()
        match decide(name, own, self.views[name], overdue=overdue):
            case Fetch(offers):
                for key, (peer, tokens) in offers.items():
                    if key in self.live.get(peer, gone).offers | self.live.get(peer, gone).used:
                        own.offers[key] = tokens
            case Apply(used, expected):
                assert used.items() <= own.offers.items()
                digest = str(hash((own.version.digest, *sorted(used))))
                version = Version(own.version.tokens + sum(used.values()), own.version.step + 1, digest)
                assert expected in (None, version) and version > own.version
                self.live[name] = Status(version, parent=own.version, used=used)
                self.made.add((version, len(used)))
            case Download(peer) if peer in self.live and (version := self.live[peer].version):
                self.live[name], self.downloads = Status(version), self.downloads + 1

    def stir(self, rough):
        name, luck = self.chance.choice(list(self.live)), self.chance.random()
        if luck < 0.2:
            self.train(name)
        elif luck < 0.6:
            self.hear(name, {self.chance.choice([*self.views])} - {name})
        elif luck < 0.96 or not rough:
            self.act(name, overdue=rough and self.chance.random() < 0.2)
        elif luck < 0.98:
            self.join()
        elif len(self.live) > 1:
            del self.live[name]

    def settle(self):
        for name in [*self.live] * 8 * self.ROUNDS:
            self.hear(name)
            self.train(name)
            self.act(name)
        (version,) = {one.version for one in self.live.values()}
        assert version.step == self.ROUNDS


@settings(max_examples=200)
@given(st.integers(), st.integers(1, 5), st.integers(0, 400))
def test_with_no_faults_every_round_has_every_peer_and_nobody_downloads(seed, count, moves):
    world = World(random.Random(seed), count)
    for _ in range(moves):
        world.stir(rough=False)
    world.settle()
    assert [used for _, used in world.made] == [count] * World.ROUNDS and not world.downloads


@settings(max_examples=300)
@given(st.integers(), st.integers(1, 5), st.integers(0, 400))
def test_after_any_deaths_joins_and_timeouts_all_end_on_one_state(seed, count, moves):
    world = World(random.Random(seed), count)
    for _ in range(moves):
        world.stir(rough=True)
    world.settle()
