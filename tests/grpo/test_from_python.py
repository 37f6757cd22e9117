"""Whole runs with a reward that is an object, and with the recipe and the sampler of docs/rollouts.md."""

import dataclasses
import json
import os
import re
import signal
import statistics

import pytest

from shoal import recipes
from shoal.errors import ConfigError
from shoal.train import get_context
from tests.cli.conftest import metrics
from tests.grpo.conftest import VARIETY, samples
from tests.grpo.test_reward_objects import in_a_notebook
from tests.support import ROOT, events, first_time, read_lines, wait_for

SMALL = {"batch_size": 2, "group_size": 3, "max_new_tokens": 8, "reward_workers": 1, "device": "cpu"}


def test_a_closure_trains_and_only_the_same_one_resumes(shoal, policy, data, tmp_path):
    def grpo(scale, steps, **more):
        code = f"(lambda scale: lambda completions: [scale * len(one) for one in completions])({scale})"
        given = [(in_a_notebook(code), 0.5), "regex:a"]
        return recipes.grpo(model=policy, data=data, reward=given, out=run, steps=steps, **SMALL, **more)

    run = tmp_path / "run"
    grpo(2, 1)
    assert all(row["rewards"]["lambda"] == 2 * len(row["completion"]) for row in samples(run)[0])
    with pytest.raises(ConfigError, match=r"reward.* was lambda \(code and captured values"):
        grpo(3, 2)
    assert "python:lambda@0.5 stands for an object" in shoal("grpo", "--config", run / "config.toml", expect=2).err
    assert grpo(2, 2).metrics["step"] == 2
    grpo(3, 3, may_change="reward")
    assert all(row["rewards"]["lambda"] == 3 * len(row["completion"]) for row in samples(run)[2])


def test_the_manuals_recipe_and_sampler_train(policy, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page, namespace = (ROOT / "docs/rollouts.md").read_text(), {"__name__": "__main__"}
    for code in re.findall("```python\n(.*?)```", page, re.DOTALL):
        exec(code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(policy)), namespace)
    group = samples("runs/rloo")[0][:8]
    assert group[0]["advantage"] == pytest.approx(group[0]["reward"] - statistics.fmean(r["reward"] for r in group[1:]))
    assert all(metrics(tmp_path / "runs/rloo", "grad_norm")) and (tmp_path / "runs/rloo/model/config.json").exists()

    for samplers in (0, 1):
        given = {"model": policy, "data": data, "out": f"toy{samplers}", "steps": 1, "samplers": samplers, **SMALL}
        reward = in_a_notebook("lambda completion_ids: [ids[0] for ids in completion_ids]")
        recipes.run_recipe(namespace["TOY"], reward=reward, **given)
        assert [row["reward"] for row in samples(given["out"])[0]] == [10, 11, 12] * 2


def test_a_kill_takes_nothing_from_a_loss_that_writes_no_metrics(policy, data, tmp_path):
    """The survivor must not skip its rows in the step's second try, since their log-probabilities are needed later."""
    marker = tmp_path / "killed"

    def loss(logprobs, rows):
        if get_context().get_world_rank() == 1 and first_time(marker):
            wait_for((tmp_path / "computed").exists, "the other worker's rows")
            os.kill(os.getpid(), signal.SIGKILL)
        if get_context().get_world_rank() == 0:
            (tmp_path / "computed").touch()
        with (tmp_path / "seen").open("a") as file:
            file.writelines(f"{json.dumps([row.key, row.proximal is not None])}\n" for row in rows)
        return -sum(one.sum() * row.advantage for one, row in zip(logprobs, rows, strict=True)), len(rows)

    given = {"model": policy, "data": data, "out": tmp_path / "run", "steps": 2, "iterations": 2, "workers": "1:2"}
    recipe = dataclasses.replace(recipes.GRPO, name="plain", loss=loss)
    recipes.run_recipe(recipe, reward=VARIETY, micro_batch_tokens=16, **given, **SMALL)
    seen = read_lines(tmp_path / "seen")
    first, second = ({tuple(key) for key, is_later in seen if is_later == wanted} for wanted in (False, True))
    assert events(tmp_path / "run", "worker_lost") and first == second
