"""Starting processes in milliseconds, by forking them from a server that has already imported torch."""

from typing import TYPE_CHECKING

from shoal._base import lazy_exports

if TYPE_CHECKING:
    from shoal.cluster._fork_server.handle import spawner_for
else:
    __getattr__ = lazy_exports(__name__)
