"""What a run that resumes takes from its earlier steps: the learning rate, and the evaluations that it has made."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

from shoal._base import JsonLines
from shoal._data import stored_entries
from shoal._runs import RunDirectory, find_checkpoints
from shoal._step import warm_up_again
from shoal.recipes._run import same_run
from shoal.recipes._run.job import Job, evaluated_in

Line = dict[str, Any]

_log = logging.getLogger("shoal")


def continued(job: Job, directory: RunDirectory, held_out_sets: list[str]) -> Job:
    """The job, with what it takes from those steps. Call it before the token cache's other entries are evicted."""
    saved = [stored.manifest for stored in find_checkpoints(directory.checkpoints)[0]]
    start = same_run.steps_done(directory)
    # A checkpoint has the line of its own step, even if metrics.jsonl has lost it.
    lines = [*(manifest.metrics for manifest in saved), *JsonLines(directory.metrics).rows]
    history = [row for row in lines if 0 < row.get("step", 0) <= start]
    job = dataclasses.replace(job, start=start)
    if last := max((row for row in history if "lr" in row), key=lambda row: row["step"], default=None):
        rates = warm_up_again(job.optimizer, last["step"], last["lr"], job.steps)
        job = dataclasses.replace(job, optimizer=dataclasses.replace(job.optimizer, lr_overrides=rates))
    return _with_evaluations(job, held_out_sets, history)


def _with_evaluations(job: Job, sets: list[str], history: Sequence[Line]) -> Job:
    """Each held-out set gets metrics of its own, so that no chart joins the values of two sets."""
    if not sets:  # For a run that has no record of its held-out sets, the token cache still has the last one.
        cached = stored_entries(type(job.rows), job.rows.folder.parent.with_name("eval")).values()
        sets = [next((_fingerprint(job, rows.digest) for rows in cached), "unknown")]
    while sets and not _evaluated(history, _prefix(len(sets))):  # a set that was never evaluated needs no name
        sets = sets[:-1]
    if job.held_out is None:
        return dataclasses.replace(job, held_out_sets=tuple(sets))
    if (ours := _fingerprint(job, job.held_out.digest)) not in sets:
        sets = [*sets, ours]
    if (prefix := _prefix(sets.index(ours) + 1)) != _prefix(1):
        _log.warning("The run began with another held-out set, so the metrics of this one are named %s*.", prefix)
    evaluated = _evaluated(history, prefix)
    return dataclasses.replace(job, held_out_sets=tuple(sets), eval_prefix=prefix, evaluated=evaluated)


def _fingerprint(job: Job, digest: str) -> str:
    """Prompts that are sampled at another temperature measure something else."""
    temperature = getattr(job.config, "eval_temperature", 0)
    return f"{digest} at {temperature}" if temperature else digest


def _prefix(number: int) -> str:
    return "eval_" if number == 1 else f"eval{number}_"


def _evaluated(history: Sequence[Line], prefix: str) -> frozenset[int]:
    return frozenset().union(*(evaluated_in(row, prefix) for row in history))
