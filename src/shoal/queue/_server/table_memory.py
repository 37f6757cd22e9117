"""Counts the controller's memory for the rows, and says how much of it is charged to the queue's capacity."""

from shoal.queue._server import table_size
from shoal.queue._server.partition import Partition
from shoal.queue._server.placement import Storage

_LEAST_ALLOWANCE = 32 << 20


class TableMemory:
    def __init__(self, storage: Storage, capacity: int) -> None:
        self._storage = storage
        # This much is not charged, so that values can fill a queue unless its rows are tiny.
        self._allowance = max(_LEAST_ALLOWANCE, capacity // 8)
        self._row_bytes = 0  # of the partitions' rows and of those that are reserved, without their blocks
        self._counted: dict[str, int] = {}  # each partition's part of that

    @property
    def total(self) -> int:
        return self._row_bytes + self._storage.table_bytes

    @property
    def charge(self) -> int:
        return max(self.total - self._allowance, 0)

    def charge_with(self, new_rows: int) -> int:
        """Return the charge once rows of that size are added. An empty queue has none: no wait could make more room."""
        return max(self.total + new_rows - self._allowance, 0) if self._row_bytes else 0

    def reserve(self, size: int) -> None:
        self._row_bytes += size

    def release(self, size: int) -> None:
        self._row_bytes -= size

    def recount(self, partition: Partition) -> None:
        table = partition.table
        size = table.bytes + table_size.TASK_ROW * len(table.rows) * len(partition.tasks)
        self._row_bytes += size - self._counted.pop(partition.name, 0)
        if size:
            self._counted[partition.name] = size
