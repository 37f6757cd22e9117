"""Runs transformers' `Trainer` in a `TorchTrainer`."""

import functools
import math
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar
from unittest import mock

import torch
import transformers
from torch.utils.data import DataLoader, IterableDataset, RandomSampler
from transformers import Trainer, TrainerCallback
from transformers.trainer_pt_utils import LengthGroupedSampler

from shoal._base import stand_in_for
from shoal.errors import ConfigError, UsageError
from shoal.train._frameworks import (
    Fit,
    GlobalBatches,
    LossScale,
    begin_fit,
    can_divide,
    check_version,
    fewest_samples,
    report_folder,
    seeded,
)
from shoal.train._worker import current_call, get_context

check_version("transformers", transformers.__version__, "5.27.1", "6")

__all__ = ["ReportCallback", "prepare_trainer"]
stand_in_for(__name__, "transformers")
_Trainer = TypeVar("_Trainer")


class ReportCallback(TrainerCallback):  # type: ignore[misc]
    """Reports each checkpoint that the `Trainer` saves, with the latest value of every metric that it has logged.

    Attributes:
        CHECKPOINT_NAME: The folder in a reported checkpoint that has the `Trainer`'s files.
    """

    CHECKPOINT_NAME = "checkpoint"

    def on_save(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        """The `Trainer` calls it. Each rank gives the files that it has written itself, so nodes need share no disk."""
        saved, rank = Path(args.output_dir, f"checkpoint-{state.global_step}").absolute(), args.process_index
        own = [path for path in saved.glob("*") if _writer_of(path.name) == rank]
        metrics = {name: value for logged in state.log_history for name, value in logged.items()}
        with tempfile.TemporaryDirectory() as folder:
            for path in own:
                Path(folder, self.CHECKPOINT_NAME).mkdir(exist_ok=True)
                Path(folder, self.CHECKPOINT_NAME, path.name).symlink_to(path)
            early = control.should_training_stop and state.global_step < state.max_steps
            report_folder(metrics, Path(folder), resumable=not args.save_only_model, stopped_early=early)


RayTrainReportCallback = ReportCallback  # Ray Train's name for it


def prepare_trainer(trainer: _Trainer) -> _Trainer:
    """Make a `Trainer` resume from the run's checkpoint, at the same global batch and data position on any workers.

    Args:
        trainer: A `Trainer`, or one of a subclass. It is changed, and returned.
    """
    given: Any = trainer
    if not isinstance(given, Trainer):
        raise ConfigError(f"prepare_trainer takes a transformers.Trainer, not {type(trainer).__name__}.")
    for name in ("deepspeed", "fsdp", "parallelism_config"):
        if getattr(given.args, name, None):
            raise ConfigError(
                f"Shoal's prepare_trainer does not support {name}. To shard a model, use `shoal sft --engine fsdp`, or "
                "shoal.engine.FSDPEngine."
            )
    if given.args.auto_find_batch_size:
        raise ConfigError("Shoal's prepare_trainer does not support auto_find_batch_size. Set the batch size.")
    if given.args.world_size != (workers := get_context().get_world_size()) and current_call() is not None:
        raise UsageError(
            f"The Trainer has not joined the {workers} workers, so each would train a model of its own. Use a "
            "TorchTrainer, and make the TrainingArguments inside its function."
        )
    if not isinstance(given, _Elastic):
        given.__class__ = _elastic_class(given.__class__)
    return trainer


def _writer_of(name: str) -> int:
    return int(found[1]) if (found := re.fullmatch(r"rng_state_(\d+)\.pth", name)) else 0


@functools.cache
def _elastic_class(base: Any) -> type:
    return type(base.__name__, (_Elastic, base), {"__module__": base.__module__})


_Base: Any = object  # `prepare_trainer` adds the trainer's own class


class _Elastic(_Base):  # type: ignore[misc]
    _shoal_fit: Fit | None = None
    _shoal_batches: GlobalBatches | None = None

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **options: Any) -> Any:
        fit, args, before = begin_fit(), self.args, self.args.gradient_accumulation_steps
        if fit.checkpoint is not None:
            resume_from_checkpoint = str(next(fit.checkpoint.glob("*/trainer_state.json")).parent)
        self._shoal_fit, self._shoal_scale = fit, LossScale()
        try:
            return super().train(resume_from_checkpoint, *arguments, **options)
        finally:
            args.gradient_accumulation_steps = before
            self._shoal_fit = self._shoal_batches = None

    def get_train_dataloader(self) -> Any:
        fit, args, accelerator = self._shoal_fit, self.args, self.accelerator
        if _is_from_ray_data(self.train_dataset):
            if fit is not None:
                fit.warn_if_resized("the function has made the batches from its shard")
            return _of_batches(self.train_dataset)
        if fit is None:
            return super().get_train_dataloader()
        prepare = accelerator.prepare_data_loader

        def divide(loader: Any, *arguments: Any, **options: Any) -> Any:
            if not can_divide(loader) or accelerator.split_batches:
                return prepare(loader, *arguments, **options)
            return self._global_batches(loader, fit)

        with mock.patch.object(accelerator, "prepare_data_loader", divide):
            loader = super().get_train_dataloader()
        if not isinstance(loader, GlobalBatches):
            fit.warn_if_resized("the Trainer's loader makes or divides its batches in a way of its own")
        elif self._shoal_batches is not None:  # A callback has asked for a further loader.
            return loader.apart()
        else:
            self._shoal_batches, self._shoal_epoch, self._shoal_skip = loader, 0, 0
            args.gradient_accumulation_steps = loader.micro_batches(loader.size)
        return loader

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        dataset = self.eval_dataset[dataset] if isinstance(dataset, str) else dataset
        return _of_batches(dataset) if _is_from_ray_data(dataset) else super().get_eval_dataloader(eval_dataset)

    def get_total_train_batch_size(self, args: Any) -> Any:
        return super().get_total_train_batch_size(args) if self._shoal_batches is None else self._shoal_batches.size

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if self._shoal_batches is None:
            return super().get_resumed_dataloader(dataloader, num_batches)
        self._shoal_skip = num_batches // self.args.gradient_accumulation_steps
        return dataloader

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        if self._shoal_batches is None or not self._shoal_batches.shares:
            return super().training_step(model, inputs, num_items_in_batch)
        share, backward = self._shoal_batches.shares.popleft(), self.accelerator.backward

        def weighted(loss: Any) -> Any:
            return loss * self._weight_of(*share, has_count=num_items_in_batch is not None)

        with (
            self._shoal_scale.observing(self, num_items_in_batch) as count,
            mock.patch.object(
                self.accelerator, "backward", lambda loss, **options: backward(weighted(loss), **options)
            ),
        ):
            return weighted(super().training_step(model, inputs, count))

    def _weight_of(self, weight: float, step_size: int, *, has_count: bool) -> float:
        """What to multiply a micro-batch's loss by, so that the step's gradient is that of the first workers."""
        if (is_summed := self.loss_is_scaled_for_ga) is None:
            is_summed = (self.model_accepts_loss_kwargs and has_count) or self.compute_loss_func is not None
        if not is_summed:
            return weight
        if self._shoal_scale.uses_count or self.loss_is_scaled_for_ga:  # It is divided by the labels of the whole step.
            return float(weight > 0)
        # transformers takes it for such a loss, but it is a mean. So the gradient grows with the micro-batches.
        assert self._shoal_fit is not None and self._shoal_batches is not None
        start = self._shoal_fit.starts["train"]
        at_start = math.ceil(step_size / (start.workers * start.micro_batch))
        workers = start.workers / self.args.world_size if self._shoal_scale.grows_with_workers else 1
        return float(weight * workers * at_start / self._shoal_batches.micro_batches(step_size))

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: Any) -> Any:
        if self._shoal_batches is not None and len(self._shoal_batches.shares) == len(batch_samples):
            pairs = zip(batch_samples, self._shoal_batches.shares, strict=True)
            batch_samples = [batch if share.weight else _without_labels(batch) for batch, share in pairs]
        return super()._get_num_items_in_batch(batch_samples, device)

    def _load_callback_state(self) -> None:
        """Restores such things as the patience of early stopping. transformers would construct each callback anew."""
        super()._load_callback_state()
        if self._shoal_fit is None or self._shoal_fit.checkpoint is None:
            return
        for name, stored in self.state.stateful_callbacks.items():
            own = (one for one in self.callback_handler.callbacks if type(one).__name__ == name)
            for callback, state in zip(own, stored if isinstance(stored, list) else [stored], strict=False):
                vars(callback).update(state.get("attributes", {}))

    def _run_epoch(self, *, epoch: int, **options: Any) -> None:
        """transformers would take one more step from a checkpoint at which it had stopped."""
        if self.state.global_step >= self.state.max_steps or (self._shoal_fit and self._shoal_fit.stopped_early):
            self.control.should_training_stop = True
            return
        self._shoal_epoch, self._shoal_skip = epoch, 0
        if self._shoal_batches is not None:
            self.callback_handler.train_dataloader = self._shoal_batches.apart()
        super()._run_epoch(epoch=epoch, **options)

    def _global_batches(self, loader: Any, fit: Fit) -> GlobalBatches:
        args, is_stream = self.args, isinstance(loader.dataset, IterableDataset)
        seed = args.seed if args.data_seed is None else args.data_seed
        own = loader.batch_size * args.gradient_accumulation_steps
        start = fit.settle("train", own, seed, loader.batch_size)
        if self._shoal_batches is None:
            fit.warn_if_changed(start, own)
        if isinstance(loader.sampler, LengthGroupedSampler):  # Its order depends on this.
            loader.sampler.batch_size = start.batch_size // start.workers

        def order(epoch: int) -> list[Any]:
            sampler = loader.sampler
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
            if isinstance(sampler, RandomSampler):  # as accelerate seeds it
                sampler.generator = torch.Generator().manual_seed(start.seed + epoch)
            with seeded(start.seed + epoch):
                return list(sampler)

        counted = loader.dataset if is_stream else loader.sampler
        return GlobalBatches(
            loader,
            size=start.batch_size,
            rank=args.process_index,
            workers=args.world_size,
            micro_batch=loader.batch_size,
            samples=len(counted) if hasattr(counted, "__len__") else None,
            order=order,
            position=lambda: (self._shoal_epoch, self._shoal_skip),
            fewest=fewest_samples(self.model),
        )


def _without_labels(batch: Any) -> dict[str, Any]:
    labels = {name: batch[name] for name in ("labels", "shift_labels") if torch.is_tensor(batch.get(name))}
    return {**batch, **{name: torch.full_like(value, -100) for name, value in labels.items()}}


def _is_from_ray_data(dataset: object) -> bool:
    return type(dataset).__module__ == "ray.data.iterator"


def _of_batches(batches: Any) -> DataLoader[Any]:
    return DataLoader(_Batches(batches), batch_size=None, collate_fn=lambda batch: batch)


class _Batches(IterableDataset[Any]):
    def __init__(self, batches: Any) -> None:
        self._batches = batches

    def __iter__(self) -> Iterator[Any]:
        yield from self._batches
