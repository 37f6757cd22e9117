import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shoal._lm import TargetLoss, pack
from shoal.recipes._grpo.algorithm import group_advantages, grpo_loss
from shoal.rollouts import Episode, parse_rewards
from shoal.rollouts._episodes import Group, GroupRequest, Score
from shoal.rollouts._rows import make_examples
from shoal.rollouts._scoring import total_rewards
from tests.engine.models import VOCABULARY, tiny_model
from tests.grpo import reference

TEMPERATURE = 0.7
REWARDS = [[1.0, 0.0, 0.25, 0.0], [0.2, 0.2, 0.2, 0.2], [0.0, 1.0, 2.0, 1.0], [3.0, -1.0, 0.5, 0.5]]


@torch.no_grad()
def sampled(model, seed, drift, later_step):
    """Groups, and the same as the reference's rows. The other policies lie about `drift` from the model."""
    chance, groups, rows = np.random.RandomState(seed), [], []
    for place, rewards in enumerate(REWARDS):
        prompt, completions, proximal = chance.randint(VOCABULARY, size=chance.randint(1, 12)).tolist(), [], {}
        for number, advantage in enumerate(reference.advantages(rewards)):
            tokens = chance.randint(3, size=chance.randint(1, 7)).tolist()  # so that some begin alike, or are equal
            own = reference.logprobs(model, prompt, tokens, TEMPERATURE).numpy()
            behaviour, first, anchor = ((own + drift * chance.randn(len(own))).tolist() for _ in range(3))
            completions.append(Episode(prompt, tokens, [True] * len(tokens), behaviour, reference=first))
            proximal |= {number: anchor} if later_step else {}
            rows.append(
                {"prompt": prompt, "tokens": tokens, "advantage": advantage}
                | {"behaviour": behaviour, "reference": first, "proximal": proximal.get(number)}
            )
        groups.append(Group(GroupRequest(place, b"", prompt, 4, []), completions, [], proximal))
    return groups, rows


def as_pack(examples):
    rows = [row for example in examples for row in example]
    return pack([(row.input_ids, row.loss_mask) for row in rows]), rows


@pytest.mark.parametrize("family", ["llama", "gemma2", "mamba"])
@settings(max_examples=10)
@given(
    seed=st.integers(0, 999),
    budget=st.integers(1, 60),
    together=st.integers(1, 6),
    drift=st.sampled_from([0.0, 0.5]),
    later_step=st.booleans(),
    kl=st.sampled_from([0.0, 0.3]),
)
def test_gradients_are_those_of_one_row_at_a_time_under_any_split(
    family, seed, budget, together, drift, later_step, kl
):
    ours, plain = tiny_model(family), tiny_model(family)
    groups, rows = sampled(plain, seed, drift, later_step)
    expected = reference.backward(plain, rows, TEMPERATURE, kl)

    examples = make_examples(
        groups, [group_advantages(one, scaled=True) for one in REWARDS], budget, keep_zeros=bool(kl)
    )
    scorer, total, weights = TargetLoss(ours, temperature=TEMPERATURE), 0.0, 0.0
    for start in range(0, len(examples), together):
        batch, some = as_pack(examples[start : start + together])
        logprobs = scorer.score(ours, batch, summed=False).split(batch.counts)
        summed, weight = grpo_loss(logprobs, some, clip_low=0.2, clip_high=0.28, max_importance=2.0, kl=kl)
        summed.backward()
        total, weights = total + summed.item(), weights + weight
    assert total / weights == pytest.approx(expected, abs=1e-5)
    found = {name: one.grad / weights for name, one in ours.named_parameters()}
    torch.testing.assert_close(found, {name: one.grad for name, one in plain.named_parameters()}, rtol=0, atol=1e-5)
    assert any(row.metrics["clipped"].any() for rows in examples for row in rows) == (later_step and drift > 0)


def test_a_groups_prompt_is_computed_once_and_a_group_with_nothing_to_learn_not_at_all():
    groups, _ = sampled(tiny_model(), 0, 0, False)
    examples = make_examples(groups, [group_advantages(one, scaled=True) for one in REWARDS], 100, keep_zeros=False)
    assert [[row.key for row in example] for example in examples] == [
        [(0, 0), (0, 1), (0, 2), (0, 3)],
        [(2, 0), (2, 2)],
        [(3, 0), (3, 1), (3, 2), (3, 3)],
    ]
    for example in examples:
        batch, completions = as_pack([example])[0], sum(len(row.episode.tokens) for row in example)
        assert len(batch.input_ids) <= (~example[0].loss_mask).sum() + completions and len(batch.labels) == completions


def test_a_sample_that_is_left_out_adds_no_tokens_to_the_mean():
    groups, _ = sampled(tiny_model(), 0, 0, False)
    (example,) = make_examples(
        groups[:1], [group_advantages([1.0, None, 0.0, None], scaled=False)], 100, keep_zeros=True
    )
    assert [(row.key[1], row.advantage) for row in example] == [(0, 0.5), (2, -0.5)]
    assert [row.weight for row in example] == [len(row.episode.tokens) for row in example]


@given(reward=st.floats(-1e90, 1e90), size=st.integers(1, 64), scaled=st.booleans())
def test_equal_rewards_have_no_advantage_at_all(reward, size, scaled):
    assert group_advantages([reward] * size, scaled=scaled) == [0] * size


def test_rewards_that_differ_by_rounding_are_equal():
    assert group_advantages([0.1 + 0.2, 0.3, 0.3], scaled=True) == [0, 0, 0]
    assert group_advantages([0.2] * 7 + [0.2001], scaled=True)[-1] > 0.5


def test_a_missing_reward_is_not_read_as_0():
    parts = [[1.0, 4.0], [0.0, None], [None, None], [1.0, 2.0], [5.0, None]]
    scores = [Score("", one, "it raised" if one[0] == 5 else None) for one in parts]
    assert total_rewards(scores, parse_rewards(["exact", "exact@0.5"])) == [3.0, 1.5, None, 2.0, None]
    assert group_advantages([-1.0, None, -1.0], scaled=True) == [0, None, 0]
    assert (
        total_rewards([Score("", [None])] * 2, parse_rewards(["exact"]))
        == group_advantages([None, None], scaled=True)
        == [None, None]
    )


@given(st.lists(st.floats(-1e99, 1e99) | st.none(), max_size=9))
def test_advantages_are_finite_and_sum_to_nothing(rewards):
    known = [one for one in group_advantages(rewards, scaled=True) if one is not None]
    assert len(known) == len(rewards) - rewards.count(None) and math.fsum(known) == pytest.approx(0, abs=1e-5)
