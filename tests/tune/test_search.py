"""Spaces and searches, with no trial run."""

import collections
import itertools
import json
import math
import statistics

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shoal import tune
from shoal.errors import ConfigError
from shoal.tune._search.computed import changes_between, copy_containers, with_changes, with_computed
from shoal.tune._search.optuna_study import Study
from shoal.tune._search.space import Space
from shoal.tune._search.stored_space import decode, encode


def configs(tree, count, seed=0):
    space = Space(tree)
    return [space.config(space.draw(seed, number)) for number in range(count)]


def test_grids_are_crossed_and_then_sampled_again():
    tree = {
        "a": tune.grid_search(np.arange(2)),
        "in": [{"b": {"grid_search": ["x", "y", "z"]}}, (tune.uniform(0, 1), 7)],
    }
    found = configs(tree, 12)
    points = [(one["a"], one["in"][0]["b"]) for one in found]
    assert points == [(a, b) for b in "xyz" for a in (0, 1)] * 2 and type(points[0][0]) is int
    assert len({one["in"][1] for one in found}) == 12 and found[0]["in"][1][1] == 7


def test_draws_follow_the_seed_and_their_distributions():
    tree = {"u": tune.uniform(-1, 3), "log": tune.loguniform(1e-6, 1e-2), "n": tune.randint(2, 5)}
    found = configs(tree, 2000)
    assert found == configs(tree, 2000) != configs(tree, 2000, seed=1)
    assert [one["u"] for one in configs({"u": tree["u"]}, 9)] == [one["u"] for one in found[:9]]
    assert statistics.mean(one["u"] for one in found) == pytest.approx(1, abs=0.1)
    assert statistics.quantiles([math.log10(one["log"]) for one in found]) == pytest.approx([-5, -4, -3], abs=0.15)
    assert {one["n"] for one in found} == {2, 3, 4}


def test_a_choice_may_hold_ranges():
    found = configs({"opt": tune.choice([{"name": "sgd", "momentum": tune.uniform(0.5, 1)}, {"name": "adam"}])}, 20)
    assert {len(one["opt"]) for one in found} == {1, 2}
    assert all(0.5 <= one["opt"].get("momentum", 1) <= 1 for one in found)


leaves = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()
trees = st.recursive(
    leaves | st.sampled_from([tune.randint(0, 9), tune.qrandint(0, 9, 3), tune.quniform(0, 9, 3), tune.randn()]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(st.sampled_from(["dict", "pickle", "a", 1]), inner)
        | inner.map(lambda item: collections.OrderedDict(key=item))
        | st.lists(inner, min_size=1, max_size=3).map(tune.choice)
    ),
    max_leaves=8,
)


@settings(max_examples=60)
@given(trees)
def test_a_stored_space_gives_the_same_configs(tree):
    stored = json.dumps(encode({"x": tree}), allow_nan=False)
    assert repr(configs(decode(json.loads(stored), unpickle=True), 3)) == repr(configs({"x": tree}, 3))


def test_sample_from_reads_the_other_values_in_any_order():
    tree = {
        "area": tune.sample_from(lambda config: config["box"]["width"] * config.height),
        "box": {"width": tune.sample_from(lambda spec: spec.config.height + 1)},
        "height": tune.grid_search([3]),
        "sizes": [0, tune.sample_from(lambda: np.int64(7))],
        "drawn": tune.sample_from(lambda config: tune.randint(config["area"], config["area"] + 1)),
    }
    found = with_computed(*configs(tree, 1), 0, 0)
    assert repr(found) == repr({"area": 12, "box": {"width": 4}, "height": 3, "sizes": [0, 7], "drawn": 12})
    circle = {"a": tune.sample_from(lambda config: config["b"]), "b": tune.sample_from(lambda config: config["a"])}
    with pytest.raises(ConfigError, match="of a, b read each other's values"):
        with_computed(circle, 0, 0)


@settings(max_examples=40)
@given(trees, trees)
def test_the_changes_between_two_configs_make_one_of_the_other(first, second):
    (old,), (new,) = configs({"x": first}, 1), configs({"x": second}, 1)
    assert with_changes(old, changes_between(old, new)) == new
    assert changes_between(old, copy_containers(old)) == []


