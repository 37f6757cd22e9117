"""How far a plain function has got, so that one that always dies at the same place is not restarted for ever."""

from shoal.train._messages import Report
from shoal.train._rules.worker_table import Worker

_COUNTERS = ("step", "global_step", "iteration", "epoch")


class PlainPosition:
    """It counts the reports up to the checkpoint that the function has resumed from, and those since."""

    def __init__(self) -> None:
        self._latest = self._at_checkpoint = self._at_entry = self._generation = 0
        self._whole_numbers: dict[str, int] = {}  # the latest report's metrics that are
        self._resumed_with: dict[str, int] = {}  # those of the checkpoint, until this call has made its first
        self._of_checkpoint: dict[str, int] = {}
        self._highest: dict[str, float] = {}

    def checkpointed(self) -> None:
        """A function may begin by doing its checkpoint's epoch again, and saving that takes it no further."""
        if not self._whole_numbers or self._whole_numbers != self._resumed_with:
            self._at_checkpoint = self._latest
        self._of_checkpoint, self._resumed_with = self._whole_numbers, {}

    def reported(self, worker: Worker, report: Report, generation: int) -> tuple[int, bool]:
        """The report's position, from 0, and whether its metrics show that it is further than any before.

        Only they can show that of a function which resumes from storage of its own.
        """
        worker.reports += 1
        if generation != self._generation:
            self._generation, self._at_entry = generation, self._at_checkpoint
            self._resumed_with = self._of_checkpoint
        self._whole_numbers = {name: value for name, value in report.metrics.items() if isinstance(value, int)}
        self._latest = worker.reports + (self._at_entry if report.resumed else 0)
        counters = {name: value for name in _COUNTERS if isinstance(value := report.metrics.get(name), int | float)}
        risen = {name: value for name, value in counters.items() if value > self._highest.get(name, -1)}
        self._highest |= risen
        return self._latest - 1, bool(risen)
