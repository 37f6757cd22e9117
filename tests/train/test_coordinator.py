"""The coordinator against simulated workers, through thousands of orders of messages and faults."""

import contextlib
import math
import random
from collections import Counter, deque

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shoal._supervision import Failure, FailureBudget, Pulse, Raised, Watchdog
from shoal.train import FailureConfig
from shoal.train import _messages as m
from shoal.train._rules import actions as a
from shoal.train._rules.coordinator import Coordinator
from shoal.train._rules.worker_table import State, WorkerTable

STEPS = 8
HEARTBEAT_TIMEOUT_S = 3
KILLED = Failure("killed", "was killed")


class Unwind(Exception):
    pass


class Bug(Exception):
    pass


class FakeWorker:
    """Follows the worker's side of the protocol. Its state is the list of the steps that it has applied."""

    def __init__(self, world, name):
        self.world, self.name, self.watchdog = world, name, Watchdog(HEARTBEAT_TIMEOUT_S)
        self.inbox, self.outbox, self.received = deque(), deque([m.Hello()]), deque()
        self.aborted, self.interrupted, self.frozen, self.raises = 0, False, False, False
        self.generation = self.state = None
        self.shards = m.HeldShards()
        self.program = self.live()

    def deliver(self):
        match message := self.inbox.popleft():
            case m.Probe(number):
                self.outbox.append(m.Alive(number))
            case m.Abort(generation):
                self.aborted = generation
            case m.Interrupt():
                self.interrupted = True
            case m.Exit():
                self.world.die(self.name)
            case _:
                self.interrupted &= not isinstance(message, m.Enter)
                self.received.append(message)

    def expect(self, *kinds, abortable=False):
        while True:
            yield
            if self.interrupted:
                raise Unwind
            if self.received and isinstance(self.received[0], kinds):
                return self.received.popleft()
            if abortable and self.aborted >= self.generation:
                return None

    def live(self):
        while True:
            while not isinstance(order := self.received and self.received.popleft(), m.Enter):
                if isinstance(order, m.Save) and not self.interrupted:
                    self.save(order.shards)
                yield
            try:
                with contextlib.suppress(Unwind):
                    yield from self.loop() if self.world.elastic else self.plain()
                self.outbox.append(m.Ended(None))
            except Bug:
                self.outbox.append(m.Ended(Raised("Bug", "", ""), len(self.state), self.shards))

    def plain(self):
        for epoch in range(self.world.saved, STEPS):
            yield
            if self.interrupted:
                raise Unwind
            self.outbox.append(m.Report({"epoch": epoch + 1}, None, None, None))
            yield from self.expect(m.Proceed)

    def loop(self):
        self.state, self.shards = None, m.HeldShards()
        while True:
            holds = None if self.state is None else len(self.state)
            self.outbox.append(m.Ready(holds, self.world.schedule, None, self.shards))
            while isinstance(plan := (yield from self.expect(m.Plan, m.Save)), m.Save):
                self.save(plan.shards)
            self.generation, self.rank = plan.generation, plan.placement.rank
            if (yield from self.join(plan)):
                self.outbox.append(m.Joined(self.shards))
                if (yield from self.steps()):
                    return

    def save(self, shards, *, final=True):
        assert set(shards) <= set(self.shards.held)
        error = "The disk is full." if self.world.full else None
        part = m.HeldShards(self.shards.layout, shards, self.shards.of)
        self.outbox.append(m.Saved(len(self.state), None, error, part, final))

    def wait_until(self, condition):
        """Whether it came true before the generation was aborted."""
        while not condition() and self.aborted < self.generation:
            yield
            if self.interrupted:
                raise Unwind
        return self.aborted < self.generation

    def join(self, plan):
        if plan.donor == plan.placement.rank:
            if self.state is None:
                self.state = list(range(int(plan.checkpoint)))
            self.world.handed[plan.generation] = list(self.state)
        if plan.receives:
            if not (yield from self.wait_until(lambda: plan.generation in self.world.handed)):
                return False
            self.state = list(self.world.handed[plan.generation])
        return True

    def steps(self):
        """Whether it reached the end."""
        while True:
            if self.raises:
                self.raises = False
                raise Bug
            if len(self.state) == STEPS and self.rank < self.shards.of:
                self.save(self.shards.held)
            self.outbox.append(m.Vote(len(self.state)))
            commit = yield from self.expect(m.Commit, abortable=True)
            if commit is None:
                return False
            if len(self.state) == STEPS:
                self.world.finished_with.append(self.state)
                yield
                return True
            self.state.append(len(self.state))
            yield
            if commit.save:
                self.save(self.shards.held, final=False)
            if commit.regroup:
                return False


