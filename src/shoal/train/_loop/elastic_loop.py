"""`ElasticLoop`: training steps as transactions."""

import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from torch import Tensor, nn

from shoal._base import check_count, check_positive, counted, fault_point
from shoal._step import (
    NO_GRADIENTS,
    Assignment,
    Contribution,
    Evaluation,
    Gradients,
    Group,
    GroupBroken,
    GroupOfOne,
    ReplicatedState,
    ReplicatedStepper,
    Scheduler,
    Stepper,
    StepwideLoss,
    UserState,
)
from shoal.engine import engine_collator
from shoal.errors import ConfigError, NonFiniteLossError, ShoalError, UsageError
from shoal.train._loop.arguments import (
    check_given,
    check_one_of,
    engine_arguments,
    refuse_changing_data,
    refuse_for_engine,
    refuse_for_source,
)
from shoal.train._loop.batch_digest import digest
from shoal.train._loop.batch_source import BatchSource, Turn
from shoal.train._loop.hooks import LoopHook, StepBoundary
from shoal.train._loop.join_and_commit import LoopEnded, StandaloneWorker
from shoal.train._loop.loader_pool import LoaderPool
from shoal.train._loop.loader_process import Request
from shoal.train._loop.micro_batcher import MicroBatcher
from shoal.train._loop.randomness import derive_seed, deterministic_kernels, preserved_randomness, seed_everything
from shoal.train._loop.replicated_worker import ReplicatedWorker
from shoal.train._loop.sample_order import SampleOrder
from shoal.train._loop.sharded_user_state import UserStateHook
from shoal.train._loop.sharded_worker import ShardedWorker
from shoal.train._loop.state_transfer import State
from shoal.train._loop.step import Step
from shoal.train._messages import Schedule
from shoal.train._worker import current_call, to_device

if TYPE_CHECKING:
    from shoal.engine import Engine

