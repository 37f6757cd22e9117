"""`sft` and `grpo` from Python: the command's results, the run that they return, and bad input."""

import asyncio
import logging
import re
import signal
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np
import pytest
from msgspec import Meta

from shoal.errors import ConfigError, DataError
from shoal.recipes import Recipe, TrainConfig, cross_entropy, grpo, run_recipe, sft
from shoal.train import Callback
from tests.api.conftest import as_flags
from tests.cli.conftest import metrics
from tests.grpo.conftest import assert_same_weights
from tests.support import events


class Steps(Callback):
    def __init__(self):
        self.seen = []

    def on_report(self, metrics, checkpoint):
        self.seen.append(metrics["step"])


def process_state():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)]
    return handlers, sys.stdout, sys.stderr, [*logging.getLogger("shoal").handlers, *logging.root.handlers]


def test_sft_gives_the_commands_losses_and_returns_the_run_again_once_it_is_done(shoal, given, tmp_path, capsys):
    shoal("sft", *as_flags(given | {"out": tmp_path / "command"}), "--workers", "1:2", "--seed", 3, "--deterministic")
    (tmp_path / "run.toml").write_text("seed = 3\nsteps = 99")
    given |= {"config": tmp_path / "run.toml", "workers": (1, 2), "steps": np.int64(3), "deterministic": True}
    before, steps = process_state(), Steps()
    run = sft(**given, callbacks=[steps])

    assert list(run.metrics_dataframe["loss"]) == metrics(tmp_path / "command", "loss") and steps.seen == [1, 2, 3]
    assert (run.path, run.model, run.metrics["step"]) == (str(tmp_path / "run"), str(tmp_path / "run/model"), 3)
    assert_same_weights(run.path, tmp_path / "command", 0)
    assert "step 3/3  loss" in capsys.readouterr().out and process_state() == before

    again = sft(**given, progress=False)
    assert (again.model, again.metrics, len(again.metrics_dataframe)) == (run.model, run.metrics, 3)
    assert len(events(run.path, "run_started")) == 1 and capsys.readouterr().out == ""
    with pytest.raises(ConfigError, match=r"(?s)`lr` was 0.001, and is now 0.5.*choose a new `out`\."):
        sft(**given | {"lr": 0.5})


def test_grpo_with_a_closure_gives_the_commands_losses(shoal, given, policy, rows, tmp_path):
    given |= {"model": policy, "steps": 2, "batch_size": 2, "group_size": 4, "max_new_tokens": 8}
    (tmp_path / "mine.py").write_text("def f(completions):\n    return [len(set(one)) / 4 for one in completions]\n")
    rewards = ["--reward", "exact", "--reward", f"{tmp_path}/mine.py:f@0.5"]
    shoal("grpo", *as_flags(given | {"out": tmp_path / "command"}), *rewards)

    def variety(scale):
        return lambda completions: [len(set(one)) / scale for one in completions]

    run = grpo(**given | {"data": rows}, reward=["exact", (variety(4), 0.5)])
    for name in ("loss", "reward", "grad_norm"):
        assert list(run.metrics_dataframe[name]) == metrics(tmp_path / "command", name)
    assert run.metrics["grad_norm"] > 0
    recorded = tomllib.loads(Path(run.path, "config.toml").read_text())["reward"]
    assert recorded[0] == "exact" and recorded[1].startswith("python:")
    with pytest.raises(ConfigError, match="another run"):
        grpo(**given | {"data": rows}, reward=["exact", (variety(5), 0.5)])


def test_it_runs_in_another_thread_and_within_an_event_loop(given, tmp_path):
    async def in_a_loop():
        return sft(**given)

    with ThreadPoolExecutor() as pool:
        threaded = pool.submit(sft, **given | {"out": tmp_path / "thread"})
        assert asyncio.run(in_a_loop()).metrics["loss"] == threaded.result().metrics["loss"]


