"""Asks a live run to change its size, from another process. `shoal scale` calls this."""

import time

import msgspec

from shoal._runs import directory_at, open_for_reading
from shoal.errors import ConfigError, RunDirectoryError
from shoal.train._messages import Proceed, Scale
from shoal.wire import Address, Connection

_TIMEOUT_S = 20.0


def rescale(location: str, minimum: int, maximum: int, role: str = "") -> None:
    """Change a live run's worker range, or a stage's count. Returns once the run has taken the request."""
    directory = directory_at(location)
    if not directory.is_live():
        with open_for_reading(location) as found:
            state = found.read_status().state
            fix = "Resize it on its driver's machine." if found.is_live() else "Only a live run can be resized."
        raise RunDirectoryError(f"The run in {directory.location} is {state}. {fix}")
    try:
        address = msgspec.json.decode(directory.control.read_bytes(), type=Address)
    except FileNotFoundError:
        raise RunDirectoryError(f"The run in {directory.location} has no workers yet. Try again shortly.") from None
    except PermissionError:
        raise RunDirectoryError(f"Only the user who started the run in {directory.location} can resize it.") from None
    with Connection[Proceed](address, Proceed) as connection:
        connection.send(Scale(minimum, maximum, role))
        deadline = time.monotonic() + _TIMEOUT_S
        while not (answers := connection.receive(deadline - time.monotonic())):
            if time.monotonic() >= deadline:
                raise RunDirectoryError(
                    f"The run in {directory.location} did not answer in {_TIMEOUT_S:g} s. "
                    f"Run this on a machine that can reach {address.endpoint.removeprefix('tcp://')}, and check that "
                    "the driver is not suspended."
                )
    if answers[0].refusal:
        raise ConfigError(answers[0].refusal)
