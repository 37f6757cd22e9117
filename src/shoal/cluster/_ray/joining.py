"""Joins a Ray cluster. The address is checked first, because Ray itself would try a wrong one for many minutes."""

import contextlib
import logging
import os
import socket
from urllib.parse import SplitResult, urlsplit

import ray
from ray._private.services import canonicalize_bootstrap_address

from shoal.errors import ClusterError

_TIMEOUT_S = 5.0
# The bytes that open an HTTP/2 connection. A gRPC server answers them with a frame of type 4, its settings.
_HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])
_ADVICE = "Start one with `ray start --head`, or give its head's HOST:PORT as address= or in RAY_ADDRESS."
_NO_CLIENT = (
    "Workers must be able to reach the driver, so it has to run on a node of the cluster, not through {}. "
    "Use `ray job submit`, or call fit() inside a Ray task."
)


def join_ray(address: str) -> bool:
    """Return True if this call connected to Ray, and False if the process was already in that cluster."""
    if ray.is_initialized():
        if ray.util.client.ray.is_connected():
            raise ClusterError(_NO_CLIENT.format("Ray Client"))
        joined = ray.get_runtime_context().gcs_address
        # A head has several IP addresses, so only the ports can be compared.
        if address not in ("auto", "local") and _resolve(address).port != urlsplit(f"//{joined}").port:
            raise ClusterError(f"This process has joined the Ray at {joined}, and cannot also join {address}.")
        return False
    if address == "auto":
        address = os.environ.get("RAY_ADDRESS") or address
    if address != "local":
        _check_answers(head := _resolve(address))
        address = head.netloc
    try:
        ray.init(address, logging_level=logging.WARNING)
    except (OSError, RuntimeError, ValueError, ray.exceptions.AuthenticationError) as error:
        ray.shutdown()
        raise ClusterError(
            f"Cannot join the Ray at {address}: {error}\nThe driver must run on one of its nodes, with the same Ray."
        ) from error
    return True


def _resolve(address: str) -> SplitResult:
    if "://" in address:
        raise ClusterError(_NO_CLIENT.format(address))
    try:
        if (head := urlsplit(f"//{canonicalize_bootstrap_address(address)}")).port:
            return head
    except ConnectionError:
        raise ClusterError(f"No Ray cluster is running on this machine. {_ADVICE}") from None
    except (OSError, ValueError):
        pass
    raise ClusterError(f"{address!r} is not the address of a Ray cluster. {_ADVICE}")


def _check_answers(head: SplitResult) -> None:
    problem = "something else is listening there"
    try:
        with socket.create_connection((head.hostname, head.port or 0), _TIMEOUT_S) as connection:
            connection.sendall(_HTTP2_PREFACE)
            with contextlib.suppress(OSError):
                if connection.recv(9)[3:4] == b"\x04":
                    return
    except (OSError, ValueError) as error:
        problem = getattr(error, "strerror", None) or str(error)
    raise ClusterError(f"There is no Ray at {head.netloc}: {problem}. {_ADVICE}")
