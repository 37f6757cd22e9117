"""transformers' Trainer and Lightning, on workers that come and go, give what they give in one process."""

import contextlib
import os
import signal
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments

from shoal.errors import ConfigError, TrainingFailedError
from shoal.train import get_context, huggingface, lightning
from shoal.train._frameworks import GlobalBatches, check_version
from tests.cluster.worlds import LocalWorld, RayWorld, ray_head, wait_for_late_slots
from tests.porting import frameworks as job
from tests.porting.frameworks import lose_a_node, trainer_of, with_lightning, with_transformers
from tests.support import events, first_time


@pytest.fixture
def world():
    with contextlib.closing(LocalWorld()) as local:
        yield local


@pytest.fixture(scope="module")
def head():
    with ray_head() as started:
        yield started


def assert_same(result, alone):
    found = result.return_value
    assert found["steps"] == alone["steps"] and found["weights"] == pytest.approx(alone["weights"], abs=2e-5)
    assert found.get("losses", []) == pytest.approx(alone.get("losses", []), abs=1e-4)


def sizes(result):
    return [event["world_size"] for event in events(result.path, "group_started")]


@pytest.mark.isolated
@pytest.mark.parametrize(
    ("function", "config", "batch"),
    [(with_transformers, {"pause_at": 3}, 12), (with_lightning, {"pause_at": 10, "every_n_steps": 3}, 6)],
    ids=["transformers", "lightning"],
)
def test_a_fit_starts_on_three_ray_nodes_and_finishes_on_two(head, monkeypatch, tmp_path, function, config, batch):
    wait_for_late_slots(monkeypatch, 120)
    with contextlib.closing(RayWorld(head)) as on_ray:
        result, alone = lose_a_node(on_ray, function, tmp_path, **config)
    assert sizes(result) == [3, 2]
    assert_same(result, alone)
    # A sample gains 0.1 over its step's size each time that it is trained. One sample of each epoch is a step alone.
    gains = torch.tensor(result.return_value["weights"][: job.SAMPLES]).mul(10 * batch).round().int()
    assert (gains.div(batch, rounding_mode="floor") + gains % batch).tolist() == [job.EPOCHS] * job.SAMPLES


@pytest.mark.parametrize(("kind", "pause_at"), [("tokens", 6), ("stream", 6)])
def test_a_trainer_keeps_its_batch_and_its_position(world, tmp_path, kind, pause_at):
    result, alone = lose_a_node(world, with_transformers, tmp_path, kind=kind, pause_at=pause_at)
    assert sizes(result) == [3, 2] and result.metrics["loss"] == pytest.approx(alone["losses"][-1], abs=1e-4)
    assert_same(result, alone)
    files = {path.name for path in Path(result.checkpoint.path, "checkpoint").iterdir()}
    assert files >= {"model.safetensors", "optimizer.pt", "rng_state_0.pth", "rng_state_1.pth"}
    again = trainer_of(with_transformers, tmp_path, world.cluster, 1, kind=kind, pause_at=pause_at).fit()
    assert_same(again, alone)  # It had finished, and takes no further step.


@pytest.mark.parametrize(
    "config",
    [
        {"pause_at": 2, "divides": True},  # before any checkpoint
        {"pause_at": 5, "arguments": {"max_epochs": -1, "max_steps": 10, "accumulate_grad_batches": 2}},
    ],
    ids=["divides", "max_steps"],
)
def test_a_lightning_fit_keeps_its_batch_and_its_position(world, tmp_path, config):
    result, alone = lose_a_node(world, with_lightning, tmp_path, **config)
    assert sizes(result) == [3, 2] and result.metrics["step"] == alone["steps"] and "loss" in result.metrics
    assert_same(result, alone)
    stored = torch.load(Path(result.checkpoint.path, lightning.ReportCallback.CHECKPOINT_NAME))
    assert stored["state_dict"]["model.seen"].tolist() == pytest.approx(alone["weights"][: job.SAMPLES], abs=2e-5)


@pytest.mark.parametrize("overrides", [False, True], ids=["classifier", "compute_loss"])
def test_a_mean_that_the_trainer_takes_for_a_sum_keeps_its_scale(world, tmp_path, overrides):
    """The reference is transformers' own result on three workers."""

    def both(config, *, alone=False):
        return alone or with_transformers(config)

    config = {"kind": "classifier", "overrides": overrides, "arguments": {"dataloader_drop_last": True}}
    result, _ = lose_a_node(world, both, tmp_path, pause_at=2, **config)
    world.add(cpus=1)
    plain = trainer_of(with_transformers, tmp_path / "plain", world.cluster, 3, unprepared=True, **config).fit()
    assert sizes(result) == [3, 2]
    assert_same(result, plain.return_value)


class Plateau(job.Module):
    """It has BatchNorm, reads its own loader, and has a scheduler and early stopping that act after each epoch."""

    def __init__(self):
        super().__init__({})
        self.norm = torch.nn.BatchNorm1d(4)

    def training_step(self, batch, index):
        self.log("flat", 1.0)
        return self.model(batch["index"], self.norm(batch["x"]))["loss"]

    def on_train_epoch_end(self):
        assert sum(len(batch["x"]) for batch in self.trainer.train_dataloader) >= job.SAMPLES

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "flat"}}


