"""`ElasticLoop`: training steps as transactions."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor, nn

from shoal._base import check_count, check_positive, fault_point
from shoal._step import (
    NO_GRADIENTS,
    Assignment,
    Contribution,
    Gradients,
    Group,
    GroupBroken,
    GroupOfOne,
    ReplicatedState,
    ReplicatedStepper,
    Scheduler,
    Stepper,
    StepwideLoss,
)
from shoal.engine import engine_collator
from shoal.errors import ConfigError, NonFiniteLossError, ShoalError
from shoal.train._loop.batch_digest import digest
from shoal.train._loop.batch_source import BatchSource, Turn
from shoal.train._loop.hooks import LoopHook, StepBoundary
from shoal.train._loop.join_and_commit import LoopEnded, StandaloneWorker
from shoal.train._loop.micro_batcher import MicroBatcher
from shoal.train._loop.randomness import derive_seed, deterministic_kernels, preserved_randomness, seed_everything
from shoal.train._loop.replicated_worker import ReplicatedWorker
from shoal.train._loop.sample_order import SampleOrder
from shoal.train._loop.sharded_worker import ShardedWorker
from shoal.train._loop.state_transfer import State
from shoal.train._messages import Schedule
from shoal.train._worker import current_call, to_device

if TYPE_CHECKING:
    from shoal.engine import Engine

_NON_FINITE_LIMIT = 3
_DEFAULT_MICRO_BATCHES = 8
_Result = TypeVar("_Result")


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


class ElasticLoop:
    """Trains a model, and yields a `Step` on every worker after each commit.

    The result does not depend on how many workers there are, or on which come and go. Outside a trainer the
    loop runs in the calling process, and saves nothing.

    Args:
        model: Already on its device, and not wrapped in DDP. Batches are moved to that device. An engine may
            stand for the model and the optimizer, as in `ElasticLoop(engine, dataset, global_batch_size=8)`. Then
            an item is a dict of one row's columns, or a list of such rows that are always computed together. `loss_fn`
            then has the engine's form, and is optional.
        optimizer: Any torch optimizer that takes dense gradients.
        dataset: Has a length, and is indexed by whole numbers. A `BatchSource` may stand for it, with `steps` and
            no `global_batch_size`. Each of its batches is then cut up as a dataset's would be.
        loss_fn: `loss_fn(model, batch)` returns a micro-batch's summed loss, and its weight: the number of
            samples or tokens in that sum.
        global_batch_size: The samples in one step, over all workers.
        micro_batch_size: Samples in a micro-batch, the unit of work that is dealt to workers. By default an
            eighth of the global batch.
        micro_batch_tokens: Cut micro-batches by a budget of tokens instead. It needs `dataset.lengths`.
        epochs: Passes over the dataset; one, unless this or `steps` is given.
        steps: Train for this many steps instead, into further epochs as needed.
        seed: Fixes the order of samples, and every random draw in loading and computing a micro-batch.
        shuffle: Whether each epoch has an order of its own. If not, the samples come in the dataset's order.
        scheduler: Stepped once after each step.
        collate_fn: Makes a micro-batch from a list of samples. By default it is torch's `default_collate`.
        max_grad_norm: Clip the gradient of the step's mean loss to this norm.
        checkpoint_every: Steps between checkpoints. The end of the loop is always saved.
        checkpoint_minutes: Also save when this long has passed since the last checkpoint.
        deterministic: Give the same bits under any number of workers. See docs/guarantees.md for the cost.
        eval_dataset: Evaluated with `loss_fn` before the first step, after the last, and at `eval_every`.
        eval_every: Steps between evaluations.
        include_frozen: Whether parameters with `requires_grad=False` are saved and sent to workers that join. Turn
            it off only if every worker builds the same ones, as with LoRA on a pretrained model.
        hooks: For Shoal's own recipes. Their interface may change.
    """

    def __init__(
        self,
        model: "nn.Module | Engine",
        optimizer: Any = None,
        dataset: Any = None,
        loss_fn: Callable[[Any, Any], tuple[Tensor, float | Tensor]] | None = None,
        *,
        global_batch_size: int | None = None,
        micro_batch_size: int | None = None,
        micro_batch_tokens: int | None = None,
        epochs: int | None = None,
        steps: int | None = None,
        seed: int = 0,
        shuffle: bool = True,
        scheduler: Scheduler | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        max_grad_norm: float | None = None,
        checkpoint_every: int | None = 100,
        checkpoint_minutes: float | None = None,
        deterministic: bool = False,
        eval_dataset: Any = None,
        eval_every: int | None = None,
        include_frozen: bool = True,
        hooks: Sequence[LoopHook] = (),
    ) -> None:
        check_count("seed", seed, 0)
        _check_one_of(micro_batch_size=micro_batch_size, micro_batch_tokens=micro_batch_tokens)
        _check_one_of(epochs=epochs, steps=steps)
        _check_given(check_count, checkpoint_every=checkpoint_every, eval_every=eval_every)
        _check_given(check_positive, max_grad_norm=max_grad_norm, checkpoint_minutes=checkpoint_minutes)
        self._sharded = not isinstance(model, nn.Module)
        if self._sharded:
            dataset, loss_fn = _engine_arguments(model, optimizer, dataset, loss_fn)
            _refuse_for_engine(scheduler=scheduler, max_grad_norm=max_grad_norm, deterministic=deterministic)
            collate_fn = engine_collator(collate_fn, cut_by_tokens=micro_batch_tokens is not None)
        elif optimizer is None or dataset is None or loss_fn is None:
            raise ConfigError(
                "ElasticLoop takes a model, an optimizer, a dataset and a loss_fn; or an engine and a dataset."
            )

        def batcher(name: str, samples: Any) -> MicroBatcher:
            size = micro_batch_size or math.ceil((global_batch_size or len(samples)) / _DEFAULT_MICRO_BATCHES)
            return MicroBatcher(name, samples, collate_fn, size, micro_batch_tokens)

        self._batcher, self._seed = batcher, int(seed)
        self._source = dataset if isinstance(dataset, BatchSource) else None
        self._identity = {"source": True, "seed": self._seed}  # what must not change when a run resumes
        if self._source is None:
            check_count("global_batch_size", global_batch_size)
            self._data: MicroBatcher | None = batcher("dataset", dataset)
            size, batch, shuffle = len(dataset), int(global_batch_size or 0), bool(shuffle)
            self._order = SampleOrder(size, batch, self._seed, shuffle=shuffle)
            self._identity = {"len(dataset)": size, "global_batch_size": batch, "seed": self._seed, "shuffle": shuffle}
        elif steps is None or global_batch_size is not None or eval_dataset is not None:
            raise ConfigError("With a BatchSource, give steps, and neither global_batch_size nor eval_dataset.")
        self._eval_data = None if eval_dataset is None else batcher("eval_dataset", eval_dataset)
        self._total = int(steps or (epochs or 1) * self._order.steps_per_epoch)
        self._eval_every, self._deterministic, self._hooks = eval_every, deterministic, hooks
        self._position = 0
        self._non_finite = 0  # steps in a row
        self._ended = False
        self._unfinished: tuple[int, int | None] | None = None  # a step whose group broke, and its batch's digest
        self._worker = StandaloneWorker()
        minutes, call = checkpoint_minutes and float(checkpoint_minutes), current_call()
        schedule = Schedule(self._total, checkpoint_every and int(checkpoint_every), minutes, exact=bool(deterministic))
        self._stepper: Stepper
        if isinstance(model, nn.Module):
            assert loss_fn is not None
            self._stepper = replicated = ReplicatedStepper(
                ReplicatedState(model, optimizer, scheduler, include_frozen=include_frozen),
                lambda model, batch: loss_fn(model, to_device(batch, self._stepper.device)),
                max_grad_norm=max_grad_norm,
                exact=deterministic,
                stepwide=loss_fn if isinstance(loss_fn, StepwideLoss) else None,
            )
            if call is not None:
                self._worker = ReplicatedWorker(call, schedule, replicated, self._get_position, self._set_position)
        else:
            from shoal.engine import ShardedStepper

            self._stepper = stepper = ShardedStepper(model, loss_fn, self._total)
            schedule.unit = stepper.unit
            if call is not None:
                self._worker = ShardedWorker(call, schedule, stepper, self._get_position, self._set_position)

    def __len__(self) -> int:
        """The number of steps in the whole run."""
        return self._total

    @property
    def steps_done(self) -> int:
        """How many steps have been committed, which is also the index of the step that is being computed."""
        return self._position

    def __iter__(self) -> Iterator[Step]:
        """Train from where the run has got to, and yield each step once it is committed."""
        with contextlib.suppress(LoopEnded), self._worker.looping(), contextlib.ExitStack() as settings:
            if self._deterministic:
                settings.enter_context(self._worker.pinned_threads())
                settings.enter_context(deterministic_kernels(self._stepper.device))
            while not self._ended:
                try:
                    self._worker.between_steps()
                    group = self._worker.group
                    boundary = self._boundary(group)
                    self._call_hooks("before_step", boundary)
                    if boundary.next_index == self._total:
                        self._worker.finish(self._total)
                        self._ended = True
                        return
                    with preserved_randomness(self._stepper.device):
                        step = self._step(boundary.next_index, group)
                except GroupBroken as error:
                    fault_point("broken")
                    self._worker.on_group_broken(error)
                except LoopEnded:
                    self._ended = True
                    raise
                else:
                    yield step

    def _step(self, index: int, group: Group) -> Step:
        stepper, source, place = self._stepper, self._source, self._stepper.place(group)
        with self._worker.at_rest(computing=False):
            initial_eval_loss = self._evaluate(group) if index == 0 else None
            started, turn = time.perf_counter(), Turn(index, group, self._worker, stepper)
            batch: Sequence[Any] = ()
            if source is None:
                data, samples = self._data, self._order.samples(index)
            else:
                self._worker.await_state()
                batch = self._call(source.batch, turn)
                data, samples = self._batcher("batch", batch) if len(batch) else None, list(range(len(batch)))
        assignment = None if data is None else self._assignment(data, data.split(samples), index, group)
        gradients = self._compute_and_commit(turn, group, assignment, batch)

        # The step is committed, so every worker does the rest, whatever becomes of the others.
        with self._worker.changing_state():
            seed_everything(derive_seed(self._seed, index, "update"), stepper.device)
            if gradients.usable:
                stepper.apply_gradients()
                for hook in self._hooks:
                    hook.updated(gradients.weight)
            else:
                stepper.skip_gradients()
            self._position, seconds = index + 1, time.perf_counter() - started
        if assignment is not None:
            self._record_problems(gradients, index, assignment)
        eval_loss = None
        if self._position == self._total or (self._eval_every and self._position % self._eval_every == 0):
            eval_loss = self._evaluate_committed(group)
        return Step(
            index=index,
            epoch=0 if source is not None else index // self._order.steps_per_epoch,
            loss=gradients.loss,
            weight=gradients.weight,
            grad_norm=gradients.norm,
            sample_ids=samples,
            world_size=place.workers,
            seconds=seconds,
            skipped=not gradients.usable,
            eval_loss=eval_loss,
            initial_eval_loss=initial_eval_loss,
        )

    def _compute_and_commit(
        self, turn: Turn, group: Group, assignment: Assignment | None, batch: Sequence[Any]
    ) -> Gradients:
        """`batch` is the source's, if there is one. It may differ from the one in an earlier attempt at the step."""
        unfinished, self._unfinished = self._unfinished, None
        gradients, contribution = NO_GRADIENTS, Contribution()
        try:
            if assignment is not None:
                resumes = (
                    unfinished is not None and unfinished[1] is not None and unfinished == (turn.index, digest(batch))
                )
                assignment = dataclasses.replace(assignment, resumes=resumes)
                with self._worker.at_rest(computing=True):
                    gradients, contribution = self._stepper.compute_gradients(assignment, group)
            fault_point("reduced", self._stepper)
            self._check_finite(gradients, turn.index)
            if self._source is not None:
                self._call(self._source.computed, turn)
            for hook in self._hooks:
                hook.counted(contribution.micro_batches)
            self._call_hooks("computed", turn)
            self._worker.commit(turn.index, gradients, contribution)
        except BaseException as error:
            self._stepper.discard_gradients()
            if isinstance(error, GroupBroken) and assignment is not None:
                self._unfinished = turn.index, digest(batch)
            raise
        return gradients

    def _assignment(self, data: MicroBatcher, parts: list[list[int]], seed_label: object, group: Group) -> Assignment:
        worker = self._worker

        def begin(index: int) -> None:
            worker.mark_progress()
            fault_point("micro_batch", self._stepper)
            seed_everything(derive_seed(self._seed, seed_label, index), self._stepper.device)
            for hook in self._hooks:
                hook.begin_micro_batch(index)

        return Assignment(
            costs=[data.cost(part) for part in parts],
            place=self._stepper.place(group),
            begin=begin,
            load=lambda index: data.load(parts[index]),
            check=lambda: worker.check(group_lost=True),
            await_state=worker.await_state,
            late_s=worker.late_s,
        )

    def _boundary(self, group: Group) -> StepBoundary:
        return StepBoundary(
            self._position,
            group,
            self._worker,
            self._stepper,
            evaluate=lambda: self._evaluate(group),
            compute=lambda dataset, batches: self._mean_loss(self._batcher("dataset", dataset), batches, group),
        )

    def _call(self, method: Callable[[Turn], _Result], turn: Turn) -> _Result:
        """Call a method of the source or of a hook. If it raises one of Shoal's errors, the run saves and fails."""
        try:
            return method(turn)
        except ShoalError as error:
            self._worker.halt(error)

    def _call_hooks(self, method: str, turn: Turn) -> None:
        for hook in self._hooks:
            self._call(getattr(hook, method), turn)

    def _evaluate_committed(self, group: Group) -> float | None:
        """A committed step must be yielded even if the group breaks. A worker with the whole model then works alone."""
        if (self._source is not None or self._eval_data is not None) and not self._worker.agrees_with_replicas():
            return None
        with contextlib.suppress(GroupBroken):
            self._call_hooks("before_evaluation", self._boundary(group))
            with contextlib.suppress(GroupBroken):
                return self._evaluate(group)
            return None if self._sharded else self._evaluate(GroupOfOne(), group_lost=True)
        return None

    def _evaluate(self, group: Group, *, group_lost: bool = False) -> float | None:
        self._worker.await_state()
        loss, turn = None, Turn(self._position, group, self._worker, self._stepper, group_lost=group_lost)
        self._call_hooks("evaluating", turn)
        if self._source is not None:
            self._call(self._source.evaluate, turn)
        if (data := self._eval_data) is not None:
            order = SampleOrder(len(data.dataset), self._order.batch_size, 0, shuffle=False)
            loss = self._mean_loss(data, map(order.samples, range(order.steps_per_epoch)), group)
        self._call_hooks("evaluated", turn)
        return loss

    def _mean_loss(self, data: MicroBatcher, batches: Iterable[Sequence[int]], group: Group) -> float:
        parts = [part for batch in batches for part in data.split(batch)]
        return self._stepper.evaluate(self._assignment(data, parts, "evaluation", group), group)

    def _check_finite(self, gradients: Gradients, index: int) -> None:
        """Every worker has the same figures, so all raise or none does."""
        if gradients.weight and not gradients.usable and self._non_finite + 1 >= _NON_FINITE_LIMIT:
            raise NonFiniteLossError(
                f"The loss or its gradient has not been finite for {self._non_finite + 1} steps in a row (now loss "
                f"{gradients.loss}, gradient norm {gradients.norm}, at step index {index}). None of them reached "
                "the weights. Lower the learning rate, and check the data for NaN."
            )

    def _record_problems(self, gradients: Gradients, index: int, assignment: Assignment) -> None:
        if gradients.usable:
            self._non_finite = 0
        else:
            self._non_finite += bool(gradients.weight)
            why = f"loss {gradients.loss}, gradient norm {gradients.norm}" if gradients.weight else "its weight is 0"
            self._worker.warn("step_skipped", f"Step index {index} was skipped, leaving the weights alone: {why}.")
        if index == 0 and assignment.count < assignment.place.data_size and self._source is None:
            self._worker.warn(
                "workers_idle",
                f"The first step has {assignment.count} micro-batches for {assignment.place.workers} workers, so some "
                "sit idle. Use smaller micro-batches or a larger batch.",
            )

    def _get_position(self) -> State:
        """The loop's own part of the state that is saved and sent to other workers. The stepper has the rest."""
        of_hooks = {key: value for hook in self._hooks for key, value in hook.state_dict().items()}
        return {"step": self._position, "non_finite": self._non_finite, "order": self._identity, **of_hooks}

    def _set_position(self, state: State) -> None:
        ours, theirs = self._identity, state["order"]
        changes = [f"{name} was {was} and is {ours.get(name)}" for name, was in theirs.items() if was != ours.get(name)]
        if state["step"] > self._total:
            changes.append(f"it has done {state['step']} steps and is to do {self._total}")
        if changes:
            raise ConfigError(
                f"This run was started with other settings: {'; '.join(changes)}. "
                "Restore them, or start a run under another name."
            )
        self._position, self._non_finite = state["step"], state["non_finite"]
        for hook in self._hooks:
            hook.load_state_dict(state)


