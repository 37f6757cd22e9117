"""A recipe's part in a worker: `Learner` trains the model with a loss, reports each step, and exports the result."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from shoal import train
from shoal._base import has_bfloat16
from shoal._lm import speed_up_matmul
from shoal._step import learning_rate
from shoal.errors import ClusterError, UsageError
from shoal.recipes._run.job import Job, evaluated_in
from shoal.recipes._run.keep_best import KeepBest
from shoal.recipes._run.loss import Loss, cross_entropy
from shoal.recipes._run.loss_metrics import HeldOutMeans, means, with_checks
from shoal.recipes._run.matrix_share import MatrixShare
from shoal.recipes._run.reference import Reference
from shoal.recipes._run.trained_model import ShardedModel, Weights, WholeModel, rows_of
from shoal.swarm import SwarmHook


class Learner:
    """The model that a worker trains, whole or sharded, for a recipe's `train`. Every worker makes the same calls.

    Args:
        temperature: Divides the logits before the loss gets their log-probabilities.
        dropout: Whether the model's dropout is on in training.
        reference: Give each row of `data` and `eval_data` the attribute `reference`: the sum of its targets'
            log-probabilities under the model that the run began with. Each is computed once, with no second model.

    Attributes:
        rows: This worker's copy of `job.rows`.
        model: The model itself if every worker has all of it, and None under an engine.
        held_out_metrics: Takes a number of steps and the held-out loss after them, and returns the metrics of an
            evaluation that a stop or a failure had left undone. Replace it if your source evaluates something else.
    """

    def __init__(self, job: Job, *, temperature: float = 1.0, dropout: bool = True, reference: bool = False) -> None:
        check_device(job)
        speed_up_matmul()
        kind = WholeModel if job.config.engine is None else ShardedModel
        self._job, self._trained = job, kind(job, temperature, dropout)
        self._swarm = None if job.peer is None else SwarmHook(job.peer, self._trained)
        self._means = HeldOutMeans()
        self._share = MatrixShare(job, train.fetch_input_folder(job.model_folder))
        self._source: _RememberingSource | None = None
        self._has_own_loss = False
        self._evaluated = set(job.evaluated)
        self.rows = job.rows.at(train.fetch_input_folder(job.rows.folder))
        self._held_out = job.held_out and job.held_out.at(train.fetch_input_folder(job.held_out.folder))
        self._best = KeepBest(job) if job.config.keep_best else None
        self._reference = None
        if reference:
            self._reference = Reference(job, self.rows, self._held_out, self._trained.remember_start())
        self.model = self._trained.whole
        name = f"{job.eval_prefix}loss"
        self.held_out_metrics: Callable[[int, float | None], dict[str, Any]] = lambda _, loss: {name: loss}

    def steps(self, source: train.BatchSource | None = None, loss: Loss | None = None) -> train.ElasticLoop:
        """The run's steps. Iterate over them to train: each is yielded once all the workers have committed it.

        Args:
            source: Makes each step's batch, in place of `data` and `eval_data`. A batch is a sequence of examples with
                an attribute `lengths`, their numbers of tokens. An example is a list of rows, which is never parted.
            loss: In place of the recipe's.
        """
        job, config = self._job, self._job.config
        if (loss := loss or job.loss) is None:
            raise UsageError("This recipe has no loss. Give one to Recipe, or to Learner.steps.")
        self._has_own_loss = loss is not cross_entropy
        if self._has_own_loss:
            loss = with_checks(loss)
        self._source, of_data = None if source is None else _RememberingSource(source), {}
        rows, held_out, reference = self.rows, self._held_out, self._reference
        if reference is not None:
            if source is not None or loss is cross_entropy:
                raise UsageError("reference=True is for a loss of your own on the rows of data, with no source.")
            rows, held_out, loss = reference.rows, reference.held_out, reference.around(loss)
        if source is None:
            of_data = {"global_batch_size": config.batch_size, "shuffle": config.shuffle, "eval_dataset": held_out}
        owed = _OwedEvaluation(lambda step: job.owes_evaluation(step, self._evaluated), self._amend, job.only_evaluates)
        return self._trained.loop(
            self._source or rows,
            loss,
            steps=job.steps,
            seed=job.seed,
            micro_batch_tokens=config.micro_batch_tokens,
            eval_every=config.eval_every,
            checkpoint_every=config.checkpoint_every,
            checkpoint_minutes=config.checkpoint_minutes,
            hooks=[hook for hook in (self._swarm, reference, self._means, owed, self._best) if hook is not None],
            **of_data,
        )

    def report(self, step: train.Step, **own: Any) -> None:
        """Record a step's line of `metrics.jsonl`: the usual metrics, those that the loss returned, and your `own`.

        Yours replace usual ones of the same name, and None leaves one out.
        """
        job, of_loss = self._job, means(step.metrics, step.weight)
        metrics = {
            "step": step.index + 1,
            "epoch": step.epoch + 1,
            "loss": step.loss,
            "lr": learning_rate(job.optimizer, step.index, job.steps),
            "grad_norm": step.grad_norm,
            **({"weight": step.weight} if self._has_own_loss else {"target_tokens": round(step.weight)}),
            "seconds": round(step.seconds, 6),
            "workers": step.world_size,
            "skipped": step.skipped or None,
            f"initial_{job.eval_prefix}loss": step.initial_eval_loss,
            f"{job.eval_prefix}loss": step.eval_loss,
            "tokens": None if self._source else int(self.rows.lengths[step.sample_ids].sum()),
            "matrix_share": self._matrix_share(step, own.get("sample_seconds") or 0.0),
            **own,
            **(self._swarm.take_figures() if self._swarm else {}),
        }
        if self._reference is not None and self._reference.seconds:
            metrics["reference_seconds"], self._reference.seconds = round(self._reference.seconds, 6), 0.0
        if taken := sorted(of_loss.keys() & metrics.keys()):
            raise UsageError(f"The recipe's loss returns a metric named {taken[0]!r}, which is taken. Rename it.")
        metrics |= of_loss | self._held_out_sums(0) | self._held_out_sums(step.index + 1)
        metrics = {name: value for name, value in metrics.items() if value is not None}
        self._evaluated |= evaluated_in(metrics, job.eval_prefix)
        if self._best is not None:
            self._best.note(metrics)
        train.report(metrics)

    def weights(self, *, everywhere: bool) -> Weights:
        """The trained tensors, whole and by name, some at a time. With LoRA they are the adapters.

        Every worker must go through them all. Under an engine only rank 0 gets any, unless `everywhere`.
        """
        return self._trained.weights(everywhere=everywhere)

    def export(self, stop_ids: Sequence[int]) -> None:
        """After the last step, write the run's model. Its generation will also stop at the tokens `stop_ids`."""
        if self._job.export_to is not None:
            self._trained.export(self._job.export_to, stop_ids)

    def _matrix_share(self, step: train.Step, sampling_s: float) -> float | None:
        if not self._share.applies or train.get_context().get_world_rank() or step.seconds <= sampling_s:
            return None
        data, indices = self.rows, step.sample_ids
        if self._source is not None:
            data, indices = self._source.latest, list(range(len(self._source.latest)))
        rows = rows_of([data[index] for index in indices])
        return self._share.of_step(rows, step.seconds - sampling_s, step.world_size) if rows else None

    def _held_out_sums(self, step: int) -> dict[str, float]:
        prefix = ("" if step else "initial_") + self._job.eval_prefix
        return {prefix + name: value for name, value in self._means.by_step.pop(step, {}).items()}

    def _amend(self, step: int, loss: float | None) -> None:
        """Add an evaluation to the line of a step that has been reported."""
        self._evaluated.add(step)
        metrics = self.held_out_metrics(step, loss) | self._held_out_sums(step)
        if self._best is not None:
            self._best.note({"step": step, **metrics}, is_late=True)
        if train.get_context().get_world_rank() == 0:
            train.send_to_controller(train.Amend(step, metrics))


