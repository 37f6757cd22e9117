"""`ElasticLoop`: training steps as transactions."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor, nn

from shoal._base import check_count, check_positive, fault_point
from shoal._step import (
    NOTHING,
    Alone,
    Assignment,
    Gradients,
    Group,
    GroupBroken,
    Place,
    ReplicatedEngine,
    Scheduler,
    Stepper,
    StepwideLoss,
    balance,
)
from shoal.engine import collate_rows
from shoal.errors import ConfigError, NonFiniteLossError, ShoalError
from shoal.train._loop.batch_source import BatchSource, Turn
from shoal.train._loop.batches import MicroBatcher, Order
from shoal.train._loop.join_and_commit import LoopEnded, Solo
from shoal.train._loop.randomness import derive_seed, deterministic_kernels, preserved_randomness, seed_everything
from shoal.train._loop.state_owner import ShardedMember, WholeMember
from shoal.train._loop.state_transfer import State
from shoal.train._messages import Schedule
from shoal.train._worker import current_call, to_device

if TYPE_CHECKING:
    from shoal.engine import Engine

_NON_FINITE_LIMIT = 3
_DEFAULT_MICRO_BATCHES = 8
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Step:
    """A committed step. But for `seconds`, it is the same on every worker.

    Attributes:
        index: Counted from 0.
        epoch: Counted from 0.
        loss: The sum of the micro-batches' losses over the sum of their weights, before the update.
        weight: The sum of the weights.
        grad_norm: The gradient's norm before clipping.
        sample_ids: The dataset indices of the whole global batch; with a source, places in its batch.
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
            items are dicts of one row's columns, and `loss_fn` is the engine's, and optional.
        dataset: Has a length, and is indexed by whole numbers. A `BatchSource` may stand for it, with `steps` and
            no `global_batch_size`. Each of its batches is then cut up as a dataset's would be.
        loss_fn: `loss_fn(model, batch)` returns a micro-batch's summed loss, and its weight: the number of
            samples or tokens in that sum.
        micro_batch_size: Samples in a micro-batch, the unit of work that is dealt to workers. By default an
            eighth of the global batch.
        micro_batch_tokens: Cut micro-batches by a budget of tokens instead. It needs `dataset.lengths`.
        epochs: Passes over the dataset; one, unless this or `steps` is given.
        steps: Train for this many steps instead, into further epochs as needed.
        seed: Fixes the order of samples, and every random draw in loading and computing a micro-batch.
        scheduler: Stepped once after each step.
        checkpoint_every: Steps between checkpoints. The end of the loop is always saved.
        checkpoint_minutes: Also save when this long has passed since the last checkpoint.
        deterministic: Give the same bits under any number of workers. See docs/guarantees.md for the cost.
        eval_dataset: Evaluated with `loss_fn` before the first step, after the last, and at `eval_every`.
        include_frozen: Whether parameters with `requires_grad=False` are saved and handed over. Turn it off
            only if every worker builds the same ones, as with LoRA on a pretrained model.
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
    ) -> None:
        check_count("seed", seed, 0)
        _check_one_of(micro_batch_size=micro_batch_size, micro_batch_tokens=micro_batch_tokens)
        _check_one_of(epochs=epochs, steps=steps)
        _check_given(check_count, checkpoint_every=checkpoint_every, eval_every=eval_every)
        _check_given(check_positive, max_grad_norm=max_grad_norm, checkpoint_minutes=checkpoint_minutes)
        if sharded := _is_engine(model):
            dataset, loss_fn = _after_engine(optimizer, dataset, loss_fn)
            _refuse_for_engine(scheduler=scheduler, max_grad_norm=max_grad_norm, deterministic=deterministic)
            collate_fn = collate_fn or collate_rows
        elif optimizer is None or dataset is None or loss_fn is None:
            raise ConfigError(
                "ElasticLoop takes a model, an optimizer, a dataset and a loss_fn; or an engine and a dataset."
            )

        def batcher(name: str, samples: Any) -> MicroBatcher:
            size = micro_batch_size or math.ceil((global_batch_size or len(samples)) / _DEFAULT_MICRO_BATCHES)
            return MicroBatcher(name, samples, collate_fn, size, micro_batch_tokens)

        self._batcher = batcher
        self._source = dataset if isinstance(dataset, BatchSource) else None
        if self._source is None:
            check_count("global_batch_size", global_batch_size)
            self._data = batcher("dataset", dataset)
            self._order = Order(len(dataset), int(global_batch_size or 0), int(seed), shuffle=bool(shuffle))
        elif steps is None or global_batch_size is not None or eval_dataset is not None:
            raise ConfigError("With a BatchSource, give steps, and neither global_batch_size nor eval_dataset.")
        self._held_out = None if eval_dataset is None else batcher("eval_dataset", eval_dataset)
        self._seed, self._total = int(seed), int(steps or (epochs or 1) * self._order.steps_per_epoch)
        self._eval_every, self._deterministic = eval_every, deterministic
        self._position = 0
        self._non_finite = 0  # steps in a row
        self._ended = False
        self._sharded, self._peers = sharded, Solo()
        minutes, call = checkpoint_minutes and float(checkpoint_minutes), current_call()
        schedule = Schedule(self._total, checkpoint_every and int(checkpoint_every), minutes)
        self._engine: Stepper
        if isinstance(model, nn.Module):
            assert loss_fn is not None
            self._engine = whole = ReplicatedEngine(
                model,
                optimizer,
                scheduler,
                lambda model, batch: loss_fn(model, to_device(batch, self._engine.device)),
                max_grad_norm=max_grad_norm,
                exact=deterministic,
                include_frozen=include_frozen,
                stepwide=loss_fn if isinstance(loss_fn, StepwideLoss) else None,
            )
            if call is not None:
                self._peers = WholeMember(call, schedule, whole, self._get_position, self._set_position)
        else:
            from shoal.engine import ShardedStepper

            self._engine = stepper = ShardedStepper(model, loss_fn, self._total)
            schedule.unit = stepper.unit
            if call is not None:
                self._peers = ShardedMember(call, schedule, stepper, self._get_position, self._set_position)

    def __len__(self) -> int:
        """The number of steps in the whole run."""
        return self._total

    @property
    def steps_done(self) -> int:
        """How many steps have been committed, which is also the index of the step that is being computed."""
        return self._position

    def __iter__(self) -> Iterator[Step]:
        kernels = self._reproducible() if self._deterministic else contextlib.nullcontext()
        with contextlib.suppress(LoopEnded), self._peers.looping(), kernels:
            while not self._ended:
                try:
                    self._peers.between_steps()
                    if (index := self._next_index(self._peers.group)) == self._total:
                        self._peers.finish(self._total)
                        self._ended = True
                        return
                    with preserved_randomness(self._engine.device):
                        step = self._step(index, self._peers.group)
                except GroupBroken as error:
                    self._peers.broke(error)
                except LoopEnded:
                    self._ended = True
                    raise
                else:
                    yield step

    def _next_index(self, group: Group) -> int:
        """A swarm's loop may leave steps out."""
        return self._position

    def _applied(self, gradients: Gradients) -> None:
        pass

    def _step(self, index: int, group: Group) -> Step:
        engine, source, place = self._engine, self._source, self._engine.place(group)
        initial_eval_loss = self._evaluate(group) if index == 0 else None
        started = time.perf_counter()
        data, samples = self._batch(index, group)
        assignment = None if data is None else self._share(data, data.split(samples), index, group)
        gradients = NOTHING if assignment is None else engine.compute_gradients(assignment, group)
        try:
            fault_point("reduced")
            usable = self._judge(gradients, index)
            if source is not None:
                self._ask(source.computed, index, group)
            self._peers.commit(index)
        except BaseException:
            engine.discard_gradients()
            raise

        # Committed: every member does the rest, whatever becomes of the others.
        with self._peers.changing_state():
            seed_everything(derive_seed(self._seed, index, "update"), engine.device)
            if usable:
                engine.apply_gradients()
                self._applied(gradients)
            else:
                engine.skip_gradients()
            self._position, seconds = index + 1, time.perf_counter() - started
        if assignment is not None:
            self._note(gradients, index, usable, assignment.count, place)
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
            skipped=not usable,
            eval_loss=eval_loss,
            initial_eval_loss=initial_eval_loss,
        )

    def _batch(self, index: int, group: Group) -> tuple[MicroBatcher | None, list[int]]:
        if self._source is None:
            return self._data, self._order.samples(index)
        batch = self._ask(self._source.batch, index, group)
        return self._batcher("batch", batch) if len(batch) else None, list(range(len(batch)))

    def _ask(self, method: Callable[[Turn], _Result], index: int, group: Group, *, orphaned: bool = False) -> _Result:
        try:
            return method(Turn(index, group, self._peers, self._engine, orphaned=orphaned))
        except ShoalError as error:
            self._peers.halt(error)

    def _share(self, data: MicroBatcher, parts: list[list[int]], label: object, group: Group) -> Assignment:
        def begin(index: int) -> None:
            self._peers.mark_progress()
            seed_everything(derive_seed(self._seed, label, index), self._engine.device)

        data_rank, data_size, _ = self._engine.place(group)
        mine = balance([data.cost(part) for part in parts], data_size)[data_rank]
        return Assignment(len(parts), mine, begin, lambda index: data.load(parts[index]))

    def _evaluate_committed(self, group: Group) -> float | None:
        """The step is yielded whatever becomes of the group."""
        with contextlib.suppress(GroupBroken):
            return self._evaluate(group)
        with contextlib.suppress(GroupBroken):
            return None if self._sharded else self._evaluate(Alone(), orphaned=True)
        return None

    def _evaluate(self, group: Group, *, orphaned: bool = False) -> float | None:
        if self._source is not None:
            self._ask(self._source.evaluate, self._position, group, orphaned=orphaned)
        if (data := self._held_out) is None:
            return None
        order = Order(len(data), self._order.batch_size, 0, shuffle=False)
        parts = [part for batch in range(order.steps_per_epoch) for part in data.split(order.samples(batch))]
        return self._engine.evaluate(self._share(data, parts, "evaluation", group), group)

    def _judge(self, gradients: Gradients, index: int) -> bool:
        """Whether the step may reach the weights. Every worker has the same figures, so all agree."""
        if gradients.usable or not gradients.weight:
            return gradients.usable
        if self._non_finite + 1 >= _NON_FINITE_LIMIT:
            raise NonFiniteLossError(
                f"The loss or its gradient has not been finite for {self._non_finite + 1} steps in a row (now loss "
                f"{gradients.loss}, gradient norm {gradients.norm}, at step index {index}). None of them reached "
                "the weights. Lower the learning rate, and check the data for NaN."
            )
        return False

    def _note(self, gradients: Gradients, index: int, usable: bool, micro_batches: int, place: Place) -> None:
        if usable:
            self._non_finite = 0
        else:
            self._non_finite += bool(gradients.weight)
            why = f"loss {gradients.loss}, gradient norm {gradients.norm}" if gradients.weight else "its weight is 0"
            self._peers.warn("step_skipped", f"Step index {index} was skipped, leaving the weights alone: {why}.")
        if index == 0 and micro_batches < place.data_size and self._source is None:
            self._peers.warn(
                "workers_idle",
                f"The first step has {micro_batches} micro-batches for {place.workers} workers, so some "
                "sit idle. Use smaller micro-batches or a larger batch.",
            )

    @contextlib.contextmanager
    def _reproducible(self) -> Iterator[None]:
        with self._peers.pinned_threads(), deterministic_kernels(self._engine.device):
            yield

    def _identity(self) -> dict[str, int]:
        return self._order.identity() if self._source is None else {"source": True, "seed": self._seed}

    def _get_position(self) -> State:
        return {"step": self._position, "non_finite": self._non_finite, "order": self._identity()}

    def _set_position(self, state: State) -> None:
        ours, theirs = self._identity(), state["order"]
        changes = [f"{name} was {was} and is {ours.get(name)}" for name, was in theirs.items() if was != ours.get(name)]
        if state["step"] > self._total:
            changes.append(f"it has done {state['step']} steps and is to do {self._total}")
        if changes:
            raise ConfigError(
                f"This run was started with other settings: {'; '.join(changes)}. "
                "Restore them, or start a run under another name."
            )
        self._position, self._non_finite = state["step"], state["non_finite"]


