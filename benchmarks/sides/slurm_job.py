"""Starts Slurm, submits one side's job, takes a node from it, and writes the times to figures.json."""

import contextlib
import json
import sys
import time
from pathlib import Path

import psutil

from benchmarks.isolation import require_isolation
from benchmarks.journal import Entry, Journal
from tests.cluster.slurm import obstacle, started_slurm

_LOSS_AFTER_STEP = 136
_PYTHON = sys.executable
_WORKER = "-m benchmarks.sides.torchrun_worker"
# The three nodes have one host name, so each torchrun must be told whether it holds the rendezvous.
_ELASTIC = (
    "--nnodes=2:3 --max-restarts=9 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:29400 --local-addr=127.0.0.1 "
    "--rdzv-conf=is_host=$((SLURM_NODEID == 0))"
)
_TORCHRUN = {
    "static": "--nnodes=3 --node-rank=$SLURM_NODEID --master-addr=127.0.0.1",
    "defaults": _ELASTIC,
    "tuned": f"--monitor-interval=0.1 {_ELASTIC},last_call_timeout=1,keep_alive_interval=1,keep_alive_max_attempt=2",
}


def script_of(side: str) -> str:
    if side == "shoal":
        return f"exec {_PYTHON} -m benchmarks.sides.shoal_loop slurm"
    # With a shared store, a restarted group reads the addresses of the one before, and fails.
    torchrun = f"TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 exec {_PYTHON} -m torch.distributed.run"
    return f"exec srun --no-kill --kill-on-bad-exit=0 bash -c '{torchrun} {_TORCHRUN[side]} {_WORKER}'"


def processes_on(node: str, config: str) -> list[psutil.Process]:
    """Those of jobs on that node, of the Slurm that has this config file."""
    wanted = {"SLURMD_NODENAME": node, "SLURM_CONF": config}.items()
    return [one for one in psutil.process_iter(["environ"]) if wanted <= (one.info["environ"] or {}).items()]


def main(side: str) -> None:
    require_isolation()
    if reason := obstacle():
        sys.exit(reason)
    journal, figures = Journal(Path.cwd()), {}

    def first_step(workers: int, step: int = 0, after: float = 0) -> Entry | None:
        time.sleep(0.2)  # so that watching takes little of the CPUs
        steps = (one for one in journal.steps() if one.workers == workers and one.step >= step and one.time > after)
        return next(steps, None)

    with started_slurm() as slurm:
        job = slurm.submit(f"touch begun; {script_of(side)}", "--nodes=3", "--no-kill")
        job.until(lambda: first_step(3), "a step")
        begun = Path("begun").stat().st_mtime - time.time() + time.monotonic()
        figures["launch"] = journal.steps()[0].time - begun
        if side != "static":
            job.until(lambda: first_step(3, _LOSS_AFTER_STEP), "the step of the loss")
            victims, lost_at = processes_on("n3", slurm.environment["SLURM_CONF"]), time.monotonic()
            for victim in victims:
                with contextlib.suppress(psutil.NoSuchProcess):
                    victim.kill()
            slurm.lose("n3")
            figures["pause"] = job.until(lambda: first_step(2, after=lost_at), "a step on two nodes").time - lost_at
    Path("figures.json").write_text(json.dumps(figures))


if __name__ == "__main__":
    main(sys.argv[1])
