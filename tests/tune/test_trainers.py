"""Trials that launch trainers, on one pool."""

import os
import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from shoal import tune
from shoal.errors import ClusterError, TrainingFailedError
from shoal.train import Checkpoint, FailureConfig, Result, get_checkpoint, get_context, report
from shoal.tune._trials import processes
from tests.support import ROOT, events, first_time, fitting, read_lines, status, wait_for
from tests.train import toy
from tests.tune.trials import column, reported, save, saved, train

GRID = tune.grid_search
on_both = pytest.mark.parametrize(
    "world", ["local", pytest.param("ray", marks=[pytest.mark.isolated, pytest.mark.slow])], indirect=True
)


def test_a_grid_over_worker_counts(world, tuner, tmp_path):
    world.add(cpus=1, driver=1)
    world.add(gpus=4)

    def worker(config):
        assert config["lr"] in (0.01, 0.001)
        report({"index": 0})
        report({"index": 1})
        save({"loss": 0.1, "world_size": get_context().get_world_size()}, "weights")

    def trial(config):
        run = {"name": f"train-{tune.get_context().get_trial_id()}", "storage_path": tmp_path}
        train(worker, config["workers"], config["inner"], run=run, use_gpu=True)

    space = {"workers": GRID([1, 2, 4]), "inner": {"lr": tune.choice([0.01, 0.001])}}
    for limit in (1, None):
        launcher = tune.with_resources(trial, {"driver": 0.01})
        grid = tuner(launcher, space, world.cluster, f"limit-{limit}", max_concurrent_trials=limit).fit()
        assert not grid.errors
        assert [result.metrics["world_size"] for result in grid] == [one.config["workers"] for one in grid] == [1, 2, 4]
        for result in grid:
            path = result.metrics[tune.CHECKPOINT_PATH_KEY]
            assert result.metrics_dataframe[tune.CHECKPOINT_PATH_KEY].notna().tolist() == [False, False, True]
            assert path == result.checkpoint.path and path.startswith(f"{tmp_path}/train-{result.trial_id}/")
            assert saved(Checkpoint(path)) == "weights"
        assert not list((tmp_path / f"limit-{limit}").rglob("state"))


def test_a_workers_error_arrives_whole_under_default_configs(tmp_path, monkeypatch):
    from shoal.train import DataParallelTrainer

    def worker():
        raise RuntimeError("the loss exploded")

    monkeypatch.chdir(tmp_path)
    (error,) = tune.Tuner(lambda config: DataParallelTrainer(worker).fit()).fit().errors
    assert isinstance(error, TrainingFailedError)
    assert (error.error_type, error.error_message) == ("RuntimeError", "the loss exploded")
    assert "RuntimeError: the loss exploded" in str(error) and ", in worker\n" in str(error)


@pytest.mark.parametrize("resources", [None, {"cpu": 1}], ids=str)
def test_drivers_that_fill_the_cluster_make_way_for_workers(tuner, cluster, tmp_path, resources):
    pool = cluster(cpus=3)

    def worker():
        started = time.monotonic()
        save({"from": started, "to": time.monotonic()}, "")

    def trial(config):
        (tmp_path / tune.get_context().get_trial_id()).touch()
        wait_for(lambda: len(list(tmp_path.glob("*_0000?"))) >= 3, "three drivers")
        train(worker, config["workers"], cluster=pool)

    grid = tuner(
        tune.with_resources(trial, resources) if resources else trial, {"workers": GRID([2, 3] * 2)}, pool
    ).fit()
    spans = sorted((result.metrics["from"], result.metrics["to"]) for result in grid)
    assert len(spans) == 4 and all(spans[index][1] < spans[index + 1][0] for index in range(3))


def test_the_default_cluster_runs_a_trainer_with_more_workers_than_cpus(tuner):
    count = len(os.sched_getaffinity(0)) + 1
    if count > 9:
        pytest.skip("this machine has too many CPUs to outnumber cheaply")
    grid = tuner(lambda: train(lambda: report({"size": get_context().get_world_size()}), count), num_samples=2).fit()
    assert [reported(result.metrics) for result in grid] == [{"size": count}] * 2


