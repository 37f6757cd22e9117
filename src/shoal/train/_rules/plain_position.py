"""How far a plain function has got, so that one that always dies at the same place is not restarted for ever."""

from shoal.train._messages import Report
from shoal.train._rules.worker_table import Worker

_COUNTERS = ("step", "global_step", "iteration", "epoch")


class PlainPosition:
    """It counts the reports up to the checkpoint that the function has resumed from, and those since."""

    def __init__(self) -> None:
        self._latest = self._at_checkpoint = self._at_entry = self._generation = 0
        self._highest: dict[str, float] = {}

    def checkpointed(self) -> None:
        self._at_checkpoint = self._latest

    def reported(self, worker: Worker, report: Report, generation: int) -> tuple[int, bool]:
        """The report's position, from 0, and whether its metrics show that it is further than any before.

        Only they can show that of a function which resumes from storage of its own.
        """
        worker.reports += 1
        if generation != self._generation:
            self._generation, self._at_entry = generation, self._at_checkpoint
        self._latest = worker.reports + (self._at_entry if report.resumed else 0)
        counters = {name: value for name in _COUNTERS if isinstance(value := report.metrics.get(name), int | float)}
        risen = {name: value for name, value in counters.items() if value > self._highest.get(name, -1)}
        self._highest |= risen
        return self._latest - 1, bool(risen)
