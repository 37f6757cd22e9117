"""The admission rule, against the embedded cluster's real ledger, with no process and no clock."""

import itertools
import math
from dataclasses import dataclass, field

from hypothesis import given, settings
from hypothesis import strategies as st

from shoal.cluster import Node
from shoal.cluster._autoscaler import Autoscaler, NodeType
from shoal.cluster._local.pool import Pool
from shoal.tune._sharing.admission import EVICTION_S, Admission, Evict, Lend, Notice, Refuse, Request
from shoal.tune._sharing.capacity import Capacity, names_in, shape_of

CPU, GPU = {"CPU": 1}, {"GPU": 1}
SHAPES = [CPU, CPU, GPU, {"CPU": 2}, {"GPU": 0.5}, {"CPU": 1, "GPU": 1}, {"CPU": 0.5, "licence": 1}]
OWN_SHAPES = [None, {}, CPU, GPU, {"licence": 0.25}, {"CPU": 1, "licence": 1}]


@dataclass(eq=False)
class Job:
    """A trial with one trainer. With `sampler` it can work only beside one more process, as GRPO does."""

    resources: dict
    minimum: int
    extra: int = 0
    unit: int = 1
    sampler: bool = False
    heeds_notice: bool = True
    state: str = "pending"
    own_slot: object = None
    requests: list = field(default_factory=list)

    @property
    def at_work(self):
        return self.state == "asked" and not any(request.short for request in self.requests)

    @property
    def workers(self):
        return len(self.requests[0].staying) if self.requests else 0


class World:
    def __init__(self, nodes, own, jobs, *, limit=99, shares_cpus=False):
        self.pool, self.capacity = Pool(), Capacity(shares_cpus=shares_cpus)
        self.admission = Admission(self.capacity, shape_of(CPU if own is None else own), passes_on=own is None)
        self.jobs, self.limit, self.shares_cpus = jobs, limit, shares_cpus
        self.names, self.positions, self.lost = itertools.count(), itertools.count(), []
        self.workers = {}  # slot to job
        for node in nodes:
            self.add(*node)

    def add(self, cpus, gpus, licences=0):
        self.pool.add(Node(f"n{next(self.names)}", cpus, gpus, {"licence": licences}), shares_cpus=self.shares_cpus)
        self.capacity.update(self.pool.nodes)

    def lose(self, node):
        self.pool.close(node.id)
        self.capacity.update(self.pool.nodes)
        self.lost.append((node.cpus, node.gpus, node.resources["licence"]))
        for job in [job for job in self.live if job.own_slot.node == node]:
            self.end(job, "pending")
        for slot in [slot for slot in self.workers if slot.node == node]:
            self.free(slot)

    @property
    def live(self):
        return [job for job in self.jobs if job.state in ("started", "asked")]

    def advance(self):
        admission = self.admission
        for job in self.live:
            for request in job.requests:
                most = request.minimum + (job.extra * job.unit if request is job.requests[0] else 0)
                admission.wanted(request, request.minimum, max(most - len(request.staying), 0), request.unit)
        while True:
            shapes = {request.shape for request in (*admission.requests, admission.next_trial)}
            startable = min(sum(job.state == "pending" for job in self.jobs), self.limit - len(self.live))
            actions = admission.advance({shape: self.pool.room(dict(shape)) for shape in shapes}, startable)
            self.check_line()
            for action in actions:
                self.act(action)
            if not any(isinstance(action, Lend | Evict | Refuse) for action in actions):
                return

    def act(self, action):
        match action:
            case Lend(job):
                self.pool.release(job.own_slot)
            case Notice(slot, seconds):
                assert slot in self.workers and seconds in (EVICTION_S, math.inf)
            case Evict(slot) if slot in self.workers:
                self.free(slot)
            case Refuse(request, need):
                assert "add" in need
                if request.trial is None:
                    for job in (job for job in self.jobs if job.state == "pending"):
                        job.state = "refused"
                elif request.trial.state == "asked":
                    self.end(request.trial, "refused")

    def check_line(self):
        for request in self.admission.requests:
            assert request.room == 0 or request.room >= request.short, "a part of a minimum was offered"
            for ahead in self.admission.requests if request.room else ():
                passed = ahead.position < request.position and ahead.short > ahead.room
                if passed and names_in(ahead.shape) & names_in(request.shape):
                    needed = sum(one.minimum for one in ahead.trial.requests)
                    assert self.capacity.count(ahead.shape) < needed, "one that would fit was passed"

    def start(self):
        self.advance()
        if self.admission.next_trial.room:
            job = next(job for job in self.jobs if job.state == "pending")
            (job.own_slot,) = self.pool.reserve(dict(self.admission.next_trial.shape), 1, 1)
            job.state, job.requests = "started", []
            self.admission.trial_started(job)

    def step(self, job):
        """What its trainer does next, short of finishing."""
        if job.state == "started":
            position, shape, job.state = next(self.positions), shape_of(job.resources), "asked"
            job.requests = [Request(job, position, shape, job.minimum * job.unit, unit=job.unit)]
            job.requests += [Request(job, position, shape, 1)] * job.sampler
            for request in reversed(job.requests):
                self.admission.opened(request)
        for request in job.requests:
            self.advance()
            if job.state != "asked":
                return
            if request.room:
                slots = self.pool.reserve(job.resources, max(request.short, 1), request.room)
                assert len(slots) == request.room, "what was offered was not there"
                for slot in slots:
                    self.workers[slot] = job
                    self.admission.granted(request, slot)
        for slot in [slot for request in job.requests for slot in request.leaving]:
            if job.heeds_notice and job.at_work:
                self.free(slot)

    def free(self, slot):
        del self.workers[slot]
        self.pool.release(slot)
        self.admission.freed(slot)

    def end(self, job, state):
        job.state = state
        self.pool.release(job.own_slot)
        self.admission.trial_ended(job)
        for slot in [slot for slot, owner in self.workers.items() if owner is job]:
            self.free(slot)

    def settle(self):
        for _ in range(4):
            for _ in self.jobs:
                self.start()
            for job in self.live:
                self.step(job)

    def fits_alone(self, job):
        pool = Pool()
        for node in self.pool.nodes:
            pool.add(node, shares_cpus=self.shares_cpus)
        own = pool.room(dict(self.admission.next_trial.shape), overbook=True)
        return own and pool.room(job.resources, overbook=True) >= job.minimum * job.unit + job.sampler


