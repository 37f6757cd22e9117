"""The real coordinator among simulated workers, on a simulated clock. Messages take random times, from a seed."""

import heapq
import itertools
import random
from collections import Counter
from dataclasses import dataclass, field

from shoal._supervision import Failure
from shoal.train import FailureConfig
from shoal.train import _messages as m
from shoal.train._rules import actions as a
from shoal.train._rules.coordinator import Coordinator
from shoal.train._rules.worker_table import WorkerTable
from tests.simulation.workers import ReplicatedWorker, ShardedWorker

KILLED = Failure("killed", "was killed")


@dataclass(frozen=True)
class Timing:
    """By default everything takes about as long as a message, so that events come in every order."""

    steps: int = 8
    checkpoint_every: int = 3
    micro_batches: int = 6
    micro_batch_s: float = 0.01
    reduce_s: float = 0.01
    update_s: float = 0.02
    start_s: float = 0.02
    connect_s: float = 0.02
    transfer_s: float = 0.04
    save_s: float = 0.0
    latency_s: float = 0.02
    turn_s: float = 0.02
    beat_s: float = 0.25
    heartbeat_timeout_s: float = 3
    step_timeout_s: float | None = 4
    resize_interval_s: float = 0.5
    notice_s: float = 1000
    slow_for_s: float = 2


@dataclass
class _Collective:
    values: dict = field(default_factory=dict)
    is_done: bool = False
    result: object = None


