"""Every exception that Shoal raises on purpose.

Each is picklable, and is also the built-in error that a caller would expect.
"""

__all__ = [
    "CheckpointError",
    "ClusterError",
    "ConfigError",
    "DataError",
    "NonFiniteLossError",
    "RunDirectoryError",
    "ShoalError",
    "TrainingFailedError",
    "UsageError",
]


class ShoalError(Exception):
    """The base of the family. The message gives the cause and the fix."""


class ConfigError(ShoalError, ValueError):
    """A setting is invalid, or contradicts the run that it would resume."""


class DataError(ShoalError, ValueError):
    """A data file cannot be read, or holds a row that cannot be trained on."""


class UsageError(ShoalError, RuntimeError):
    """A call was made where it cannot work."""


class ClusterError(ShoalError, RuntimeError):
    """The cluster cannot start a process or grant a request."""


class RunDirectoryError(ShoalError, RuntimeError):
    """A run directory is missing, unwritable, in use, or of a newer format."""


class CheckpointError(ShoalError, OSError):
    """A checkpoint cannot be written or read."""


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
