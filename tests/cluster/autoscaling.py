"""A Ray head with a real autoscaler, whose nodes are processes on this machine."""

import contextlib
import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from shoal._base.process_tree import kill_tree
from shoal.cluster import RayCluster
from tests.isolation import is_inside
from tests.support import wait_for

_HEAD_ID = "f" * 51 + "00000"  # which Ray gives the head of a fake cluster
_STORE_BYTES = 80 << 20
_COMMANDS = "initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray"


class AutoscaledRay:
    idle_s = 3  # after which the autoscaler removes a node

    def __init__(self, folder):
        self.folder = Path(folder)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.address, self.config = f"127.0.0.1:{self.port}", self.folder / "cluster.json"

    def configure(self, max_workers, **node_types):
        """Each node type is its resources and its `max_workers`. A running autoscaler takes up the change."""
        kinds = {"ray.head.default": {"resources": {"CPU": 0}, "max_workers": 0, "node_config": {}}}
        for name, (resources, most) in node_types.items():
            resources = {**resources, "object_store_memory": _STORE_BYTES}
            kinds[name] = {"resources": resources, "min_workers": 0, "max_workers": most, "node_config": {}}
        provider = {"type": "external", "module": "tests.cluster.gated_provider.GatedProvider"}
        provider |= {"gcs_address": self.address, "head_node_id": _HEAD_ID, "folder": str(self.folder)}
        provider |= dict.fromkeys(("use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check"), True)
        config = {
            "cluster_name": "test",
            "provider": provider | {"launch_multiple": True},
            "available_node_types": kinds,
            "head_node_type": "ray.head.default",
            "max_workers": max_workers,
            "idle_timeout_minutes": self.idle_s / 60,
            "upscaling_speed": 10,
            "cluster_synced_files": [],
            "file_mounts_sync_continuously": False,
            **{name: {} for name in ("auth", "docker", "file_mounts")},
            **{f"{name}_commands": [] for name in _COMMANDS},
        }
        (draft := self.folder / "draft").write_text(json.dumps(config))
        draft.replace(self.config)

    @contextlib.contextmanager
    def nodes_held_back(self, allowed):
        """In this block, only so many more nodes can start. The others are still booting."""
        (gate := self.folder / "allowed").write_text(str(self.launched() + allowed))
        try:
            yield
        finally:
            gate.unlink()

    def launched(self):
        return len(list(self.folder.glob("launched-*")))

    def workers(self):
        """The ids of the living nodes other than the head."""
        import ray

        return {node["NodeID"] for node in ray.nodes() if node["Alive"]} - {_HEAD_ID}

    def wait_for_workers(self, count):
        return wait_for(lambda: len(self.workers()) == count, f"the cluster to have {count} worker nodes")

    @contextlib.contextmanager
    def node_added_by_hand(self, cpus, **resources):
        from ray._private.node import Node
        from ray._private.parameter import RayParams

        ports = dict.fromkeys(("min_worker_port", "max_worker_port", "dashboard_agent_listen_port"), 0)
        amounts = {"num_cpus": cpus, "resources": resources, "object_store_memory": _STORE_BYTES}
        node = Node(RayParams(gcs_address=self.address, **ports, **amounts), shutdown_at_exit=False, spawn_reaper=False)
        try:
            wait_for(lambda: node.node_id in self.workers(), "the node to join")
            yield
        finally:
            node.kill_all_processes(check_alive=False, allow_graceful=True)


@contextlib.contextmanager
def autoscaled_ray(version, max_workers, **node_types):
    """This process joins it. The head has nothing to compute on, and there is no other node at first."""
    assert is_inside(), "Ray may only be started by a test that is marked `isolated`"
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))  # `ray start` needs one
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    with tempfile.TemporaryDirectory(prefix="a", dir="/tmp", ignore_cleanup_errors=True) as folder:
        (scaled := AutoscaledRay(folder)).configure(max_workers, **node_types)
        command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--head", "--block", f"--port={scaled.port}"]
        command += ["--num-cpus=0", "--node-ip-address=127.0.0.1", "--include-dashboard=false"]
        command += [f"--object-store-memory={_STORE_BYTES}", f"--autoscaling-config={scaled.config}"]
        environment = {"RAY_TMPDIR": folder, "RAY_FAKE_CLUSTER": "1", "RAY_CLOUD_INSTANCE_ID": _HEAD_ID}
        environment |= {"RAY_enable_autoscaler_v2": str(int(version == 2)), "AUTOSCALER_UPDATE_INTERVAL_S": "1"}
        environment["RAY_raylet_start_wait_time_s"] = "120"  # a node starts slowly on a busy machine
        head = psutil.Popen(command, env=os.environ | environment, stdout=subprocess.DEVNULL)
        try:
            wait_for(Path(folder, "ray/ray_current_cluster").exists, "the head")
            with RayCluster(scaled.address):
                yield scaled
        finally:
            kill_tree(head)
            head.wait()
