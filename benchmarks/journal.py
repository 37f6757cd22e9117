"""The record that every side keeps of its steps, so that all are timed in the same way."""

import json
import os
import signal
import time
from dataclasses import asdict, dataclass
from pathlib import Path


@dataclass(frozen=True)
class Entry:
    step: int
    time: float


class Journal:
    """Files in one directory, shared by all the workers of a trial. Steps count from 0."""

    def __init__(self, directory: Path) -> None:
        self._steps = directory / "steps.jsonl"
        self._kill = directory / "kill.jsonl"

    def step_done(self, step: int) -> None:
        """Called by each worker once it has applied the step's update."""
        _append(self._steps, step)

    def die_once(self, step: int) -> None:
        """Sends SIGKILL to the calling worker, in `step`, unless a worker has been killed already."""
        if not self._kill.exists():
            _append(self._kill, step)
            os.kill(os.getpid(), signal.SIGKILL)

    def steps(self) -> list[Entry]:
        return _read(self._steps)

    def kill(self) -> Entry | None:
        return next(iter(_read(self._kill)), None)

    def first_done(self, step: int) -> float:
        return min(entry.time for entry in self.steps() if entry.step == step)


def _append(path: Path, step: int) -> None:
    with path.open("a") as file:
        file.write(json.dumps(asdict(Entry(step, time.monotonic()))) + "\n")


def _read(path: Path) -> list[Entry]:
    lines = path.read_text().splitlines() if path.exists() else []
    return sorted((Entry(**json.loads(line)) for line in lines), key=lambda entry: entry.time)
