"""The queue's own processes: the controller, which keeps the table, and the shards, which hold the bytes."""

from typing import TYPE_CHECKING

from shoal._base import lazy_exports

if TYPE_CHECKING:
    from shoal.queue._server.partition import SET_ASIDE
    from shoal.queue._server.put_checks import check_form
    from shoal.queue._server.shard import spill_file
    from shoal.queue._server.storage import row_starts
    from shoal.queue._server.table import shown
else:
    __getattr__ = lazy_exports(__name__)
