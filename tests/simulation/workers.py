"""Simulated workers, which follow the worker's side of the protocol. A state is a number of steps, and a `taint`.

A worker's program is a generator. It yields seconds to sleep for, or a condition to wait for.
"""

import contextlib
from collections import deque

from shoal._step.dealer import Dealer
from shoal._supervision import Pulse, Raised, Watchdog
from shoal.train import _messages as m


class Unwind(Exception):
    pass


class Bug(Exception):
    pass


class Broken(Exception):
    pass


class Worker:
    def __init__(self, world, name, slot):
        self.world, self.timing, self.name, self.slot = world, world.timing, name, slot
        self.watchdog = Watchdog(self.timing.heartbeat_timeout_s)
        self.received, self.aborted, self.differed, self.interrupted = deque(), 0, 0, False
        self.generation, self.steps, self.shards, self.marks = 0, None, m.HeldShards(), 0
        self.finished, self.pace, self.unit_s = set(), 1.0, 0.0
        # What faults do to it.
        self.frozen = self.hung = self.raises = self.computes_nan = False
        self.slowness, self.taint, self.is_dirty = 1, 0, False
        self.sent_until = self.delivered_until = 0.0
        self._at_rest, self._until, self._program = False, None, self._live()
        world.after(self.timing.start_s, self._start)

    @property
    def runs(self):
        return self.name in self.world.workers and not self.frozen

    def _start(self):
        self.send(m.Hello())
        self._beat()
        self._go_on()

    def _beat(self):
        if self.runs:
            self.send(m.Beat(Pulse(self.marks)))
            self.world.after(self.timing.beat_s, self._beat)

    def send(self, message):
        if self.runs:
            self.sent_until = max(self.sent_until, self.world.now + self.world.latency())
            self.world.at(self.sent_until, self.world.hear, self, message)

    def deliver(self, message):
        match message:
            case _ if not self.runs:
                return
            case m.Probe(number):
                self.send(m.Alive(number))
            case m.Abort(generation, _, differs):
                self.aborted, self.differed = generation, generation if differs else self.differed
            case m.Interrupt():
                self.interrupted = True
            case m.Exit() if not self.hung:
                self.world.die(self.name, breaks_group=False)
            case m.Save(shards) if self._at_rest:
                self.save(shards)
            case _:
                self.interrupted &= not isinstance(message, m.Enter)
                self.received.append(message)
        self.wake()

    def wake(self):
        if self._until is not None and self._until():
            self._go_on()

    def _go_on(self):
        self._until = None
        while self.runs and not self.hung:
            if not callable(wait := next(self._program)):
                return self.world.after(wait, self._go_on)
            if not wait():
                self._until = wait
                break
        return None

    def _take(self, *kinds):
        message = next((one for one in self.received if isinstance(one, kinds)), None)
        if message is not None:
            self.received.remove(message)
        return message

    def expect(self, *kinds, abortable=False):
        def has_come():
            return any(isinstance(one, kinds) for one in self.received)

        yield lambda: self.interrupted or has_come() or (abortable and self.aborted >= self.generation)
        if self.interrupted or not has_come():
            self.check()
        return self._take(*kinds)

    def check(self):
        if self.interrupted:
            raise Unwind
        if self.aborted >= self.generation:
            raise Broken

    def gather(self, value, combine, seconds=0.0):
        """A collective. `combine` makes its one result from all the workers' values, by rank."""
        self.check()
        self._collectives += 1
        one = self.world.collective(self, (self.generation, self._collectives), value, combine)
        over = self.world.broken
        yield lambda: one.is_done or self.interrupted or self.aborted >= self.generation or self.generation in over
        yield seconds
        self.check()
        if not one.is_done:
            raise Broken("a connection was closed")
        return one.result

    def _live(self):
        while True:
            yield lambda: self.received
            if isinstance(order := self.received.popleft(), m.Save) and not self.interrupted and self.steps is not None:
                self.save(order.shards)
            elif isinstance(order, m.Enter):
                try:
                    with contextlib.suppress(Unwind):
                        yield from self._loop() if self.world.elastic else self._plain()
                    self.steps = None
                    self.send(m.Ended(None))
                except Bug:
                    self.send(m.Ended(Raised("Bug", "", ""), self.steps, self.shards))

    def _plain(self):
        for epoch in range(self.world.saved, self.timing.steps):
            yield self.timing.micro_batch_s
            if self.interrupted:
                raise Unwind
            self.send(m.Report({"epoch": epoch + 1}, None, None, None))
            yield from self.expect(m.Proceed)

    def _loop(self):
        self.steps, self.shards, self.taint, self.is_dirty, error = None, m.HeldShards(), 0, False, None
        self.finished = set()
        while True:
            self.send(m.Ready(self.steps, self.world.schedule, error, self.shards))
            while isinstance(plan := (yield from self.expect(m.Plan, m.Save)), m.Save):
                self.save(plan.shards)
            self.generation, self.rank, self.size = plan.generation, plan.placement.rank, plan.placement.world_size
            self._collectives, error = 0, None
            try:
                yield from self.join(plan)
                if plan.hand_overs is None and (yield from self._steps()):
                    return
            except Broken as broken:
                error = str(broken) or None
            finally:
                self._at_rest = False

    def save(self, shards, *, final=True):
        assert set(shards) <= {*self.shards.held, *self.shards.copies}
        error = "The disk is full." if self.world.full else None
        part = m.HeldShards(self.shards.layout, shards, self.shards.of)
        self.world.after(self.timing.save_s, self.send, m.Saved(self.steps, None, error, part, final))

    def _vote(self, ballot):
        checksum = m.Checksum(self.taint, self.shards.held[0]) if self.size > self.shards.of else None
        while True:
            self.send(ballot(checksum))
            if isinstance(answer := (yield from self.expect(m.Commit, m.Measure, abortable=True)), m.Commit):
                return answer
            checksum = m.Checksum(checksum.value, checksum.shard, sums=[(checksum.value, 0.0)])

    def _steps(self):
        """Returns whether it has reached the end."""
        while self.steps != self.timing.steps:
            if self.raises and self.steps is not None:
                self.raises = False
                raise Bug
            self._at_rest = self.steps is not None
            if self._at_rest and (order := self._take(m.Save)):
                self.save(order.shards)
            yield from self.compute()
            self._at_rest = False
            self.world.ballots[self.name] = self.steps, (voted := self.taint), self.shards.held[0]
            commit = yield from self._vote(lambda checksum: m.Vote(self.steps, checksum))
            self.steps, self.finished, self.is_dirty = self.steps + 1, set(), self.taint != voted
            yield self.timing.update_s
            yield from self._save_if_due(commit)
            if commit.regroup:
                return False
        if self.size > self.shards.of:
            yield from self._vote(m.Compare)
        if self.rank < self.shards.of:
            self.save(self.shards.held)
            yield self.timing.save_s * 1.01
        self.world.ballots[self.name] = self.steps, 0, 0
        yield from self._vote(lambda _: m.Vote(self.steps))
        self.world.finished_with.append(self.steps)
        yield self.timing.update_s
        return True

    def _save_if_due(self, commit):
        with contextlib.suppress(Broken):
            if commit.compare:
                yield from self._vote(m.Compare)
        if commit.save and self.differed == self.generation:
            self.send(m.Saved(self.steps, None, "The workers' states differ.", self.shards))
        elif commit.save:
            self.save(self.shards.held, final=False)


