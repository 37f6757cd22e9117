"""The recipes' loop. It makes up for an evaluation that a stop or a failure cut short, or that is asked for late."""

from collections.abc import Callable
from typing import Any

from shoal._step import Group
from shoal.swarm import SwarmLoop
from shoal.train import ElasticLoop, Turn


class RecipeLoop(ElasticLoop):
    """
    Args:
        owes: Whether the run still needs an evaluation after this many steps. Rank 0's answer counts.
        evaluated: Takes that number, and the loss on `eval_dataset` if there is one.
    """

    def __init__(
        self,
        *arguments: Any,
        owes: Callable[[int], bool],
        evaluated: Callable[[int, float | None], None],
        **options: Any,
    ) -> None:
        super().__init__(*arguments, **options)
        self._owes, self._evaluated = owes, evaluated
        self._asked: Group | None = None

    def _next_index(self, group: Group) -> int:
        index = super()._next_index(group)
        if group is not self._asked:  # only a resume or a broken group leaves an evaluation undone
            self._asked = group
            turn = Turn(index, group, self._peers, self._engine)
            if index == self._position and turn.gather(self._owes(index), bool)[0]:
                self._evaluated(index, self._evaluate(group))
        return index


class RecipeSwarmLoop(RecipeLoop, SwarmLoop):
    pass
