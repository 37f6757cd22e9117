"""One job under faults, in namespaces that hold nothing else. So whatever is found there afterwards was left behind."""

import collections
import os
import random
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil

from tests.soak.faults import WEIGHTS
from tests.support import events, is_alive, status, wait_for

_STALL_S = 90


class World:
    def __init__(self, job, words, disk, log):
        self.job, self.disk, self.out = job, disk, disk / "out"
        self.landed = collections.Counter()
        self._words, self._log = words, log
        self._timers, self._excused = [], False
        self.orders = log.with_suffix(".orders")
        self.orders.mkdir(exist_ok=True)

    def runs(self):
        return self.job.runs(self.out)

    def descendants(self):
        return psutil.Process().children(recursive=True)

    def later(self, seconds, action):
        self._timers.append(timer := threading.Timer(seconds, action))
        timer.start()

    def excuse(self):
        """The driver may now end early. The same command must then resume."""
        self._excused = True

    def go_on(self, steps):
        """Wait for the run to take that many more steps, or for its driver to end."""
        until = self._step() + steps
        while self.driver.poll() is None and self._stalls_below(until):
            time.sleep(0.01)
        return True

    def run(self, plan=()):
        """Each entry of the plan is a step to wait for, a fault, and that fault's own seed."""
        self._launch()
        try:
            for step, fault, seed in plan:
                chance = random.Random(seed)
                while (going := self._wait(step)) and not self._is_at_work():
                    time.sleep(0.02)
                if not going:
                    return
                time.sleep(chance.uniform(0, 0.05))
                if fault(self, chance):
                    self.landed[fault.__name__] += 1
                    self._note(f"{fault.__name__} at step {self._step()}")
            self._wait(float("inf"))
        finally:
            self.driver.kill()
            self._settle()

    def _launch(self):
        self._excused, self._progress = False, (None, time.monotonic())
        self._note("launch")
        with self._log.open("ab") as log:
            self._log_start, self._since = log.tell(), time.time()
            command = [sys.executable, "-m", "shoal", *map(str, self._words), "--out", str(self.out)]
            path = os.pathsep.join(filter(None, [str(Path(__file__).with_name("site")), os.environ.get("PYTHONPATH")]))
            ours = {"PYTHONPATH": path, "SOAK_ORDERS": str(self.orders)}
            self.driver = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | ours)

    def _is_at_work(self):
        started = (event["time"] for run in self.runs() for event in events(run, "regrouped"))
        return max(started, default=0) > self._since

    def _step(self):
        return sum(status(run)["step"] for run in self.runs())

    def _wait(self, step):
        """Returns False if the job finished first."""
        while (code := self.driver.poll()) is not None or self._stalls_below(step):
            if code is None:
                time.sleep(0.01)
                continue
            self._settle()
            assert_nothing_is_left()
            said = self._log.read_bytes()[self._log_start :]
            assert b"Traceback" not in said, "the command showed a traceback"
            models = [run / "model/model.safetensors" for run in self.runs()]
            if code == 0 and len(models) == self.job.trials and all(map(Path.exists, models)):
                return False
            assert self._excused, f"the command exited with {code}, and had not finished"
            self._launch()
        return True

    def _stalls_below(self, step):
        if (now := self._step()) != self._progress[0]:
            self._progress = now, time.monotonic()
        assert time.monotonic() - self._progress[1] < _STALL_S, f"it hangs at step {now}"
        return now < step

    def _settle(self):
        while self._timers:
            self._timers.pop().join()

    def _note(self, text):
        with self._log.open("a") as log:
            print(f"--- {time.time():.3f} {text}", file=log)


def plan_of(job, seed, faults, steps):
    """Steps are drawn freely, so some faults come together, or in the midst of a recovery."""
    chance, weights = random.Random(seed), WEIGHTS[job.command]
    kinds = chance.choices(list(weights), list(weights.values()), k=faults)
    at = sorted(chance.randrange(steps + 1) for _ in kinds)
    return [(step, kind, chance.getrandbits(32)) for step, kind in zip(at, kinds, strict=True)]


def leftovers():
    ours = {psutil.Process().pid, *(one.pid for one in psutil.Process().parents())}
    processes = [f"process {pid}" for pid in psutil.pids() if pid not in ours and is_alive(pid)]
    sockets = [f"socket {one.laddr}" for one in psutil.net_connections("all") if one.status not in _CLOSING]
    return [*processes, *sockets, *map(str, Path("/dev/shm").iterdir())]


_CLOSING = {psutil.CONN_TIME_WAIT, psutil.CONN_FIN_WAIT1, psutil.CONN_FIN_WAIT2, psutil.CONN_LAST_ACK}


def assert_nothing_is_left():
    try:
        wait_for(lambda: not leftovers(), "the run's processes to end", 20)
    except AssertionError:
        raise AssertionError(f"left behind: {leftovers()}") from None
