"""Where processes run."""

from typing import TYPE_CHECKING

from shoal._base import lazy_exports
from shoal.cluster._local import LocalCluster
from shoal.cluster._ray import RayCluster
from shoal.cluster._runtime import Cluster, Node

if TYPE_CHECKING:
    from shoal.cluster._default import default_cluster, trial_cluster
    from shoal.cluster._environment import usable_cores, usable_cpus
    from shoal.cluster._local import Pool, check_resources
    from shoal.cluster._runtime import (
        Claim,
        Divisible,
        Draining,
        ExitCause,
        Exited,
        ProcessEvent,
        ProcessSpec,
        Resources,
        Runtime,
        ShareableRuntime,
        Slot,
        Started,
        format_resources,
        misfit,
        runtime_of,
        spelled,
        why_no_node_fits,
    )
else:
    __getattr__ = lazy_exports(__name__)

__all__ = ["Cluster", "LocalCluster", "Node", "RayCluster"]