class ShardedWorker(FakeWorker):
    """Its state counts only with the shards of its peers, which must make a whole and be of one step."""

    def join(self, plan):
        size, rank = plan.placement.world_size, plan.placement.rank
        if plan.layout != self.shards.layout:
            self.state = None
        offers = self.world.handed.setdefault(plan.generation, {})
        offers[rank] = self.state and list(self.state), self.shards
        if not (yield from self.wait_until(lambda: len(offers) == size)):
            return False
        if plan.layout is None:
            state = list(range(int(plan.checkpoint)))
        else:
            given = [(state, shards) for state, shards in offers.values() if state is not None]
            state, of = list(given[0][0]), given[0][1].of
            assert all(theirs == state for theirs, _ in given)
            assert {shard for _, shards in given for shard in shards.held} == set(range(of))
        if plan.hand_overs is not None:
            if held := [*(self.shards.held if self.state is not None else ()), *plan.hand_overs]:
                self.state, self.shards = state, m.HeldShards(plan.layout, held, of)
            return False
        unit = self.world.schedule.unit
        assert size % unit == 0
        of = size // 2 if self.world.replicated and size % (2 * unit) == 0 else size
        self.state, self.shards = state, m.HeldShards(plan.generation, [rank % of], of)
        return True


class World:
    def __init__(self, seed, minimum, maximum, *, elastic, max_failures=-1, unit=None):
        self.schedule, self.replicated, self.parts = m.Schedule(STEPS, 3, None, unit), seed % 2, {}
        self.random, self.elastic = random.Random(seed), elastic
        self.coordinator = Coordinator(WorkerTable(minimum, maximum, 0.5), FailureConfig(max_failures))
        self.workers, self.deaths, self.handed, self.finished_with = {}, deque(), {}, []
        self.capacity, self.now, self.started, self.saved, self.end = maximum, 0.0, 0, 0, None
        self.votes, self.commits, self.full = {}, Counter(), False

    def die(self, name):
        if self.workers.pop(name, None):
            self.deaths.append(name)

    def fault(self, kind):
        victim = self.random.choice([*self.workers.values(), None])
        if kind == "capacity":
            self.capacity = self.random.randint(0, 6)
        elif kind == "scale":
            least = self.random.randint(1, 4)
            most = self.random.randint(least, 5)
            if least + -least % (self.schedule.unit or 1) <= most:
                self.coordinator.rescale(least, most)
        elif kind == "stop":
            self.coordinator.stop()
        elif kind == "disk":
            self.full = not self.full
        elif victim is None:
            pass
        elif kind == "kill":
            self.die(victim.name)
        elif kind == "freeze":
            victim.frozen = True
        elif kind == "raise":
            victim.raises = True
        elif kind == "notice":
            self.coordinator.noticed(victim.name, 1000)

    def turn(self):
        self.now += 0.02
        self.coordinator.group.now = self.now
        for worker in list(self.workers.values()):
            if worker.frozen:
                continue
            if worker.inbox and self.random.random() < 0.6:
                worker.deliver()
            if self.random.random() < 0.6:
                next(worker.program)
            if self.random.random() < 0.6 and self.coordinator.table.listens_to(worker.name):
                self.hear(worker, worker.outbox.popleft() if worker.outbox else m.Beat(Pulse()))
        if self.deaths and self.random.random() < 0.3:
            self.coordinator.exited(self.deaths.popleft(), KILLED)
        for action in self.coordinator.advance(self.room):
            self.act(action)

    @property
    def room(self):
        return max(self.capacity - len(self.workers) - len(self.deaths), 0)

    def hear(self, worker, message):
        worker.watchdog.heard(self.now)
        self.coordinator.heard(worker.name, message)
        match message:
            case m.Vote(step):
                self.votes[worker.name] = step
            case m.Saved(step, _, None, shards):
                self.parts.setdefault((step, shards.layout), set()).update(shards.held)
                if len(self.parts[step, shards.layout]) == shards.of:
                    self.saved = max(self.saved, step)
                    self.coordinator.saves.published(step)
            case m.Saved(step, _, error, _, True):
                self.coordinator.saves.failed(step, error)
            case m.Report(metrics):
                worker.inbox.append(m.Proceed())
                if worker.name == next(iter(self.coordinator.table.members), None):
                    self.saved = max(self.saved, metrics["epoch"])
                    self.coordinator.checkpointed()

    def send(self, name, message):
        if name in self.workers:
            self.workers[name].inbox.append(message)

    def act(self, action):
        match action:
            case a.Send(name, m.Commit() as message):
                assert {self.votes.get(member) for member in self.members} == {self.votes[name]}, "an early commit"
                self.commits[self.votes[name]] += name == self.members[0]
                self.send(name, message)
            case a.Send(name, message):
                self.send(name, message)
            case a.Kill(name):
                self.die(name)
            case a.Acquire(least, most) if self.room >= least:
                for _ in range(min(most, self.room)):
                    self.started += 1
                    name = f"w{self.started}"
                    worker = self.workers[name] = (ShardedWorker if self.schedule.unit else FakeWorker)(self, name)
                    self.coordinator.added([(name, f"node-{self.started % 2}", worker.watchdog)])
                    worker.watchdog.started(self.now)
            case a.Acquire():
                self.coordinator.refused()
            case a.Launch(messages) | a.Regroup(messages):
                if not (isinstance(action, a.Launch) and action.of_newcomer):
                    table, self.members, self.votes = self.coordinator.table, list(messages), {}
                    hand_overs = any(getattr(one, "hand_overs", None) for one in messages.values())
                    assert hand_overs or table.minimum <= len(messages) <= table.maximum
                    assert [one.placement.rank for one in messages.values()] == list(range(len(messages)))
                if isinstance(action, a.Regroup) and action.restore:
                    self.coordinator.saves.restored(self.saved)
                for name, message in messages.items():
                    message.checkpoint = str(self.saved)
                    self.send(name, message)
            case a.End():
                self.end = action

    def play(self, script):
        for turns, kind in script:
            for _ in range(turns):
                if self.end is None:
                    self.turn()
            self.fault(kind)
        self.capacity = 6
        for turn in range(5000):
            if self.end is not None:
                return self.end
            self.full &= turn < 500
            self.turn()
        pytest.fail(f"stuck in {self.coordinator.group.phase} with {self.coordinator.table.workers}")


