"""A run in which no step had a gradient has failed: its model would be the one that it started from.

The run's metrics decide that. They outlive every worker and every resume, and a replay cuts them back with the weights.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from shoal.errors import DataError
from shoal.recipes._run.job import Job

Line = Mapping[str, Any]


def untrained_error(job: Job, history: Sequence[Line]) -> DataError | None:
    """The error for a finished run that trained nothing. A step whose metrics are gone counts as trained."""
    # A swarm's peer leaves out the steps that it was too late for. Its last row tells of the others' work.
    needed = range(1, job.steps + 1) if job.peer is None else [job.steps]
    if any(map(_had_gradient, history)) or not {row.get("step") for row in history}.issuperset(needed):
        return None
    return DataError(
        f"No step had a gradient, so nothing was trained and no model was exported. {_cause(job, history)} "
        "Then train again, with a new --out."
    )


def _had_gradient(row: Line) -> bool:
    # With equal rewards in every group, all that is left is the KL penalty, and it starts at its minimum.
    own = not row.get("skipped") and row.get("grad_norm") != 0 and row.get("idle_groups") != 1
    return own or bool(row.get("swarm_tokens"))


def _cause(job: Job, history: Sequence[Line]) -> str:
    if any(row.get("skipped") and row.get("target_tokens", row.get("weight")) for row in history):
        return (
            "The loss or its gradient was not finite. Check the weights of --model for NaN and infinities, "
            "and try --dtype float32."
        )
    if not all(row.get("idle_groups") == 1 for row in history):
        return "No trained parameter had any effect on the loss. Check --model, and what `shoal data` shows as trained."
    if job.config.drop_truncated and all(row.get("truncated") == 1 for row in history):
        return "--drop-truncated left out every completion. Raise --max-new-tokens, or leave that flag out."
    if failed := sum(row["failed"] for row in history):
        return (
            f"A reward, an environment or a tool failed on {failed:,} of the completions, and the others of each "
            "prompt had equal rewards or none. Fix the errors, which are in samples/ and logs/."
        )
    if all(row.get("reward") is None or math.isnan(row["reward"]) for row in history):  # A stored NaN is read as None.
        return (
            "Every reward gave None for every completion. Make a --reward return a number for the rows that it can "
            "score, and check the columns that it reads."
        )
    return (
        "All the completions of each prompt had equal rewards, so none was better than another. Read them in samples/. "
        "A task that the model sometimes gets right and sometimes wrong, partial credit, or a higher --steps, "
        "--group-size, --temperature or --max-new-tokens may make them differ."
    )
