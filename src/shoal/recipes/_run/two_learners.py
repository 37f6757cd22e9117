"""A worker's model: whole or sharded, with the loop that trains it and the export that follows."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch import Tensor

from shoal._lm import export_model, load_model, named_parameters
from shoal._step import WarmupDecay, adamw, gather
from shoal.errors import CheckpointError
from shoal.recipes._run.job import AnyJob, evaluated_in
from shoal.recipes._run.learner import check_device
from shoal.recipes._run.loop import MissedEvaluations
from shoal.recipes._run.sharding import build_engine
from shoal.swarm import SwarmHook
from shoal.train import Amend, ElasticLoop, deliver, fetched, get_context, get_device, report, tell

Weights = Iterable[Mapping[str, Tensor]]
"""Whole tensors by name, some at a time. They are all that is trained: with LoRA, the adapters."""

_CHUNK_ELEMENTS = 1 << 26


class _Learner:
    def __init__(self, job: AnyJob) -> None:
        check_device(job)
        self._job = job
        self._swarm: SwarmHook | None = None
        self._evaluated = set(job.evaluated)
        self.held_out_metrics: Callable[[int, float | None], dict[str, Any]] = self._held_out_loss
        """Those of the evaluation after a step, given the loop's loss."""

    def report(self, metrics: dict[str, Any]) -> None:
        self._evaluated |= evaluated_in(metrics, self._job.eval_prefix)
        report(metrics | (self._swarm.take_figures() if self._swarm else {}))

    def _held_out_loss(self, step: int, loss: float | None) -> dict[str, Any]:
        return {f"{self._job.eval_prefix}loss": loss}

    def _amend(self, step: int, loss: float | None) -> None:
        self._evaluated.add(step)
        metrics = self.held_out_metrics(step, loss)
        if get_context().get_world_rank() == 0:
            tell(Amend(step, metrics))

    def _loop(self: "Whole | Sharded", *arguments: Any, **options: Any) -> ElasticLoop:  # type: ignore[misc]
        job, config = self._job, self._job.config
        options |= {
            "micro_batch_tokens": config.micro_batch_tokens,
            "steps": job.steps,
            "seed": job.seed,
            "eval_every": config.eval_every,
            "checkpoint_every": config.checkpoint_every,
            "checkpoint_minutes": config.checkpoint_minutes,
        }
        missed = MissedEvaluations(lambda step: job.owes_evaluation(step, self._evaluated), self._amend)
        self._swarm = None if job.peer is None else SwarmHook(job.peer, self)
        return ElasticLoop(*arguments, hooks=[self._swarm, missed] if self._swarm else [missed], **options)


class Whole(_Learner):
    def __init__(self, job: AnyJob) -> None:
        super().__init__(job)
        config = job.config
        self.model = load_model(
            str(fetched(job.model_folder)),
            device=get_device(),
            dtype=job.dtype,
            lora_rank=config.lora,
            lora_alpha=config.lora_alpha,
            activation_checkpointing=config.activation_checkpointing,
            seed=config.seed,
            scope=job.scope,
        )
        trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        self.optimizer = adamw([p for p in trained if p.ndim > 1], [p for p in trained if p.ndim <= 1], job.optimizer)
        self._schedule = WarmupDecay(self.optimizer, job.optimizer, job.steps)
        self._trained = {name: one for name, one in sorted(named_parameters(self.model).items()) if one.requires_grad}

    def loop(self, data: Any, loss_fn: Any, **options: Any) -> ElasticLoop:
        job = self._job
        return self._loop(
            self.model,
            self.optimizer,
            data,
            loss_fn,
            scheduler=self._schedule,
            max_grad_norm=job.optimizer.max_grad_norm,
            deterministic=job.config.deterministic,
            include_frozen=False,
            **options,
        )

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(one.shape) for name, one in self._trained.items()}

    def weights(self, *, everywhere: bool) -> Weights:
        return ({name: self._trained[name] for name in names} for names in _chunks(self.shapes()))

    def load(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        for name, values in weights:
            self._trained[name].detach().copy_(values)

    def reschedule(self, index: int) -> None:
        self._schedule.load_state_dict({"step": index})

    def export(self, stop_ids: Sequence[int]) -> None:
        to = self._job.export_to
        # An earlier run or group may have got this far.
        if to is not None and get_context().get_world_rank() == 0 and not to.exists():
            deliver(to.name, lambda folder: self._write_export(folder, stop_ids))

    def _write_export(self, folder: Path, stop_ids: Sequence[int]) -> None:
        try:
            export_model(self.model, folder, stop_ids)
        except CheckpointError:
            raise
        except (OSError, SafetensorError) as error:
            raise CheckpointError(f"Cannot write the model in {folder.parent}: {error}. Make room there.") from error


class Sharded(_Learner):
    def __init__(self, job: AnyJob, **options: Any) -> None:
        super().__init__(job)
        self.engine = build_engine(job, fetched(job.model_folder), **options)

    def loop(self, data: Any, loss_fn: Any, **options: Any) -> ElasticLoop:
        return self._loop(self.engine, data, loss_fn, **options)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        pretrained = self.engine._initialized()
        return {name: tuple(pretrained.shapes[name]) for name in sorted(pretrained.trained)}

    def weights(self, *, everywhere: bool) -> Weights:
        """Every worker must go through them all, even if only rank 0 gets any."""
        for names in _chunks(self.shapes()):
            with self.engine._placed().mesh.link.guarded():
                chunk = self.engine._collect(names, everywhere=everywhere)
            yield chunk

    def load(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        self.engine._placed().overwrite(weights)

    def reschedule(self, index: int) -> None:
        self.engine._progress.step = index

    def export(self, stop_ids: Sequence[int]) -> None:
        if (to := self._job.export_to) is not None:
            link = self.engine._placed().mesh.link
            deliver(
                to.name if link.rank == 0 else None,
                lambda folder: self.engine._export_weights(folder, stop_ids),
                agree=lambda again: gather(link, again, bool)[0],
            )


def _chunks(shapes: Mapping[str, tuple[int, ...]]) -> Iterator[list[str]]:
    names: list[str] = []
    filled = 0
    for name, shape in shapes.items():
        if names and filled + math.prod(shape) > _CHUNK_ELEMENTS:
            yield names
            names, filled = [], 0
        names.append(name)
        filled += math.prod(shape)
    yield names
