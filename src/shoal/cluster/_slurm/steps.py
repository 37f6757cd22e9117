"""Keeps an agent running on each node of this job, each as a job step, for a driver in this job or in another."""

import contextlib
import logging
import os
import signal
import subprocess
import sys
import threading
import uuid
from typing import Self

import msgspec

from shoal.cluster import _messages as m
from shoal.cluster._agents import AgentSettings
from shoal.cluster._fork_server import import_path
from shoal.cluster._slurm.agent import FAILED, SERVING, TERMINATED, WARNED, Order
from shoal.cluster._slurm.job import LONGEST_PAUSE_S, Job, nodes_of
from shoal.cluster._slurm.signals import JobSignals
from shoal.errors import ClusterError
from shoal.wire import Address, Connection

_BOOT = "import sys; sys.path[:] = sys.argv[1:]; from shoal.cluster._slurm.agent import main; main()"
# One task that has all of the job's CPUs and GPUs on its node, and leaves room for the user's own steps.
_FLAGS = ("--nodes=1", "--ntasks=1", "--whole", "--overlap", "--cpu-bind=none", "--mpi=none", "--export=ALL")
# `srun` reads options from its environment, such as the job's --gpus-per-task. Of Slurm's, it gets only these.
_KEPT = (
    "SLURM_CONF",
    "SLURM_JWT",
    "SLURM_JOB_",
    "SLURM_ARRAY_",
    "SLURM_SUBMIT_",
    "SLURM_RESTART_",
    "SLURM_CLUSTER_NAME",
)
_EXIT_S = 5.0
_LEAVE_S = 120.0

_log = logging.getLogger("shoal")


class AgentSteps:
    """Each node has a thread, which starts its `srun` again for as long as the job has that node."""

    def __init__(self, job: Job, driver: Address, interface: str | None, signals: JobSignals) -> None:
        self._job, self._driver, self._interface, self._signals = job, driver, interface, signals
        self._staying = set(job.nodes)  # those that the job still has, and whose agents have not had SIGTERM
        self.awaited = set(job.nodes)
        """The nodes that the job still has, and whose first agent has not yet reached the driver."""
        self.problems: dict[str, str] = {}
        """Why the latest `srun` for each node failed."""
        self.failure: str | None = None
        """Set once an agent has met a problem that the user must fix."""
        self._connection: Connection[m.Quit] = Connection(driver, m.Quit)
        self._running: dict[str, subprocess.Popen[bytes]] = {}  # by the agent's name
        self._changed, self._ending = threading.Condition(), threading.Event()
        for node in job.nodes:
            threading.Thread(target=self._keep, args=(node,), name=f"shoal-srun-{node}", daemon=True).start()

    def leave(self) -> None:
        """Give the driver notice, and wait until it has let every agent go."""
        with self._changed:
            self._ending.set()
            for name in self._running:
                self._connection.send(m.Leaving(name, self._job.notice_s))
            self._changed.wait_for(lambda: not self._running, _LEAVE_S)

    def close(self) -> None:
        with self._changed:
            self._ending.set()
            for srun in self._running.values():
                _close_input(srun)
            for end in (subprocess.Popen.terminate, subprocess.Popen.kill):
                self._changed.wait_for(lambda: not self._running, _EXIT_S)
                for srun in self._running.values():
                    end(srun)
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _keep(self, node: str) -> None:
        pause_s = 0.25
        while True:
            problem = self._run_agent(node)
            pause_s = 1.0 if problem is None else min(pause_s * 2, LONGEST_PAUSE_S)
            if self._ending.wait(pause_s) or node not in self._staying:
                return
            with contextlib.suppress(ClusterError):  # While Slurm does not answer, the node is taken to be the job's.
                if node not in nodes_of(self._job.name):
                    self.awaited.discard(node)
                    self._staying.discard(node)
                    return
            if problem is not None and problem != self.problems.get(node):
                self.problems[node] = problem
                _log.warning("Shoal's agent on %s failed, and is started again: %s", node, problem)

    def _run_agent(self, node: str) -> str | None:
        """Run one agent to its end. Return what went wrong, if anything did."""
        settings = AgentSettings(self._driver, uuid.uuid4().hex, self._interface)
        with self._changed:
            if self._ending.is_set():
                return None
            try:
                srun = self._running[settings.name] = self._srun(node)
            except OSError as error:
                return str(error)
            assert srun.stdin is not None and srun.stdout is not None
            with contextlib.suppress(BrokenPipeError):  # Its output says why.
                srun.stdin.write(msgspec.json.encode(Order(settings, self._job.name, node, self._job.notice_s)) + b"\n")
        has_served, last_line = False, ""
        with srun.stdout:
            for line in filter(None, (raw.decode(errors="replace").strip() for raw in srun.stdout)):
                if line == SERVING:
                    has_served = True
                    self.awaited.discard(node)
                elif line == WARNED:
                    self._signals.pass_on(signal.SIGUSR1)
                elif line == TERMINATED:
                    self._staying.discard(node)
                    if not self._staying:
                        self._signals.pass_on(signal.SIGTERM)
                elif line.startswith(FAILED):
                    last_line = line.removeprefix(FAILED)
                    self.failure = f"Shoal cannot run on {node}. {last_line}"
                elif "execve()" in line or line.startswith(("ModuleNotFoundError", "ImportError")):
                    fix = "Install Python and Shoal on a disk that every node has."
                    last_line, self.failure = line, f"Shoal cannot run on {node}: {line}. {fix}"
                elif "Exited with exit code" not in line:  # which follows the cause
                    last_line = line
        status = srun.wait()
        self._connection.send(m.Lost(settings.name))
        with self._changed:
            _close_input(self._running.pop(settings.name))
            self._changed.notify_all()
        return None if has_served and not status else last_line or f"srun ended with status {status}"

    def _srun(self, node: str) -> "subprocess.Popen[bytes]":
        gpus, where = self._job.nodes, [f"--jobid={self._job.id}", f"--nodelist={node}", "--job-name=shoal-agent"]
        if any(gpus.values()):  # By itself a step would get one task's GPUs, or ask for all the job's on one node.
            where.append(f"--gres=gpu:{gpus[node]}" if gpus[node] else "--gres=none")
        if fewer := [other for other, count in gpus.items() if count < gpus[node]]:
            where.append(f"--exclude={','.join(fewer)}")  # or else Slurm 22.05 refuses the step for their sake
        return subprocess.Popen(
            ["srun", *where, *_FLAGS, sys.executable, "-c", _BOOT, *import_path()],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={
                name: value
                for name, value in os.environ.items()
                if name.startswith(_KEPT) or not name.startswith(("SLURM_", "SRUN_"))
            },
            start_new_session=True,  # Ctrl-C is for the driver. `srun` would kill its step.
        )


def _close_input(srun: "subprocess.Popen[bytes]") -> None:
    assert srun.stdin is not None
    srun.stdin.close()
