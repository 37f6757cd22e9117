"""Finds trials that have reported the same folder while both were running, and so may have saved each other's files."""

from dataclasses import dataclass, field


@dataclass
class SharedFolders:
    _reports: dict[tuple[str, str], tuple[int, float]] = field(default_factory=dict)

    def other_trial(self, node: str, folder: str, number: int, started_at: float, now: float) -> int | None:
        """Notes a report of `folder`. Returns another trial that reported it after this one's process started."""
        other, reported_at = self._reports.get((node, folder), (number, 0.0))
        self._reports[node, folder] = number, now
        return other if other != number and reported_at >= started_at else None
