"""A real Slurm, whose three nodes are on this machine."""

import contextlib
import os
import re
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

from tests.support import wait_for

_PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged", "mungekey")
_PATH = f"{os.environ['PATH']}:/usr/sbin"

# The partition "urgent" preempts the others. Two nodes declare GPUs, whose device files are stand-ins.
_CONFIG = """
ClusterName=shoal
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
SlurmdSpoolDir={folder}/%n
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
ReturnToService=2
MailProg=/bin/true
GresTypes=gpu
NodeName=DEFAULT CPUs=2
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port=16001 Gres=gpu:a100:1
NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.1 Port=16002 Gres=gpu:a100:2
NodeName=n3 NodeHostname={host} NodeAddr=127.0.0.1 Port=16003
PartitionName=spare Nodes=ALL PriorityTier=1 Default=YES
PartitionName=graceful Nodes=ALL PriorityTier=1 GraceTime=600
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""


_GPUS = """
NodeName=n1 Name=gpu Type=a100 File=/dev/null
NodeName=n2 Name=gpu Type=a100 File=/dev/zero,/dev/full
"""


def obstacle():
    """Why Slurm cannot be started here, if it cannot."""
    if missing := [name for name in _PROGRAMS if shutil.which(name, path=_PATH) is None]:
        return f"{missing[0]} is not installed. Debian's packages are slurmctld, slurmd, slurm-client and munge."
    return "Slurm's daemons need root." if os.geteuid() else None


class Slurm:
    def __init__(self, folder):
        self.folder = folder
        self.unshared = folder / "unshared"
        """Node n3 has another disk here."""
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith("SLURM_")}
        self.environment |= {"SLURM_CONF": f"{folder}/slurm.conf", "PATH": _PATH}

    def run(self, *command, **options):
        done = subprocess.run([*map(str, command)], env=self.environment, capture_output=True, text=True, **options)
        assert done.returncode == 0, done
        return done.stdout.strip()

    def submit(self, script, *flags, cwd=None):
        """`script` is the text of a batch script, or only its commands."""
        text = script if script.startswith("#!") else f"#!/bin/bash\n{script}\n"
        output = f"--output={self.folder}/job-%j.out", "--open-mode=append"
        return self.job(self.run("sbatch", "--parsable", *output, *flags, input=text, cwd=cwd))

    def job(self, number):
        return Job(self, number)

    def lose(self, node):
        self.run("scontrol", "update", f"node={node}", "state=down", "reason=test")

    def reset(self):
        """Cancel every job, and bring back the nodes that were lost."""
        self.run("scancel", "--user=root")
        for node in set(self.run("sinfo", "--noheader", "--Node", "--states=down", "--format=%N").split()):
            self.run("scontrol", "update", f"node={node}", "state=resume")
        wait_for(self._is_idle, "Slurm's nodes to be idle")

    def _is_idle(self):
        states = self.run("sinfo", "--noheader", "--partition=spare", "--format=%t %D")
        return states == "idle 3" and not self.run("squeue", "--noheader")


class Job:
    def __init__(self, slurm, number):
        self.slurm, self.id = slurm, number

    @property
    def output(self):
        path = self.slurm.folder / f"job-{self.id}.out"
        return path.read_text() if path.exists() else ""

    def field(self, name):
        return re.search(rf"\b{name}=(\S*)", self.slurm.run("scontrol", "show", "job", self.id))[1]

    def until(self, condition, what):
        """Wait for something that must happen before the job ends."""

        def check():
            is_over, value = self._has_ended(), condition()
            assert value or not is_over, f"the job ended before {what}:\n{self.output}"
            time.sleep(0 if value else 0.1)  # Each look starts a process.
            return value

        return wait_for(check, what)

    def wait(self):
        """Wait for its end. Returns its state and exit code."""
        wait_for(lambda: self._has_ended() or time.sleep(0.1), f"job {self.id} to end")
        return self.field("JobState"), int(self.field("ExitCode").partition(":")[0])

    def succeeds(self):
        assert self.wait() == ("COMPLETED", 0), self.output

    def release(self):
        """Wait until it has been requeued, and spare it the two minutes for which Slurm then holds it."""
        self.until(lambda: self.field("JobState") == "PENDING" and self.field("Restarts") != "0", "it was requeued")
        self.slurm.run("scontrol", "update", f"job={self.id}", "StartTime=now")

    def _has_ended(self):
        return self.field("JobState") not in ("PENDING", "RUNNING", "COMPLETING")


@contextlib.contextmanager
def started_slurm():
    """The caller is root, in network and process namespaces of its own."""
    assert [name for name in psutil.net_if_addrs() if name != "lo"] == [], "Slurm listens on every interface"
    # Slurm looks names up with AI_ADDRCONFIG, for which 127.0.0.1 alone does not count as having IPv4.
    subprocess.run(["ip", "address", "replace", "127.0.0.2/8", "dev", "lo"], check=True)
    with tempfile.TemporaryDirectory(prefix="slurm") as name, contextlib.ExitStack() as stack:
        slurm = Slurm(folder := Path(name))
        slurm.unshared.mkdir()
        (folder / "slurm.conf").write_text(_CONFIG.format(folder=folder, host=socket.gethostname().partition(".")[0]))
        (folder / "gres.conf").write_text(_GPUS)
        log = stack.enter_context((folder / "daemons.log").open("w"))

        def start(*command):
            daemon = subprocess.Popen([*map(str, command)], env=slurm.environment, stdout=log, stderr=log)
            stack.callback(lambda: (daemon.kill(), daemon.wait()))

        slurm.run("mungekey", "--create", f"--keyfile={folder}/munge.key")
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        start("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        wait_for((folder / "munge.socket").exists, "munge to start")
        start("slurmctld", "-D")
        start("slurmd", "-D", "-N", "n1")
        start("slurmd", "-D", "-N", "n2")
        start("unshare", "--mount", "sh", "-c", f"mount -t tmpfs tmpfs {slurm.unshared} && exec slurmd -D -N n3")
        slurm.reset()
        try:
            yield slurm
        finally:
            slurm.reset()
