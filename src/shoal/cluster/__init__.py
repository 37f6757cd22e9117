"""Where processes run: on this machine, or on the nodes of a Ray cluster or of a Slurm job."""

from shoal.cluster._autoscaler import Autoscaler
from shoal.cluster._cpus import usable_cores, usable_cpus
from shoal.cluster._default import default_cluster, trial_cluster
from shoal.cluster._fork_server import close_idle_fork_servers
from shoal.cluster._gpus import smallest_gpu_memory
from shoal.cluster._limits import check_can_hold
from shoal.cluster._local import LocalCluster, Pool
from shoal.cluster._ray import RayCluster
from shoal.cluster._resources import Node, Resources, check_resources, format_resources, room_on, why_no_node_fits
from shoal.cluster._runtime import (
    Claim,
    Cluster,
    Draining,
    Exited,
    ProcessEvent,
    ProcessSpec,
    Runtime,
    ShareableRuntime,
    Slot,
    Started,
)
from shoal.cluster._slurm import SlurmCluster, SlurmRuntime

__all__ = ["Cluster", "LocalCluster", "Node", "RayCluster", "SlurmCluster"]
