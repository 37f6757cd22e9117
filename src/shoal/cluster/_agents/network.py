"""Chooses the network interface that carries Shoal's traffic between nodes."""

import contextlib
import ipaddress
import socket
from typing import NamedTuple

import psutil

from shoal.errors import ClusterError


class Interface(NamedTuple):
    name: str
    address: str


def find_interface(wanted: str | None, node_address: str) -> Interface:
    """Find the interface that `wanted` names, by its name or its network. None finds the one with `node_address`."""
    found = [
        Interface(name, one.address)
        for name, addresses in psutil.net_if_addrs().items()
        for one in addresses
        if one.family == socket.AF_INET
    ]
    if wanted is None and node_address.startswith("127."):
        return Interface("lo", node_address)
    for interface in found:
        if interface.name == wanted or _within(interface.address, wanted or node_address):
            return interface
    what = f"with the IPv4 address {node_address}" if wanted is None else f"that matches {wanted!r}"
    raise ClusterError(
        f"There is no network interface {what}, only {', '.join(f'{name} ({at})' for name, at in found)}. "
        "Set interface= (--interface, SHOAL_INTERFACE) to a name that every node has, or to a network such as "
        "10.0.0.0/16."
    )


def _within(address: str, network: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(address) in ipaddress.ip_network(network, strict=False)
    return False