def test_a_run_that_is_stopped_with_no_exception_has_no_model(given):
    class Interrupt(Callback):
        def on_report(self, metrics, checkpoint):
            if metrics["step"] == 1:
                signal.raise_signal(signal.SIGINT)

    async def in_a_loop():  # whose handler for SIGINT cancels the task, and does not raise
        runs.append(sft(**given | {"steps": 10**6}, callbacks=[Interrupt()]))

    runs = []
    with pytest.raises(KeyboardInterrupt):
        asyncio.run(in_a_loop())
    assert runs[0].model is None and runs[0].checkpoint is not None


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"bach_size": 4}, "no keyword 'bach_size'. The nearest is 'batch_size'"),
        ({"learning_rate": 1}, "The nearest is 'lr'"),
        ({"reward": "exact"}, "sft has no keyword 'reward'"),
        ({"steps": "3"}, "`steps` must be a whole number, not '3'"),
        ({"steps": 2.0}, "`steps` must be a whole number"),
        ({"batch_size": None}, "`batch_size` cannot be None. Give a value, or leave it out for 8."),
        ({"lora": None}, "`lora` cannot be None. Give a value, or leave it out for 0."),
        ({"batch_size": 0}, "`batch_size` must be 1 or more, not 0"),
        ({"seed": 2**64}, "`seed` must be 0 or more and at most"),
        ({"shuffle": "no"}, "`shuffle` must be true or false"),
        ({"schedule": "wavy"}, "must be one of cosine, linear, constant"),
        ({"workers": (4, 2)}, "MIN <= MAX"),
        ({"epochs": 1}, "Give `steps` or `epochs`, not both"),
        ({"lora_alpha": 1}, "`lora_alpha` needs `lora`"),
        ({"interface": "lo"}, "needs `cluster='ray'`"),
        ({"swarm": "new", "shuffle": False}, "With `shuffle=False`, a swarm"),
        ({"model": object()}, "`model` must be text or a path, not object"),
        ({"out": None}, "`out` must be given"),
        ({"config": "absent.toml"}, "Cannot read `config` absent.toml"),
        ({"callbacks": [print]}, "`callbacks` must be a list of instances of shoal.train.Callback"),
        ({"progress": "no"}, "`progress` must be true or false"),
        ({"data": "absent.jsonl"}, "absent.jsonl does not exist"),
    ],
    ids=lambda value: re.sub(" at 0x\\w+", "", str(value)),
)
def test_a_bad_keyword_is_named_and_changes_nothing(given, tmp_path, keywords, message):
    before = process_state()
    with pytest.raises(ConfigError, match=message):
        sft(**given | keywords)
    assert process_state() == before and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "reward", [None, [], 5, "exakt", ["exact", None]], ids=lambda value: re.sub(" at 0x\\w+", "", str(value))
)
def test_a_bad_reward_is_refused(given, tmp_path, reward):
    with pytest.raises(ConfigError, match="reward"):
        grpo(**given, reward=reward)
    assert not (tmp_path / "run").exists()


def test_an_error_about_a_file_names_its_line(given, data):
    data.write_text(data.read_text() + '{"question": "1 + 1"}\n')
    with pytest.raises(DataError, match=r"sums\.jsonl, line 21"):
        sft(**given)


def test_a_recipes_own_settings_are_checked_recorded_and_kept_on_a_resume(given, tmp_path):
    @dataclass(frozen=True, kw_only=True)
    class Config(TrainConfig):
        scale: Annotated[float, Meta(gt=0)] = 1.0
        tags: tuple[str, ...] = ()

    recipe, given = Recipe("mine", cross_entropy, config=Config), given | {"tags": ["a", "b"]}
    with pytest.raises(ConfigError, match="`scale` must be above 0"):
        run_recipe(recipe, **given, scale=0)
    for _ in range(2):
        run_recipe(recipe, **given, scale=2)
    assert tomllib.loads((tmp_path / "run/config.toml").read_text())["scale"] == 2.0
    with pytest.raises(ConfigError, match=r"`scale` was 2\.0, and is now 1\.0"):
        run_recipe(recipe, **given)
