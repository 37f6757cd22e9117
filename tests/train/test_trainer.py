"""Plain functions that call `report`."""

import json
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

from shoal.cluster import LocalCluster
from shoal.errors import ClusterError, ConfigError, RunDirectoryError, TrainingFailedError, UsageError
from shoal.train import (
    Callback,
    Checkpoint,
    CheckpointConfig,
    DataParallelTrainer,
    FailureConfig,
    Result,
    RunConfig,
    ScalingConfig,
    TorchTrainer,
    get_checkpoint,
    get_context,
    prepare_data_loader,
    prepare_model,
    report,
)
from tests.support import ROOT, events, first_time, fitting, read_lines, run_with_own_mounts, status, wait_for
from tests.train import toy


def resumed_epoch():
    if (checkpoint := get_checkpoint()) is None:
        return 0
    with checkpoint.as_directory() as folder:
        return int(Path(folder, "epoch-0").read_text())


def report_epoch(epoch, *, save=True, name=None, **metrics):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, f"epoch-{get_context().get_world_rank()}").write_text(str(epoch))
        report({"epoch": epoch, **metrics}, Checkpoint.from_directory(folder) if save else None, name)


def until_told(config):
    """Reports epochs until the file `finish` names the last one."""
    context, finish = get_context(), Path(config["folder"], "finish")
    epoch = resumed_epoch()
    while not finish.exists() or epoch < int(finish.read_text()):
        epoch += 1
        time.sleep(config.get("pace", 0.05))
        save = context.get_world_rank() == 0 and config.get("save", True)
        name = f"checkpoint-epoch={epoch}"
        report_epoch(epoch, save=save, name=name, world=context.get_world_size(), time=time.time())


def last_report(folder):
    return (read_lines(folder / "run" / "metrics.jsonl") or [{}])[-1]


def finish_soon(folder):
    last = last_report(folder)["epoch"] + 10
    (folder / "last").write_text(str(last))
    (folder / "last").rename(folder / "finish")
    return last


def test_a_run_on_logical_gpus_grows_loses_nodes_and_returns(tmp_path):
    interval = 1.5

    def runs_on(size):
        wait_for(lambda: last_report(tmp_path).get("world") == size, f"a report from {size} workers")
        time_then = last_report(tmp_path)["time"]
        wait_for(lambda: last_report(tmp_path)["time"] > time_then + 1.2, "the group to have worked for a second")

    with LocalCluster(nodes=[]) as cluster:
        trainer = toy.trainer(
            tmp_path,
            (4, 32),
            function=until_told,
            cluster=cluster,
            scaling={"use_gpu": True, "elastic_resize_monitor_interval_s": interval},
            failure={"max_failures": 2},
            run={"checkpoint_config": CheckpointConfig(num_to_keep=2)},
            pace=0.1,
        )
        with fitting(trainer) as fit:
            wait_for(lambda: status(tmp_path / "run")["state"] == "waiting", "the run to wait")
            cluster.add_node(cpus=0, gpus=4)
            runs_on(4)
            added = time.time()
            for _ in range(2):
                cluster.add_node(cpus=0, gpus=4)
            runs_on(12)
            assert events(tmp_path / "run", "worker_started")[4]["time"] >= added + interval - 0.01
            cluster.remove_node(cluster.nodes[0])
            runs_on(8)
            for node in cluster.nodes:
                cluster.remove_node(node)
            wait_for(lambda: status(tmp_path / "run")["state"] == "waiting", "the run to wait again")
            cluster.add_node(cpus=0, gpus=16)
            runs_on(16)
            cluster.add_node(cpus=0, gpus=20)
            runs_on(32)
            last = finish_soon(tmp_path)
            result = fit.result(120)
    assert result.error is None and result.metrics["epoch"] == last and result.metrics["world"] == 32
    assert Path(result.checkpoint.path).name == f"checkpoint-epoch={last}"
    assert len(list((tmp_path / "run" / "checkpoints").iterdir())) == 2
    assert list(dict.fromkeys(result.metrics_dataframe["world"])) == [4, 12, 8, 16, 32]
    assert set(result.metrics_dataframe["epoch"]) == set(range(1, last + 1))