def test_what_can_never_fit_is_refused_with_the_reason(tuner, cluster):
    def trial(config):
        train(lambda: report({"done": 1}), config["workers"], resources_per_worker=config["each"])

    grid = tuner(trial, {"workers": GRID([1, 3]), "each": GRID([None, {"licence": 1}])}, cluster(cpus=2)).fit()
    assert [result.state for result in grid] == ["finished", "failed", "failed", "failed"]
    assert "needs 3 workers with 1 CPU each, and the whole cluster has room for 2" in grid.errors[1].error_message
    assert "the most on one is 0 licence" in grid.errors[0].error_message
    with pytest.raises(ClusterError, match=r"needs 8 CPU\. No node has that much.*with_resources"):
        tuner(tune.with_resources(trial, {"CPU": 8}), {"workers": 1}, cluster(cpus=2), "other").fit()


def looping(folder, workers, gate):
    """The toy job, deterministic. After each step, rank 0 calls `gate` with it."""

    def worker():
        from shoal.train import ElasticLoop

        model, optimizer, scheduler, dataset = toy.build()
        sizes = {"global_batch_size": toy.BATCH, "micro_batch_size": 3, "epochs": 2000, "checkpoint_every": 5}
        loop = ElasticLoop(model, optimizer, dataset, toy.loss_fn, scheduler=scheduler, deterministic=True, **sizes)
        for step in loop:
            report({"step": step.index, "loss": step.loss, "size": step.world_size})
            if gate(step):
                break

    train(worker, workers, elastic_resize_monitor_interval_s=0)


@on_both
def test_an_elastic_trial_grows_gives_back_and_trains_the_same(world, tuner, tmp_path):
    world.add(cpus=3)

    def gate(step):
        time.sleep(0.02)
        for size in (1, 3):
            if step.world_size == size:
                (tmp_path / f"had-{size}").touch()
        return step.world_size == 3 and (tmp_path / "both-ran").exists() and step.index > 20

    def trial(config):
        if config["elastic"]:
            looping(tmp_path, (1, 3), gate)
            return
        tune.report({"set_up": True})
        wait_for((tmp_path / "had-3").exists, "the elastic trial to take every CPU")
        train(lambda: wait_for((tmp_path / "had-1").exists, "it to go on") and None, 2)
        (tmp_path / "both-ran").touch()

    elastic, fixed = tuner(tune.with_resources(trial, {}), {"elastic": GRID([True, False])}, world.cluster).fit()
    assert elastic.state == fixed.state == "finished"
    sizes = column(elastic, "size")
    assert 1 in sizes[sizes.index(3) :] and sizes[-1] == 3
    assert not events(f"{elastic.path}/run", "worker_lost")
    last = len(sizes) - 1
    (calm,) = tuner(lambda: looping(tmp_path, 1, lambda step: step.index == last), name="calm").fit()
    assert column(elastic, "step") == list(range(last + 1)) and column(elastic, "loss") == column(calm, "loss")


@pytest.mark.parametrize("victim", ["workers", "driver", "frozen driver"])
def test_a_replay_leaves_one_row_for_each_step(tuner, cluster, tmp_path, monkeypatch, victim):
    monkeypatch.setattr(processes, "_REMINDER_S", 1)  # A warning of silence must not put off the eviction.

    def trial():
        driver = os.getpid()

        def gate(step):
            if step.index == 12 and first_time(tmp_path / "struck"):
                wait_for(lambda: events(f"{folder}/run", "checkpoint"), "a checkpoint")
                sent = signal.SIGSTOP if victim == "frozen driver" else signal.SIGKILL
                os.kill(os.getpid() if victim == "workers" else driver, sent)
            return step.index == 19

        folder = tune.get_context().get_trial_dir()
        looping(tmp_path, 1, gate)

    run = {"failure_config": FailureConfig(heartbeat_timeout_s=3)}
    (result,) = tuner(trial, cluster=cluster(cpus=1), run=run).fit()
    assert column(result, "step") == list(range(20))
    assert [*map(reported, result.history)] == Result.from_path(f"{result.path}/run").history
    assert column(result, "training_iteration") == list(range(1, 21))
    assert column(result, "time_this_iter_s")[0] > 0.01  # The first step includes the trainer's start.
    assert result.checkpoint.path.endswith("step-00000020")
    assert len(events(tmp_path / "sweep", "trial_lost")) == (victim != "workers")


