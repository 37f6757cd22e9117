"""The dealer and the comparison of replicas, which are pure."""

import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from shoal._step.checksums import checksum_of, measure
from shoal._step.dealer import Dealer
from shoal.train._messages import Checksum
from shoal.train._rules.replicas import compare

COSTS = [1] * 32


def step(dealer, unit_s, costs=COSTS):
    """Returns the deal, and how long the step takes."""
    deal = dealer.deal(costs, range(len(costs)))
    loads = [sum(costs[index] for index in part) for part in deal]
    dealer.observe(seconds := [load * one for load, one in zip(loads, unit_s, strict=True)], loads)
    return deal, max(seconds)


@given(st.lists(st.integers(0, 50), min_size=1, max_size=40), st.lists(st.floats(0.01, 9), min_size=1, max_size=6))
def test_each_micro_batch_is_dealt_once_whatever_the_speeds(costs, unit_s):
    dealer = Dealer([1.0] * len(unit_s), 0.0)
    for _ in range(12):
        assert sorted(index for part in step(dealer, unit_s, costs)[0] for index in part) == list(range(len(costs)))
    again = dealer.deal_again(costs, range(0, len(costs), 2), without=range(1, len(unit_s)))
    assert again == [list(range(0, len(costs), 2))] + [[]] * (len(unit_s) - 1)


def test_noise_and_single_stalls_leave_the_deal_even():
    dealer, chance = Dealer([1.0] * 4, 0.0), random.Random(0)
    for index in range(200):
        unit_s = [chance.uniform(0.95, 1.05) * (50 if (index % 7, rank) == (3, 1) else 1) for rank in range(4)]
        assert list(map(len, step(dealer, unit_s)[0])) == [8] * 4


@pytest.mark.parametrize(("count", "pace", "best"), [(32, 5, 10), (8, 5, 3), (32, 1000, 11)])
def test_a_slow_worker_costs_little_more_than_the_best_deal_and_is_used_again_when_it_recovers(count, pace, best):
    dealer, costs = Dealer([1.0] * 4, 0.0), [1] * count
    seconds = [step(dealer, [1, pace, 1, 1], costs)[1] for _ in range(3000)]
    assert sum(seconds[2:]) / 2998 <= 1.05 * best
    assert [step(dealer, [1] * 4, costs)[1] for _ in range(3000)][-1] == count / 4


def test_a_worker_gives_up_its_rest_only_if_the_step_gains():
    dealer = Dealer([1.0] * 4, 1.0)
    deal = dealer.deal(COSTS, range(32))
    assert dealer.should_give_up(deal, COSTS, 0, 1, waited_s=0, computed_s=5, reduce_s=0.5)
    assert dealer.should_give_up(deal, COSTS, 0, 0, waited_s=20, computed_s=0, reduce_s=0.5)  # Its state came late.
    assert not dealer.should_give_up(deal, COSTS, 0, 1, waited_s=0, computed_s=1.3, reduce_s=0.5)
    assert not dealer.should_give_up(deal, COSTS, 0, 1, waited_s=0, computed_s=5, reduce_s=40)
    dealer.observe([40, 8, 8, 8], [8] * 4)  # One slow step leaves the deal even.
    assert dealer.should_give_up(deal, COSTS, 0, 1, waited_s=0, computed_s=5, reduce_s=0.5)


def test_a_newcomer_is_dealt_only_what_it_can_finish_in_time():
    shares = [len(Dealer([1.0] * 2, 1.0).deal(COSTS, range(32), {1: late_s})[1]) for late_s in (0.01, 16, 40)]
    assert shares == [16, 8, 0]


@given(st.sampled_from([torch.float32, torch.bfloat16, torch.uint8]), st.integers(1, 40), st.integers(0, 3), st.data())
def test_a_checksum_sees_any_bit_and_not_where_the_tensor_lies(dtype, size, offset, data):
    memory = torch.arange(size + offset).to(dtype)
    tensor, before = memory[offset:], checksum_of([memory[offset:].clone()])
    assert checksum_of([tensor]) == before
    tensor.view(torch.uint8)[data.draw(st.integers(0, tensor.nbytes - 1))] ^= 1 << data.draw(st.integers(0, 7))
    assert checksum_of([tensor]) != before


@pytest.mark.parametrize(
    ("values", "shards", "expected"),
    [
        ([2, 1, 1], [0, 0, 0], {"corrupt": [0]}),
        ([2, 1, 1 + 2e-7], [0, 0, 0], {"corrupt": [0], "drifted": [2]}),
        ([1, 2], [0, 0], {"undecided": [0, 1]}),
        ([torch.nan, torch.nan, 1], [0, 0, 0], {"corrupt": [0, 1]}),
        ([1, 2, 2, 1, 1], [0] * 5, {"undecided": [0, 3, 4, 1, 2]}),  # Rank 3 has just copied rank 0.
        ([1, 5, 1, 6], [0, 1, 0, 1], {"undecided": [1, 3]}),
    ],
)
def test_who_is_wrong(values, shards, expected):
    states = [[torch.tensor([float(value)])] for value in values]
    checksums = {
        rank: Checksum(checksum_of(state), shard, False, *measure(state, exact=False))
        for rank, (state, shard) in enumerate(zip(states, shards, strict=True))
    }
    assert {kind: ranks for kind, ranks in vars(compare(checksums, {3: 0})).items() if ranks} == expected
