"""Every exception that Shoal raises on purpose.

Each can be pickled, and each also subclasses the built-in error that a caller would expect. For example,
`except ValueError` catches a `ConfigError`.
"""

from collections.abc import Sequence


class ShoalError(Exception):
    """The base class of all Shoal's errors. The message says what went wrong and how to fix it."""


class ConfigError(ShoalError, ValueError):
    """Raised when a setting or an argument is invalid, or contradicts the run that it would resume."""


class DataError(ShoalError, ValueError):
    """Raised when a data file cannot be read, or when rows cannot be trained on or put in a queue."""


BAD_INPUT_NAMES = (ConfigError.__name__, DataError.__name__)
"""The errors that a retry cannot fix. They are listed by name, because that is how another process reports them."""


class UsageError(ShoalError, RuntimeError):
    """Raised when a call is made in the wrong place or order, such as acknowledging rows that were never leased."""


class ClusterError(ShoalError, RuntimeError):
    """Raised when a cluster cannot be joined, is closed, or cannot reserve resources or start a process."""


class RunDirectoryError(ShoalError, RuntimeError):
    """Raised when a run directory is missing, unwritable, in use by another driver, or written by a newer Shoal."""


class CheckpointError(ShoalError, OSError):
    """Raised when a checkpoint, or a queue's snapshot or spill file, cannot be written or read."""


class StorageError(ShoalError, OSError):
    """Raised when the object storage behind a URL such as `s3://...` cannot be reached, read or written."""


class OffloadError(ShoalError, MemoryError):
    """Raised when an engine has no room to offload or onload its state. Nothing is lost, so you can try again."""


class NonFiniteLossError(ShoalError, FloatingPointError):
    """Raised when the loss or gradient is NaN or infinite for several steps in a row, or the final weights are."""


class TrainingFailedError(ShoalError, RuntimeError):
    """Raised when a run gives up because a worker raised an exception or too many workers were lost.

    Attributes:
        error_type: The name of the worker's exception class, or None if the worker was lost without one.
        error_message: That exception's message, or a description of how the worker was lost.
    """

    def __init__(self, text: str, error_type: str | None = None, error_message: str = "") -> None:
        super().__init__(text)
        self.error_type = error_type
        self.error_message = error_message


class QueueClosedError(ShoalError, ConnectionError):
    """Raised when a queue has ended or cannot be reached, or when a client is used after it was closed."""


class QueueTimeoutError(ShoalError, TimeoutError):
    """Raised when `get_meta` gets no batch, or a put finds no room in the queue, within its `timeout`."""


class StaleMetaError(ShoalError, LookupError):
    """Raised when a call names rows or keys that are not in the queue, or uses a lease that has ended."""


class EndOfPartition(ShoalError, EOFError):
    """Raised by `get_meta` when a sealed partition has no more rows for the task. A consumer's loop ends with it."""


class RowsLostError(ShoalError, RuntimeError):
    """Raised when a read or a snapshot needs rows whose only copy was on a shard that has been lost.

    Attributes:
        row_ids: The ids of the lost rows, as in `BatchMeta.row_ids`.
    """

    def __init__(self, text: str, row_ids: Sequence[int] = ()) -> None:
        super().__init__(text)
        self.row_ids = list(row_ids)


__all__ = ["ShoalError", *(error.__name__ for error in ShoalError.__subclasses__())]