def scripts(*kinds):
    return st.lists(st.tuples(st.integers(0, 40), st.sampled_from(kinds)), max_size=10)


sizes = st.tuples(st.integers(1, 3), st.integers(0, 2)).map(lambda pair: (pair[0], sum(pair)))
# A range, and what a sharded group's size must be a multiple of.
layouts = st.tuples(sizes, st.sampled_from([None, None, 1, 2])).filter(
    lambda pair: pair not in [((1, 1), 2), ((3, 3), 2)]
)


@settings(max_examples=1000)
@given(st.integers(), layouts, st.booleans(), scripts("kill", "kill", "freeze", "notice", "capacity", "scale"))
def test_every_run_finishes_with_each_step_applied_once(seed, layout, elastic, script):
    (size, unit), elastic = layout, elastic or layout[1] is not None
    world = World(seed, *size, elastic=elastic, unit=unit)
    assert world.play(script).state == "finished"
    if elastic:
        assert world.finished_with and all(state == list(range(STEPS)) for state in world.finished_with)


@settings(max_examples=600)
@given(st.integers(), layouts, scripts("notice", "capacity", "scale"))
def test_changes_with_notice_redo_no_step_and_spend_no_budget(seed, layout, script):
    world = World(seed, *layout[0], elastic=True, max_failures=0, unit=layout[1])
    assert world.play(script).state == "finished"
    assert world.commits == dict.fromkeys(range(STEPS + 1), 1)


@settings(max_examples=600)
@given(st.integers(), layouts, scripts("notice", "capacity", "scale", "stop"))
def test_a_stop_saves_every_committed_step(seed, layout, script):
    world = World(seed, *layout[0], elastic=True, unit=layout[1])
    assert world.play(script).state != "failed" and world.saved == min(len(world.commits), STEPS)


@settings(max_examples=400)
@given(st.integers(), layouts, scripts("raise", "raise", "notice", "capacity", "scale"))
def test_a_run_that_fails_has_saved_every_committed_step(seed, layout, script):
    world = World(seed, *layout[0], elastic=True, max_failures=None, unit=layout[1])
    end = world.play(script)
    assert world.saved == min(len(world.commits), STEPS)
    assert not world.saved or f"Step {world.saved} is saved" in end.saved


