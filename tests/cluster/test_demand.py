"""The rules of a claim on Ray, driven with no Ray."""

from hypothesis import given
from hypothesis import strategies as st

from shoal.cluster import Node
from shoal.cluster._ray.claim_rules import Demand

NODE = Node("n", 8, 0)


class FakeRay:
    """Grants single slots in the order asked, and ends a group's wait when the whole group is free."""

    def __init__(self, capacity, demands):
        self.free, self.demands, self.asked, self.groups, self.now = capacity, demands, [], [], 0.0

    def tick(self):
        self.now += 0.5
        for demand in self.demands:
            demand.now = self.now
            changes = demand.advance()
            self.asked += [(demand, one) for one in changes.ask]
            self.asked = [pair for pair in self.asked if pair[1] not in changes.give_back]
            self.free += sum(one.node is not None for one in changes.give_back)
            self.groups = [other for other in self.groups if not (other is demand and changes.forget_group)]
            self.groups += [demand] * changes.await_group
        if passed := next((demand for demand in self.groups if demand.at_least <= self.free), None):
            self.groups.remove(passed)
            passed.group_ended()

    def grant(self, index):
        if self.free and self.asked:
            demand, one = self.asked.pop(index % len(self.asked))
            self.free -= 1
            demand.granted(one, NODE, ())
            one.ready = True


@given(st.integers(1, 6), st.lists(st.tuples(st.integers(1, 6), st.integers(0, 3)), max_size=4), st.randoms())
def test_every_claim_that_fits_alone_gets_its_turn_and_nothing_stays_held(capacity, requests, chance):
    demands = [Demand(chance.uniform(4, 5) + index) for index in range(len(requests))]
    ray, waiting = FakeRay(capacity, demands), {}
    for demand, (least, extra) in zip(demands, requests, strict=True):
        demand.want(least, least + extra)
        waiting[demand] = least, least + extra
    while ray.now < 300:
        ray.tick()
        for _ in range(8):
            ray.grant(chance.randrange(100) if ray.now < 3 else 0)
        for demand, (least, most) in list(waiting.items()):
            if taken := demand.take(least, most):
                assert least <= len(taken) <= most
                del waiting[demand]
                demand.want(0, 0)
                for one in taken:
                    demand.freed(one)
    assert all(least > capacity for least, _ in waiting.values())
    assert ray.free == capacity and not ray.asked


def test_a_lost_workers_slot_is_offered_at_once_and_new_ones_together():
    ray = FakeRay(2, [demand := Demand(5)])
    demand.want(1, 4)
    ray.tick()
    assert len(ray.asked) == 4 and demand.arriving
    ray.grant(0)
    ray.tick()
    assert not demand.offered()
    ray.grant(0)
    for _ in range(4):
        ray.tick()
    first, _ = demand.take(1, 4)
    ray.tick()
    assert len(ray.asked) == 2 and not demand.arriving
    demand.freed(first)
    assert demand.take(1, 3) == [first]


def test_a_group_whose_slots_start_far_apart_is_whole_in_the_end():
    ray = FakeRay(4, [demand := Demand(4)])
    demand.want(4, 4)
    while not demand.take(4, 4):
        assert ray.now < 600, "it gives its part back every time"
        ray.tick()
        if ray.now % 20 == 0:
            ray.grant(0)


def test_a_slot_on_a_node_of_last_resort_is_kept_until_there_is_a_better_one():
    ray = FakeRay(1, [demand := Demand(5)])
    demand.want(1, 1)
    ray.tick()
    ray.grant(0)
    (slot,) = demand.take(1, 1)
    demand.freed(slot)
    demand.want(1, 1)
    demand.last_resort = frozenset([NODE.id])
    assert not demand.offered()
    ray.tick()
    ((_, elsewhere),) = ray.asked
    assert not demand.offered() and demand.arriving and not elsewhere.asked_as_fallback
    for _ in range(100):
        ray.tick()
    assert demand.offered() == [slot] and ray.asked == [(demand, elsewhere)]
    demand.granted(elsewhere, Node("other", 8, 0), ())
    elsewhere.ready = True
    assert demand.offered() == [elsewhere]
    for _ in range(4):
        ray.tick()
    assert demand.reservations == [elsewhere]
