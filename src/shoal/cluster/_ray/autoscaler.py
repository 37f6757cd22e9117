"""Finds out whether Ray has an autoscaler, and what that may add.

Neither version of Ray's autoscaler publishes its config. Every head runs a *monitor* process, which is an autoscaler
only if its command line names a config file. So that file is read, on the head. KubeRay's head has no monitor, and a
container beside it reports in the monitor's place. The limits of such an autoscaler stay unknown.
"""

import json
import logging
import math
import threading
import time
from typing import Any

import ray
from ray._private.ray_constants import DEBUG_AUTOSCALING_STATUS
from ray._private.state import state as ray_state
from ray.autoscaler.v2.sdk import get_cluster_resource_state
from ray.autoscaler.v2.utils import is_autoscaler_v2
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from shoal.cluster._autoscaler import Autoscaler, NodeType
from shoal.cluster._ray.actors import monitor_reader_class
from shoal.cluster._ray.calls import RayCalls

_REFRESH_S = 3.0  # an autoscaler reads its config again while it runs
_TIMEOUT_S = 20.0
_HEAD_RESOURCE = "node:__internal_head__"
_MONITOR_KEY = b"AutoscalerMetricsAddress"  # which every monitor writes as it starts
_UNKNOWN = Autoscaler()
_log = logging.getLogger("shoal")


class AutoscalerWatch:
    """Any thread may use it. It asks Ray in a thread of its own, and only while somebody is interested."""

    def __init__(self, calls: RayCalls) -> None:
        self._calls, self._changed = calls, threading.Condition()
        context = ray.get_runtime_context()
        self._gcs, self._session = context.worker.gcs_client, context.get_session_name()
        self._found: Autoscaler | None = _UNKNOWN
        self._read_at = self._expired_at = -math.inf  # when the last finished reading began; when `expire` was called
        self._reading = self._closed = False
        self._reader: Any = None  # in this process if it is on the head, and else an actor there

    @property
    def is_current(self) -> bool:
        return self._read_at > self._expired_at

    def latest(self, *, wait: bool = False) -> Autoscaler | None:
        """Return the autoscaler, or None if there is none. Until Ray has answered, it is one with unknown limits."""
        with self._changed:
            self._changed.wait_for(self._refresh_if_due, _TIMEOUT_S if wait else 0)
            return self._found if self.is_current else _UNKNOWN

    def expire(self) -> None:
        """Forget the last answer, so that no new request is refused on limits that the user has since raised."""
        self._expired_at = time.monotonic()

    def close(self) -> None:
        """Let a reading end first, because a call on Ray after `ray.shutdown()` would start a new Ray."""
        with self._changed:
            self._closed = True
            if isinstance(self._reader, ray.actor.ActorHandle) and self._calls.connected:
                ray.kill(self._reader)
            self._changed.wait_for(lambda: not self._reading, _TIMEOUT_S)

    def _refresh_if_due(self) -> bool:
        """Return whether there is no answer to wait for."""
        is_old = self._found is not None and time.monotonic() - self._read_at >= _REFRESH_S
        if (is_old or not self.is_current) and not (self._reading or self._closed):
            self._reading = True
            threading.Thread(target=self._refresh, name="shoal-ray-autoscaler", daemon=True).start()
        return self.is_current or self._closed

    def _refresh(self) -> None:
        began = time.monotonic()
        try:
            found = self._read() if self._calls.connected else _UNKNOWN
        except Exception as error:  # the head is slow or restarting, or the config is being rewritten
            _log.debug("Cannot read the limits of Ray's autoscaler: %s: %s", type(error).__name__, error)
            found = _UNKNOWN
            if isinstance(error, ray.exceptions.RayActorError):
                self._reader = None
        with self._changed:
            self._found, self._read_at, self._reading = found, began, False
            self._changed.notify_all()

    def _read(self) -> Autoscaler | None:
        gcs = self._gcs
        if (published := ray_state.get_cluster_config()) is not None and published.node_group_configs:
            return _from_published(published)
        config = self._ask_head()
        if config == {} or (config is None and gcs.internal_kv_get(_MONITOR_KEY, timeout=_TIMEOUT_S) is None):
            return None
        is_first_version = not is_autoscaler_v2(fetch_from_server=True, gcs_client=gcs)
        if config is None:
            return Autoscaler(drops_awaited_nodes=is_first_version)
        return Autoscaler(_node_types(config), config["max_workers"], _types_of_nodes(gcs), is_first_version)

    def _ask_head(self) -> dict[str, Any] | None:
        if self._reader is None:
            (head,) = (node for node in self._calls.nodes().values() if _HEAD_RESOURCE in node.resources)
            kind, session = monitor_reader_class(), self._session
            if head.id == self._calls.own_node:
                self._reader = kind(session)
            else:
                there = NodeAffinitySchedulingStrategy(head.id, soft=False)
                self._reader = ray.remote(kind).options(num_cpus=0, scheduling_strategy=there).remote(session)
        is_remote = isinstance(self._reader, ray.actor.ActorHandle)
        config: dict[str, Any] | None = (
            ray.get(self._reader.config.remote(), timeout=_TIMEOUT_S) if is_remote else self._reader.config()
        )
        return config


def _node_types(config: dict[str, Any]) -> tuple[NodeType, ...]:
    """Return the types of which a node may be added. The head's type is one only if it has a `max_workers`."""
    kinds = []
    for name, kind in config["node_types"].items():
        if most := kind.get("max_workers", 0 if name == config["head_node_type"] else math.inf):
            kinds.append(NodeType(name, kind.get("resources") or {}, kind.get("min_workers", 0), most))
    return tuple(kinds)


def _types_of_nodes(gcs: Any) -> dict[str, str]:
    """Version 2 tells each node its type. Version 1 lists the types in its status, by the nodes' addresses or ids."""
    status = json.loads(gcs.internal_kv_get(DEBUG_AUTOSCALING_STATUS.encode(), timeout=_TIMEOUT_S) or "{}")
    listed = status.get("autoscaler_report", {}).get("node_type_mapping") or {}
    types = {}
    for node in get_cluster_resource_state(gcs).node_states:
        name = node.ray_node_type_name or listed.get(node.node_id.hex()) or listed.get(node.node_ip_address)
        if name and _HEAD_RESOURCE not in node.total_resources:
            types[node.node_id.hex()] = name
    return types


def _from_published(config: Any) -> Autoscaler:
    """Some platforms publish their node groups through Ray. There, -1 stands for no limit."""
    kinds = []
    for group in config.node_group_configs:
        resources = {name: amount for name, amount in group.resources.items() if amount >= 0}
        if len(resources) < len(group.resources):
            resources.pop("CPU", None)  # A type without CPUs may have any amount of what it does not declare.
        if most := math.inf if group.max_count < 0 else group.max_count:
            kinds.append(NodeType(group.name, resources, group.min_count, most))
    return Autoscaler(tuple(kinds))