def test_a_resume_has_all_that_lightning_does_at_the_end_of_an_epoch(world, tmp_path):
    class Kill(pl.Callback):
        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 2 and first_time(tmp_path / "killed"):
                os.kill(os.getpid(), signal.SIGKILL)

    def fit(config):
        callbacks = [Kill(), pl.callbacks.EarlyStopping("flat", patience=3), lightning.ReportCallback()]
        options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = pl.Trainer(max_epochs=9, strategy=lightning.ShoalDDPStrategy(), callbacks=callbacks, **options)
        trainer.fit(Plateau(), DataLoader(job.rows(), 6))
        return trainer.global_step, trainer.optimizers[0].param_groups[0]["lr"]

    world.add(cpus=1)
    for _ in range(2):  # The second time, it has stopped already.
        assert trainer_of(fit, tmp_path, world.cluster, 1).fit().return_value == (4 * 7, 0.1 / 8)


def with_a_notice(config):
    class Notice(pl.Callback):
        def on_train_batch_start(self, trainer, *others):
            if trainer.global_step == 2 and trainer.is_global_zero and first_time(Path(config["folder"], "told")):
                os.kill(os.getpid(), signal.SIGTERM)

    callbacks = [Notice(), lightning.ReportCallback(every_n_steps=4)]
    return with_lightning(config | {"divides": True, "arguments": {"callbacks": callbacks}})


def test_sigterm_is_a_notice_and_does_not_end_a_lightning_fit(world, tmp_path):
    world.add(cpus=2)
    result = trainer_of(with_a_notice, tmp_path, world.cluster, 2).fit()
    assert events(result.path, "worker_draining")
    assert_same(result, with_lightning({}, alone=True))


def test_lightning_that_has_not_joined_the_workers_is_refused(world, tmp_path):
    world.add(cpus=2)
    with pytest.raises(TrainingFailedError, match=r"has not joined the 2 workers.*ShoalDDPStrategy"):
        trainer_of(lambda config: with_lightning(config, alone=True), tmp_path, world.cluster, 2).fit()


def with_accelerate(config):
    from accelerate import Accelerator

    size = Accelerator().num_processes
    job.pause_if_due(config, 0)
    return size, get_context().get_world_size()


def test_accelerate_joins_several_nodes_and_sees_a_resize(world, tmp_path):
    result, _ = lose_a_node(world, lambda config, alone=False: alone or with_accelerate(config), tmp_path, pause_at=0)
    assert result.return_value == (2, 2)


def test_both_packages_of_lightning_are_served(world, tmp_path):
    def fit(config):
        import sys

        import pytorch_lightning

        sys.modules.pop("lightning.pytorch", None)
        strategy, callback = lightning.ShoalDDPStrategy(), lightning.ReportCallback()
        plugins = [lightning.ShoalEnvironment()]
        trainer = pytorch_lightning.Trainer(strategy=strategy, callbacks=[callback], plugins=plugins, logger=False)
        return lightning.prepare_trainer(trainer).world_size

    world.add(cpus=2)
    assert trainer_of(fit, tmp_path, world.cluster, 2).fit().return_value == 2


@given(
    st.integers(1, 40), st.integers(1, 12), st.integers(1, 5), st.none() | st.integers(1, 4), st.booleans(), st.data()
)
def test_any_workers_share_each_step_exactly(samples, size, workers, micro_batch, drop_last, data):
    order = data.draw(st.permutations(range(samples)))
    steps = list(torch.utils.data.BatchSampler(order, size, drop_last))
    first = data.draw(st.integers(0, len(steps)))
    loader, taken = DataLoader(range(samples), drop_last=drop_last), []
    for rank in range(workers):
        options = {"size": size, "rank": rank, "workers": workers, "micro_batch": micro_batch, "samples": samples}
        batches = GlobalBatches(loader, **options, order=lambda epoch: order, position=lambda: (0, first))
        taken.append([(batch.tolist(), batches.shares.popleft().weight) for batch in batches])
        assert len(taken[-1]) == len(batches) - sum(batches.micro_batches(len(step)) for step in steps[:first])
    for step in steps[first:]:
        slots = [own.pop(0) for own in taken for _ in range(batches.micro_batches(len(step)))]
        assert all(0 < len(batch) <= (micro_batch or size) for batch, _ in slots)
        shares = sorted((one, weight / len(batch) / len(slots)) for batch, weight in slots if weight for one in batch)
        assert shares == [(one, pytest.approx(1 / len(step))) for one in sorted(step)]


def test_what_is_not_supported_is_refused_by_name(tmp_path):
    trainer = Trainer(job.Model(), TrainingArguments(tmp_path, auto_find_batch_size=True, use_cpu=True))
    for refused, name in [
        (lambda: huggingface.prepare_trainer(trainer), "auto_find_batch_size"),
        (lambda: lightning.prepare_trainer(pl.Trainer(logger=False)), "SingleDeviceStrategy"),
        (lambda: lightning.ShoalDDPStrategy(process_group_backend="mpi"), "process_group_backend"),
        (lambda: lightning.ReportCallback(validation=True), "validation"),
        (lambda: lightning.RayDeepSpeedStrategy, "RayDeepSpeedStrategy"),
        (lambda: check_version("transformers", "4.57.1", "5.27", "6"), r"transformers 4\.57\.1.*pip install"),
        (lambda: check_version("lightning", "3.0.0rc1", "2.6", "3"), r"lightning 3\.0\.0rc1"),
    ]:
        with pytest.raises(ConfigError, match=f"does not support {name}"):
            refused()