def _engine_arguments(model: object, *arguments: Any) -> tuple[Any, Any]:
    """The dataset and the loss. An engine takes no optimizer, so they may each come one place sooner."""
    from shoal.engine import Engine  # only now, since it imports transformers

    if not isinstance(model, Engine):
        raise ConfigError(f"ElasticLoop trains a torch.nn.Module or an engine, not a {type(model).__name__}.")
    given = [argument for argument in arguments if argument is not None]
    if not 1 <= len(given) <= 2 or isinstance(given[0], torch.optim.Optimizer):
        raise ConfigError("An engine has its own optimizer. Write ElasticLoop(engine, dataset, global_batch_size=...).")
    return given[0], given[1] if len(given) == 2 else None


def _refuse_for_engine(*, deterministic: bool, **settings: object) -> None:
    if deterministic:
        raise ConfigError("deterministic=True needs every worker to hold the whole model. Leave it off with an engine.")
    if given := [name for name, value in settings.items() if value is not None]:
        raise ConfigError(
            f"With an engine, leave out {given[0]}. Its OptimizerConfig has the schedule and the clipping."
        )


def _check_given(check: Callable[[str, object], None], **values: object) -> None:
    for name, value in values.items():
        if value is not None:
            check(name, value)


def _check_one_of(**counts: int | None) -> None:
    _check_given(check_count, **counts)
    if None not in counts.values():
        raise ConfigError(f"Give {' or '.join(counts)}, not both.")
