"""Real signals to every kind of process in a run."""

import contextlib
import functools
import itertools
import json
import os
import random
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import psutil
import pytest

from shoal._supervision import watchdog
from shoal.cluster import LocalCluster
from shoal.recipes import GRPOSetup
from shoal.recipes._run import launching
from shoal.rollouts import _reward_stage
from shoal.rollouts._model_sampler import ModelSampler
from shoal.rollouts._scoring import RewardProcess
from shoal.train import FailureConfig
from tests.cli.conftest import metrics
from tests.cluster.worlds import RayWorld, ray_head
from tests.grpo.conftest import assert_same_weights, joined, samples
from tests.support import events, first_time, is_alive, send, status, wait_for, worker_processes

STEPS = 10
GATED = """
import pathlib, time

def f(completions, step, gates):
    while (gate := pathlib.Path(gates[0], str(step[0]))).exists():
        gate.with_suffix(".held").touch()
        time.sleep(0.01)
    return [len(set(one)) for one in completions]
"""


class Gates:
    """The reward holds the samples of a step, counted from 0, while its gate is shut."""

    def __init__(self, folder):
        self._folder, data, code = folder, folder / "gated.jsonl", folder / "code"
        code.mkdir()
        (code / "gated.py").write_text(GATED)
        rows = (
            {"prompt": f"{row} + {7**row % 999}", "step": row // 4, "gates": str(folder)} for row in range(4 * STEPS)
        )
        data.write_text("".join(json.dumps(row) + "\n" for row in rows))
        self.flags = ["--data", data, "--no-shuffle", "--reward", f"{code}/gated.py:f", "--reward-timeout", 600]
        self.flags += ["--sampler-rows", 8, "--micro-batch-tokens", 40]

    def shut(self, *steps):
        for step in steps:
            (self._folder / str(step)).touch()

    @contextlib.contextmanager
    def at(self, step):
        try:
            wait_for((self._folder / f"{step}.held").exists, f"the gate of step {step}", 240)
            wait_for(lambda: status(self._folder / "run")["step"] == step, f"step {step}")
            yield
        finally:
            (self._folder / str(step)).unlink()


@pytest.fixture
def gates(tmp_path):
    return Gates(tmp_path)


def pids(run, role):
    found = status(run)
    chosen = found["workers"] if role == "worker" else [one for one in found.get("stages", ()) if one["role"] == role]
    return [one["pid"] for one in chosen]


def assert_each_prompt_once(run):
    assert [row["row"] for step in samples(run) for row in step[::4]] == list(range(4 * STEPS))
    assert metrics(run, "step") == list(range(1, STEPS + 1))


def assert_calm(run, calm, atol):
    assert metrics(run, "reward") == metrics(calm, "reward") and samples(run) == samples(calm)
    assert_same_weights(run, calm, atol)


@contextlib.contextmanager
def beside(action):
    """For what a test does to a run that has its main thread."""
    with ThreadPoolExecutor(1) as pool:
        done = pool.submit(action)
        yield
        done.result()


class SpinsOnce(ModelSampler):
    """It hangs in step 8, after it has delivered the first of its groups."""

    def __init__(self, marker, settings, get_model):
        config, self._marker = settings.config, marker
        super().__init__(get_model(), settings.dtype, config.sampler_rows, config.micro_batch_tokens)

    def sample(self, requests):
        deliver, left = requests.deliver, {}

        def deliver_and_spin(request, number, completion):
            deliver(request, number, completion)
            left[request] = left.get(request, len(request.seeds)) - 1
            if request.seeds[0][3] == 8 and not left[request] and first_time(self._marker):
                while True:
                    pass

        requests.deliver = deliver_and_spin
        super().sample(requests)


def shorten_the_hang_limit(patch):
    patch.setattr(launching, "FailureConfig", functools.partial(FailureConfig, health_check_interval_s=0.1))
    patch.setattr(watchdog, "_SHORTEST_LIMIT_S", 4)
    patch.setattr(watchdog, "_MARGIN", 4)


def hang_a_sampler(patch, marker):
    settings, sampler = GRPOSetup.rollout_settings, functools.partial(SpinsOnce, marker)
    patch.setattr(GRPOSetup, "rollout_settings", lambda *given: replace(settings(*given), make_sampler=sampler))
    shorten_the_hang_limit(patch)


def serve_and_hang_once(marker, *arguments):
    """A reward process that hangs outside the reward's own call, once it has scored a group."""
    score, calls = RewardProcess.score, itertools.count()

    def sleep_and_score(self, call):
        if next(calls) == 1 and first_time(marker):
            time.sleep(600)
        return score(self, call)

    RewardProcess.score = sleep_and_score
    _reward_stage.serve(*arguments)


def test_a_hung_reward_process_is_replaced(grpo, gates, tmp_path, monkeypatch):
    shorten_the_hang_limit(monkeypatch)
    monkeypatch.setattr(watchdog, "_MARGIN", 0)
    monkeypatch.setattr(_reward_stage, "serve", functools.partial(serve_and_hang_once, tmp_path / "hung"))
    grpo(*gates.flags, "--steps", 2, "--reward-workers", 1)
    (hung,) = events(tmp_path / "run", "stage_lost")
    assert (hung["worker"], hung["cause"]) == ("reward-0", "hung") and hung["lost_s"] >= 4
    assert "in sleep_and_score" in hung["stack"] and not events(tmp_path / "run", "group_failed")
    assert [row["row"] for step in samples(tmp_path / "run") for row in step[::4]] == list(range(8))


def test_killing_a_sampler_a_reward_worker_a_worker_and_the_driver_changes_no_bit(grpo, flags, gates, tmp_path):
    run, common = tmp_path / "run", [*gates.flags, "--deterministic", "--checkpoint-every", 4]
    gates.shut(1, 2, 3, 7)
    words = joined(flags, *common, "--workers", 2, "--samplers", 2)
    with subprocess.Popen([sys.executable, "-m", "shoal", *map(str, words)]) as driver:
        try:
            with gates.at(1):
                frozen = send(signal.SIGSTOP, pids(run, "sampler"))
            wait_for(lambda: status(run)["step"] == 2, "work for the samplers")
            send(signal.SIGKILL, frozen)
            with gates.at(2):
                send(signal.SIGKILL, pids(run, "reward"))
            with gates.at(3):
                send(signal.SIGKILL, pids(run, "worker")[:1])
            with gates.at(7):
                wait_for(lambda: status(run)["checkpoints"], "a checkpoint")
                family = psutil.Process(driver.pid).children(recursive=True)
                driver.kill()
                wait_for(lambda: not any(is_alive(one.pid) for one in family), "the run's processes to end")
        finally:
            driver.kill()
    assert len(events(run, "stage_lost")) == 4 and len(events(run, "worker_lost")) == 1

    with pytest.MonkeyPatch.context() as patch:
        hang_a_sampler(patch, tmp_path / "hung")
        grpo(*common, "--samplers", 1)
    (hung,) = events(run, "stage_lost")[4:]  # Neither the idle reward workers nor the worker that waited are evicted.
    assert (hung["cause"], hung["step"]) == ("hung", 8) and "in deliver_and_spin" in hung["stack"]
    assert hung["lost_s"] >= 4 and not events(run, "group_failed")
    assert events(run, "regrouped")[-1]["step"] == 4
    grpo(*common, "--out", tmp_path / "calm")
    assert_each_prompt_once(run)
    assert_calm(run, tmp_path / "calm", 0)


def test_after_a_replay_no_sample_is_from_weights_that_are_gone_or_too_old(grpo, gates, tmp_path):
    run = tmp_path / "run"

    def lose_the_only_worker():
        with gates.at(7):
            wait_for(lambda: status(run)["checkpoints"], "a checkpoint")
            send(signal.SIGKILL, pids(run, "worker"))
            wait_for(lambda: events(run, "worker_lost"), "the loss")

    gates.shut(7)
    with beside(lose_the_only_worker):
        grpo(*gates.flags, "--max-staleness", 3, "--checkpoint-every", 4, "--steps", 8)
    assert events(run, "regrouped")[-1]["step"] == 4
    grpo(*gates.flags, "--max-staleness", 1)
    versions = [{row["version"] for row in step} for step in samples(run)]
    assert versions[4] == {4} and versions[8] == {8} and versions[9] <= {8, 9}
    assert all(step - 3 <= version <= step for step, some in enumerate(versions) for version in some)
    assert metrics(run, "logprob_gap_max")[4] < 1e-4
    assert_each_prompt_once(run)


def test_stages_are_resized_and_a_frozen_one_is_replaced(grpo, gates, tmp_path):
    run = tmp_path / "run"

    def resize():
        with gates.at(2):
            subprocess.run(
                [sys.executable, "-m", "shoal", "scale", run, "--samplers=2", "--reward-workers=1"], check=True
            )
            wait_for(lambda: (len(pids(run, "sampler")), len(pids(run, "reward"))) == (2, 1), "the new sizes")
        with gates.at(4):
            send(signal.SIGSTOP, pids(run, "reward"))

    gates.shut(2, 4)
    with beside(resize):
        grpo(*gates.flags, "--samplers", 1, "--heartbeat-timeout", 4)
    assert any("without a heartbeat" in event["message"] for event in events(run, "stage_lost"))
    assert_each_prompt_once(run)


def test_a_worker_above_the_minimum_makes_room_for_the_only_sampler(grpo, gates, tmp_path, monkeypatch):
    run, cluster = tmp_path / "run", LocalCluster(nodes=[])
    monkeypatch.setattr("shoal.recipes._run.launching.cluster_for", lambda _: cluster)
    for cpus in (0, 1, 1, 1):  # the first is the queue's
        cluster.add_node(cpus=cpus)

    def lose_the_samplers_node():
        with gates.at(2):
            wait_for(lambda: len(pids(run, "worker")) == 2, "both workers")
            cluster.remove_node(next(one["node"] for one in status(run)["stages"] if one["role"] == "sampler"))

    gates.shut(2)
    with beside(lose_the_samplers_node):
        grpo(*gates.flags, "--workers", "1:2", "--samplers", 1, "--max-failures", 1)
    assert metrics(run, "workers")[-1] == 1
    assert_each_prompt_once(run)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "atol"),
    [
        (["--deterministic", "--workers", 2, "--iterations", 2, "--kl", 0.1], 0),
        (["--deterministic", "--workers", 3, "--samplers", 2, "--lora", 2], 0),
        (["--engine", "fsdp:d2", "--offload", "--lr", 1e-5], 1e-5),
        (["--engine", "megatron:p2", "--samplers", 1, "--max-staleness", 0, "--lr", 1e-5], 1e-5),
    ],
    ids=str,
)
def test_kills_at_any_moment_leave_a_calm_runs_result(grpo, data, tmp_path, words, atol):
    run, chance = tmp_path / "run", random.Random(0)
    common = ["--steps", 60, "--checkpoint-every", 4, "--micro-batch-tokens", 40, "--max-failures", -1, *words]
    common += ["--eval-data", data, "--eval-every", 5]

    def harass():
        for step in range(2, 56, 3):
            wait_for(lambda step=step: status(run)["step"] >= step or status(run)["state"] == "failed", f"step {step}")
            with contextlib.suppress(ProcessLookupError, IndexError):
                everyone = [pid for role in ("worker", "worker", "sampler", "reward") for pid in pids(run, role)]
                os.kill(chance.choice(everyone), signal.SIGKILL)

    with beside(harass):
        grpo(*common)
    grpo(*common, "--out", tmp_path / "calm")
    assert events(run, "worker_lost") and events(run, "stage_lost")
    assert_calm(run, tmp_path / "calm", atol)


