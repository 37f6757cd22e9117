"""Many machines, through Ray Core. Ray itself is imported only when a `RayCluster` is made.

Ray reserves: each slot is an idle actor that holds its resources. Shoal starts: an agent on each node in use
forks the processes from a warm server. Both are owned by the driver, so Ray ends them if it dies.
"""

from typing import TYPE_CHECKING

from shoal._base import lazy_exports

if TYPE_CHECKING:
    from shoal.cluster._ray.cluster import RayCluster
    from shoal.cluster._ray.joining import joiner
else:
    __getattr__ = lazy_exports(__name__)