class ReplicatedWorker(Worker):
    """It computes in rounds, as the real stepper does, and the real `Dealer` deals them."""

    def join(self, plan):
        if plan.donor == self.rank and self.steps is None:
            self.steps, self.taint, self.is_dirty = int(plan.checkpoint), 0, False
        assert plan.receives or self.steps is not None
        if plan.receives:
            self.steps, self.finished = None, set()
        offer = (self.steps, self.taint, self.is_dirty) if plan.donor == self.rank else None
        state = yield from self.gather(offer, lambda offers: next(filter(None, offers), None), self.timing.connect_s)
        self._incoming, self._dealer = state if plan.receives else None, None
        if not plan.receives:
            self.send(m.Joined())
        elif plan.receivers is None or state[0] == self.timing.steps:
            yield from self._await_state()

    def _await_state(self):
        if self._incoming is not None:
            yield self.timing.transfer_s
            self.check()
            (self.steps, self.taint, self.is_dirty), self._incoming = self._incoming, None
            self.send(m.Joined())

    def compute(self):
        costs, started = self.world.costs, self.world.now
        if self._dealer is None:
            own = set(self.finished), self.pace, self.unit_s, self.timing.transfer_s * (self._incoming is not None)
            self._dealer, deal = yield from self.gather(own, self._meet)
        else:
            deal = yield from self.gather(None, lambda _: self._dealer.deal(costs, range(len(costs))))
        yield from self._await_state()
        waited_s, is_first = self.world.now - started, True
        while deal is not None:
            began, cost, has_nan = self.world.now, 0, False
            for done, index in enumerate(deal[self.rank]):
                self.check()
                times = {"waited_s": waited_s, "computed_s": self.world.now - began, "reduce_s": self.timing.reduce_s}
                if is_first and self._dealer.should_give_up(deal, costs, self.rank, done, **times):
                    break
                self.marks += 1
                yield costs[index] * self.timing.micro_batch_s * self.slowness * self.world.random.uniform(0.98, 1.02)
                has_nan |= self.computes_nan and self.size > 1 and is_first
                self.finished.add(index)
                cost += costs[index]
            if has_nan:
                self.finished, self.computes_nan = set(), False
                self.send(m.ComputedNaN(0.0))
            own = set(self.finished), self.world.now - began, cost, is_first
            deal = yield from self.gather(own, self._add_up, self.timing.reduce_s)
            is_first = False
        self.pace, self.unit_s = self.world.paces[self.rank], self._dealer.unit_s

    def _missing(self, parts):
        had = [index for part in parts for index in part]
        assert len(had) == len(set(had)), "a micro-batch counts twice"
        return sorted(set(range(len(self.world.costs))).difference(had))

    def _meet(self, values):
        parts, paces, units_s, late_s = zip(*values, strict=True)
        dealer = Dealer(paces, max(units_s))
        return dealer, dealer.deal(self.world.costs, self._missing(parts), dict(enumerate(late_s)))

    def _add_up(self, values):
        parts, seconds, costs, is_first = zip(*values, strict=True)
        if is_first[0]:
            self._dealer.observe(seconds, costs)
            self.world.paces = self._dealer.paces
        return self._dealer.deal_again(self.world.costs, missing) if (missing := self._missing(parts)) else None


