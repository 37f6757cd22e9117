"""The two clusters behind one face, with nodes that a test adds, drains and kills."""

import contextlib
import time

from shoal.cluster import LocalCluster, RayCluster
from tests.isolation import is_inside
from tests.support import wait_for


class LocalWorld:
    def __init__(self):
        self.cluster = LocalCluster(nodes=[])

    def add(self, cpus=0, gpus=0, **resources):
        return self.cluster.add_node(cpus, gpus, resources).id

    def drain(self, node, seconds):
        self.cluster.drain_node(node, seconds)

    def remove(self, node):
        self.cluster.remove_node(node)

    def close(self):
        self.cluster.close()


@contextlib.contextmanager
def ray_head(**options):
    """Real Ray, which this process joins. Its head has nothing to compute on."""
    assert is_inside(), "Ray may only be started by a test that is marked `isolated`"
    import ray
    from ray.cluster_utils import Cluster

    # By default Ray takes most of a minute to give a node up.
    checks = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500, "health_check_failure_threshold": 6}
    arguments = {"num_cpus": 0, "include_dashboard": False, "object_store_memory": 80 << 20, "_system_config": checks}
    head = Cluster(initialize_head=True, head_node_args={**arguments, **options})
    try:
        ray.init(address=head.address, log_to_driver=False)
        yield head
    finally:
        ray.shutdown()
        head.shutdown()


def wait_for_late_slots(monkeypatch, seconds):
    """A run starts without the slots that Ray grants over 2 s after the others, which happens on a busy machine."""
    monkeypatch.setattr("shoal.cluster._ray.claim_rules._SETTLE_S", seconds)
    monkeypatch.setattr("shoal.cluster._ray.claim_rules._ANSWER_S", 120)


class RayWorld:
    def __init__(self, head):
        self.head, self.cluster, self._nodes = head, RayCluster(), {}

    def add(self, cpus=0, gpus=0, env_vars=None, **resources):
        assert len(self._nodes) < 3, "two cores cannot carry more than four nodes"
        node = self.head.add_node(
            wait=False,
            num_cpus=cpus,
            num_gpus=gpus,
            resources=resources,
            object_store_memory=80 << 20,
            env_vars=env_vars,
        )
        self._nodes[node.node_id] = node
        wait_for(lambda: node.node_id in self._living(), "the node to join")
        return node.node_id

    def drain(self, node, seconds):
        from ray._raylet import GcsClient
        from ray.core.generated.autoscaler_pb2 import DRAIN_NODE_REASON_PREEMPTION

        deadline = int((time.time() + seconds) * 1000)
        accepted, _ = GcsClient(self.head.address).drain_node(node, DRAIN_NODE_REASON_PREEMPTION, "a test", deadline)
        assert accepted

    def remove(self, node):
        self.head.remove_node(self._nodes.pop(node), allow_graceful=False)

    def close(self):
        self.cluster.close()
        for node in list(self._nodes):
            self.head.remove_node(self._nodes.pop(node), allow_graceful=True)
        wait_for(lambda: len(self._living()) == 1, "Ray to know that the nodes have gone")

    def _living(self):
        import ray

        return {node["NodeID"] for node in ray.nodes() if node["Alive"]}
