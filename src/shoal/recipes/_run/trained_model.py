"""The model that a worker trains: all of it, or with `--engine` a shard. Only this module knows the difference.

Both classes have the same methods, and every worker makes the same calls. `Learner` and the swarm's hook say what they
do. Neither class calls `cross_entropy`: the output head computes that loss together with its gradient.
"""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from shoal._base import copy_to_device
from shoal._data import Example
from shoal._lm import (
    TargetLoss,
    explain_write_errors,
    export_model,
    load_model,
    named_parameters,
    read_model,
    without_dropout,
)
from shoal._step import WarmupDecay, gather, make_optimizer
from shoal.engine import Pretrained, TrainEngineConfig, engine_class
from shoal.recipes._run.job import Job
from shoal.recipes._run.loss import Loss, Row, cross_entropy
from shoal.train import ElasticLoop, fetch_input_folder, get_context, get_device, write_folder_to_driver

Weights = Iterable[Mapping[str, Tensor]]
"""Whole tensors by name, some at a time. They are all that is trained: with LoRA, the adapters."""

AtStart = Callable[[], contextlib.AbstractContextManager[None]]
"""Gives a block in which the model has the weights that the run began with."""

_CHUNK_ELEMENTS = 1 << 26


class WholeModel:
    def __init__(self, job: Job, temperature: float, dropout: bool) -> None:
        self._job, self._folder = job, fetch_input_folder(job.model_folder)
        self.whole = self._load()
        if not dropout:
            without_dropout(self.whole)
        self._scorer = TargetLoss(self.whole, job.dtype, temperature=temperature, recompute=not job.config.compile)
        if job.config.compile:
            self._scorer.compile(self.whole)
        trained = [parameter for parameter in self.whole.parameters() if parameter.requires_grad]
        matrices, others = [one for one in trained if one.ndim > 1], [one for one in trained if one.ndim <= 1]
        self._optimizer = make_optimizer(matrices, others, job.optimizer)
        self._schedule = WarmupDecay(self._optimizer, job.optimizer, job.steps)
        self._trained = {name: one for name, one in sorted(named_parameters(self.whole).items()) if one.requires_grad}

    def loop(self, data: Any, loss: Loss, **options: Any) -> ElasticLoop:
        def collate(examples: list[Any]) -> tuple[Any, list[Row]]:
            rows = rows_of(examples)
            return self._scorer.collate([(row.input_ids, row.loss_mask) for row in rows]), rows

        def loss_fn(model: nn.Module, batch: tuple[Any, list[Row]]) -> Any:
            packed, rows = batch
            if loss is cross_entropy:
                return self._scorer(model, packed)
            return loss(list(self._scorer.score(model, packed, summed=False).split(packed.counts)), rows)

        return ElasticLoop(
            self.whole,
            self._optimizer,
            data,
            self._scorer.balanced(loss_fn),
            collate_fn=collate,
            scheduler=self._schedule,
            max_grad_norm=self._job.optimizer.max_grad_norm,
            deterministic=self._job.config.deterministic,
            include_frozen=False,
            **options,
        )

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(one.shape) for name, one in self._trained.items()}

    def weights(self, *, everywhere: bool) -> Weights:
        return ({name: self._trained[name] for name in names} for names in _in_chunks(self.shapes()))

    def load(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        for name, values in weights:
            self._trained[name].detach().copy_(values)

    def reschedule(self, index: int) -> None:
        self._schedule.load_state_dict({"step": index})

    def remember_start(self) -> AtStart:
        """Call it before training. LoRA's small start is kept, and a whole model's is read again from its files."""
        adapters = {
            name: one.detach().to("cpu", copy=True) for name, one in self._trained.items() if self._job.config.lora
        }

        @contextlib.contextmanager
        def at_start() -> Iterator[None]:
            start = adapters or named_parameters(self._load())
            trained = {name: one.data for name, one in self._trained.items()}
            try:  # On the device, the start takes the room that the gradients have during a step.
                for name, one in self._trained.items():
                    one.data = start[name].detach().to(one.device)
                yield
            finally:
                for name, one in self._trained.items():
                    one.data = trained[name]

        return at_start

    def export(self, to: Path, stop_ids: Sequence[int]) -> None:
        def write(folder: Path) -> None:
            with explain_write_errors(folder.parent):
                if self._job.config.quantize is None:
                    export_model(self.whole, folder, stop_ids)
                else:  # An export goes by the shapes of the weights, which quantized ones have lost.
                    settings = TrainEngineConfig(self._folder, **lora_settings(self._job.config))
                    base = Pretrained(self._folder, settings, torch.float32, self._job.scope)
                    base.export(folder, stop_ids, lambda names: {one: self._trained[one].detach() for one in names})

        if get_context().get_world_rank() == 0 and not to.exists():  # an earlier group may have got this far
            write_folder_to_driver(to.name, write)

    def _load(self) -> nn.Module:
        job, config, device = self._job, self._job.config, get_device()
        if job.only_evaluates:  # It needs no float32 copy of the weights.
            quantize_on = device if config.quantize else None
            model: nn.Module = read_model(str(self._folder), getattr(torch, job.dtype), quantize_on=quantize_on)
            return model.to(device)
        return load_model(
            str(self._folder),
            device=device,
            dtype=job.dtype,
            quantize=config.quantize is not None,
            activation_checkpointing=config.activation_checkpointing,
            seed=config.seed,
            scope=job.scope,
            **lora_settings(config),
        )


class ShardedModel:
    whole = None

    def __init__(self, job: Job, temperature: float, dropout: bool) -> None:
        config = job.config
        settings = TrainEngineConfig(
            fetch_input_folder(job.model_folder),
            backend=config.engine,
            dtype=job.dtype,
            device=config.device,
            optimizer=job.optimizer,
            activation_checkpointing=config.activation_checkpointing,
            seed=config.seed,
            temperature=temperature,
            dropout=dropout,
            shard_copies=config.shard_copies,
            **lora_settings(config),
        )
        self._engine = engine_class(config.engine)(settings)
        self._state = self._engine.state
        self._state.header.scope = job.scope

    def loop(self, data: Any, loss: Loss, **options: Any) -> ElasticLoop:
        def collate(examples: list[Any]) -> dict[str, Any]:
            rows = rows_of(examples)
            return {"input_ids": [r.input_ids for r in rows], "loss_mask": [r.loss_mask for r in rows], "row": rows}

        def loss_fn(logprobs: list[Tensor], columns: dict[str, list[Any]]) -> Any:
            masks, values = [mask[1:] for mask in columns["loss_mask"]], torch.cat(logprobs)
            places = copy_to_device(torch.from_numpy(np.flatnonzero(np.concatenate(masks))), values.device)
            targets = values.index_select(0, places).split([int(np.count_nonzero(mask)) for mask in masks])
            return loss(list(targets), columns["row"])

        own = None if loss is cross_entropy else loss_fn
        return ElasticLoop(self._engine, data, own, collate_fn=collate, **options)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return self._state.shapes()

    def weights(self, *, everywhere: bool) -> Weights:
        return (self._state.weights(names, everywhere=everywhere) for names in _in_chunks(self.shapes()))

    def load(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        self._state.load(weights)

    def reschedule(self, index: int) -> None:
        self._state.set_schedule_step(index)

    def remember_start(self) -> AtStart:
        return self._state.at_start

    def export(self, to: Path, stop_ids: Sequence[int]) -> None:
        link = self._state.link
        write_folder_to_driver(
            to.name if link.rank == 0 else None,
            lambda folder: self._state.export(folder, stop_ids),
            agree=lambda again: gather(link, again, bool)[0],
        )


def lora_settings(config: Any) -> dict[str, Any]:
    """As an engine and `load_model` name them. The rest of LoRA's settings are in the job's scope."""
    return {"lora_rank": config.lora, "lora_alpha": config.lora_alpha, "lora_dropout": config.lora_dropout}


def _in_chunks(shapes: Mapping[str, tuple[int, ...]]) -> Iterator[list[str]]:
    names: list[str] = []
    filled = 0
    for name, shape in shapes.items():
        if names and filled + math.prod(shape) > _CHUNK_ELEMENTS:
            yield names
            names, filled = [], 0
        names.append(name)
        filled += math.prod(shape)
    yield names


def rows_of(examples: list[Any]) -> list[Row]:
    """An example is a list of rows, which is never parted, or else one row. A tokenized file's rows are two arrays."""
    rows = (row for example in examples for row in (example if isinstance(example, list) else [example]))
    return [Row(*row) if isinstance(row, Example) else row for row in rows]