@pytest.mark.parametrize("how", ["drain", "sigterm"])
def test_a_worker_with_notice_leaves_at_the_next_checkpoint(tmp_path, how):
    with LocalCluster(nodes=[{"cpus": 1}, {"cpus": 1}]) as cluster:
        trainer = toy.trainer(tmp_path, (1, 2), function=until_told, cluster=cluster, failure={"max_failures": 0})
        with fitting(trainer) as fit:
            wait_for(lambda: last_report(tmp_path), "a report")
            if how == "drain":
                cluster.drain_node(cluster.nodes[0], timeout=300)
            else:
                os.kill(status(tmp_path / "run")["workers"][0]["pid"], signal.SIGTERM)
            wait_for(lambda: len(events(tmp_path / "run", "group_started")) == 2, "the second group")
            last = finish_soon(tmp_path)
            result = fit.result(120)
    assert list(result.metrics_dataframe["epoch"]) == list(range(1, last + 1))
    assert result.metrics["world"] == (1 if how == "drain" else 2)


def test_a_function_that_never_checkpoints_is_not_grown(tmp_path):
    with LocalCluster(nodes=[{"cpus": 1}]) as cluster:
        trainer = toy.trainer(tmp_path, (1, 4), function=until_told, cluster=cluster, save=False)
        with fitting(trainer) as fit:
            wait_for(lambda: last_report(tmp_path), "a report")
            cluster.add_node(cpus=3)
            finish_soon(tmp_path)
            assert set(fit.result(120).metrics_dataframe["world"]) == {1}
    assert len(events(tmp_path / "run", "worker_started")) == 1


def ddp(config):
    toy.note(config["folder"], "entered")
    model, _, _, dataset = toy.build(dropout=0)
    start = 0
    if checkpoint := get_checkpoint():
        start, state = torch.load(f"{checkpoint.path}/state.pt")
        model.load_state_dict(state)
    wrapped, optimizer = prepare_model(model, find_unused_parameters=True), torch.optim.SGD(model.parameters(), 0.1)
    loader = prepare_data_loader(torch.utils.data.DataLoader(torch.utils.data.Subset(dataset, range(48)), 12))
    rank = get_context().get_world_rank()
    for epoch in range(start, 6):
        if (epoch, rank) == (3, config["rank"]) and first_time(f"{config['folder']}/struck"):
            os.kill(os.getpid(), config["signal"])
        for inputs, targets, _ in loader:
            optimizer.zero_grad()
            (wrapped(inputs) - targets).square().mean().backward()
            optimizer.step()
        with tempfile.TemporaryDirectory() as folder:
            torch.save((epoch + 1, model.state_dict()), f"{folder}/state.pt")
            report({"epoch": epoch}, Checkpoint.from_directory(folder) if rank == 0 else None)


@pytest.mark.parametrize(
    ("kind", "rank", "number"),
    [(TorchTrainer, 0, signal.SIGKILL), (DataParallelTrainer, 2, signal.SIGKILL), (TorchTrainer, 1, signal.SIGSTOP)],
)
def test_ddp_is_reentered_in_warm_processes_and_matches_plain_pytorch(tmp_path, kind, rank, number):
    failure = {"max_failures": 1, "heartbeat_timeout_s": 4}
    result = toy.trainer(tmp_path, 4, function=ddp, kind=kind, rank=rank, signal=number, failure=failure).fit()
    assert len(toy.notes(tmp_path, "entered")) == 8
    assert len({note["pid"] for note in toy.notes(tmp_path, "entered")}) == 5
    model, _, _, dataset = toy.build(dropout=0)
    optimizer, (inputs, targets, _) = torch.optim.SGD(model.parameters(), 0.1), dataset[:48]
    for _ in range(6):
        optimizer.zero_grad()
        (model(inputs) - targets).square().mean().backward()
        optimizer.step()
    torch.testing.assert_close(torch.load(f"{result.checkpoint.path}/state.pt")[1], model.state_dict())


def test_the_context_the_default_group_and_the_log(tmp_path, capsys):
    def function():
        context, places = get_context(), [None] * 3
        place = [getattr(context, f"get_{n}")() for n in ("world_rank", "node_rank", "local_rank", "local_world_size")]
        dist.all_gather_object(places, [*place, torch.rand(()).item()])
        pair = dist.new_group([0, 2])
        total = torch.ones(())
        if place[0] != 1:
            dist.all_reduce(total, group=pair)
        print("hello from", os.environ["RANK"])
        report({"places": places, "name": context.get_experiment_name(), "total": total, "array": np.arange(2)})

    with LocalCluster(nodes=[{"cpus": 2}, {"cpus": 1}]) as cluster:
        metrics = toy.trainer(tmp_path, 3, function=function, kind=TorchTrainer, cluster=cluster).fit().metrics
    assert [place[:4] for place in metrics["places"]] == [[0, 0, 0, 2], [1, 0, 1, 2], [2, 1, 0, 1]]
    assert len({place[4] for place in metrics["places"]}) == 3
    assert (metrics["name"], metrics["total"], metrics["array"]) == ("run", 2, [0, 1])
    assert "hello from 2" in (tmp_path / "run" / "logs" / "worker-2.log").read_text()
    assert "[worker-2] hello from 2" in capsys.readouterr().err