def test_a_pruned_trials_trainer_stops_and_frees_its_workers(tuner, cluster, tmp_path):
    def worker(config):
        report({"score": config["score"]})
        if config["score"] == 0:
            threading.Event().wait()

    def trial(config):
        train(worker, 2, config)
        (tmp_path / f"after-{config['score']}").touch()

    options = {"metric": "score", "mode": "max", "scheduler": "asha", "max_concurrent_trials": 1}
    grid = tuner(trial, {"score": GRID([1, 0, 2])}, cluster(cpus=2), **options).fit()
    assert [result.state for result in grid] == ["finished", "pruned", "finished"]
    assert sorted(path.name for path in tmp_path.glob("after-*")) == ["after-1", "after-2"]
    assert status(f"{grid[1].path}/run")["state"] == "stopped"


@on_both
def test_a_sweep_waits_for_a_lost_node_and_says_so(world, tuner, tmp_path):
    node = world.add(cpus=2)

    def worker():
        report({"resumed": (tmp_path / "lost").exists()})
        wait_for((tmp_path / "lost").exists, "the node to go")

    world.add(driver=1)
    sweep = tuner(tune.with_resources(lambda: train(worker, 2), {"driver": 1}), cluster=world.cluster, num_samples=2)
    with fitting(sweep) as fit:
        wait_for(lambda: any(map(read_lines, tmp_path.glob("sweep/trials/*/metrics.jsonl"))), "a report")
        world.remove(node)
        (waiting, *_) = wait_for(lambda: events(tmp_path / "sweep", "waiting"), "the sweep to speak")
        assert "2 workers with 1 CPU each" in waiting["message"]
        (tmp_path / "lost").touch()
        world.add(cpus=2)
        assert [reported(result.metrics) for result in fit.result(120)] == [{"resumed": True}] * 2


def test_the_manuals_script_finds_a_good_rate(tmp_path, monkeypatch):
    (script,) = re.findall("```python(.*?)```", (ROOT / "docs" / "tuning.md").read_text(), re.S)
    monkeypatch.chdir(tmp_path)
    exec(script, names := {"__name__": "manual"})
    losses = [result.metrics["loss"] for result in names["grid"]]
    assert len(losses) == 6 and names["best"].metrics["loss"] == min(losses) < max(losses) / 10


def test_a_trial_cannot_resume_the_run_of_another(tuner, tmp_path):
    def trial(config):
        train(lambda config: report(config), 1, config, run={"name": "train", "storage_path": tmp_path})

    first, second = tuner(trial, {"lr": GRID([1, 2])}, max_concurrent_trials=1).fit()
    assert first.metrics["lr"] == 1 and second.metrics == {} and "get_trial_id() in it" in second.error.error_message
    (_, again) = tune.Tuner.restore(tmp_path / "sweep", trial, resume_errored=True).fit()
    assert again.state == "failed"


def test_a_trials_own_checkpoint_keeps_its_trainers_rows_once(tuner, tmp_path):
    def trial():
        train(lambda: get_checkpoint() or save({"by": "trainer"}, ""))
        if tune.get_checkpoint() is None:
            save({"by": "trial"}, "")
            os.kill(os.getpid(), signal.SIGKILL)

    (result,) = tuner(trial).fit()
    assert column(result, "by") == ["trainer", "trial"]


def test_trainers_in_threads_take_turns(tuner, cluster):
    pool = cluster(cpus=2)

    def trial():
        with ThreadPoolExecutor() as threads:
            list(threads.map(lambda _: train(lambda: report({"done": 1}), 2, cluster=pool), range(2)))

    (result,) = tuner(trial, cluster=pool).fit()
    assert result.error is None and column(result, "done") == [1, 1]
