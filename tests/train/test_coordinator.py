"""The coordinator against simulated workers, through thousands of orders of messages and faults."""

import math
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shoal._supervision import Failure, FailureBudget, Raised, Watchdog
from shoal.train import FailureConfig
from shoal.train import _messages as m
from shoal.train._rules import Coordinator, RecoveryTimer, WorkerTable
from shoal.train._rules.worker_table import State
from tests.simulation.__main__ import rate_kept, short_run
from tests.simulation.world import KILLED, Timing, World

STEPS = Timing().steps


def scripts(*kinds):
    return st.lists(st.tuples(st.integers(0, 40), st.sampled_from(kinds)), max_size=10)


sizes = st.tuples(st.integers(1, 3), st.integers(0, 2)).map(lambda pair: (pair[0], sum(pair)))
# A range, and what a sharded group's size must be a multiple of.
layouts = st.tuples(sizes, st.sampled_from([None, None, 1, 2])).filter(
    lambda pair: pair not in [((1, 1), 2), ((3, 3), 2)]
)


def test_every_run_finishes_whatever_faults_strike():
    assert sum((short_run(seed) for seed in range(300)), Counter()).total() > 2000


def test_a_large_run_keeps_most_of_its_rate(monkeypatch):
    monkeypatch.setattr("tests.simulation.__main__.BETWEEN_FAULTS_S", 3600)
    assert 0.7 < rate_kept(16, 20, seed=0) < 1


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


def test_the_only_worker_that_goes_during_its_notice_is_a_failure_with_a_cost():
    timer = RecoveryTimer(lambda: 0.0)
    timer.regrouped(["w1"])
    timer.logged("worker_left", {"worker": "w1", "cause": "notice"})
    timer.rewound(3)
    timer.regrouped(["w2"])
    recovery = timer.progressed()
    assert (recovery.cause, recovery.steps_replayed) == ("failure", 3)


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


@pytest.mark.parametrize("is_dead", [True, False])
def test_an_error_counts_only_once_a_silent_peer_has_answered(is_dead):
    """A dead node's connections break at once, but the cluster may take seconds to say that it has gone."""
    coordinator = Coordinator(WorkerTable(1, 2, 0), FailureConfig())
    coordinator.added([(name, name, Watchdog(10)) for name in "ab"])
    for name in "ab":
        coordinator.heard(name, m.Hello())
    coordinator.advance(0)
    probe = (group := coordinator.group).generation
    coordinator.heard("a", m.Ended(Raised("RuntimeError", "Connection reset by peer", "")))
    coordinator.heard("a", m.Alive(probe))
    group.now = 5
    coordinator.advance(0)
    assert group.failure is None
    coordinator.exited("b", KILLED) if is_dead else coordinator.heard("b", m.Alive(probe))
    coordinator.advance(0)
    assert (group.failure is None) == is_dead
