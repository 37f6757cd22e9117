"""The rules that tell a hung process from a busy one, and a bad node from an unlucky one."""

import functools
import itertools
import math
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time

import msgspec
import pytest

from shoal._supervision import Failure, HangLimit, NodeHealth, Position, ProgressTimer, Pulse
from shoal._supervision.pulse import PulseTaker

BEAT_S, QUIET_BEATS, BEATS = 0.03, 8, 20


def sleep(taker):
    time.sleep(600)


def deadlock(taker):
    with (lock := threading.Lock()):
        lock.acquire()


def poll(taker):
    while not os.environ.get("NEVER_SET"):
        time.sleep(0.01)


def compute(taker):
    while True:
        sum(range(1000))


def spin_in_known_work(taker):
    with taker.known_work():
        compute(taker)


def compile_in_known_work(taker):
    with taker.known_work():
        for number in itertools.count():  # A compiler keeps reaching new code.
            exec(compile("sum(range(10**5))", f"pass-{number}", "exec"))


def wait_for_a_busy_child(taker):
    subprocess.run([sys.executable, "-Sc", "while True: pass"], check=False)


def write_a_file(taker):
    # In known work, the processor's time does not count.
    with taker.known_work(), tempfile.TemporaryFile(buffering=0) as file:
        while True:
            file.write(bytes(1 << 14))
            time.sleep(0.01)


def beat_beside(activity, patience, pipe):
    """Sends the pulses up to the first `QUIET_BEATS` in a row that show no work, or else `patience` of them."""
    os.setpgid(0, 0)
    taker, pulses = PulseTaker(), []

    def beat():
        while len(pulses) < patience and (len(pulses) < QUIET_BEATS or is_working(pulses)):
            time.sleep(BEAT_S)
            pulses.append(taker.take())
        pipe.send(pulses)

    threading.Thread(target=beat).start()
    activity(taker)


def is_working(pulses):
    return any(pulse.working for pulse in pulses[-QUIET_BEATS:])


def pulses_of(activity, patience):
    """In a process of its own, which has no other thread or child."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=beat_beside, args=(activity, patience, theirs))
    process.start()
    try:
        assert ours.poll(240)
        return ours.recv()
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.join()


@pytest.mark.parametrize("activity", [sleep, deadlock, poll, spin_in_known_work])
def test_a_hung_process_shows_no_work_and_says_where_it_is(activity):
    pulses = pulses_of(activity, 10 * BEATS)
    assert not is_working(pulses)
    assert f"in {activity.__name__}\n" in [pulse.stack for pulse in pulses if pulse.stack][-1]


def test_a_heartbeat_can_carry_a_stack_whose_file_name_is_not_unicode():
    pulses = pulses_of(lambda _: exec(compile("time.sleep(600)", "caf\udce9.py", "exec")), 10 * BEATS)
    assert b"caf\\udce9.py" in msgspec.msgpack.encode(pulses)


@pytest.mark.parametrize("activity", [compute, compile_in_known_work, wait_for_a_busy_child, write_a_file])
def test_a_busy_process_shows_work(activity):
    pulses = pulses_of(activity, BEATS)
    assert len(pulses) == BEATS and is_working(pulses)


def test_the_limit_is_learnt_and_doubles_until_the_job_gets_further():
    limit, timer = HangLimit(None), ProgressTimer(steady=True)
    limit.restart(timer, 1)
    assert limit.seconds(timer) == math.inf
    limit.got_further()
    assert (limit.seconds(timer), limit.seconds(ProgressTimer())) == (90, 900)
    limit.restart(timer, 31)
    assert not limit.is_reached(timer, 330) and limit.is_reached(timer, 331)
    limit.evicted()
    assert limit.seconds(timer) == 600
    limit.got_further()
    assert limit.seconds(timer) == 300


def test_siblings_learn_together_but_double_alone():
    first, timer = HangLimit(None), ProgressTimer(steady=True)
    second = first.sibling()
    second.evicted()
    first.restart(timer, 20)
    first.got_further()
    assert (first.seconds(timer), second.seconds(timer)) == (200, 400)


def test_a_users_timeout_holds_whatever_the_process_does():
    limit, timer = HangLimit(5), ProgressTimer(steady=True)
    limit.restart(timer, 4)
    for _ in range(2000):  # as under max_failures=-1
        limit.evicted()
    assert limit.seconds(timer) == 5
    assert not limit.counts(Pulse(working=True)) and HangLimit(None).counts(Pulse(working=True))


@pytest.mark.parametrize(("name", "values", "reached"), [("epoch", [0, 1], 3), ("batch_size", [8, 8], 6)])
def test_a_first_checkpoint_with_the_last_ones_numbers_is_no_progress_unless_they_never_change(name, values, reached):
    position = Position()
    for call, reports in enumerate([values, *[values[-1:]] * 4], 1):
        position.call_began(call)
        position.resumed()
        for value in reports:
            position.reported({name: value})
            position.checkpointed()
    assert position.reports == reached


def test_a_node_is_barred_for_ever_longer_once_a_replacement_fails_too():
    health = NodeHealth()
    fail = functools.partial(health.failed, "a", Failure("killed", ""))
    assert fail(now=10, started_at=0) is None and fail(now=11, started_at=0) is None  # They went together.
    assert not health.barred(11) and not health.last_resort()
    assert "for 1 s" in fail(now=20, started_at=12) and "for 2 s" in fail(now=30, started_at=22)
    assert (health.barred(31.9), health.barred(32), health.last_resort()) == ({"a"}, set(), {"a"})
    health.worked("a", started_at=0)  # An old process says nothing of whether a new one can start.
    assert health.last_resort() == {"a"}
    health.worked("a", started_at=32)
    assert not health.last_resort()


def test_a_node_on_which_a_process_has_hung_stays_the_last_resort():
    health = NodeHealth()
    health.failed("a", Failure("hung", ""), 10, 0)
    health.failed("b", Failure("node_lost", ""), 10, 0)
    health.worked("a", 11)
    assert not health.barred(10) and health.last_resort() == {"a"}
