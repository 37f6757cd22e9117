"""`ElasticLoop`: training steps as transactions."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from shoal._base.checks import check_count, check_positive
from shoal.engine._protocol import Alone, Engine, Gradients, Group, GroupBroken, Share
from shoal.engine._replicated import ReplicatedEngine, Scheduler
from shoal.engine._split import balance
from shoal.errors import ConfigError, NonFiniteLossError, UsageError
from shoal.train import _context
from shoal.train._batches import MicroBatcher, Order
from shoal.train._membership import LoopEnded, Member, Solo
from shoal.train._messages import Schedule
from shoal.train._randomness import derive_seed, deterministic_kernels, preserved_randomness, seed_everything
from shoal.train._state import State, map_tensors
from shoal.train._torch import to_device

_NON_FINITE_LIMIT = 3
_DEFAULT_MICRO_BATCHES = 8


@dataclass(frozen=True)
class Step:
    """A committed step. But for `seconds`, it is the same on every worker.

    Attributes:
        index: Counted from 0.
        epoch: Counted from 0.
        loss: The sum of the micro-batches' losses over the sum of their weights, before the update.
        weight: The sum of the weights.
        grad_norm: The gradient's norm before clipping.
        sample_ids: The dataset indices of the whole global batch.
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
        model: Already on its device, and not wrapped in DDP. Batches are moved to that device.
        dataset: Has a length, and is indexed by whole numbers.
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
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        dataset: Any,
        loss_fn: Callable[[Any, Any], tuple[Tensor, float | Tensor]],
        *,
        global_batch_size: int,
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
        check_count("global_batch_size", global_batch_size)
        check_count("seed", seed, 0)
        _check_one_of(micro_batch_size=micro_batch_size, micro_batch_tokens=micro_batch_tokens)
        _check_one_of(epochs=epochs, steps=steps)
        _check_given(check_count, checkpoint_every=checkpoint_every, eval_every=eval_every)
        _check_given(check_positive, max_grad_norm=max_grad_norm, checkpoint_minutes=checkpoint_minutes)
        size = micro_batch_size or math.ceil(global_batch_size / _DEFAULT_MICRO_BATCHES)
        self._data = MicroBatcher("dataset", dataset, collate_fn, size, micro_batch_tokens)
        self._held_out = None
        if eval_dataset is not None:
            self._held_out = MicroBatcher("eval_dataset", eval_dataset, collate_fn, size, micro_batch_tokens)
        self._order = Order(len(dataset), int(global_batch_size), int(seed), shuffle=bool(shuffle))
        self._total = int(steps or (epochs or 1) * self._order.steps_per_epoch)
        self._loss_fn, self._eval_every, self._deterministic = loss_fn, eval_every, deterministic
        self._engine: Engine = ReplicatedEngine(
            model,
            optimizer,
            scheduler,
            max_grad_norm=max_grad_norm,
            exact=deterministic,
            include_frozen=include_frozen,
        )
        self._position = 0
        self._non_finite = 0  # steps in a row
        self._ended = False
        self._peers = Solo()
        if (call := _context.current) is not None:
            map_tensors(self._state(), lambda tensor: tensor)  # refuse now what could not be saved later
            minutes = checkpoint_minutes and float(checkpoint_minutes)
            schedule = Schedule(self._total, checkpoint_every and int(checkpoint_every), minutes)
            self._peers = Member(call, schedule, self._engine.device, self._state, self._load)

    def __len__(self) -> int:
        """The number of steps in the whole run."""
        return self._total

    def __iter__(self) -> Iterator[Step]:
        kernels = self._reproducible() if self._deterministic else contextlib.nullcontext()
        with contextlib.suppress(LoopEnded), self._peers.looping(), kernels:
            while not self._ended:
                try:
                    self._peers.between_steps()
                    if self._position == self._total:
                        self._peers.finish(self._total)
                        self._ended = True
                        return
                    with preserved_randomness(self._engine.device):
                        step = self._step(self._position, self._peers.group)
                except GroupBroken as error:
                    self._peers.broke(error)
                except LoopEnded:
                    self._ended = True
                    raise
                else:
                    yield step

    def _step(self, index: int, group: Group) -> Step:
        engine, samples = self._engine, self._order.samples(index)
        initial_eval_loss = self._evaluate(group) if index == 0 else None
        started = time.perf_counter()
        share = self._share(self._data, self._data.split(samples), index, group)
        gradients = engine.compute_gradients(share, group)
        try:
            usable = self._judge(gradients, index)
            self._peers.commit(index)
        except BaseException:
            engine.discard_gradients()
            raise

        # Committed: every member does the rest, whatever becomes of the others.
        seed_everything(derive_seed(self._order.seed, index, "update"), engine.device)
        if usable:
            engine.apply_gradients()
        else:
            engine.skip_gradients()
        self._position, seconds = index + 1, time.perf_counter() - started
        self._note(gradients, index, usable, share.count)
        eval_loss = None
        if self._position == self._total or (self._eval_every and self._position % self._eval_every == 0):
            try:
                eval_loss = self._evaluate(group)
            except GroupBroken:
                eval_loss = self._evaluate(Alone())
        return Step(
            index=index,
            epoch=index // self._order.steps_per_epoch,
            loss=gradients.loss,
            weight=gradients.weight,
            grad_norm=gradients.norm,
            sample_ids=samples,
            world_size=group.size,
            seconds=seconds,
            skipped=not usable,
            eval_loss=eval_loss,
            initial_eval_loss=initial_eval_loss,
        )

    def _share(self, data: MicroBatcher, parts: list[list[int]], label: object, group: Group) -> Share:
        device = self._engine.device

        def forward(model: nn.Module, index: int) -> tuple[Tensor, float]:
            self._peers.mark_progress()
            seed_everything(derive_seed(self._order.seed, label, index), device)
            return _checked_loss(self._loss_fn(model, to_device(data.load(parts[index]), device)))

        return Share(len(parts), balance([data.cost(part) for part in parts], group.size)[group.rank], forward)

    def _evaluate(self, group: Group) -> float | None:
        if (data := self._held_out) is None:
            return None
        order = Order(len(data), self._order.batch_size, 0, shuffle=False)
        parts = [part for batch in range(order.steps_per_epoch) for part in data.split(order.samples(batch))]
        return self._engine.evaluate(self._share(data, parts, "evaluation", group), group)

    def _judge(self, gradients: Gradients, index: int) -> bool:
        """Whether the step may reach the weights. Every worker has the same figures, so all agree."""
        if not gradients.weight:
            return False
        if math.isfinite(gradients.loss) and math.isfinite(gradients.norm):
            return True
        if self._non_finite + 1 >= _NON_FINITE_LIMIT:
            raise NonFiniteLossError(
                f"The loss or its gradient has not been finite for {self._non_finite + 1} steps in a row (now loss "
                f"{gradients.loss}, gradient norm {gradients.norm}, at step index {index}). None of them reached "
                "the weights. Lower the learning rate, and check the data for NaN."
            )
        return False

    def _note(self, gradients: Gradients, index: int, usable: bool, micro_batches: int) -> None:
        if usable:
            self._non_finite = 0
        else:
            self._non_finite += bool(gradients.weight)
            why = f"loss {gradients.loss}, gradient norm {gradients.norm}" if gradients.weight else "its weight is 0"
            self._peers.warn("step_skipped", f"Step index {index} was skipped, leaving the weights alone: {why}.")
        if index == 0 and micro_batches < self._peers.group.size:
            self._peers.warn(
                "workers_idle",
                f"The first step has {micro_batches} micro-batches for {self._peers.group.size} workers, so some "
                "sit idle. Use smaller micro-batches or a larger batch.",
            )

    @contextlib.contextmanager
    def _reproducible(self) -> Iterator[None]:
        with self._peers.pinned_threads(), deterministic_kernels(self._engine.device):
            yield

    def _state(self) -> State:
        progress = {"step": self._position, "non_finite": self._non_finite, "order": self._order.identity()}
        return {**progress, **self._engine.state_dict()}

    def _load(self, state: State) -> None:
        ours = self._order.identity()
        changes = [f"{name} was {was} and is {ours[name]}" for name, was in state["order"].items() if was != ours[name]]
        if state["step"] > self._total:
            changes.append(f"it has done {state['step']} steps and is to do {self._total}")
        if changes:
            raise ConfigError(
                f"This run was started with other settings: {'; '.join(changes)}. "
                "Restore them, or start a run under another name."
            )
        self._engine.load_state_dict(state)
        self._position, self._non_finite = state["step"], state["non_finite"]


def _checked_loss(result: Any) -> tuple[Tensor, float]:
    if isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[0], Tensor):
        loss, weight = result
        if loss.numel() != 1:
            raise UsageError(f"loss_fn returned a loss of shape {tuple(loss.shape)}. Return its sum.")
        if not float(weight) >= 0:
            raise UsageError(f"loss_fn returned a weight of {float(weight)}. It counts samples or tokens.")
        return loss, float(weight)
    raise UsageError(
        f"loss_fn must return (summed_loss, weight), not a {type(result).__name__}. "
        "For a mean over a batch of n, return (loss * n, n)."
    )


def _check_given(check: Callable[[str, object], None], **values: object) -> None:
    for name, value in values.items():
        if value is not None:
            check(name, value)


def _check_one_of(**counts: int | None) -> None:
    _check_given(check_count, **counts)
    if None not in counts.values():
        raise ConfigError(f"Give {' or '.join(counts)}, not both.")
