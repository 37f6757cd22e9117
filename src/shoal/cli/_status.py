"""`shoal status`: prints a run's state and workers, or a sweep's trials, and the faults that it has met."""

from typing import Any

import msgspec

from shoal._base import JsonLines, expand, visible
from shoal._runs import open_for_reading, silent_since
from shoal.cli._faults import Faults
from shoal.cli._times import date, describe_silence
from shoal.cluster import Node

_LATEST_FAULTS = 5


def run(directory: str, as_json: bool) -> None:
    if (expand(directory) / "sweep.json").is_file():
        _show_sweep(directory, as_json)
        return
    with open_for_reading(directory) as found:
        since, status, faults = found.silent_since(), found.read_status(), Faults(JsonLines(found.events).rows)
    if as_json:
        print(msgspec.json.encode(msgspec.to_builtins(status) | _more_keys(since, faults)).decode())
        return
    state = status.state if since is None or status.state == "killed" else "silent"
    lines = [f"{state} at step {status.step}" + (f" of {status.total_steps}" if status.total_steps else "")]
    if since is not None:
        lines.append(describe_silence(since, is_live=status.state != "killed"))
    if status.waiting_for:
        lines.append(f"waiting for {status.waiting_for}")
    for worker in status.workers:
        node = Node(worker.node, 0, 0, address=worker.host)
        lines.append(f"rank {worker.rank}  pid {worker.pid}  {node}  {worker.name}")
    for stage in status.stages:
        lines.append(f"{stage.role}  pid {stage.pid}  {Node(stage.node, 0, 0, address=stage.host)}  {stage.name}")
    if status.checkpoints:
        lines.append(f"checkpoints: {', '.join(status.checkpoints)}")
    lines += _fault_lines(faults)
    if status.error:
        lines.append(status.error.text)
    print(visible("\n".join(lines)))


def _show_sweep(directory: str, as_json: bool) -> None:
    from shoal.cli._trial_table import print_table
    from shoal.tune import ResultGrid, plain

    folder = expand(directory)
    since, grid, faults = silent_since(folder), ResultGrid.from_path(directory), Faults.of_sweep(folder)
    if as_json:
        print(msgspec.json.encode({"trials": grid.rows(), **_more_keys(since, faults)}, enc_hook=plain).decode())
        return
    if since is not None:
        print(describe_silence(since, is_live=True))
    print_table(grid)
    for line in _fault_lines(faults):
        print(visible(line))


def _more_keys(since: float | None, faults: Faults) -> dict[str, Any]:
    return {"silent_since": since, "faults": faults.all, "cost_of_faults": faults.total}


def _fault_lines(faults: Faults) -> list[str]:
    if not faults.all:
        return []
    lines = [f"{faults}" + (f". The latest {_LATEST_FAULTS}:" if len(faults.all) > _LATEST_FAULTS else "")]
    for fault in faults.all[-_LATEST_FAULTS:]:
        step = None if fault.step is None else f"step {fault.step}"
        facts = date(fault.time), fault.trial_id, step, fault.cause, str(fault.cost)
        lines.append("  " + "  ".join(filter(None, facts)))
        lines += [f"    {line}" for line in (fault.headline, fault.place) if line]
    return lines
