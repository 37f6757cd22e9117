"""What `ElasticLoop` yields."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Step:
    """A committed step. Apart from `seconds`, it is the same on every worker.

    Attributes:
        index: The step's number, counted from 0.
        epoch: The pass over the dataset, counted from 0.
        loss: The sum of the micro-batches' losses over the sum of their weights, before the update.
        weight: The sum of the weights that `loss_fn` returned: the step's samples or tokens.
        grad_norm: The gradient's norm before clipping.
        sample_ids: The dataset indices of the whole global batch; with a `BatchSource`, the indices in its batch.
        world_size: How many workers computed it.
        seconds: How long it took on this worker, without evaluation.
        skipped: The weights were left alone, since the loss or gradient was not finite or the weight was 0.
        eval_loss: The loss on `eval_dataset` after the update, if an evaluation was due.
        initial_eval_loss: At step 0, that loss before the update.
        metrics: If `loss_fn` returns a dict of sums, their totals over the whole global batch. They are not divided.
        eval_metrics: Those totals over `eval_dataset`, if an evaluation was due. Otherwise it is empty.
        initial_eval_metrics: At step 0, those totals before the update.
    """

    index: int
    epoch: int
    loss: float
    weight: float
    grad_norm: float
    sample_ids: list[int]
    world_size: int
    seconds: float
    skipped: bool = False
    eval_loss: float | None = None
    initial_eval_loss: float | None = None
    metrics: dict[str, float] = dataclasses.field(default_factory=dict)
    eval_metrics: dict[str, float] = dataclasses.field(default_factory=dict)
    initial_eval_metrics: dict[str, float] = dataclasses.field(default_factory=dict)
