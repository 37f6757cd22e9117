"""What the tests on Slurm share: their marks, the manual's code, and ways to wait for a job."""

import re
import shlex
import sys
from pathlib import Path

import psutil
import pytest

from tests.cluster.slurm import obstacle
from tests.support import ROOT, read_lines, status

ON_SLURM = [pytest.mark.slurm, pytest.mark.isolated, pytest.mark.skipif(bool(obstacle()), reason=obstacle() or "")]

BLOCKS = re.findall(r"```\w+\n(.*?)```", (ROOT / "docs/slurm.md").read_text(), re.DOTALL)
COUNTING = f"exec {sys.executable} {Path(__file__).with_name('counting.py')}"


def shoals_processes():
    """Those in jobs, and so not the fork server of this process."""
    found = (one.info for one in psutil.process_iter(["cmdline", "environ"]))
    in_jobs = (one for one in found if "SLURM_JOB_ID" in (one["environ"] or ()))
    return [one["cmdline"] for one in in_jobs if "shoal.cluster" in " ".join(one["cmdline"] or ())]


def command(*words):
    return f"exec {shlex.join(['shoal', *map(str, words)])} --cluster slurm"


def nodes_in(run):
    return sorted(worker["node"] for worker in status(run)["workers"])


def trains_on(job, run, *nodes):
    """Waits until the run has taken a step on exactly these nodes."""
    job.until(lambda: nodes_in(run) == sorted(nodes), f"the run is on {nodes}")
    step = status(run)["step"]
    job.until(lambda: status(run)["step"] > step + 1, "further steps")


def assert_no_step_was_computed_twice():
    computed = [row["step"] for row in read_lines("steps.jsonl")]
    assert computed == list(range(len(computed))) and computed
