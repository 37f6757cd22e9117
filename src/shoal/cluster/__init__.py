"""Where processes run."""

from shoal.cluster._local import LocalCluster
from shoal.cluster._ray import RayCluster
from shoal.cluster._runtime import Cluster, Node

__all__ = ["Cluster", "LocalCluster", "Node", "RayCluster"]
