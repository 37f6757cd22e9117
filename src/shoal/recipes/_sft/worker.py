"""What each worker of `shoal sft` runs."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from shoal.engine._lm import TargetLoss, export_model, load_model, pack
from shoal.engine._optimizer import WarmupDecay, adamw, learning_rate
from shoal.errors import ClusterError
from shoal.recipes._data import TokenizedRows
from shoal.recipes._sft.job import Job
from shoal.recipes._sft.sharding import build_engine
from shoal.train import ElasticLoop, Step, get_context, get_device, report
from shoal.train._context import delivery, fetched

_Training = tuple[Callable[..., ElasticLoop], Callable[[Path], None]]
"""What makes the loop, and what exports the model after it."""


def fine_tune(job: Job) -> None:
    config, device = job.config, get_device()
    if device.type != config.device:
        raise ClusterError("This worker was given a GPU that torch cannot use. Check the driver, or use --device cpu.")
    rows = job.rows.at(fetched(job.rows.folder))
    held_out = job.held_out and job.held_out.at(fetched(job.held_out.folder))
    folder = fetched(job.model_folder)
    make_loop, export = (_whole if config.engine is None else _sharded)(job, folder, rows)
    loop = make_loop(
        global_batch_size=config.batch_size,
        micro_batch_tokens=config.micro_batch_tokens,
        steps=job.steps,
        seed=config.seed,
        shuffle=config.shuffle,
        eval_dataset=held_out,
        eval_every=config.eval_every,
        checkpoint_every=config.checkpoint_every,
        checkpoint_minutes=config.checkpoint_minutes,
    )
    for step in loop:
        report(_metrics(step, rows, learning_rate(job.optimizer, step.index, job.steps)))
    if job.export_to is not None:
        export(job.export_to)


def _whole(job: Job, folder: Path, rows: TokenizedRows) -> _Training:
    config = job.config
    model = load_model(
        str(folder),
        device=get_device(),
        dtype=job.dtype,
        lora_rank=config.lora,
        lora_alpha=config.lora_alpha,
        activation_checkpointing=config.activation_checkpointing,
        seed=config.seed,
    )
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = adamw([p for p in trained if p.ndim > 1], [p for p in trained if p.ndim <= 1], job.optimizer)

    def export(to: Path) -> None:
        if get_context().get_world_rank() == 0 and not to.exists():  # an earlier run or group may have got this far
            with delivery(to.name) as partial_folder:
                export_model(model, partial_folder, rows.summary.stop_ids, base_name=config.model)

    return partial(
        ElasticLoop,
        model,
        optimizer,
        rows,
        TargetLoss(model, job.dtype),
        collate_fn=pack,
        scheduler=WarmupDecay(optimizer, job.optimizer, job.steps),
        max_grad_norm=job.optimizer.max_grad_norm,
        deterministic=config.deterministic,
        include_frozen=False,
    ), export


def _sharded(job: Job, folder: Path, rows: TokenizedRows) -> _Training:
    engine = build_engine(job, folder)

    def columns(examples: list[Any]) -> dict[str, Any]:
        return dict(zip(("input_ids", "loss_mask"), zip(*examples, strict=True), strict=True))

    def export(to: Path) -> None:
        with delivery(to.name) if get_context().get_world_rank() == 0 else nullcontext(to) as partial_folder:
            engine._export(partial_folder, rows.summary.stop_ids, job.config.model, tokenizer=False)

    return partial(ElasticLoop, engine, rows, collate_fn=columns), export


def _metrics(step: Step, rows: TokenizedRows, lr: float) -> dict[str, Any]:
    metrics = {
        "step": step.index + 1,
        "epoch": step.epoch + 1,
        "loss": step.loss,
        "lr": lr,
        "grad_norm": step.grad_norm,
        "tokens": int(rows.lengths[step.sample_ids].sum()),
        "target_tokens": int(step.weight),
        "seconds": round(step.seconds, 6),
        "workers": step.world_size,
        "skipped": step.skipped or None,
        "initial_eval_loss": step.initial_eval_loss,
        "eval_loss": step.eval_loss,
    }
    return {name: value for name, value in metrics.items() if value is not None}
