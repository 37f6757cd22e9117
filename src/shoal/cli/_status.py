"""`shoal status`: prints a run's state and workers, or a sweep's trials."""

import msgspec

from shoal._base import expand, visible
from shoal._runs import open_for_reading
from shoal.cluster import Node


def run(directory: str, as_json: bool) -> None:
    if (expand(directory) / "sweep.json").is_file():
        _show_sweep(directory, as_json)
        return
    with open_for_reading(directory) as found:
        status = found.read_status()
    if as_json:
        print(msgspec.json.encode(status).decode())
        return
    lines = [f"{status.state} at step {status.step}" + (f" of {status.total_steps}" if status.total_steps else "")]
    if status.waiting_for:
        lines.append(f"waiting for {status.waiting_for}")
    for worker in status.workers:
        node = Node(worker.node, 0, 0, address=worker.host)
        lines.append(f"rank {worker.rank}  pid {worker.pid}  {node}  {worker.name}")
    for stage in status.stages:
        lines.append(f"{stage.role}  pid {stage.pid}  {Node(stage.node, 0, 0, address=stage.host)}  {stage.name}")
    if status.checkpoints:
        lines.append(f"checkpoints: {', '.join(status.checkpoints)}")
    if status.error:
        lines.append(status.error.text)
    print(visible("\n".join(lines)))


def _show_sweep(directory: str, as_json: bool) -> None:
    from shoal.cli._trial_table import print_table
    from shoal.tune import ResultGrid, plain

    grid = ResultGrid.from_path(directory)
    if as_json:
        print(msgspec.json.encode({"trials": grid.rows()}, enc_hook=plain).decode())
    else:
        print_table(grid)