def failing(config):
    rank = get_context().get_world_rank()
    if rank == 1:
        toy.note(config["folder"], "attempt")
        if config["how"] == "raise":
            raise ValueError("the rate is wrong")
        if config["how"] == "hang":
            report({})
            toy.hang_for_ever()
        print("last words")
        os._exit(7) if config["how"] == "exit" else os.kill(os.getpid(), signal.SIGKILL)
    dist.barrier()


@pytest.mark.parametrize(
    ("how", "failure", "attempts", "text"),
    [
        ("raise", {}, 1, r"(?s)rank 1\) raised ValueError: the rate is wrong.*Traceback.*in failing"),
        ("raise", {"max_failures": 2}, 3, "max_failures=2.*ValueError"),
        ("kill", {}, 3, "3 times in a row.*SIGKILL"),
        ("kill", {"max_failures": 0}, 1, "max_failures=0.*SIGKILL"),
        ("exit", {"max_failures": 4}, 5, "(?s)exited with status 7.*last words"),
        ("hang", {"max_failures": 0, "step_timeout_s": 1}, 1, "(?s)No progress.*hang_for_ever"),
    ],
)
def test_the_failure_budget(tmp_path, how, failure, attempts, text):
    with pytest.raises(TrainingFailedError, match=text) as caught:
        toy.trainer(tmp_path, 3, function=failing, kind=TorchTrainer, how=how, failure=failure).fit()
    assert len(toy.notes(tmp_path, "attempt")) == attempts
    for error in (pickle.loads(pickle.dumps(caught.value)), Result.from_path(tmp_path / "run").error):
        assert str(error) == str(caught.value) and error.error_type == ("ValueError" if how == "raise" else None)


# The kernel's out-of-memory kill is a SIGKILL and a rise of this counter.
OUT_OF_MEMORY = """
import os, subprocess, sys
from pathlib import Path
from tests.train import toy

counter = Path(sys.argv[1], "vmstat")
counter.write_text("oom_kill 0")
subprocess.run(["mount", "--bind", counter, "/proc/vmstat"], check=True)

def function():
    counter.write_text("oom_kill 1")
    os.kill(os.getpid(), 9)

toy.trainer(counter.parent, 1, function=function, failure={"max_failures": 0}).fit()
"""


def test_a_worker_that_the_kernel_kills_for_memory_says_so(tmp_path):
    assert "host ran out of memory. Lower micro_batch_size" in run_with_own_mounts(OUT_OF_MEMORY, tmp_path).stderr


def test_losses_are_survived_for_as_long_as_there_is_progress(tmp_path):
    def function():
        if (epoch := resumed_epoch()) < 6:
            report_epoch(epoch + 1)
            os.kill(os.getpid(), signal.SIGKILL)

    assert toy.trainer(tmp_path, 1, function=function).fit().metrics == {"epoch": 6}


def test_a_function_that_does_not_unwind_is_forked_anew(tmp_path):
    def function():
        rank = get_context().get_world_rank()
        if first_time(tmp_path / f"rank-{rank}"):
            wait_for((tmp_path / f"rank-{1 - rank}").exists, "the other rank")
            toy.hang_for_ever() if rank == 0 else os._exit(1)
        report({"done": True})

    assert toy.trainer(tmp_path, 2, function=function, failure={"max_failures": 1}).fit().metrics == {"done": True}
    (evicted,) = events(tmp_path / "run", "worker_evicted")
    assert (evicted["worker"], evicted["cause"]) == ("worker-0", "unresponsive")


def test_callbacks_see_everything_in_order_and_can_stop_the_run(tmp_path):
    seen = []

    class Watcher(Callback):
        def on_start(self, path):
            seen.append(Path(path).name)

        def on_report(self, metrics, checkpoint):
            assert Path(checkpoint.path, "epoch-0").read_text() == str(metrics["epoch"])
            seen.append(metrics["epoch"])
            if metrics["epoch"] == 3:
                trainer.stop()

        def on_end(self, result):
            seen.append(result)

    run = {"callbacks": [Watcher()], "checkpoint_config": CheckpointConfig(1)}
    trainer = toy.trainer(tmp_path, 2, function=until_told, run=run)
    result = trainer.fit()
    assert seen == ["run", *range(1, result.metrics["epoch"] + 1), result]
    assert result.checkpoint.path.endswith(f"={result.metrics['epoch']}")
    assert status(result.path)["state"] == "stopped"


