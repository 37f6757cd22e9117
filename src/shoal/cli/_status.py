"""`shoal status`."""

from pathlib import Path

import msgspec

from shoal.cli._text import visible
from shoal.train._directory import RunDirectory


def run(directory: Path, as_json: bool) -> None:
    status = RunDirectory(directory).read_status()
    if as_json:
        print(msgspec.json.encode(status).decode())
        return
    lines = [f"{status.state} at step {status.step}" + (f" of {status.total_steps}" if status.total_steps else "")]
    if status.waiting_for:
        lines.append(f"waiting for {status.waiting_for}")
    lines += [f"rank {worker.rank}  pid {worker.pid}  {worker.node}  {worker.name}" for worker in status.workers]
    if status.checkpoints:
        lines.append(f"checkpoints: {', '.join(status.checkpoints)}")
    if status.error:
        lines.append(status.error.text)
    print(visible("\n".join(lines)))
