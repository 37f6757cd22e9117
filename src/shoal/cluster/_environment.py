"""What workers start with: their environment variables, and the network interface that those name."""

import contextlib
import ipaddress
import os
import socket

import psutil

from shoal._base import worker_variables
from shoal.errors import ClusterError

# By default malloc maps each large tensor afresh and unmaps it when freed, and the page faults cost a third
# of a training step on a CPU. With these it maps nothing, keeps what is freed, and asks for huge pages.
# The last two turn off its caches of small blocks, which would keep large free ones from merging.
MALLOC_TUNABLES = ":".join(
    f"glibc.malloc.{setting}"
    for setting in ("mmap_max=0", f"trim_threshold={64 << 30}", "hugetlb=1", "tcache_count=0", "mxfast=0")
)

_DEFAULTS = {
    "GLIBC_TUNABLES": MALLOC_TUNABLES,
    # Lets an import call `torch.cuda.is_available()` in the fork server without initialising CUDA there.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
}

# Prefixes of the variables that are read at exec or at import, and so cannot be changed after a fork.
_READ_EARLY = ("LD_", "GLIBC_", "MALLOC_", "PYTHON", "OMP_", "MKL_", "TORCH_", "PYTORCH_", "HF_", "TRANSFORMERS_")


def worker_environment(interface: str = "lo", *, override: bool = False) -> dict[str, str]:
    """Return a worker's variables. With `override`, collectives use `interface` even if the user's name another."""
    # Without the "=", NCCL would take the name for a prefix.
    collectives = {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": f"={interface}"}
    return {**_DEFAULTS, **collectives, **os.environ, **worker_variables(), **(collectives if override else {})}


def read_early(environment: dict[str, str]) -> frozenset[tuple[str, str]]:
    """Return the variables that a fork server and its children must have in common."""
    return frozenset(item for item in environment.items() if item[0].startswith(_READ_EARLY))


def address_towards(host: str) -> str:
    """Return this machine's address on the way to `host`. Its own name may stand for loopback, so that would not do."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((host, 1))  # which sends nothing
        except OSError as error:
            raise ClusterError(f"There is no IPv4 route to {host}: {error.strerror}. Check the network.") from error
        return str(probe.getsockname()[0])


def find_interface(wanted: str | None, node_address: str) -> tuple[str, str]:
    """Return the name and address of the interface with the name or network `wanted`, else with `node_address`."""
    if wanted is None and node_address.startswith("127."):
        return "lo", node_address
    interfaces = psutil.net_if_addrs().items()
    found = [(name, one.address) for name, addresses in interfaces for one in addresses if one.family == socket.AF_INET]
    for name, address in found:
        with contextlib.suppress(ValueError):  # `wanted` is a name, and not a network
            if name == wanted or ipaddress.ip_address(address) in ipaddress.ip_network(wanted or node_address, False):
                return name, address
    what = f"with the IPv4 address {node_address}" if wanted is None else f"that matches {wanted!r}"
    raise ClusterError(
        f"There is no network interface {what}, only {', '.join(f'{name} ({at})' for name, at in found)}. "
        "Set interface= (--interface, SHOAL_INTERFACE) to a name that every node has, or to a network such as "
        "10.0.0.0/16."
    )
