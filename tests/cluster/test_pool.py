from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shoal.cluster import Node, Pool

requests = st.fixed_dictionaries(
    {
        "CPU": st.sampled_from([0, 0.1, 1, 2]),
        "GPU": st.sampled_from([0, 0.25, 1 / 3, 1, 2]),
        "x": st.sampled_from([0, 1]),
    }
)
operations = st.one_of(
    st.tuples(st.just("add"), st.integers(0, 4), st.integers(0, 4), st.integers(0, 2)),
    st.tuples(st.just("reserve"), requests, st.integers(1, 4), st.integers(0, 4)),
    st.tuples(st.just("release"), st.integers(0, 99)),
    st.tuples(st.just("close"), st.integers(0, 99)),
)


@given(st.lists(operations, max_size=40))
def test_reservations_are_all_or_nothing_and_never_overdraw(script):
    pool, nodes, held = Pool(), {}, []
    for kind, *values in script:
        if kind == "add":
            node = Node(f"n{len(nodes)}", values[0], values[1], {"x": values[2]})
            pool.add(nodes.setdefault(node.id, node))
        elif kind == "reserve":
            request, least, extra = values
            room = pool.room(request)
            slots = pool.reserve(request, least, least + extra)
            assert len(slots) == (min(room, least + extra) if room >= least else 0)
            assert {slot.node.id for slot in slots} <= {node.id for node in pool.nodes}
            held += slots
        elif kind == "release" and held:
            pool.release(held.pop(values[0] % len(held)))
        elif kind == "close" and nodes:
            pool.close(f"n{values[0] % len(nodes)}")
        for node in nodes.values():
            here = [slot for slot in held if slot.node.id == node.id]
            assert sum(slot.resources["CPU"] for slot in here) <= node.cpus + 1e-9
            assert sum(slot.resources["x"] for slot in here) <= node.resources["x"]
            load = Counter()
            for slot in here:
                assert len(slot.gpu) >= slot.resources["GPU"]
                load.update(dict.fromkeys(slot.gpu, min(slot.resources["GPU"], 1)))
            assert all(0 <= gpu < node.gpus and share <= 1 + 1e-9 for gpu, share in load.items())
    for slot in held:
        pool.release(slot)
    assert pool.room({"GPU": 1}) == sum(node.gpus for node in pool.nodes)
    assert pool.room({"CPU": 1}) == sum(node.cpus for node in pool.nodes)


@pytest.mark.parametrize(("least", "most", "granted"), [(1, 8, 2), (5, 5, 5), (3, 8, 3)])
def test_shared_cpus_always_grant_the_minimum(least, most, granted):
    pool = Pool()
    pool.add(Node("here", 2, 0), shares_cpus=True)
    assert len(pool.reserve({"CPU": 1}, least, most)) == granted
    assert pool.reserve({"CPU": 1, "GPU": 1}, 1, 1) == []
