"""What each worker of `shoal sft` runs."""

from typing import Any

from shoal._data import TokenizedRows
from shoal._lm import TargetLoss
from shoal.recipes._run import Job, Sharded, TrainConfig, Whole, step_metrics
from shoal.train import fetched


def fine_tune(job: Job[TrainConfig, TokenizedRows]) -> None:
    config = job.config
    rows = job.rows.at(fetched(job.rows.folder))
    held_out = job.held_out and job.held_out.at(fetched(job.held_out.folder))
    options = {"global_batch_size": config.batch_size, "shuffle": config.shuffle, "eval_dataset": held_out}
    learner: Whole | Sharded
    if config.engine is None:
        learner = Whole(job)
        loss = TargetLoss(learner.model, job.dtype)
        loop = learner.loop(rows, loss.balanced(loss), collate_fn=loss.collate, **options)
    else:
        learner = Sharded(job, micro_batch_tokens=config.micro_batch_tokens)
        loop = learner.loop(rows, None, collate_fn=_columns, **options)
    for step in loop:
        learner.report(step_metrics(job, step, tokens=int(rows.lengths[step.sample_ids].sum())))
    learner.export(rows.summary.stop_ids)


def _columns(examples: list[Any]) -> dict[str, Any]:
    return dict(zip(("input_ids", "loss_mask"), zip(*examples, strict=True), strict=True))
