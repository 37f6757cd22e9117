"""Peers' network addresses: parsing them, choosing a port, and telling whether other machines can reach them."""

import ipaddress
import re
import socket
from collections.abc import Iterable

from hivemind.utils.multiaddr import Multiaddr

from shoal.errors import ClusterError, ConfigError

ALL_INTERFACES = ("/ip4/0.0.0.0/tcp/0", "/ip4/0.0.0.0/udp/0/quic-v1")
P2P_DEFAULTS = {"nat_port_map": False, "auto_nat": False, "use_relay": False, "startup_timeout": 10}
"""By itself, hivemind would open ports on the router and use relays."""
_PEER = "/ip4/192.0.2.1/tcp/31337/p2p/12D3KooW..."


def addresses(name: str, given: str | Iterable[object], *, of_peers: bool) -> list[str]:
    """The checked addresses in a list, or in text with commas. `name` is the setting's, for the error."""
    words = given.split(",") if isinstance(given, str) else map(str, given)
    # libp2p would ignore the older name of QUIC without a word.
    found = [re.sub("/quic(?=/|$)", "/quic-v1", word.strip()) for word in words if word.strip()]
    for address in found:
        try:
            protocols = {protocol.name for protocol in Multiaddr(address).protocols()}
        except (ValueError, LookupError):
            protocols = set()
        if not protocols & {"tcp", "quic-v1"} or (of_peers and "p2p" not in protocols):
            example = f"{_PEER}, as a peer prints it" if of_peers else ALL_INTERFACES[0]
            raise ConfigError(f"{name}: {address!r} is not an address. Give one such as {example}.")
    return found


def beyond_loopback(hosts: list[str]) -> bool:
    parts = (address.split("/") for address in hosts)
    return not all(kind in ("ip4", "ip6") and ipaddress.ip_address(host).is_loopback for _, kind, host, *_ in parts)


def host_address(host: str, port: int) -> str:
    try:
        return f"/ip{ipaddress.ip_address(host).version}/{host}/tcp/{port}"
    except ValueError:
        return f"/dns/{host}/tcp/{port}"


def free_port(host: str, port: int, preferred: int) -> tuple[str, int]:
    """`port`, or if that is 0, `preferred` or any. libp2p would share one that is in use, and get half its callers."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    for candidate in (port or preferred, port):
        try:
            with socket.create_server((host, candidate), family=family) as probe:
                return probe.getsockname()[0], probe.getsockname()[1]
        except OSError as error:
            problem = error.strerror
    raise ClusterError(f"Cannot listen for peers: {problem}. Choose another --swarm-listen.")
