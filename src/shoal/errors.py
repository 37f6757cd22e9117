"""Every exception that Shoal raises on purpose.

Each is picklable, and is also the built-in error that a caller would expect.
"""

from collections.abc import Sequence

__all__ = [
    "CheckpointError",
    "ClusterError",
    "ConfigError",
    "DataError",
    "EndOfPartition",
    "NonFiniteLossError",
    "OffloadError",
    "QueueClosedError",
    "QueueTimeoutError",
    "RowsLostError",
    "RunDirectoryError",
    "ShoalError",
    "StaleMetaError",
    "StorageError",
    "TrainingFailedError",
    "UsageError",
]


class ShoalError(Exception):
    """The base of the family. The message gives the cause and the fix."""


class ConfigError(ShoalError, ValueError):
    """A setting is invalid, or contradicts the run that it would resume."""


class DataError(ShoalError, ValueError):
    """A data file cannot be read, or rows cannot be trained on or put in a queue."""


_BAD_INPUT = (ConfigError.__name__, DataError.__name__)
"""What trying again cannot mend, by name, as it comes from another process."""


class UsageError(ShoalError, RuntimeError):
    """A call was made where it cannot work."""


class ClusterError(ShoalError, RuntimeError):
    """The cluster cannot start a process or grant a request."""


class RunDirectoryError(ShoalError, RuntimeError):
    """A run directory is missing, unwritable, in use, or of a newer format."""


class CheckpointError(ShoalError, OSError):
    """A checkpoint, or a queue's snapshot or spill file, cannot be written or read."""


class StorageError(ShoalError, OSError):
    """The storage behind a URL cannot be reached, read or written."""


class OffloadError(ShoalError, MemoryError):
    """An engine's offload or onload found no room. Its state is whole, and the call can be tried again."""


class NonFiniteLossError(ShoalError, FloatingPointError):
    """Several steps in a row gave a NaN or infinite loss or gradient."""


class TrainingFailedError(ShoalError, RuntimeError):
    """A run ended in failure.

    Attributes:
        error_type: The name of the worker's exception class, or None if the worker was lost without one.
        error_message: That exception's message, or how the worker was lost.
    """

    def __init__(self, text: str, error_type: str | None = None, error_message: str = "") -> None:
        super().__init__(text)
        self.error_type = error_type
        self.error_message = error_message


class QueueClosedError(ShoalError, ConnectionError):
    """A queue cannot be reached, or this client has been closed."""


class QueueTimeoutError(ShoalError, TimeoutError):
    """Rows, or room for them, did not come in time."""


class StaleMetaError(ShoalError, LookupError):
    """Rows are not in the queue, or their lease is over."""


class EndOfPartition(ShoalError, EOFError):
    """A sealed partition has no more rows for a task."""


class RowsLostError(ShoalError, RuntimeError):
    """Rows were lost with the shard that held them.

    Attributes:
        row_ids: Which.
    """

    def __init__(self, text: str, row_ids: Sequence[int] = ()) -> None:
        super().__init__(text)
        self.row_ids = list(row_ids)
