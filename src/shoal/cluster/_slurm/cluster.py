"""`SlurmCluster`."""

import os

from shoal.cluster._agents import checked_network
from shoal.cluster._runtime import Cluster
from shoal.cluster._slurm.job import Job
from shoal.cluster._slurm.runtime import SlurmRuntime


class SlurmCluster(Cluster):
    """The Slurm job that this process is in, with all of its nodes, CPUs and GPUs. Any thread may use it.

    If a run or a sweep on it finds that its directory is live in another job, this job's nodes join that one. If the
    main thread makes it, then until it is closed, SIGTERM and Slurm's warning SIGUSR1 raise `SystemExit`.

    Args:
        interface: The network interface for control messages, collectives, copies of the state, and the queue. Give a
            name such as "eth0", or a network such as "10.0.0.0/16". The default is `SHOAL_INTERFACE`, else the
            interface that leads to Slurm's controller.
        encrypt_bulk: Whether to encrypt the queue's values, and files on their way to and from workers, between
            hosts. Shoal's control messages are always encrypted.

    Raises:
        ClusterError: This process is in no running job.
    """

    _runtime: SlurmRuntime

    def __init__(self, *, interface: str | None = None, encrypt_bulk: bool = True) -> None:
        interface = checked_network("SlurmCluster", interface, encrypt_bulk)
        self._runtime = SlurmRuntime(Job.current(), os.environ.get("SLURMD_NODENAME"), interface, encrypt_bulk)

    def close(self) -> None:
        """End every process that Shoal runs on the job's nodes. After Slurm's warning, also requeue the job."""
        self._runtime.close()
