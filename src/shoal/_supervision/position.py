"""How far a function has got, so that one that always dies at the same place is not restarted for ever."""

from collections.abc import Mapping

_COUNTERS = ("step", "global_step", "iteration", "epoch")


class Position:
    """It counts the reports up to the checkpoint that the function has resumed from, and those since.

    The function is a trial's, or a trainer's plain one. Each worker of a trainer is a `caller` with its own count.
    """

    def __init__(self) -> None:
        self.call = 0
        self.reports = 0
        """How many reports into its work the function is. This goes back when it is called again."""
        self._counts: dict[str, int] = {}
        self._at_checkpoint = self._at_entry = 0
        self._highest: dict[str, float] = {}
        # The metrics that are whole numbers, such as an epoch's, show whether work is being done again.
        self._numbers: dict[str, int] = {}  # those of the latest report
        self._numbers_saved: dict[str, int] = {}  # those of the latest checkpoint
        self._has_saved = False  # in this call
        self._numbers_are_constant = False

    def call_began(self, call: int) -> None:
        """What follows is from the call of the function that has this number. Repeating a number changes nothing."""
        if call != self.call:
            self.call, self.reports, self._counts = call, 0, {}
            self._at_entry, self._has_saved = self._at_checkpoint, False

    def resumed(self, caller: str = "") -> None:
        """The function has taken up its checkpoint."""
        self.reports = self._counts[caller] = max(self._counts.get(caller, 0), self._at_entry)

    def reported(self, metrics: Mapping[str, object], caller: str = "") -> list[int | None]:
        """The steps to give `FailureBudget.progress`: the report's position, and None if a counter is at a new high.

        Only its counters can show the progress of a function that resumes from storage of its own.
        """
        self.reports = self._counts[caller] = self._counts.get(caller, 0) + 1
        self._numbers = {name: value for name, value in metrics.items() if isinstance(value, int)}
        counters = {name: value for name in _COUNTERS if isinstance(value := metrics.get(name), int | float)}
        risen = {name: value for name, value in counters.items() if value > self._highest.get(name, -1)}
        self._highest |= risen
        return [self.reports - 1, None] if risen else [self.reports - 1]

    def checkpointed(self) -> None:
        """A function may begin by doing its checkpoint's epoch again, and saving that takes it no further."""
        is_alike = bool(self._numbers) and self._numbers == self._numbers_saved
        if self._has_saved and self.reports > self._at_checkpoint:  # They may only be settings, such as a batch size.
            self._numbers_are_constant = is_alike
        if self._has_saved or self._numbers_are_constant or not is_alike:
            self._at_checkpoint = self.reports
        self._numbers_saved, self._has_saved = self._numbers, True