nodes = st.tuples(st.integers(0, 4), st.integers(0, 3), st.integers(0, 2))
small = st.integers(1, 3)
jobs = st.builds(
    Job, st.sampled_from(SHAPES), small, st.integers(0, 3), st.integers(1, 2), st.booleans(), st.booleans()
)
kinds = ["start"] * 3 + ["step"] * 6 + ["finish", "stop", "kill", "lose", "return", "wait"]


@settings(max_examples=300)
@given(
    st.lists(nodes, min_size=1, max_size=3),
    st.sampled_from(OWN_SHAPES),
    st.lists(jobs, min_size=2, max_size=7),
    st.sampled_from([1, 3, 99]),
    st.booleans(),
    st.randoms(use_true_random=True),
)
def test_no_order_of_events_deadlocks_or_leaks(nodes, own, jobs, limit, shares_cpus, chance):
    world = World(nodes[:1] if shares_cpus else nodes, own, jobs, limit=limit, shares_cpus=shares_cpus)
    fitting = [job for job in jobs if world.fits_alone(job)]
    for kind in chance.choices(kinds, k=80):
        job = chance.choice(world.live or [None])
        if kind == "start":
            world.start()
        elif kind == "step" and job:
            world.step(job)
        elif job and (kind == "stop" or (kind == "finish" and job.at_work)):
            world.end(job, "done")
        elif kind == "kill" and world.workers:
            world.free(chance.choice(list(world.workers)))
        elif kind == "lose" and world.pool.nodes:
            world.lose(chance.choice(world.pool.nodes))
        elif kind == "return" and world.lost:
            world.add(*world.lost.pop())
        elif kind == "wait":
            world.admission.now += chance.choice([1, EVICTION_S])
        assert len(world.live) <= limit
    while world.lost:
        world.add(*world.lost.pop())
    for _ in range(3 * len(jobs)):  # from here on, only trials that have their minimum ever end
        world.settle()
        if job := next((job for job in world.live if job.at_work), None):
            world.end(job, "done")
        world.admission.now += EVICTION_S
    assert [job.state for job in fitting] == ["done"] * len(fitting)
    assert all(job.state in ("done", "refused") for job in jobs)
    assert not world.pool.slots and not world.admission.requests


