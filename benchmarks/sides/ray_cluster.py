"""A Ray head with no CPUs, and two nodes of one each. It prints its address, and runs until it is killed."""

import os
import signal
from pathlib import Path

from benchmarks.isolation import require_isolation


def main() -> None:
    require_isolation()
    os.environ["RAY_TMPDIR"] = str(Path.cwd())
    from ray.cluster_utils import Cluster

    head = {"num_cpus": 0, "include_dashboard": False, "object_store_memory": 200 << 20}
    head["resources"] = {"driver": 1}  # for a sweep's trials
    cluster = Cluster(initialize_head=True, head_node_args=head)
    for _ in range(2):
        cluster.add_node(num_cpus=1, object_store_memory=200 << 20)
    print(cluster.address, flush=True)
    signal.pause()


if __name__ == "__main__":
    main()