def test_a_callback_that_raises_stops_the_run_with_its_work_saved(tmp_path):
    class Broken(Callback):
        def on_report(self, metrics, checkpoint):
            raise KeyError("typo")

    with pytest.raises(KeyError, match="typo"):
        toy.trainer(tmp_path, 1, function=until_told, run={"callbacks": [Broken()]}).fit()
    assert Result.from_path(tmp_path / "run").checkpoint is not None


def test_a_second_live_run_in_one_directory_is_refused(tmp_path):
    with fitting(toy.trainer(tmp_path, 1, function=until_told)) as fit:
        wait_for(lambda: last_report(tmp_path), "a report")
        with pytest.raises(RunDirectoryError, match=rf"already live.*process {os.getpid()}"):
            toy.trainer(tmp_path, 1, function=until_told).fit()
        secret = json.loads((tmp_path / "run" / ".control").read_text())["secret"]
        assert (tmp_path / "run" / ".control").stat().st_mode & 0o077 == 0
        last = finish_soon(tmp_path)
        assert fit.result(120).metrics["epoch"] == last
    assert not any(secret.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def test_a_folder_with_other_peoples_checkpoints_is_left_alone(tmp_path):
    (tmp_path / "run" / "checkpoints" / "precious").mkdir(parents=True)
    with pytest.raises(RunDirectoryError, match="not a run directory"):
        toy.trainer(tmp_path, 1).fit()
    assert [path.name for path in (tmp_path / "run").rglob("*")] == ["checkpoints", "precious"]


SCRIPT = """
import multiprocessing, sys
from shoal.train import DataParallelTrainer, report
factor = -3
def size(number):
    return abs(number)
def function():
    with multiprocessing.get_context("fork").Pool(2) as pool:
        report({"sum": sum(pool.map(size, [factor, factor]))})
print(DataParallelTrainer(function).fit().metrics, "torch" in sys.modules)
"""


def test_a_script_needs_no_main_guard_no_config_and_no_torch_in_the_driver(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert done.stdout == "{'sum': 6} False\n", done.stderr
    assert len(list((tmp_path / "runs").iterdir())) == 1


def test_the_readmes_example_learns(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (_, example), names = re.findall("```python(.*?)```", (ROOT / "README.md").read_text(), re.S), {}
    exec(example, names)
    assert names["result"].metrics["loss"] < 1e-4


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ScalingConfig(num_workers=(4, 2)), "Swap them"),
        (lambda: ScalingConfig(num_workers=0), "1 or more"),
        (lambda: ScalingConfig(resources_per_worker={"GPU": 1}), "use_gpu=False contradicts"),
        (lambda: RunConfig(name="../up"), "no '/'"),
        (lambda: RunConfig(storage_path=Path("s3://bucket")), "Give it as a str"),
        (lambda: RunConfig(storage_path="s3://"), "names no place"),
        (lambda: RunConfig(storage_path="sftp://me:secret@host/runs"), "with a password"),
        (lambda: RunConfig(checkpoint_config=None, failure_config=3), "must be a FailureConfig"),
        (lambda: CheckpointConfig(checkpoint_score_order="best"), "'max' or 'min'"),
        (lambda: FailureConfig(max_failures=-2), "-1 or more"),
        (lambda: DataParallelTrainer(lambda a, b: None), "the config or nothing"),
        (
            lambda: DataParallelTrainer(lambda c: None, train_loop_config={"a": threading.Lock()}).fit(),
            "cannot be sent",
        ),
    ],
)
def test_bad_settings_are_named(make, message):
    with pytest.raises(ConfigError, match=message):
        make()


def test_what_this_machine_can_never_give_is_refused_at_once():
    with pytest.raises(ClusterError, match="at least 999 GPU"):
        DataParallelTrainer(lambda: None, scaling_config=ScalingConfig(999, use_gpu=True)).fit()


def test_a_metric_that_cannot_be_stored_is_named():
    with pytest.raises(UsageError, match="metric 'model': it holds a Linear"):
        report({"loss": 1.0, "model": torch.nn.Linear(1, 1)})
