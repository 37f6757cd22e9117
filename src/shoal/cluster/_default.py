"""Chooses the cluster for a trainer, a sweep or a queue that was given none."""

import os
import sys
import threading
from typing import cast

from shoal._base import this_process
from shoal.cluster._local import LocalCluster
from shoal.cluster._ray import RayCluster, connected_clusters
from shoal.cluster._runtime import Cluster

_lock = threading.Lock()
_defaults: dict[object, Cluster] = {}


def trial_cluster() -> Cluster | None:
    """Return the trial's share of the sweep's cluster, or None outside a trial."""
    return None if this_process.trial is None else cast(Cluster, this_process.trial.cluster)


def default_cluster() -> Cluster:
    """Return the enclosing trial's cluster, else Ray if this process has joined it, else this machine.

    All the runs in one process get the same object, and so share its resources and its fork servers.
    """
    if (cluster := trial_cluster()) is not None:
        return cluster
    ray = sys.modules.get("ray")
    joined = ray is not None and ray.is_initialized()
    if joined and (clusters := connected_clusters()):
        return clusters[0]
    with _lock:
        # A driver's worker id is the same in each new Ray, and its node's id is the same in each job of one Ray.
        context = ray.get_runtime_context() if ray and joined else None
        key = (os.getpid(), context and (context.get_node_id(), context.get_worker_id()))
        if key not in _defaults:
            _defaults[key] = RayCluster() if joined else LocalCluster()
        return _defaults[key]
