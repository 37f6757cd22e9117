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
    pid: int = 0
    work: float = 1
    """How much the step trained, in any one unit."""
    workers: int = 2


class Journal:
    """Files in one directory, shared by all the workers of a trial. Steps count from 0."""

    def __init__(self, directory: Path) -> None:
        self._steps = directory / "steps.jsonl"
        self._kill = directory / "kill.jsonl"
        self._gpu_bytes = directory / "gpu_bytes"

    def step_done(self, step: int, work: float = 1, workers: int = 2, pid: int | None = None) -> None:
        """Called by each worker once it has applied the step's update."""
        _append(self._steps, Entry(step, time.monotonic(), pid or os.getpid(), work, workers))

    def note_gpu_memory(self) -> None:
        """Called by the one worker that has a GPU. It records the most that torch has reserved there so far."""
        import torch

        self._gpu_bytes.write_text(str(torch.cuda.max_memory_reserved()))

    def gpu_bytes(self) -> int:
        return int(self._gpu_bytes.read_text())

    def die_once(self, step: int) -> None:
        """Sends SIGKILL to the calling worker, in `step`, unless a worker has been killed already."""
        if not self._kill.exists():
            self.kill_in(step, os.getpid())

    def kill_in(self, step: int, pid: int) -> None:
        _append(self._kill, Entry(step, time.monotonic(), pid))
        os.kill(pid, signal.SIGKILL)

    def steps(self) -> list[Entry]:
        return _read(self._steps)

    def kill(self) -> Entry | None:
        return next(iter(self.kills()), None)

    def kills(self) -> list[Entry]:
        return _read(self._kill)

    def first_done(self, step: int) -> float:
        return min(entry.time for entry in self.steps() if entry.step == step)


def _append(path: Path, entry: Entry) -> None:
    with path.open("a") as file:
        file.write(json.dumps(asdict(entry)) + "\n")


def _read(path: Path) -> list[Entry]:
    lines = path.read_text().splitlines() if path.exists() else []
    return sorted((Entry(**json.loads(line)) for line in lines), key=lambda entry: entry.time)
