"""Runs Lightning's `Trainer` in a `TorchTrainer`. It serves both `lightning` and `pytorch_lightning`."""

# Lightning has no public way to read or to mend the position of its loop.
# ruff: noqa: SLF001

import copy
import inspect
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self, TypeVar

import torch
from torch.utils.data import DistributedSampler

from shoal._base import check_count, refuses, refusing_names
from shoal.errors import ConfigError
from shoal.train._frameworks import (
    Fit,
    GlobalBatches,
    begin_fit,
    can_divide,
    fewest_samples,
    in_lightning,
    leave_sigterm_to_shoal,
    report_folder,
    seeded,
)
from shoal.train._worker import current_call, get_context, get_device

__all__ = ["ReportCallback", "ShoalDDPStrategy", "ShoalEnvironment", "prepare_trainer"]
__getattr__ = refusing_names(
    __name__, {"RayFSDPStrategy RayDeepSpeedStrategy": "Use ShoalDDPStrategy, or shoal.engine for a language model."}
)
_Trainer = TypeVar("_Trainer")
_Base: Any = object  # `__new__` adds Lightning's
_BY_TORCH_CONFIG = "Set it in the TorchTrainer's TorchConfig."


class ShoalEnvironment(_Base):  # type: ignore[misc]
    """Tells Lightning this worker's ranks. `ShoalDDPStrategy` uses it whether or not it is among the plugins."""

    creates_processes_externally = True

    def __new__(cls, *arguments: Any, **options: Any) -> Self:
        return in_lightning(cls, "plugins.environments.LightningEnvironment")  # type: ignore[no-any-return]

    def world_size(self) -> int:
        return get_context().get_world_size()

    def global_rank(self) -> int:
        return get_context().get_world_rank()

    def local_rank(self) -> int:
        return get_context().get_local_rank()

    def node_rank(self) -> int:
        return get_context().get_node_rank()

    def teardown(self) -> None:
        """Lightning's would remove `WORLD_SIZE` from the environment."""