@settings(max_examples=400)
@given(st.integers(), layouts, scripts("disk", "disk", "notice", "capacity", "scale", "stop"))
def test_a_run_fails_exactly_when_its_last_step_is_not_stored(seed, layout, script):
    world = World(seed, *layout[0], elastic=True, unit=layout[1])
    end = world.play(script)
    assert end.state == "failed" or world.saved == min(len(world.commits), STEPS)
    assert end.state != "failed" or (world.saved < len(world.commits) and "The disk is full" in end.failure.text)


@pytest.mark.parametrize("then", ["capacity", "room", "stop", "room and stop"])
@pytest.mark.parametrize("loss", ["kill", "notice"])
def test_too_few_workers_on_a_full_disk_keep_the_state_and_wait(loss, then):
    world = World(0, 2, 2, elastic=True)
    while not world.commits:
        world.turn()
    world.full, world.capacity = True, 0
    if loss == "kill":
        world.die("w1")
    else:
        for name in world.workers:
            world.coordinator.noticed(name, 30)

    def wait(seconds):
        for _ in range(seconds * 50):
            if world.end is None:
                world.turn()

    wait(70)
    assert world.end is None and world.saved == 0
    world.full = "room" not in then
    if "stop" in then:
        world.coordinator.stop()
    elif then == "room":
        wait(31)
        assert world.saved == len(world.commits)
    end = world.play([])
    if then == "stop" or (then, loss) == ("capacity", "kill"):  # the disk is still full at the end
        assert end.state == "failed" and "The disk is full" in end.failure.text
    else:
        assert end.state != "failed" and world.saved == min(len(world.commits), STEPS)
    assert set(world.commits.values()) == {1} and (len(world.commits) > STEPS) == ("stop" not in then)


def test_a_stop_saves_shards_that_only_newcomers_hold():
    for seed in range(20):
        world = World(seed, 1, 1, elastic=True, unit=1)
        world.capacity, table = 2, world.coordinator.table
        while not world.commits:
            world.turn()
        world.coordinator.rescale(1, 2)
        while world.end is None and "w1" in table.members:
            if table.in_state(State.READY):
                world.coordinator.noticed("w1", 1000)
            world.turn()
        if world.play([(0, "stop")]).state == "stopped":
            assert world.saved == min(len(world.commits), STEPS)


def test_three_failures_in_a_row_end_a_run_and_progress_forgives():
    budget = FailureBudget(None)
    for step in range(20):
        assert [budget.charge(KILLED, 0), budget.charge(KILLED, 0)] == [None, None]
        budget.progress(0, step)
    assert [budget.charge(KILLED, 0) for _ in range(3)][1:] == [
        None,
        "Training failed 3 times in a row without progress.",
    ]


def test_a_run_that_always_dies_at_one_step_ends_though_its_replays_commit():
    budget, reasons = FailureBudget(None), []
    for _ in range(10):
        for step in (4, 5, 6):
            budget.progress(0, step)
        reasons.append(budget.charge(KILLED, 0))
    assert reasons[:-1] == [None] * 9 and "without getting past step 7" in reasons[-1]


def test_losses_are_one_incident_until_the_run_has_worked_for_a_second():
    budget = FailureBudget(5)
    assert not budget.belongs_to_last(KILLED, 10, started_at=0)
    budget.charge(KILLED, 10)
    assert budget.belongs_to_last(KILLED, 30, started_at=0)
    assert not budget.belongs_to_last(KILLED, 30, started_at=11)  # a relaunch
    assert not budget.belongs_to_last(Failure("crashed", "exited"), 11, started_at=0)
    budget.progress(40)
    assert budget.belongs_to_last(KILLED, 40.9, started_at=0) and not budget.belongs_to_last(KILLED, 41, started_at=0)


def test_a_process_gets_longer_to_start_and_is_not_watched_once_it_is_leaving():
    watchdog = Watchdog(3)
    watchdog.started(100)
    assert watchdog.frozen_at == 130
    watchdog.heard(101)
    watchdog.started(102)  # The cluster's word may come after the first message.
    assert watchdog.frozen_at == 104
    watchdog.retire()
    watchdog.heard(103)
    assert watchdog.frozen_at == math.inf