def _is_engine(model: object) -> bool:
    if isinstance(model, nn.Module):
        return False
    from shoal.engine import Engine  # only now, since it imports transformers

    if not isinstance(model, Engine):
        raise ConfigError(f"ElasticLoop trains a torch.nn.Module or an engine, not a {type(model).__name__}.")
    return True


def _after_engine(*arguments: Any) -> tuple[Any, Any]:
    """The dataset and the loss, whether or not the optimizer's place was left empty."""
    given = [argument for argument in arguments if argument is not None]
    if not 1 <= len(given) <= 2 or isinstance(given[0], torch.optim.Optimizer):
        raise ConfigError("An engine has its own optimizer. Write ElasticLoop(engine, dataset, global_batch_size=...).")
    return given[0], given[1] if len(given) == 2 else None


def _refuse_for_engine(*, deterministic: bool, **settings: object) -> None:
    if deterministic:
        raise ConfigError("deterministic=True needs every worker to hold the whole model. Leave it off with an engine.")
    for name, value in settings.items():
        if value is not None:
            raise ConfigError(
                f"With an engine, leave out {name}. Its OptimizerConfig has the schedule and the clipping."
            )


def _check_given(check: Callable[[str, object], None], **values: object) -> None:
    for name, value in values.items():
        if value is not None:
            check(name, value)


def _check_one_of(**counts: int | None) -> None:
    _check_given(check_count, **counts)
    if None not in counts.values():
        raise ConfigError(f"Give {' or '.join(counts)}, not both.")
