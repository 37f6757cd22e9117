"""Many machines, through Ray Core. Ray itself is imported only when a `RayCluster` is made.

Ray only reserves resources: each slot is an idle actor that holds them. The processes are started by Shoal's agents,
one actor on each node in use. The driver owns both kinds of actor, so Ray ends them if the driver dies.
"""

from shoal.cluster._ray.cluster import RayCluster, connected_clusters
