"""Files between the driver and workers that do not share its disk. Those that do share it move nothing."""

from typing import TYPE_CHECKING

from shoal._base import lazy_exports

if TYPE_CHECKING:
    from shoal._runs.file_transfer.client import FileClient
    from shoal._runs.file_transfer.node_copies import remove_unheld
    from shoal._runs.file_transfer.protocol import FileServerAddress
    from shoal._runs.file_transfer.server import FileServer, Inputs
else:
    __getattr__ = lazy_exports(__name__)