def test_tpe_beats_random_search_and_keeps_to_the_grid():
    space = Space({"x": tune.uniform(-10, 10), "lr": tune.loguniform(1e-6, 1), "side": tune.grid_search([0, 1])})

    def losses(startup, restore_at=None):
        search, past = Study(space, "loss", "min", startup=startup, seed=0, begun=0), []
        for number in range(60):
            if number == restore_at:
                search = Study(space, "loss", "min", startup=startup, seed=0, begun=number)
                for earlier, (draws, rows) in enumerate(past):
                    search.recall(earlier, draws)
                    search.ended(earlier, "finished", rows)
            found = space.config(draws := search.propose(number))
            assert found["side"] == number % 2
            loss = math.nan if found["x"] < -5 else (found["x"] - 2) ** 2 + (math.log10(found["lr"]) + 3) ** 2
            past.append((draws, rows := [{"loss": loss}]))
            search.ended(number, "finished", rows)
        return [math.inf if math.isnan(rows[0]["loss"]) else rows[0]["loss"] for _, rows in past]

    blind, informed, restored = losses(60), losses(10), losses(10, restore_at=39)
    assert informed[:10] == blind[:10] and informed[:39] == restored[:39]
    assert max(statistics.median(one[40:]) for one in (informed, restored)) < statistics.median(blind[40:]) / 3


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: tune.grid_search([]), "grid_search is empty"),
        (lambda: tune.choice("abc"), "takes a list of values"),
        (lambda: tune.choice(itertools.count()), "over 1,048,576 values"),
        (lambda: tune.uniform(1, 0), "is reversed.*Swap"),
        (lambda: tune.uniform(0, math.nan), "two finite numbers"),
        (lambda: tune.loguniform(0, 1), "above 0"),
        (lambda: tune.randint(3, 3), "is empty"),
        (lambda: tune.randint(0.5, 3), "two whole numbers"),
        (lambda: tune.qrandint(1, 3, 4), "no multiple of 4"),
        (lambda: tune.lograndint(0, 3), "lower bound of lograndint"),
        (lambda: tune.sample_from(3), "takes a function"),
        (lambda: tune.with_parameters(lambda config: 0, data=1), "unexpected keyword argument 'data'"),
        (lambda: tune.RunConfig(stop={"eval": {"loss": 1}}), "numbers by name"),
        (lambda: tune.CombinedStopper(print), "instances of shoal.tune.Stopper"),
        (lambda: tune.ASHAScheduler(grace_period=5, max_t=4), "below the grace_period"),
        (lambda: tune.TuneConfig(scheduler=tune.MedianStoppingRule()), "Give a metric and a mode"),
        (lambda: tune.PopulationBasedTraining(), "would change nothing"),
        (lambda: tune.PopulationBasedTraining(hyperparam_mutations={"lr": 0.1}), "has 0.1 for 'lr'"),
        (lambda: tune.PopulationBasedTraining(hyperparam_mutations={"lr": tune.grid_search([1])}), "Give a list"),
        (lambda: Space({"a": tune.choice([tune.grid_search([1])])}), "inside another's values"),
        (lambda: Space((loop := {}).setdefault("a", loop)), "holds itself"),
        (lambda: tune.TuneConfig(mode="lowest"), "mode must be one of"),
        (lambda: tune.TuneConfig(num_samples=0), "num_samples must be"),
        (lambda: tune.TuneConfig(num_samples=-1), "would never end"),
        (lambda: tune.TuneConfig(search_alg="tpe"), "Give a metric and a mode"),
        (lambda: tune.TuneConfig(scheduler="pbt"), "scheduler must be"),
        (lambda: tune.with_resources(print, {"GPU": 1.5}), "whole number or below 1"),
        (lambda: tune.with_resources(print, {"CPU": -1}), "0 or more"),
        (lambda: tune.Tuner(lambda: 0, param_space={"a": tune.uniform(0, 1)}), "takes no argument"),
        (lambda: tune.Tuner(lambda a, b: 0), "must take the config or nothing"),
    ],
)
def test_bad_input_is_refused_with_the_reason(make, words):
    with pytest.raises(ConfigError, match=words):
        make()