def test_a_large_trial_is_not_passed_by_small_ones():
    first, large, *rest = jobs = [Job(GPU, 1), Job(GPU, 4), *(Job(GPU, 1) for _ in range(4))]
    world = World([(1, 4)], {}, jobs)
    world.settle()
    assert [job.workers for job in jobs] == [1, 0, 0, 0, 0, 0]
    world.end(first, "done")
    world.settle()
    assert large.workers == 4 and not any(job.workers for job in rest)


def test_elastic_trials_share_what_is_left_and_give_it_back_only_if_that_is_enough():
    one, other, late, large = jobs = [Job(GPU, 1, 7), Job(GPU, 1, 7), Job(GPU, 4), Job(GPU, 7)]
    world = World([(1, 8)], {}, jobs, limit=2)
    world.settle()
    assert [one.workers, other.workers] == [4, 4]
    world.limit = 3
    world.settle()
    assert [one.workers, other.workers, late.workers] == [2, 2, 4]
    world.limit = 4
    world.end(late, "done")
    world.settle()
    assert [one.workers, other.workers, large.workers] == [2, 2, 0]
    world.end(other, "done")
    world.settle()
    assert [one.workers, large.workers] == [1, 7]
    world.end(large, "done")
    world.settle()
    assert one.workers == 8


def test_of_two_that_each_hold_half_the_later_gives_way():
    first, second = jobs = [Job(GPU, 2), Job(GPU, 2)]
    world = World([(1, 1), (0, 2), (0, 1)], {}, jobs)
    world.settle()
    world.lose(world.pool.nodes[1])
    world.settle()
    assert [first.workers, second.workers] == [1, 0]
    world.admission.now += EVICTION_S
    world.settle()
    assert [first.workers, second.workers] == [2, 0]


def test_one_that_waits_for_a_lost_node_holds_up_nobody_and_says_so():
    first, large, small = jobs = [Job(GPU, 1), Job(GPU, 4), Job(GPU, 1)]
    world = World([(1, 2), (0, 2)], {}, jobs)
    world.settle()
    world.lose(world.pool.nodes[1])
    world.settle()
    assert first.at_work and small.at_work and large.state == "asked"
    assert world.admission.stalled.startswith("4 workers with 1 GPU each, and the whole cluster has room for 2")


def test_an_autoscaler_is_asked_for_all_that_could_start_and_for_nothing_beyond_its_limits():
    world = World([], GPU, [Job(GPU, 4, 2), *(Job(GPU, 1) for _ in range(4))])
    autoscaler = Autoscaler((NodeType("worker", GPU | CPU, 0, 4),))
    world.capacity.update([Node("head", 0, 0)], autoscaler)
    world.advance()
    assert world.admission.wants == {shape_of(GPU): (1, 5)}
    assert "The autoscaler has been asked for nodes" in world.admission.stalled

    admission = Admission(world.capacity, shape_of(GPU), passes_on=False)
    fits, too_many = (Request(name, position, shape_of(GPU)) for position, name in enumerate("ab"))
    for request, minimum in ((fits, 4), (too_many, 5)):
        admission.trial_started(request.trial)
        admission.opened(request)
        admission.wanted(request, minimum, 6)
    refusal, lend = admission.advance({shape_of(GPU): 0}, 0)
    assert refusal.request is too_many and "raise max_workers" in refusal.need
    assert lend == Lend("a") and admission.wants == {shape_of(GPU): (4, 6)}
