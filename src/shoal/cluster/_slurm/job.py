"""The Slurm job that this process is in, and the commands that ask Slurm about it."""

import logging
import os
import re
import shutil
import subprocess
import time
from dataclasses import dataclass
from typing import Self

from shoal.errors import ClusterError

PATIENCE_S = 300.0  # for how long a Slurm command that keeps failing is tried again
LONGEST_PAUSE_S = 10.0
_TIMEOUT_S = 60.0
# What Slurm says when trying again cannot help.
_REFUSALS = ("Invalid job id", "Requested operation is presently disabled", "Only batch jobs are accepted")
_HAS_NODES = ("RUNNING", "CONFIGURING", "SUSPENDED", "STOPPED", "RESIZING", "SIGNALING")
_IN_A_JOB = "Start this from a batch script with `sbatch`, or in the shell that `salloc` opens."

_log = logging.getLogger("shoal")


@dataclass(frozen=True)
class Job:
    id: str
    name: str  # as `squeue` shows it. The id of an array's last task would stand for the whole array.
    nodes: dict[str, int]  # those that it had when this process looked, each with its number of GPUs
    controller: str  # the host of Slurm's controller
    notice_s: float  # the time between Slurm's SIGTERM and its SIGKILL
    is_one_of_many: bool  # whether it is a task of an array, whose other tasks may join its run

    @classmethod
    def current(cls) -> Self:
        if not (number := os.environ.get("SLURM_JOB_ID")):
            raise ClusterError(f"This process is in no Slurm job, since SLURM_JOB_ID is not set. {_IN_A_JOB}")
        if "SLURM_HET_SIZE" in os.environ:
            raise ClusterError(
                "Shoal cannot use a heterogeneous Slurm job. Submit each of its parts as a job of its own, with the "
                "same command: the later ones join the first one's run."
            )
        if int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and "SLURM_PTY_PORT" not in os.environ:
            raise ClusterError(
                "`srun` has started several copies of this, and would kill them all if one node failed. Leave `srun` "
                "out: Shoal calls it itself, for each of the job's nodes."
            )
        for program in ("srun", "scontrol"):
            if shutil.which(program) is None:
                raise ClusterError(f"Slurm's `{program}` is not on PATH. Add its folder, in a container too.")
        array, task = os.environ.get("SLURM_ARRAY_JOB_ID"), os.environ.get("SLURM_ARRAY_TASK_ID")
        name = f"{array}_{task}" if array and task else number
        if not (nodes := nodes_of(name)):
            raise ClusterError(f"SLURM_JOB_ID names job {name}, which is not running. {_IN_A_JOB}")
        settings = dict(re.findall(r"^(\S+) += (\S+)", ask("scontrol", "show", "config"), re.MULTILINE))
        controller = settings["SlurmctldHost[0]"].rstrip(")").rpartition("(")[2]  # "name", or "name(address)"
        is_one_of_many = int(os.environ.get("SLURM_ARRAY_TASK_COUNT", 1)) > 1
        return cls(number, name, nodes, controller, float(settings["KillWait"]), is_one_of_many)


class RefusedError(ClusterError):
    pass


def describe(job: str) -> str:
    """All that Slurm says of a job, which is nothing once it has forgotten it."""
    try:
        return ask("scontrol", "--details", "show", "job", job)
    except RefusedError:
        return ""


def field_of(described: str, name: str) -> str:
    found = re.search(rf"\s{name}=(\S*)", described.partition("\n")[2])  # The first line has the user's name for it.
    return found[1] if found else ""


def nodes_of(job: str) -> dict[str, int]:
    """The nodes that a job has now, each with the number of its GPUs there. It has none once it is ending."""
    if field_of(described := describe(job), "JobState") not in _HAS_NODES:
        return {}
    nodes: dict[str, int] = {}
    # A line is as in "Nodes=n[1-2] CPU_IDs=0-15 Mem=64000 GRES=gpu:a100:2(IDX:0-1)".
    for names, resources in re.findall(r"^ +Nodes=(\S+) CPU_IDs=(.*)", described, re.MULTILINE):
        gpus = sum(map(int, re.findall(r"[=,]gpu(?::[^:(,]+)?:(\d+)\(", resources)))
        nodes |= dict.fromkeys(ask("scontrol", "show", "hostnames", names).split(), gpus)
    return nodes


def ask(*command: str) -> str:
    """Run a Slurm command and return its output. A busy controller often fails for a while, so this tries again."""
    environment = os.environ | {"SLURM_TIME_FORMAT": "%s"}
    shown, deadline, pause_s, said = " ".join(command), time.monotonic() + PATIENCE_S, 0.25, None
    while True:
        try:
            done = subprocess.run(
                command, stdin=subprocess.DEVNULL, capture_output=True, env=environment, timeout=_TIMEOUT_S
            )
        except subprocess.TimeoutExpired:
            problem = f"It did not answer in {_TIMEOUT_S:g} s"
        else:
            if not done.returncode:
                return done.stdout.decode(errors="replace")
            problem = (done.stderr or done.stdout).decode(errors="replace").strip() or f"status {done.returncode}"
        if any(refusal in problem for refusal in _REFUSALS):
            raise RefusedError(problem)
        if time.monotonic() > deadline:
            raise ClusterError(f"`{shown}` has failed for {PATIENCE_S:g} s: {problem}. See `scontrol ping`.")
        if problem != said:
            _log.warning("`%s` failed, and is tried again: %s", shown, said := problem)
        time.sleep(pause_s := min(pause_s * 2, LONGEST_PAUSE_S))
