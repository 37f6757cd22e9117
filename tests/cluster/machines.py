"""Machines that share nothing but wires: each has its own network namespace, temporary folder and shared memory.

This process is on the first. Two networks join them all, each a bridge with a veth pair to every machine.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.isolation import is_inside
from tests.support import wait_for

NETWORKS = {"slow": "10.7.0", "fast": "10.8.0"}

_FIREWALL = """
import sys
from pyroute2.nftables.expressions import ipv4addr, verdict
from pyroute2.nftables.main import NFTables
tables = NFTables(nfgen_family=2)
if not sys.argv[1:]:
    sys.exit(tables.table("del", name="cut") and 0)
tables.table("add", name="cut")
tables.chain("add", table="cut", name="input", hook="input", type="filter", policy=1)
for address in sys.argv[1:]:
    tables.rule("add", table="cut", chain="input", expressions=(ipv4addr(src=address), verdict(code=0)))
"""


def _run(*command):
    subprocess.run([str(word) for word in command], check=True)


class Machine:
    def __init__(self, number, enter=()):
        self.number, self.enter = number, list(enter)
        self.addresses = {name: f"{prefix}.{number}" for name, prefix in NETWORKS.items()}

    def start_ray(self, *options):
        ports = f"--node-ip-address={self.addresses['slow']}", f"--object-store-memory={80 << 20}"
        patient = os.environ | {"RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": "300"}
        self.ray = subprocess.Popen(
            [*self.enter, "ray", "start", "--block", *ports, *options], env=patient, stdout=subprocess.DEVNULL
        )

    def python(self, script, *arguments):
        done = subprocess.run([*self.enter, sys.executable, "-c", script, *arguments], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout or "null")


class Machines:
    """They end with the namespace of the test."""

    def __init__(self, count, private):
        """The others have an empty disk of their own at the folder `private`, and so at all that is in it."""
        assert is_inside()
        self.here = Machine(1)
        for name, address in self.here.addresses.items():
            _run("ip", "link", "add", name, "type", "bridge")
            _run("ip", "address", "add", f"{address}/24", "dev", name)
            _run("ip", "link", "set", name, "up")
        self.others = [self._add(number, private) for number in range(2, count + 2)]

    def cut(self, machine):
        """Drop every packet between that machine and the rest."""
        rest = [other for other in (self.here, *self.others) if other is not machine]
        machine.python(_FIREWALL, *(address for other in rest for address in other.addresses.values()))
        for other in rest:
            other.python(_FIREWALL, *machine.addresses.values())

    def mend(self):
        for machine in (self.here, *self.others):
            machine.python(_FIREWALL)

    def _add(self, number, private):
        ready = Path(tempfile.mkdtemp(), "ready")
        mounts = f"exec 3> {ready}; for at in {private} /dev/shm; do mount -t tmpfs tmpfs $at; done; echo >&3"
        holder = subprocess.Popen(["unshare", "--net", "--mount", "sh", "-ec", f"{mounts}; exec sleep infinity"])
        wait_for(lambda: ready.exists() and ready.read_text(), "the machine")
        ready.unlink()
        ready.parent.rmdir()
        enter = ["nsenter", f"--target={holder.pid}", "--net", "--mount", f"--wd={os.getcwd()}"]  # noqa: PTH109
        machine = Machine(number, enter)
        _run(*enter, "ip", "link", "set", "lo", "up")
        for name, address in machine.addresses.items():
            port, card = f"{name}-port{number}", f"{name}{number}"  # a card's name differs from machine to machine
            _run("ip", "link", "add", port, "type", "veth", "peer", "name", card, "netns", holder.pid)
            _run("ip", "link", "set", port, "master", name, "up")
            _run(*enter, "ip", "address", "add", f"{address}/24", "dev", card)
            _run(*enter, "ip", "link", "set", card, "up")
        return machine