class _RememberingSource(train.BatchSource):
    def __init__(self, source: train.BatchSource) -> None:
        self._source = source
        self.latest: Sequence[Any] = ()

    def batch(self, turn: train.Turn) -> Sequence[Any]:
        self.latest = self._source.batch(turn)
        return self.latest

    def computed(self, turn: train.Turn) -> None:
        self._source.computed(turn)

    def evaluate(self, turn: train.Turn) -> None:
        self._source.evaluate(turn)


class _OwedEvaluation(train.LoopHook):
    """Makes up for an evaluation that a stop or a failure cut short, or that was asked for only at a resume."""

    def __init__(
        self, is_owed: Callable[[int], bool], record: Callable[[int, float | None], None], ends_loop: bool
    ) -> None:
        self._is_owed, self._record, self._ends_loop = is_owed, record, ends_loop
        self._group: object = None

    def before_step(self, boundary: train.StepBoundary) -> None:
        if boundary.group is not self._group:  # only a resume or a broken group leaves an evaluation undone
            self._group, index = boundary.group, boundary.index
            if boundary.next_index == index and boundary.gather(self._is_owed(index), bool)[0]:
                self._record(index, boundary.evaluate())
        if self._ends_loop:
            boundary.gather(True, bool)  # The first to return ends the loop for all, so rank 0 must have recorded.
            boundary.end_loop()


def check_device(job: Job) -> None:
    if train.get_device().type != job.config.device:
        raise ClusterError("This worker was given a GPU that torch cannot use. Check the driver, or use --device cpu.")
    if job.config.device == "cuda" and job.dtype == "bfloat16" and not has_bfloat16(train.get_device()):
        # The driver cannot know of a card that joins later, or that Ray does not name.
        card = torch.cuda.get_device_name(train.get_device())
        text = f"A worker's {card} only emulates bfloat16. --dtype float32 is faster on it."
        train.send_to_controller(train.Warn("emulated_bfloat16", text))
