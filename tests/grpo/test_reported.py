"""A reward that fails never improves a reported score."""

import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shoal.rollouts import RewardSpec
from shoal.rollouts._episodes import Score
from shoal.rollouts._scoring import reported_rewards
from shoal.tune import ResultGrid
from tests.grpo.conftest import VARIETY, samples
from tests.support import read_lines

FAILS = "fails"


def reported(groups, weights=(1,)):
    """A sample is the list of its parts, or its only part."""

    def score(parts):
        failed = [n for n, part in enumerate(parts) if part == FAILS]
        return Score("", [None if part == FAILS else part for part in parts], "raised" if failed else None, failed)

    specs = [RewardSpec(name=f"r{n}", function="f", weight=weight) for n, weight in enumerate(weights)]
    return reported_rewards([[score(one if isinstance(one, list) else [one]) for one in g] for g in groups], specs)


@pytest.mark.parametrize(
    ("groups", "weights", "expected"),
    [
        ([[1], [FAILS]], [1], [0.5, 0.5]),
        ([[1], [None]], [1], [1, 1]),
        ([[-1], [-3], [FAILS], [FAILS]], [1], [-2.5, -2.5]),
        ([[1], [0], [FAILS], [FAILS]], [-2], [-1.5, 0.75]),
        ([[[1, 1]], [[FAILS, 0]]], [1, 0.1], [0.55, 0.5, 0.5]),
        ([[[1, 0], [FAILS, 0], [None, 0]]], [1, 1], [0.5, 0.5, 0]),
        ([[[FAILS, 1]], [[FAILS, 1]]], [1, 1], [math.nan, math.nan, 1]),
    ],
)
def test_a_failure_counts_as_0_or_as_the_worst_value_given(groups, weights, expected):
    assert list(reported(groups, weights).values()) == pytest.approx(expected, nan_ok=True)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(
    st.lists(st.lists(st.lists(st.sampled_from([-2, -1, 0, 1, 3]), min_size=2, max_size=2), min_size=1), min_size=1),
    st.tuples(*[st.sampled_from([-1, 0, 0.5, 2])] * 2),
    st.randoms(use_true_random=False),
)
def test_failing_where_the_value_is_within_the_range_of_the_others_never_helps(groups, weights, chance):
    groups = [[[-2, -2], [3, 3]], *groups]
    failing = [[[FAILS if chance.random() < 0.4 else part for part in one] for one in group] for group in groups[1:]]
    assert reported([groups[0], *failing], weights)["reward"] <= reported(groups, weights)["reward"] + 1e-9


@pytest.mark.parametrize("fault", ["1 / 0", "float('nan')", "os.kill(os.getpid(), 9)"])
def test_a_run_reports_half_and_counts_the_failures(grpo, shoal, data, tmp_path, fault):
    """The reward fails on every other row, and otherwise gives 1."""
    data.write_text("".join(json.dumps({"prompt": f"{n} + 1", "odd": n % 2}) + "\n" for n in range(4)))
    (tmp_path / "half.py").write_text(f"import os\ndef half(odd): return [{fault} if one else 1 for one in odd]")
    rewards = ["--reward", f"{tmp_path}/half.py:half", "--reward", f"{VARIETY}@0.001"]
    done, run = grpo(*rewards, "--eval-data", data, "--group-size", 2), tmp_path / "run"
    (line,) = read_lines(run / "metrics.jsonl")
    assert [line[f"{kind}reward/half"] for kind in ("", "initial_eval_", "eval_")] == [0.5] * 3
    assert line["eval_reward"] == pytest.approx(0.5 + 0.001 * line["eval_reward/variety"])
    assert (line["failed"], line["eval_failed"], line["unscored"]) == (4, 2, 0)
    assert done.out.count(", with 2 of 4 failed") == 2 and "reward 0.500  4 failed" in done.out
    assert [row["advantage"] is None for row in samples(run)[0]] == [row["row"] % 2 == 1 for row in samples(run)[0]]
    shoal("report", run)
    assert "<dt>eval_failed</dt><dd>2</dd>" in (run / "report.html").read_text()


def test_a_sweep_is_won_neither_by_a_reward_that_fails_nor_by_a_run_with_no_gradient(shoal, policy, data, tmp_path):
    data.write_text("".join(json.dumps({"prompt": f"{n} + 1", "odd": n % 2}) + "\n" for n in range(4)))
    (code := tmp_path / "r.py").write_text(
        "def steady(odd): return [0.7] * len(odd)\ndef half(odd): return [1 / (1 - one) for one in odd]"
    )
    rewards = [[f"{code}:half", f"{VARIETY}@0.01"], [f"{code}:steady", f"{VARIETY}@0.01"], [f"{code}:steady@5"]]
    (tmp_path / "sweep.toml").write_text(
        f'model = "{policy}"\ndata = "{data}"\neval_data = "{data}"\nout = "{tmp_path}/sweep"\ndevice = "cpu"\n'
        f"group_size = 2\nmax_new_tokens = 8\nreward_workers = 1\nreward = {{ grid = {json.dumps(rewards)} }}\n"
    )
    shoal("tune", tmp_path / "sweep.toml")
    grid = ResultGrid.from_path(tmp_path / "sweep")
    assert [trial.state for trial in grid] == ["finished", "finished", "failed"] and grid.get_best_result() is grid[1]
    assert [trial.metrics["eval_reward"] for trial in grid] == pytest.approx([0.5, 0.7, 3.5], abs=0.01)
