"""What each worker of `shoal sft` runs."""

from typing import Any

import torch
from torch import nn

from shoal.engine._lm import TargetLoss, export_model, load_model, pack
from shoal.engine._schedule import WarmupDecay
from shoal.errors import ClusterError
from shoal.recipes._data import TokenizedRows
from shoal.recipes._sft.job import Job
from shoal.train import ElasticLoop, Step, get_context, get_device, report
from shoal.train._context import delivery, fetched


def fine_tune(job: Job) -> None:
    config, device = job.config, get_device()
    if device.type != config.device:
        raise ClusterError("This worker was given a GPU that torch cannot use. Check the driver, or use --device cpu.")
    rows = job.rows.at(fetched(job.rows.folder))
    held_out = job.held_out and job.held_out.at(fetched(job.held_out.folder))
    model = load_model(
        str(fetched(job.model_folder)),
        device=device,
        dtype=job.dtype,
        lora_rank=config.lora,
        lora_alpha=config.lora_alpha,
        activation_checkpointing=config.activation_checkpointing,
        seed=config.seed,
    )
    optimizer = _adamw(model, config.weight_decay)
    schedule = WarmupDecay(optimizer, config.schedule, job.lr, job.warmup_steps, job.steps)
    loop = ElasticLoop(
        model,
        optimizer,
        rows,
        TargetLoss(model, job.dtype),
        collate_fn=pack,
        global_batch_size=config.batch_size,
        micro_batch_tokens=config.micro_batch_tokens,
        steps=job.steps,
        seed=config.seed,
        shuffle=config.shuffle,
        scheduler=schedule,
        max_grad_norm=config.max_grad_norm or None,
        deterministic=config.deterministic,
        eval_dataset=held_out,
        eval_every=config.eval_every,
        checkpoint_every=config.checkpoint_every,
        checkpoint_minutes=config.checkpoint_minutes,
        include_frozen=False,
    )
    for step in loop:
        report(_metrics(step, rows, schedule.rate(step.index)))
    if get_context().get_world_rank() == 0:
        _export(model, job)


def _adamw(model: nn.Module, weight_decay: float) -> torch.optim.AdamW:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [parameter for parameter in trained if parameter.ndim > 1], "weight_decay": weight_decay},
        {"params": [parameter for parameter in trained if parameter.ndim <= 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, fused=True)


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


def _export(model: nn.Module, job: Job) -> None:
    if job.export_to is None or job.export_to.exists():  # an earlier run or group got this far
        return
    with delivery(job.export_to.name) as folder:
        export_model(model, folder, job.rows.summary.stop_ids, base_name=job.config.model)
