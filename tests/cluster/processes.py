"""Small programs to start on a cluster, and a handle on one."""

import json
import os
import queue
import subprocess
import sys
import time

from shoal.cluster._runtime import ProcessSpec, Started
from tests.support import wait_for


def describe(payload):
    print(json.dumps({"payload": payload.decode(), "parent": os.getppid(), "cwd": os.getcwd(), **os.environ}))  # noqa: PTH109


def linger(payload):
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    print(child.pid)
    time.sleep(600)


def crash(payload):
    raise KeyError("no such thing")


def reserve(claim, at_least, at_most=None):
    claim.want(at_least, at_most or at_least)
    return wait_for(lambda: claim.reserve(at_least, at_most or at_least), f"{at_least} slots")


def check_avoiding(runtime, first, second, before_the_last_resort=lambda: None):
    """Each of the two nodes has one GPU. Every freed slot is on the node to avoid next, so it must not be reused."""
    claim, nobody = runtime.claim({"GPU": 1}), frozenset()

    def take(count, barred=(), last_resort=()):
        claim.avoid(frozenset(barred), frozenset(last_resort))
        slots = reserve(claim, count)
        for slot in slots:
            runtime.stop(slot)
        return sorted(slot.node.id for slot in slots)

    assert take(1, barred=[first]) == [second]
    assert take(1, last_resort=[second]) == [first]
    assert take(1, barred=[first], last_resort=[second]) == [second]
    before_the_last_resort()
    assert take(2, last_resort=[second]) == sorted([first, second])
    claim.want(1, 2)
    claim.avoid(frozenset([first, second]), nobody)
    assert claim.room() == 0 and claim.reserve(1, 2) == []
    claim.close()


class Process:
    def __init__(self, cluster, entry, log, slot=None):
        self.log, self._events = log, queue.Queue()
        if slot is None:
            (slot,) = reserve(claim := cluster.runtime.claim({"CPU": 1}), 1)
            claim.close()
        self.slot = slot
        cluster.runtime.start(slot, ProcessSpec(f"{__name__}:{entry}", b"hello", log), self._events.put)
        started = self.next()
        assert isinstance(started, Started)
        self.pid = started.pid

    def next(self):
        return self._events.get(timeout=120)

    def output(self):
        return json.loads(wait_for(lambda: self.log.exists() and self.log.read_text().rpartition("\n")[0], "output"))
