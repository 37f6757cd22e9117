"""A cluster made of this machine alone."""

from shoal.cluster._local.cluster import LocalCluster
from shoal.cluster._local.pool import Pool
