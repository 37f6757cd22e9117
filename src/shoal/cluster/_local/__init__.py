"""A cluster made of this machine alone."""

from typing import TYPE_CHECKING

from shoal._base import lazy_exports

if TYPE_CHECKING:
    from shoal.cluster._local.cluster import LocalCluster
    from shoal.cluster._local.pool import Pool, check_resources
else:
    __getattr__ = lazy_exports(__name__)
