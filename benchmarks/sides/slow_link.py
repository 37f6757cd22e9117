"""Runs two commands with a core and a network namespace each, and a slow link between them.

The second starts once the first has written its address to a file, and has that in place of `{address}`. The bytes that
crossed the link are written to `bytes`. It must be started in a new namespace, which the first command gets.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

from benchmarks.swarm import HOSTS

CARD = "link0"
_LIMIT = f"tc qdisc add dev {CARD} root tbf rate 100mbit burst 128kb latency 50ms"


def crossed() -> int:
    counters = psutil.net_io_counters(pernic=True)[CARD]
    return int(counters.bytes_sent + counters.bytes_recv)


def main(address_file: str, *commands: list[str]) -> None:
    holder = subprocess.Popen(["unshare", "--net", "sh", "-c", "echo; exec sleep infinity"], stdout=subprocess.PIPE)
    assert holder.stdout is not None and holder.stdout.readline()
    subprocess.run(f"ip link add {CARD} type veth peer name {CARD} netns {holder.pid}".split(), check=True)
    peers, address = [], ""
    places = [], ["nsenter", f"--target={holder.pid}", "--net"]
    for enter, host, core, command in zip(places, HOSTS, os.sched_getaffinity(0), commands, strict=False):
        script = f"ip link set lo up; ip address add {host}/24 dev {CARD}; ip link set {CARD} up; {_LIMIT}"
        subprocess.run([*enter, "sh", "-ec", script], check=True)
        words = [*enter, "taskset", "--cpu-list", str(core), *(word.replace("{address}", address) for word in command)]
        peers.append(subprocess.Popen(words, env=os.environ | {"OMP_NUM_THREADS": "1"}))
        while not Path(address_file).exists():
            if peers[0].poll() is not None:
                sys.exit("The first peer ended before it gave its address.")
            time.sleep(0.1)
        address = Path(address_file).read_text().strip()
    while (statuses := {peer.poll() for peer in peers}) != {0}:
        if statuses - {0, None}:
            sys.exit("A peer failed.")
        time.sleep(0.5)
    Path("bytes").write_text(str(crossed()))


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
