"""Joining a Ray cluster. Left to itself, Ray would try a wrong address for many minutes."""

import contextlib
import logging
import os
import socket
import threading

import ray
from ray._private.services import canonicalize_bootstrap_address

from shoal.cluster._runtime import Cluster
from shoal.errors import ClusterError

_ANSWER_S = 5.0
# What opens an HTTP/2 connection, which gRPC answers with a frame of settings.
_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])
_ADVICE = "Start one with `ray start --head`, or give its head's HOST:PORT as address= or in RAY_ADDRESS."
_NO_CLIENT = (
    "Workers must be able to reach the driver, so it has to run on a node of the cluster, not through {}. "
    "Use `ray job submit`, or call fit() inside a Ray task."
)

_lock = threading.Lock()
_users: list[Cluster] = []  # those that share a connection which Shoal made


def join(address: str, user: Cluster) -> None:
    with _lock:
        if not ray.is_initialized():
            _users.clear()
            _connect(address)
            _users.append(user)
            return
        _check_joined(address)
        if _users:
            _users.append(user)


def leave(user: Cluster) -> None:
    with _lock:
        if user in _users:
            _users.remove(user)
            if not _users:
                ray.shutdown()


def joiner() -> Cluster | None:
    """The open cluster through which this process is in Ray, if it did not join by itself."""
    with _lock:
        return _users[0] if _users else None


def _check_joined(address: str) -> None:
    if ray.util.client.ray.is_connected():
        raise ClusterError(_NO_CLIENT.format("Ray Client"))
    joined = ray.get_runtime_context().gcs_address
    if address not in ("auto", "local") and _port(_resolve(address)) != _port(joined):
        raise ClusterError(f"This process has joined the Ray at {joined}, and cannot also join {address}.")


def _connect(address: str) -> None:
    if address == "auto":
        address = os.environ.get("RAY_ADDRESS") or address
    if address != "local":
        _check_answers(address := _resolve(address))
    try:
        ray.init(address, logging_level=logging.WARNING)
    except (OSError, RuntimeError, ValueError, ray.exceptions.AuthenticationError) as error:
        ray.shutdown()
        raise ClusterError(
            f"Cannot join the Ray at {address}: {error}\nThe driver must run on one of its nodes, with the same Ray."
        ) from error


def _resolve(address: str) -> str:
    if "://" in address:
        raise ClusterError(_NO_CLIENT.format(address))
    try:
        return str(canonicalize_bootstrap_address(address))
    except ConnectionError:
        raise ClusterError(f"No Ray cluster is running on this machine. {_ADVICE}") from None
    except (OSError, ValueError):
        raise ClusterError(f"{address!r} is not the address of a Ray cluster. {_ADVICE}") from None


def _check_answers(address: str) -> None:
    problem = "something else is listening there"
    try:
        with socket.create_connection((address.rpartition(":")[0].strip("[]"), int(_port(address))), _ANSWER_S) as head:
            head.sendall(_PREFACE)
            with contextlib.suppress(OSError):
                if head.recv(9)[3:4] == b"\x04":
                    return
    except (OSError, OverflowError, ValueError) as error:
        problem = getattr(error, "strerror", None) or str(error)
    raise ClusterError(f"There is no Ray at {address}: {problem}. {_ADVICE}")


def _port(address: str) -> str:
    """A head has several addresses, so only this part of two can be compared."""
    return address.rpartition(":")[2]
