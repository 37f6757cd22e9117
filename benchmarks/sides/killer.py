"""Runs a trainer, and kills its older worker at fixed times: `killer SECONDS KILLS COMMAND...`.

One more kill ends the window.
"""

import json
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.journal import Journal


class Recipe:
    """`shoal sft` keeps no journal, so this writes one from its run directory."""

    def __init__(self, journal: Journal) -> None:
        self._journal, self._copied = journal, 0

    def follow(self) -> None:
        if not (metrics := Path("out/metrics.jsonl")).exists():
            return
        for row in map(json.loads, metrics.read_text().split("\n")[self._copied : -1]):
            self._copied += 1
            for worker in json.loads(Path("out/status.json").read_text())["workers"][: row["workers"]]:
                self._journal.step_done(row["step"], row["tokens"], row["workers"], worker["pid"])


def main(every_s: float, kills: int, command: list[str]) -> None:
    journal = Journal(Path.cwd())
    trainer, recipe = subprocess.Popen(command), Recipe(journal)

    def wait(until: float) -> None:
        while time.monotonic() < until:
            if trainer.poll() is not None:
                sys.exit("The trainer has ended.")
            recipe.follow()
            time.sleep(0.02)

    while not journal.steps():
        wait(time.monotonic() + 0.1)
    due = time.monotonic()
    for _ in range(kills + 1):
        wait(due := due + every_s)
        while not (present := _present(journal)):  # no step since the last kill
            wait(due := time.monotonic() + 0.1)
        journal.kill_in(journal.steps()[-1].step + 1, min(present))


def _present(journal: Journal) -> set[int]:
    since = max((kill.time for kill in journal.kills()), default=0) + 1
    return {entry.pid for entry in journal.steps()[-2:] if entry.time > since}


if __name__ == "__main__":
    main(float(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
