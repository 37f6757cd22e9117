"""What an autoscaler's config allows, with no Ray."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shoal.cluster import Autoscaler, Node, Pool, room_on
from shoal.cluster._autoscaler import NodeType

HEAD, GPU = Node("head", 0, 0), {"GPU": 1}
SMALL, LARGE = NodeType("small", {"CPU": 4, "GPU": 1}, 0, 10), NodeType("large", {"CPU": 32, "GPU": 8}, 0, 2)


@pytest.mark.parametrize(
    ("autoscaler", "resources", "nodes", "room"),
    [
        (Autoscaler((SMALL, LARGE)), GPU, [], 26),
        (Autoscaler((SMALL, LARGE), 3), GPU, [], 17),
        (Autoscaler((SMALL, LARGE), 0), GPU, [], 0),
        (Autoscaler((SMALL, LARGE)), {"GPU": 2}, [], 8),
        (Autoscaler((SMALL,)), {"GPU": 0.4}, [], 20),
        (Autoscaler((SMALL,)), {"GPU": 1, "memory": 1e12}, [], 10),
        (Autoscaler((SMALL,)), {"licence": 1}, [], 0),
        (Autoscaler((SMALL,)), GPU, [Node("by hand", 4, 2)], 12),
        (Autoscaler((SMALL,), type_of={"a": "small"}), GPU, [Node("a", 4, 1)], 10),
        (Autoscaler((SMALL,), type_of={"a": "small"}), GPU, [Node("a", 4, 2)], 20),
        (Autoscaler((NodeType("undeclared", {}, 0, 1),)), {"CPU": 64, "GPU": 8}, [], math.inf),
        (Autoscaler((NodeType("fixed", {}, 1, 1),), type_of={"a": "fixed"}), GPU, [Node("a", 4, 2)], 2),
        (Autoscaler((NodeType("GPUs only", {"GPU": 2}, 0, 1),)), {"CPU": 64, "GPU": 1}, [], 2),
        (Autoscaler((NodeType("not up yet", {"CPU": 4}, 1, 1),)), GPU, [], math.inf),
        (Autoscaler((NodeType("no limit", {"CPU": 4}),)), {"CPU": 1}, [], math.inf),
        (Autoscaler((NodeType("no limit", {"CPU": 4}),)), {"CPU": 5}, [], 0),
        (Autoscaler(), GPU, [], math.inf),
    ],
)
def test_the_most_room(autoscaler, resources, nodes, room):
    assert autoscaler.room(resources, [HEAD, *nodes]) == room
    assert autoscaler.why_never(resources, min(room, 10**6), [HEAD, *nodes]) is None
    assert room == math.inf or "Ask for less, or" in autoscaler.why_never(resources, room + 1, [HEAD, *nodes])


def test_the_first_gpu_node_is_the_smallest():
    assert Autoscaler((LARGE, NodeType("cpu", {"CPU": 2}), SMALL)).fewest_gpus == 1
    assert Autoscaler().fewest_gpus == 0


@given(st.integers(0, 9), st.integers(0, 9), st.sampled_from([0, 0.1, 1 / 3, 1, 2.5]), st.sampled_from([0, 0.4, 1, 2]))
def test_an_idle_node_has_the_room_that_a_pool_gives_it(cpus, gpus, cpus_each, gpus_each):
    (pool := Pool()).add(node := Node("node", cpus, gpus))
    assert room_on([node], resources := {"CPU": cpus_each, "GPU": gpus_each}) == pool.room(resources)
