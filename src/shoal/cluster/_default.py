"""The cluster of a trainer or a queue that was given none."""

import os
import sys
import threading
from typing import cast

from shoal._base import this_process
from shoal.cluster._local import LocalCluster
from shoal.cluster._ray import RayCluster
from shoal.cluster._runtime import Cluster

_lock = threading.Lock()
_made: dict[object, Cluster] = {}


def trial_cluster() -> Cluster | None:
    """In a trial's process, its share of the sweep's cluster."""
    return None if this_process.trial is None else cast(Cluster, this_process.trial.cluster)


def default_cluster() -> Cluster:
    """The enclosing trial's, else Ray if this process has joined it, else this machine.

    Runs in one process share it, and its warm servers.
    """
    if (cluster := trial_cluster()) is not None:
        return cluster
    ray = sys.modules.get("ray")
    joined = ray is not None and ray.is_initialized()
    if joined:
        from shoal.cluster._ray import joiner

        if (open_cluster := joiner()) is not None:
            return open_cluster
    with _lock:
        key = (os.getpid(), ray.get_runtime_context().get_worker_id() if ray and joined else None)
        if key not in _made:
            _made[key] = RayCluster() if joined else LocalCluster()
        return _made[key]
