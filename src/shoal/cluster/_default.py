"""The cluster of a trainer or a queue that was given none."""

import os
import sys
import threading

from shoal.cluster._local import LocalCluster
from shoal.cluster._ray import RayCluster
from shoal.cluster._runtime import Cluster

_lock = threading.Lock()
_made: dict[object, Cluster] = {}

trial_cluster: Cluster | None = None
"""In a trial's process, its share of the sweep's cluster."""


def default_cluster() -> Cluster:
    """The enclosing trial's, else Ray if this process has joined it, else this machine.

    Runs in one process share it, and its warm servers.
    """
    if trial_cluster is not None:
        return trial_cluster
    ray = sys.modules.get("ray")
    joined = ray is not None and ray.is_initialized()
    if joined:
        from shoal.cluster._ray.joining import joiner

        if (open_cluster := joiner()) is not None:
            return open_cluster
    with _lock:
        key = (os.getpid(), ray.get_runtime_context().get_worker_id() if ray and joined else None)
        if key not in _made:
            _made[key] = RayCluster() if joined else LocalCluster()
        return _made[key]
