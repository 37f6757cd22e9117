"""The text of the error that a failed run raises."""

import os
from collections.abc import Mapping

from shoal._base import with_stack
from shoal._runs import ErrorStatus
from shoal.cluster import Node
from shoal.train._rules import End


def describe(end: End, memory_advice: str, nodes: Mapping[str, Node]) -> ErrorStatus | None:
    """None unless the run has failed. `nodes` has each worker's node, if workers may be on other machines."""
    if end.state != "failed":
        return None
    if end.failure is None:
        return ErrorStatus(end.reason, None, end.reason)
    message, raised = with_stack(end.failure.text, end.failure.stack), end.failure.raised
    text = f"{end.reason} {message}\n{end.saved}".rstrip()
    if raised is None:
        return ErrorStatus(text, None, message)
    if raised.out_of_memory:
        text += f"\nThe worker ran out of memory. {memory_advice}"
    if (node := nodes.get(end.failure.worker)) is not None:
        text += f"\nIt ran on {node}"
        if raised.missing_path and os.path.exists(raised.missing_path):  # noqa: PTH110 (Path's may raise)
            text += (
                f", which cannot see {raised.missing_path} as the driver can. Put that on storage that the nodes "
                "share, or in the working_dir of Ray's runtime_env"
            )
        text += "."
    return ErrorStatus(f"{text}\n\n{raised.traceback}", raised.type, raised.message)
