"""How Shoal's recipes and its swarm add to `ElasticLoop`."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from shoal._step import Evaluation
from shoal.train._loop.batch_source import Turn


class StepBoundary(Turn):
    """A `Turn` between two steps.

    Attributes:
        next_index: The step to take next. A hook may raise it, on every worker alike, to leave steps out.
        evaluate: Evaluates the model now, and returns the loss on `eval_dataset` if there is one.
        compute: Takes a dataset and batches of its indices, and runs the loss on those without gradients.
    """

    def __init__(
        self,
        *arguments: Any,
        evaluate: Callable[[], float | None],
        compute: Callable[[Any, Sequence[Sequence[int]]], object],
    ) -> None:
        super().__init__(*arguments)
        self.next_index, self.evaluate, self.compute = self.index, evaluate, compute
        self.group = self._group

    def await_state(self) -> None:
        """Call this before using the model or the optimizer, since a newcomer's may still be on their way."""
        self._worker.await_state()

    def before_changing_weights(self) -> None:
        """Call this first, since a checkpoint that is being written may still be reading them."""
        self._worker.secure_snapshot()

    def save(self, *, again: bool) -> None:
        """Every worker calls this, and it returns once the step is written. With `again`, even if it already was."""
        self._worker.save_between_steps(again=again)
        self.gather(None)

    def end_loop(self) -> NoReturn:
        """Every worker calls this, to leave the loop as `break` would."""
        self._worker.end_loop()

    def tell(self, event: str, text: str) -> None:
        """As `warn`, for an event that is no warning."""
        self._worker.warn(event, text, is_warning=False)


class LoopHook:
    """Every worker's loop calls its hooks at the same points, in the order in which they were given.

    If a method that takes a turn raises one of Shoal's errors, the run saves, and then fails with that error.
    """

    def before_step(self, boundary: StepBoundary) -> None:
        """Called before each attempt at a step, and before the loop ends."""

    def computed(self, turn: Turn) -> None:
        """Called when the gradients are ready, before the step is committed."""

    def updated(self, weight: float) -> None:
        """Called as part of the update of the model, with the step's weight. It must not wait for other workers."""

    def before_evaluation(self, boundary: StepBoundary) -> None:
        """Called once after a step at which an evaluation is due. It may still change the weights."""

    def evaluated(self, turn: Turn, evaluation: Evaluation) -> None:
        """Called after each evaluation on `eval_dataset`, with the group that made it."""

    def state_dict(self) -> dict[str, Any]:
        """Entries to add to the loop's state, which is saved and is sent to workers that join."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take this hook's entries from the loop's state."""
