"""A worker's model: whole or sharded, with the loop that trains it and the export that follows."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

from shoal.engine._lm import export_model, load_model
from shoal.engine._optimizer import WarmupDecay, adamw, learning_rate
from shoal.errors import ClusterError
from shoal.recipes._run.job import AnyJob
from shoal.recipes._run.sharding import build_engine
from shoal.train import ElasticLoop, Step, get_context, get_device
from shoal.train._context import delivery, fetched


class Whole:
    def __init__(self, job: AnyJob) -> None:
        self._job, config = job, job.config
        check_device(job)
        self.model = load_model(
            str(fetched(job.model_folder)),
            device=get_device(),
            dtype=job.dtype,
            lora_rank=config.lora,
            lora_alpha=config.lora_alpha,
            activation_checkpointing=config.activation_checkpointing,
            seed=config.seed,
        )
        trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        self.optimizer = adamw([p for p in trained if p.ndim > 1], [p for p in trained if p.ndim <= 1], job.optimizer)

    def loop(self, data: Any, loss_fn: Any, **options: Any) -> ElasticLoop:
        job = self._job
        return _loop_of(job)(
            self.model,
            self.optimizer,
            data,
            loss_fn,
            scheduler=WarmupDecay(self.optimizer, job.optimizer, job.steps),
            max_grad_norm=job.optimizer.max_grad_norm,
            deterministic=job.config.deterministic,
            include_frozen=False,
            **options,
        )

    def export(self, stop_ids: Sequence[int]) -> None:
        to = self._job.export_to
        # An earlier run or group may have got this far.
        if to is not None and get_context().get_world_rank() == 0 and not to.exists():
            with delivery(to.name) as partial_folder:
                export_model(self.model, partial_folder, stop_ids, base_name=self._job.config.model)


class Sharded:
    def __init__(self, job: AnyJob, **options: Any) -> None:
        self._job = job
        check_device(job)
        self.engine = build_engine(job, fetched(job.model_folder), **options)

    def loop(self, data: Any, loss_fn: Any, **options: Any) -> ElasticLoop:
        return _loop_of(self._job)(self.engine, data, loss_fn, **options)

    def export(self, stop_ids: Sequence[int]) -> None:
        if (to := self._job.export_to) is not None:
            with delivery(to.name) if get_context().get_world_rank() == 0 else nullcontext(to) as partial_folder:
                self.engine._export(partial_folder, stop_ids, self._job.config.model, tokenizer=False)


def check_device(job: AnyJob) -> None:
    if get_device().type != job.config.device:
        raise ClusterError("This worker was given a GPU that torch cannot use. Check the driver, or use --device cpu.")


def step_metrics(job: AnyJob, step: Step, **own: Any) -> dict[str, Any]:
    """A line of `metrics.jsonl`. The recipe's `own` figures come after the usual ones, or replace them."""
    metrics = {
        "step": step.index + 1,
        "epoch": step.epoch + 1,
        "loss": step.loss,
        "lr": learning_rate(job.optimizer, step.index, job.steps),
        "grad_norm": step.grad_norm,
        "target_tokens": round(step.weight),
        "seconds": round(step.seconds, 6),
        "workers": step.world_size,
        "skipped": step.skipped or None,
        "initial_eval_loss": step.initial_eval_loss,
        "eval_loss": step.eval_loss,
        **own,
    }
    return {name: value for name, value in metrics.items() if value is not None}


def _loop_of(job: AnyJob) -> Callable[..., ElasticLoop]:
    config = job.config
    return partial(
        ElasticLoop,
        micro_batch_tokens=config.micro_batch_tokens,
        steps=job.steps,
        seed=config.seed,
        eval_every=config.eval_every,
        checkpoint_every=config.checkpoint_every,
        checkpoint_minutes=config.checkpoint_minutes,
    )