class World:
    def __init__(self, seed, minimum, maximum, *, elastic, max_failures=-1, unit=None, timing=Timing()):
        self.random, self.elastic, self.timing = random.Random(seed), elastic, timing
        self.schedule = m.Schedule(timing.steps, timing.checkpoint_every, None, unit)
        self.replicated, self.copies, self.costs = seed % 2, seed % 3, [1] * timing.micro_batches
        config = FailureConfig(max_failures, step_timeout_s=timing.step_timeout_s)
        self.coordinator = Coordinator(WorkerTable(minimum, maximum, timing.resize_interval_s), config)
        self.workers, self.slots, self.bad_nodes, self.broken = {}, set(), set(), set()
        self.capacity, self.now, self.started, self.saved, self.end, self.full = maximum, 0.0, 0, 0, None, False
        self.ballots, self.commits, self.finished_with, self.logged = {}, Counter(), [], Counter()
        self._events, self._numbers, self._collectives, self._parts = [], itertools.count(), {}, {}
        self._voted, self._members, self._taints = set(), [], itertools.count(1)

    def at(self, time, action, *arguments):
        heapq.heappush(self._events, (time, next(self._numbers), action, arguments))

    def after(self, seconds, action, *arguments):
        self.at(self.now + seconds, action, *arguments)

    def latency(self):
        return self.random.expovariate(1 / self.timing.latency_s)

    def collective(self, worker, key, value, combine):
        one = self._collectives.setdefault(key, _Collective())
        one.values[worker.rank] = worker, value
        if len(one.values) == worker.size:
            del self._collectives[key]
            one.is_done, one.result = True, combine([one.values[rank][1] for rank in range(worker.size)])
            for waiting, _ in one.values.values():
                self.after(0, waiting.wake)
        return one

    def die(self, name, *, breaks_group=True):
        if worker := self.workers.pop(name, None):
            self.at(max(worker.sent_until, self.now + 3 * self.latency()), self._exited, worker)
            if breaks_group and self.random.random() < 0.5:  # Its peers notice before the controller does.
                self.broken.add(worker.generation)
                for other in self.workers.values():
                    self.after(self.latency(), other.wake)

    def _exited(self, worker):
        self.slots.remove(worker.slot)
        self.coordinator.exited(worker.name, KILLED)

    def fault(self, kind):
        """Returns whether it has found something to strike."""
        chance, victim = self.random, self.random.choice([*self.workers.values(), None])
        if kind == "capacity":
            self.capacity = chance.randint(0, 6)
        elif kind == "scale":
            least = chance.randint(1, 4)
            if least + -least % (self.schedule.unit or 1) > (most := chance.randint(least, 5)):
                return False
            self.coordinator.rescale(least, most)
        elif kind == "stop":
            self.coordinator.stop()
        elif kind == "disk":
            self.full = not self.full
        elif kind == "short notice":
            for name in list(self.workers):
                self._give_notice(name, 1)
        elif victim is None:
            return False
        else:
            return self._strike(victim, kind)
        return True

    def _strike(self, victim, kind):
        is_replicated = self.elastic and self.schedule.unit is None
        if kind in ("corrupt", "nan") and not (is_replicated and victim.steps is not None):
            return False
        if kind == "kill":
            self.die(victim.name)
        elif kind == "bad node":
            self.bad_nodes.add(node := _node_of(victim.slot))
            self.after(5, self.bad_nodes.discard, node)
            self.die(victim.name)
        elif kind == "notice":
            self._give_notice(victim.name, self.timing.notice_s)
        elif kind == "slow":
            victim.slowness = 5
            self.after(self.timing.slow_for_s, setattr, victim, "slowness", 1)
        elif kind == "corrupt":
            victim.taint, victim.is_dirty = next(self._taints), True
        else:
            setattr(victim, {"freeze": "frozen", "hang": "hung", "raise": "raises", "nan": "computes_nan"}[kind], True)
        return True

    def _give_notice(self, name, seconds):
        self.coordinator.noticed(name, seconds)
        self.after(seconds, self.die, name)

    def turn(self):
        until = self.now + self.timing.turn_s
        while self._events and self._events[0][0] <= until:
            self.now, _, action, arguments = heapq.heappop(self._events)
            self.coordinator.group.now = self.now
            action(*arguments)
        self.coordinator.group.now = self.now = until
        self._advance()

    def _advance(self):
        for action in self.coordinator.advance(len(self._free_slots())):
            self._act(action)

    def _free_slots(self):
        if len(self.slots) >= self.capacity:
            return []
        barred, last_resort = self.coordinator.failures.nodes_to_avoid()
        free = [slot for slot in range(self.capacity) if slot not in self.slots and _node_of(slot) not in barred]
        return sorted(free, key=lambda slot: _node_of(slot) in last_resort)[: self.capacity - len(self.slots)]

    def hear(self, worker, message):
        if not self.coordinator.table.listens_to(worker.name):
            return
        worker.watchdog.heard(self.now)
        self.coordinator.heard(worker.name, message)
        match message:
            case m.Beat():
                return
            case m.Vote() | m.Compare():
                self._voted.add(worker.name)
            case m.Saved(step, _, None, shards):
                self._parts.setdefault((step, shards.layout), set()).update(shards.held)
                if len(self._parts[step, shards.layout]) == shards.of:
                    self.saved = max(self.saved, step)
                    self.coordinator.saves.published(step)
            case m.Saved(step, _, error, _, True):
                self.coordinator.saves.failed(step, error)
            case m.Report(metrics):
                self._send(worker.name, m.Proceed())
                if worker.name == next(iter(self.coordinator.table.members), None):
                    self.saved = max(self.saved, metrics["epoch"])
                    self.coordinator.checkpointed()
        if self.coordinator.group.actions and self.end is None:
            self._advance()

    def _send(self, name, message):
        if worker := self.workers.get(name):
            worker.delivered_until = max(worker.delivered_until, self.now + self.latency())
            self.at(worker.delivered_until, worker.deliver, message)

    def _check_commit(self):
        """It answers either the votes for a step, or a comparison."""
        assert self._voted >= set(self._members), "an early commit"
        ballots, self.ballots, self._voted = [self.ballots.get(name) for name in self._members], {}, set()
        if any(ballots):
            assert len({step for step, _, _ in ballots}) == 1, "the workers are at different steps"
            assert len(set(ballots)) == len({shard for *_, shard in ballots}), "replicas that differ have committed"
            self.commits[ballots[0][0]] += 1

    def _act(self, action):
        match action:
            case a.Send(name, message):
                if isinstance(message, m.Commit) and name == self._members[0]:
                    self._check_commit()
                self._send(name, message)
            case a.Kill(name):
                self.die(name)
            case a.Acquire(least, most) if len(free := self._free_slots()) >= least:
                for slot in free[:most]:
                    self._start(slot)
            case a.Acquire():
                self.coordinator.refused()
            case a.Launch(messages) | a.Regroup(messages):
                if not (isinstance(action, a.Launch) and action.of_newcomer):
                    table, self._members, self._voted, self.ballots = self.coordinator.table, list(messages), set(), {}
                    hand_overs = any(getattr(one, "hand_overs", None) for one in messages.values())
                    assert hand_overs or table.minimum <= len(messages) <= table.maximum
                    assert [one.placement.rank for one in messages.values()] == list(range(len(messages)))
                if isinstance(action, a.Regroup) and action.restore:
                    self.coordinator.saves.restored(self.saved)
                for name, message in messages.items():
                    message.checkpoint = str(self.saved)
                    self._send(name, message)
            case a.Log(event, _, _, fields):
                self.logged[event] += 1
                blamed = self.workers.get(fields.get("worker")) if event == "worker_corrupt" else None
                assert blamed is None or blamed.is_dirty, "a sound worker is taken for corrupt"
            case a.End():
                self.end = action

    def _start(self, slot):
        self.started += 1
        name, kind = f"w{self.started}", ShardedWorker if self.schedule.unit else ReplicatedWorker
        worker = self.workers[name] = kind(self, name, slot)
        self.slots.add(slot)
        self.coordinator.added([(name, _node_of(slot), worker.watchdog)])
        self.after(self.timing.start_s, lambda: worker.watchdog.started(self.now))
        if _node_of(slot) in self.bad_nodes:
            self.after(self.random.uniform(0, 0.2), self.die, name)

    def play(self, script):
        """The script has pairs: a number of turns to wait, and a fault. The world is then left in peace."""
        self.struck = Counter()
        for turns, kind in script:
            for _ in range(turns):
                if self.end is None:
                    self.turn()
            self.struck[kind] += self.end is None and self.fault(kind)
        self.capacity = 6
        for turn in range(50_000):
            if self.end is not None:
                return self.end
            self.full &= turn < 500
            self.turn()
        raise AssertionError(f"stuck in {self.coordinator.group.phase} with {self.coordinator.table.workers}")


def _node_of(slot):
    return f"node-{slot // 2}"
