"""`shoal tune`: runs a sweep's file, and prints the best trial."""

import contextlib
from pathlib import Path

import tomli_w

from shoal._base import Screen, counted, visible
from shoal._runs import last_value
from shoal.cli._trial_table import SweepDisplay, print_table, shown
from shoal.recipes import read_sweep, run_of, run_sweep
from shoal.tune import ResultGrid

_SHOWN_TRIALS = 20


def run(file: Path, out: str | None, retry_failed: bool) -> None:
    sweep = read_sweep(file, out)
    metric, mode = sweep.tuning.metric or "", sweep.tuning.mode
    with Screen() as screen, contextlib.closing(SweepDisplay(screen)) as display:
        grid = run_sweep(sweep, display, retry_failed=retry_failed)
    print()
    print_table(grid, _SHOWN_TRIALS)
    lines = ["", f"Every trial is in {grid.experiment_path}/results.csv"]
    if errors := grid.errors:
        lines.append(f"{counted(len(errors), 'trial')} failed. --retry-failed resumes them.")
    finished = [result for result in grid if result.state == "finished"]  # only these have a model
    if not display.planned or display.planned > sum(result.state != "stopped" for result in grid):
        lines.append("The time budget ended the sweep. The same command resumes it.")
    print(visible("\n".join(lines)))
    if finished:
        best = ResultGrid(finished, grid.experiment_path, metric, mode).get_best_result()
        settings = "".join(f"  {line}\n" for line in tomli_w.dumps(best.searched).splitlines())
        heading = f"The best trial is {best.trial_id}, with {metric} {shown(last_value(best.history, metric))}:"
        print(visible(f"{heading}\n{settings}Its model is in {run_of(best.path) / 'model'}"))
    elif errors and len(errors) == len(grid):
        raise errors[0]
    else:
        print("No trial has finished, so there is no model.")
