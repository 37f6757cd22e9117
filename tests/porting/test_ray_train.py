"""Ray Train's names, where the differential test does not reach: faults, refusals, and several Rays in one process."""

import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, WeightedRandomSampler

from shoal import train, tune
from shoal.errors import ConfigError, TrainingFailedError
from tests.support import events, first_time, fitting


def trainer(function, folder, workers=1, callbacks=(), failures=None, **options):
    config = train.RunConfig(
        "run", folder, callbacks, failure_config=train.FailureConfig(max_failures=failures), echo_logs=False
    )
    return train.TorchTrainer(function, scaling_config=train.ScalingConfig(workers), run_config=config, **options)


class Hooks(train.UserCallback):
    def __init__(self):
        self.reports, self.errors = [], []

    def after_report(self, run_context, metrics, checkpoint):
        self.reports.append(metrics)

    def after_exception(self, run_context, worker_exceptions):
        self.errors.append({rank: error.error_type for rank, error in worker_exceptions.items()})


def test_the_hooks_see_every_rank_and_blame_only_the_one_that_failed(tmp_path):
    def function():
        rank = train.get_context().get_world_rank()
        train.report({"rank": rank})
        dist.barrier()
        if rank == 1 and first_time(tmp_path / "killed"):
            os.kill(os.getpid(), signal.SIGKILL)
        if rank == 1 and first_time(tmp_path / "raised"):
            raise KeyError("mine")
        dist.barrier()
        if rank == 0:
            train.report({"alone": True})

    trainer(function, tmp_path, 2, [hooks := Hooks()], failures=2).fit()
    assert hooks.errors == [{1: None}, {1: "KeyError"}]
    assert hooks.reports == [[{"rank": 0}, {"rank": 1}]] * 3 + [[{"alone": True}, {}]]


def test_a_collective_gives_up_after_the_timeout(tmp_path):
    def function():
        if train.get_context().get_world_rank():
            time.sleep(60)
        dist.barrier()

    with pytest.raises(TrainingFailedError, match=r"(?i)timed out waiting 1500ms"):
        trainer(function, tmp_path, 2, torch_config=train.TorchConfig("gloo", timeout_s=1.5)).fit()


def test_a_value_that_cannot_be_returned_costs_only_a_warning(tmp_path):
    assert trainer(lambda: threading.Lock(), tmp_path).fit().return_value is None
    assert "cannot be pickled" in events(tmp_path / "run", "return_value_lost")[0]["message"]


def test_a_value_that_the_driver_cannot_load_costs_only_a_warning(tmp_path, caplog):
    settings = {"scaling_config": train.ScalingConfig(2), "run_config": train.RunConfig("run", tmp_path)}
    result = train.TorchTrainer(lambda: train.prepare_model(torch.nn.Linear(1, 1)), **settings).fit()
    assert result.return_value is None and "cannot be loaded here" in caplog.text


def test_a_lone_loader_reshuffles_until_it_is_given_epochs():
    loader = train.prepare_data_loader(DataLoader(range(32), batch_size=32, shuffle=True))
    assert next(iter(loader)).tolist() != next(iter(loader)).tolist()
    loader.sampler.set_epoch(3)
    expected = torch.randperm(32, generator=torch.Generator().manual_seed(3)).tolist()
    assert next(iter(loader)).tolist() == next(iter(loader)).tolist() == expected


def test_a_sampler_of_the_users_is_kept_or_refused(tmp_path):
    def function():
        loader = DataLoader(range(4), 3, sampler=WeightedRandomSampler([0, 0, 1, 0], 3))
        with pytest.raises(ConfigError, match="does not support WeightedRandomSampler"):
            train.prepare_data_loader(loader)
        return [batch.tolist() for batch in train.prepare_data_loader(loader, add_dist_sampler=False)]

    assert trainer(function, tmp_path, 2).fit().return_value == [[2, 2, 2]]


class OfATuner(tune.Callback):
    def on_trial_result(self, iteration, trials, trial, result, **info):
        raise AssertionError


@pytest.mark.parametrize(
    ("refused", "name"),
    [
        (lambda: train.ScalingConfig(placement_strategy="STRICT_SPREAD"), "placement_strategy"),
        (lambda: train.ScalingConfig(use_gpu=True, accelerator_type="A100"), "accelerator_type"),
        (lambda: train.RunConfig(worker_runtime_env={"env_vars": {"A": "1"}}), "worker_runtime_env"),
        (lambda: train.FailureConfig(controller_failure_limit=2), "controller_failure_limit"),
        (lambda: train.TorchConfig(backend="mpi"), "backend"),
        (lambda: train.DataConfig(enable_shard_locality=False), "enable_shard_locality"),
        (lambda: train.TorchTrainer(print, resume_from_checkpoint=train.Checkpoint(".")), "resume_from_checkpoint"),
        (lambda: train.TorchTrainer(lambda: None, datasets={"train": [1, 2]}), "datasets"),
        (lambda: train.TorchTrainer(lambda: None, run_config=tune.RunConfig(stop={"a": 1})), "stop"),
        (lambda: train.TorchTrainer(lambda: None, run_config=train.RunConfig(callbacks=[OfATuner()])), "on_trial_res"),
        (lambda: train.TorchTrainer.can_restore("runs/a"), "restore"),
        (lambda: train.prepare_model(torch.nn.ReLU(), parallel_strategy="fsdp"), "parallel_strategy"),
        (lambda: train.report({}, validation=True), "validation"),
        (lambda: train.get_context().get_trial_dir(), "get_trial_dir"),
        (lambda: train.CheckpointUploadMode, "CheckpointUploadMode"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(refused, name):
    with pytest.raises(ConfigError, match=f"does not support {name}"):
        refused()


@pytest.mark.isolated
def test_a_trainer_runs_on_each_of_two_rays_and_reads_their_datasets(tmp_path):
    import numpy as np
    import ray

    def function():
        shard = train.get_dataset_shard()
        epochs = [[int(row["image"][0, 0]) for row in shard.iter_rows()] for _ in range(2)]
        dist.all_gather_object(everyone := [None, None], epochs)
        batch = next(iter(shard.iter_torch_batches(batch_size=4, local_shuffle_buffer_size=8)))
        assert not ray.is_initialized()
        return everyone, batch["image"].shape

    options = {"num_cpus": 2, "object_store_memory": 80 << 20, "include_dashboard": False, "log_to_driver": False}
    ray.init("local", **options)
    try:
        assert trainer(lambda: 1, tmp_path / "first").fit().return_value == 1
        ray.shutdown()
        ray.init("local", **options)
        images = ray.data.from_items([{"image": np.full((2, 3), n)} for n in range(41)], override_num_blocks=3)
        with fitting(trainer(function, tmp_path, 2, datasets={"train": images.random_shuffle()})) as future:
            (first, second), shape = future.result(240).return_value
    finally:
        ray.shutdown()
    for epoch in range(2):
        assert len(first[epoch]) == len(second[epoch]) == 20 and len({*first[epoch], *second[epoch]}) == 40
    assert first[0] != first[1] and shape == (4, 2, 3)
    assert "leaves out 1 row" in events(tmp_path / "run", "rows_left_out")[0]["message"]