@pytest.mark.slow
@pytest.mark.isolated
def test_on_ray_a_lost_node_takes_its_processes_and_changes_no_bit(grpo, gates, tmp_path):
    run, common = tmp_path / "run", [*gates.flags, "--deterministic"]
    with ray_head() as head, contextlib.closing(RayWorld(head)) as world:
        world.add(cpus=2), world.add(cpus=2)

        def lose_a_samplers_node():
            with gates.at(3):
                world.remove(next(one["node"] for one in status(run)["stages"] if one["role"] == "sampler"))

        gates.shut(3)
        with beside(lose_a_samplers_node):
            grpo(*common, "--cluster", "ray", "--workers", "1", "--samplers", 1, "--checkpoint-every", 2)
    grpo(*common, "--out", tmp_path / "calm")
    assert events(run, "stage_lost")
    assert_each_prompt_once(run)
    assert_calm(run, tmp_path / "calm", 0)


def test_a_lost_queue_ends_the_run_even_with_no_limit_on_failures(grpo, at_step, tmp_path):
    def lose_all():
        """The newcomers then fail before they reach the loop."""
        send(signal.SIGKILL, [one.pid for one in worker_processes()])

    at_step[3] = lose_all
    words = ["--steps", 6, "--checkpoint-every", 2, "--max-failures", -1]
    assert "sample queue was lost" in grpo(*words, expect=1).err
    grpo(*words)
    assert metrics(tmp_path / "run", "step") == list(range(1, 7))