_NON_FINITE_LIMIT = 3
_DEFAULT_MICRO_BATCHES = 8
_Result = TypeVar("_Result")
_Returned = tuple[Tensor, float | Tensor] | tuple[Tensor, float | Tensor, Mapping[str, float | Tensor]]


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
            samples or tokens in that sum. It may also return a dict of further sums, such as the number of right
            answers, for `Step.metrics` and `Step.eval_metrics`.
        global_batch_size: The samples in one step, over all workers.
        micro_batch_size: Samples in a micro-batch, the unit of work that is dealt to workers. By default an
            eighth of the global batch.
        micro_batch_tokens: Cut micro-batches by a budget of tokens instead. It needs `dataset.lengths`.
        epochs: Passes over the dataset; one, unless this or `steps` is given.
        steps: Train for this many steps instead, into further epochs as needed.
        seed: Fixes the order of samples, and every random draw in loading and computing a micro-batch.
        shuffle: Whether each epoch has an order of its own. If not, the samples come in the dataset's order.
        drop_last: Leave out the samples at the end of each epoch that fill no whole global batch.
        scheduler: Stepped once after each step.
        collate_fn: Makes a micro-batch from a list of samples. By default it is torch's `default_collate`.
        loader_workers: How many processes each worker forks to load its micro-batches ahead. They draw the same
            random numbers as the worker would.
        state: Objects with `state_dict` and `load_state_dict`, by name, that are saved and sent to workers that join:
            an average of the weights, say, or a counter. Change them in the loop's body, alike on every worker. If
            one is a `torch.amp.GradScaler`, the loop scales the loss with it, and updates it.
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
        loss_fn: Callable[[Any, Any], _Returned] | None = None,
        *,
        global_batch_size: int | None = None,
        micro_batch_size: int | None = None,
        micro_batch_tokens: int | None = None,
        epochs: int | None = None,
        steps: int | None = None,
        seed: int = 0,
        shuffle: bool = True,
        drop_last: bool = False,
        scheduler: Scheduler | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        loader_workers: int = 0,
        state: Mapping[str, Any] | None = None,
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
        check_count("loader_workers", loader_workers, 0)
        check_one_of(micro_batch_size=micro_batch_size, micro_batch_tokens=micro_batch_tokens)
        check_one_of(epochs=epochs, steps=steps)
        check_given(check_count, checkpoint_every=checkpoint_every, eval_every=eval_every)
        check_given(check_positive, max_grad_norm=max_grad_norm, checkpoint_minutes=checkpoint_minutes)
        self._user_state = UserState(state)
        self._sharded = not isinstance(model, nn.Module)
        if self._sharded:
            dataset, loss_fn = engine_arguments(model, optimizer, dataset, loss_fn)
            refuse_for_engine(scheduler=scheduler, max_grad_norm=max_grad_norm, deterministic=deterministic)
            collate_fn = engine_collator(collate_fn, cut_by_tokens=micro_batch_tokens is not None)
            hooks = [*hooks, UserStateHook(self._user_state)]
        elif optimizer is None or dataset is None or loss_fn is None:
            raise ConfigError(
                "ElasticLoop takes a model, an optimizer, a dataset and a loss_fn; or an engine and a dataset."
            )

        def batcher(name: str, samples: Any) -> MicroBatcher:
            size = micro_batch_size or math.ceil((global_batch_size or len(samples)) / _DEFAULT_MICRO_BATCHES)
            return MicroBatcher(name, samples, collate_fn, size, micro_batch_tokens)

        self._batcher, self._seed = batcher, int(seed)
        self._source = dataset if isinstance(dataset, BatchSource) else None
        # This is what must not change when a run resumes.
        self._identity: dict[str, int] = {"seed": self._seed, "drop_last": bool(drop_last)}
        if self._source is None:
            check_count("global_batch_size", global_batch_size)
            self._data = batcher("dataset", dataset)
            size, batch, shuffle = len(dataset), int(global_batch_size or 0), bool(shuffle)
            if drop_last and size < batch:
                raise ConfigError(
                    f"drop_last=True leaves nothing to train on: dataset has {size} samples, and global_batch_size is "
                    f"{batch}. Use a smaller batch."
                )
            self._order = SampleOrder(size, batch, self._seed, shuffle=shuffle, drop_last=bool(drop_last))
            self._identity = {"len(dataset)": size, "global_batch_size": batch, **self._identity, "shuffle": shuffle}
        else:
            has_batch_settings = global_batch_size is not None or eval_dataset is not None
            refuse_for_source(
                steps=steps, has_batch_settings=has_batch_settings, drop_last=drop_last, loader_workers=loader_workers
            )
            self._identity = {"source": True, **self._identity}
        self._eval_data = None if eval_dataset is None else batcher("eval_dataset", eval_dataset)
        self._loaders: LoaderPool | None = None
        if loader_workers:
            refuse_changing_data(self._user_state, dataset=dataset, eval_dataset=eval_dataset, collate_fn=collate_fn)
            batchers = [one for one in (self._data, self._eval_data) if one is not None]
            self._loaders = LoaderPool(int(loader_workers), batchers, lambda text: self._worker.loader_died(text))
        self._total = int(steps or (epochs or 1) * self._order.steps_per_epoch)
        self._eval_every, self._deterministic, self._hooks = eval_every, deterministic, hooks
        self._position = 0
        self._non_finite = 0  # steps in a row
        self._ended = self._in_body = False
        self._loaded_as_finished = False
        self._unfinished: tuple[int, int | None] | None = None  # a step whose group broke, and its batch's digest
        self._worker = StandaloneWorker()
        minutes, call = checkpoint_minutes and float(checkpoint_minutes), current_call()
        schedule = Schedule(self._total, checkpoint_every and int(checkpoint_every), minutes, exact=bool(deterministic))
        self._stepper: Stepper
        if isinstance(model, nn.Module):
            assert loss_fn is not None
            self._stepper = replicated = ReplicatedStepper(
                ReplicatedState(model, optimizer, scheduler, self._user_state, include_frozen=include_frozen),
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

    def finish(self) -> None:
        """End the loop for good after this step, as for early stopping. Call it in the loop's body.

        It ends the loop on every worker, even if only one calls it. The body runs to its end, and then the step is
        saved. Unlike after a `break`, a rerun or a restart takes no more steps, and goes to the code after the loop.
        """
        if not self._in_body:
            raise UsageError("Call loop.finish() in the body of the `for` loop, in place of `break`.")
        self._worker.ask_to_end_at(self._position)

    def __iter__(self) -> Iterator[Step]:
        """Train from where the run has got to, and yield each step once it is committed."""
        with contextlib.suppress(LoopEnded), self._worker.looping(), contextlib.ExitStack() as settings:
            if self._deterministic:
                settings.enter_context(self._worker.pinned_threads())
                settings.enter_context(deterministic_kernels(self._stepper.device))
            if self._loaders is not None:
                settings.enter_context(self._loaders.running())
            while not self._ended:
                try:
                    self._worker.between_steps()
                    group = self._worker.group
                    boundary = self._boundary(group)
                    self._call_hooks("before_step", boundary)
                    if (is_finished := self._is_finished) or boundary.next_index == self._total:
                        self._end(is_finished=is_finished)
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
                    self._in_body = True
                    try:
                        yield step
                    finally:
                        self._in_body = False

    @property
    def _is_finished(self) -> bool:
        """Whether some worker has called `finish` at the present step, in this run or in the one that it resumes."""
        return self._loaded_as_finished or self._worker.ends_at == self._position

    def _end(self, *, is_finished: bool) -> None:
        self._worker.finish(self._position if is_finished else self._total)
        self._ended = True
        if is_finished:
            text = f"finish() has ended the loop after {counted(self._position, 'step')}. This run takes no more."
            self._worker.warn("loop_finished", text, is_warning=False)

    def _step(self, index: int, group: Group) -> Step:
        stepper, source, place = self._stepper, self._source, self._stepper.place(group)
        with self._worker.at_rest(computing=False):
            before = self._evaluate(group) if index == 0 else None
            started, turn = time.perf_counter(), Turn(index, group, self._worker, stepper)
            batch: Sequence[Any] = ()
            data: MicroBatcher | None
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
        if self._user_state.objects:
            self._worker.owes_body()
        if assignment is not None:
            self._record_problems(gradients, index, assignment)
        after = None
        if self._position == self._total or (self._eval_every and self._position % self._eval_every == 0):
            after = self._evaluate_committed(group)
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
            eval_loss=None if after is None else after.loss,
            initial_eval_loss=None if before is None else before.loss,
            metrics=dict(gradients.metrics),
            eval_metrics={} if after is None else after.metrics,
            initial_eval_metrics={} if before is None else before.metrics,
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
            self._call_hooks("computed", turn)
            self._worker.commit(turn.index, gradients, contribution)
        except BaseException as error:
            self._stepper.discard_gradients()
            if isinstance(error, GroupBroken) and assignment is not None:
                self._unfinished = turn.index, digest(batch)
            raise
        return gradients

    def _assignment(self, data: MicroBatcher, parts: list[list[int]], label: int | str, group: Group) -> Assignment:
        """`label` is the step's index, or else names what the micro-batches are for. Their seeds follow from it."""
        worker = self._worker

        def begin(index: int) -> None:
            worker.mark_progress()
            fault_point("micro_batch", self._stepper)
            seed_everything(derive_seed(self._seed, label, index), self._stepper.device)

        assignment = Assignment(
            costs=[data.cost(part) for part in parts],
            place=self._stepper.place(group),
            begin=begin,
            load=lambda index: data.load(parts[index]),
            check=lambda: worker.check(group_lost=True),
            await_state=worker.await_state,
            late_s=worker.late_s,
        )
        if (loaders := self._loaders) is None or not loaders.serves(data):
            return assignment
        following = self._likely_requests(label + 1 if isinstance(label, int) else self._position, assignment, group)
        return dataclasses.replace(
            assignment,
            expect=lambda mine: loaders.expect([*self._requests(data, parts, label, mine), *following]),
            load=lambda index: loaders.load(*self._requests(data, parts, label, [index])),
        )

    def _requests(
        self, data: MicroBatcher, parts: list[list[int]], label: int | str, indices: Iterable[int]
    ) -> list[Request]:
        return [Request(data.name, derive_seed(self._seed, label, index), tuple(parts[index])) for index in indices]

    def _likely_requests(self, step: int, present: Assignment, group: Group) -> list[Request]:
        """What this worker will probably load in a step that is yet to come."""
        if step >= self._total:
            return []
        parts = self._data.split(self._order.samples(step))
        coming = dataclasses.replace(present, costs=[self._data.cost(part) for part in parts])
        return self._requests(self._data, parts, step, self._stepper.likely_share(coming, group))

    def _boundary(self, group: Group) -> StepBoundary:
        return StepBoundary(
            self._position,
            group,
            self._worker,
            self._stepper,
            evaluate=lambda: None if (evaluation := self._evaluate(group)) is None else evaluation.loss,
            compute=lambda dataset, batches: self._measure(self._batcher("dataset", dataset), batches, group),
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

    def _evaluate_committed(self, group: Group) -> Evaluation | None:
        """A committed step must be yielded even if the group breaks. A worker with the whole model then works alone."""
        if (self._source is not None or self._eval_data is not None) and not self._worker.agrees_with_replicas():
            return None
        with contextlib.suppress(GroupBroken):
            self._call_hooks("before_evaluation", self._boundary(group))
            with contextlib.suppress(GroupBroken):
                return self._evaluate(group)
            return None if self._sharded else self._evaluate(GroupOfOne(), group_lost=True)
        return None

    def _evaluate(self, group: Group, *, group_lost: bool = False) -> Evaluation | None:
        self._worker.await_state()
        turn = Turn(self._position, group, self._worker, self._stepper, group_lost=group_lost)
        if self._source is not None:
            self._call(self._source.evaluate, turn)
        if (data := self._eval_data) is None:
            return None
        order = SampleOrder(len(data.dataset), self._order.batch_size, 0, shuffle=False)
        evaluation = self._measure(data, map(order.samples, range(order.steps_per_epoch)), group)
        for hook in self._hooks:
            self._call(functools.partial(hook.evaluated, evaluation=evaluation), turn)
        return evaluation

    def _measure(self, data: MicroBatcher, batches: Iterable[Sequence[int]], group: Group) -> Evaluation:
        parts = [part for batch in batches for part in data.split(batch)]
        return self._stepper.evaluate(self._assignment(data, parts, "evaluation", group), group)

    def _check_finite(self, gradients: Gradients, index: int) -> None:
        """Every worker has the same figures, so all raise or none does."""
        if gradients.is_faulty and self._non_finite + 1 >= _NON_FINITE_LIMIT:
            raise NonFiniteLossError(
                f"The loss or its gradient has not been finite for {self._non_finite + 1} steps in a row (now loss "
                f"{gradients.loss}, gradient norm {gradients.norm}, at step index {index}). None of them reached "
                "the weights. Lower the learning rate, and check the data for NaN."
            )

    def _record_problems(self, gradients: Gradients, index: int, assignment: Assignment) -> None:
        if gradients.usable:
            self._non_finite = 0
        elif gradients.overflowed:
            text = f"Step index {index} was skipped, since its scaled gradient overflowed. The scale is now lower."
            self._worker.warn("step_skipped", text, is_warning=False)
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
        own = {"step": self._position, "finished": self._is_finished, "non_finite": self._non_finite}
        return {**own, "order": self._identity, **of_hooks}

    def _set_position(self, state: State) -> None:
        ours, theirs = self._identity, {"drop_last": False, **state["order"]}
        changes = [f"{name} was {was} and is {ours.get(name)}" for name, was in theirs.items() if was != ours.get(name)]
        if state["step"] > self._total:
            changes.append(f"it has done {state['step']} steps and is to do {self._total}")
        if changes:
            raise ConfigError(
                f"This run was started with other settings: {'; '.join(changes)}. "
                "Restore them, or start a run under another name."
            )
        self._position, self._non_finite = state["step"], state["non_finite"]
        self._loaded_as_finished = state.get("finished", False)
        for hook in self._hooks:
            hook.load_state_dict(state)