@refuses(
    process_group_backend=_BY_TORCH_CONFIG,
    timeout=_BY_TORCH_CONFIG,
    start_method="The TorchTrainer starts the processes, so leave it out.",
)
class ShoalDDPStrategy(_Base):  # type: ignore[misc]
    """Lightning's `DDPStrategy`, with its arguments, over a `TorchTrainer`'s workers.

    `fit` resumes from the run's checkpoint, at the same global batch and data position on any number of workers.
    """

    def __new__(cls, *arguments: Any, **options: Any) -> Self:
        return in_lightning(cls, "strategies.DDPStrategy")  # type: ignore[no-any-return]

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._fit, self._loaders_made = Fit(0), 0
        self._weight = 1.0  # of the batch that is being trained

    @property
    def root_device(self) -> torch.device:
        return torch.device("cpu") if self.parallel_devices[0].type == "cpu" else get_device()

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": self.world_size, "rank": self.global_rank}

    def _configure_launcher(self) -> None:
        if not isinstance(getattr(self, "cluster_environment", None), ShoalEnvironment):
            self.cluster_environment = ShoalEnvironment()
            self.set_world_ranks()
        self._launcher = _Launcher(self._launch)

    def _launch(self, function: Callable[..., Any], arguments: list[Any], trainer: Any) -> Any:
        if (call := current_call()) is not None:
            call.group()
            leave_sigterm_to_shoal(trainer)
        if trainer.state.fn == "fit":
            self._fit, self._loaders_made = begin_fit(), 0
            if self._fit.checkpoint is not None:
                # In place of `ckpt_path` and `weights_only`. The run has written it, so it may hold any object.
                arguments[-2:] = str(next(self._fit.checkpoint.glob("*.ckpt"))), False
                trainer.should_stop = self._fit.stopped_early
        return function(*arguments)

    def process_dataloader(self, dataloader: Any) -> Any:
        trainer = self.lightning_module.trainer
        if not trainer.training:
            return dataloader
        sampler: Any = getattr(dataloader, "sampler", None)
        is_standard = type(sampler) is DistributedSampler or type(sampler).__name__ == "DistributedSamplerWrapper"
        if not (can_divide(dataloader) and is_standard and sampler.num_replicas == self.world_size):
            self._fit.warn_if_resized("a training loader makes or divides its batches in a way of its own")
            return dataloader
        return self._global_batches(dataloader, trainer.fit_loop)

    def on_train_start(self) -> None:
        super().on_train_start()
        loop = self.lightning_module.trainer.fit_loop
        if loop.restarted_on_epoch_end and loop.epoch_loop._num_ready_batches_reached():
            # Under `max_steps`, Lightning would go back into the epoch that its checkpoint had finished.
            loop.epoch_progress.increment_completed()
            loop.on_iteration_done()
            loop.epoch_loop.restarting = False
        warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before the epoch ended")

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        super().on_train_batch_start(batch, batch_idx)
        loaders = self.lightning_module.trainer.fit_loop._combined_loader.flattened
        weights = [one.shares.pop().weight for one in loaders if isinstance(one, GlobalBatches) and one.shares]
        self._weight = weights[0] if len(loaders) == len(weights) == 1 else 1.0

    def backward(self, closure_loss: torch.Tensor, *arguments: Any, **options: Any) -> Any:
        return super().backward(closure_loss * self._weight, *arguments, **options)

    def _global_batches(self, loader: Any, loop: Any) -> GlobalBatches:
        self._loaders_made += 1
        trainer, own = loop.trainer, loader.batch_size
        if trainer.reload_dataloaders_every_n_epochs:  # Each new loader may have a size of its own.
            start = self._fit.settle("reloaded", own, loader.sampler.seed)
            is_the_first = own in (start.batch_size // start.workers, start.batch_size // self.world_size)
            size = start.batch_size if is_the_first else start.workers * own
        else:
            start = self._fit.settle(f"train-{self._loaders_made}", own, loader.sampler.seed)
            size = start.batch_size
            self._fit.warn_if_changed(start, own)
        if self._loaders_made == 1:  # A script may work this out from the number of workers too.
            first = self._fit.settle("accumulation", trainer.accumulate_grad_batches, 0)
            if first.workers != self.world_size:
                trainer.accumulate_grad_batches = first.batch_size // first.workers
        whole = copy.copy(loader.sampler)
        whole.num_replicas, whole.rank, whole.seed = 1, 0, start.seed
        whole.num_samples = whole.total_size = len(whole.dataset)

        def order(epoch: int) -> list[Any]:
            whole.set_epoch(epoch)
            with seeded(start.seed + epoch):
                return list(whole)

        def position() -> tuple[int, int]:
            done = loop.epoch_loop.batch_progress.current.ready
            # Of several loaders, a shorter one begins again within the epoch.
            is_cycled = len(loop._combined_loader.flattened) > 1 and len(batches)
            return loop.epoch_progress.current.processed, done % len(batches) if is_cycled else done

        batches = _FitBatches(
            loader,
            size=size,
            rank=self.global_rank,
            workers=self.world_size,
            micro_batch=None,
            samples=len(whole),
            order=order,
            position=position,
            fewest=fewest_samples(self.lightning_module),
        )
        return batches


class _FitBatches(GlobalBatches):
    """Lightning iterates over this through its `CombinedLoader`, and users do as `trainer.train_dataloader`."""

    def __iter__(self) -> Iterator[Any]:
        frame: Any = inspect.currentframe()
        is_the_fit = frame.f_back.f_globals.get("__name__", "").endswith(".utilities.combined_loader")
        return super().__iter__() if is_the_fit else iter(self.apart())


class _Launcher:
    """Lightning runs each of `fit`, `validate`, `test` and `predict` through its strategy's launcher."""

    is_interactive_compatible = True

    def __init__(self, launch: Callable[[Callable[..., Any], list[Any], Any], Any]) -> None:
        self._launch = launch

    def launch(self, function: Callable[..., Any], *arguments: Any, trainer: Any) -> Any:
        return self._launch(function, list(arguments), trainer)


@refuses(
    checkpoint_upload_mode="A checkpoint is copied before training goes on.",
    validation=(False, "Give fit() a validation loader. What validation_step logs is reported."),
)
class ReportCallback(_Base):  # type: ignore[misc]
    """Reports a checkpoint after each epoch, with all that the module has logged, and its `epoch` and `step`.

    Args:
        checkpoint_frequency: Report only after each so many epochs.
        every_n_steps: Also report after each so many steps of the optimizer, so that a fault costs less than an epoch.

    Attributes:
        CHECKPOINT_NAME: The file in a reported checkpoint, for `ckpt_path` and `load_from_checkpoint`.
    """

    CHECKPOINT_NAME = "checkpoint.ckpt"

    def __new__(cls, *arguments: Any, **options: Any) -> Self:
        return in_lightning(cls, "callbacks.Callback")  # type: ignore[no-any-return]

    def __init__(self, *, checkpoint_frequency: int = 1, every_n_steps: int | None = None) -> None:
        check_count("checkpoint_frequency", checkpoint_frequency)
        if every_n_steps is not None:
            check_count("every_n_steps", every_n_steps)
        self._epochs, self._steps, self._step_before = checkpoint_frequency, every_n_steps, 0

    def on_train_batch_start(self, trainer: Any, *others: Any) -> None:
        self._step_before = trainer.global_step

    def on_train_batch_end(self, trainer: Any, *others: Any) -> None:
        is_due = self._steps and trainer.global_step // self._steps > self._step_before // self._steps
        if is_due and not trainer.fit_loop.epoch_loop._is_training_done:  # If it is, the epoch's report is next.
            self._report(trainer)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        """Reports once early stopping and the schedulers have had their turn, since a resume would skip those."""
        progress = trainer.fit_loop.epoch_progress

        def complete() -> None:
            del progress.increment_completed
            self._report(trainer)
            progress.increment_completed()

        if (trainer.current_epoch + 1) % self._epochs == 0:
            progress.increment_completed = complete

    def _report(self, trainer: Any) -> None:
        metrics = {**trainer.callback_metrics, "epoch": trainer.current_epoch, "step": trainer.global_step}
        with tempfile.TemporaryDirectory() as folder:
            trainer.save_checkpoint(Path(folder, self.CHECKPOINT_NAME), weights_only=False)  # Only rank 0 writes.
            report_folder(metrics, Path(folder), stopped_early=trainer.should_stop)


def prepare_trainer(trainer: _Trainer) -> _Trainer:
    """Check that a Lightning `Trainer` has `ShoalDDPStrategy`, and return it. It needs nothing else."""
    if not isinstance(strategy := getattr(trainer, "strategy", None), ShoalDDPStrategy):
        raise ConfigError(
            f"Shoal's prepare_trainer does not support {type(strategy).__name__}. Give strategy=ShoalDDPStrategy()."
        )
    return trainer


# Ray Train's names for them.
RayDDPStrategy, RayLightningEnvironment, RayTrainReportCallback = ShoalDDPStrategy, ShoalEnvironment, ReportCallback
