"""Where processes run."""

from shoal.cluster._local import LocalCluster
from shoal.cluster._pool import Node
from shoal.cluster._runtime import Cluster

__all__ = ["Cluster", "LocalCluster", "Node"]