class ShardedWorker(Worker):
    """Its state counts only with the shards of its peers, which must make a whole and be of one step."""

    def join(self, plan):
        if plan.layout != self.shards.layout or (plan.receives and plan.layout is not None):
            self.steps = None
        offers = yield from self.gather((self.steps, self.shards), list, self.timing.connect_s)
        if plan.layout is None:
            steps = int(plan.checkpoint)
        else:
            given = [(steps, shards) for steps, shards in offers if steps is not None]
            steps, of = given[0][0], given[0][1].of
            assert all(theirs == steps for theirs, _ in given)
            assert {shard for _, shards in given for shard in (*shards.held, *shards.copies)} == set(range(of))
        if plan.hand_overs is not None:
            own = [] if self.steps is None else [*self.shards.held, *self.shards.copies]
            if held := [*own, *plan.hand_overs]:
                self.steps, self.shards = steps, m.HeldShards(plan.layout, held, of)
            return
        unit = self.world.schedule.unit
        assert self.size % unit == 0
        of = self.size // 2 if self.world.replicated and self.size % (2 * unit) == 0 else self.size
        self.steps, self.shards = steps, m.HeldShards(plan.generation, [self.rank % of], of)
        self.send(m.Joined(self.shards))
        if self.world.copies and of == self.size > 1:
            self.shards = m.HeldShards(plan.generation, [self.rank], of, [(self.rank + 1) % of])

    def compute(self):
        self.marks += 1
        yield self.timing.micro_batch_s * self.slowness
        yield from self.gather(None, list, self.timing.reduce_s)
