"""Shoal's Ray actors. They are pickled by value, so they also start on a node with another Shoal, or none."""

from typing import Any

import ray


def actor_classes() -> tuple[Any, Any, Any]:
    # The classes are defined in a function and use nothing that Shoal defines, which would be pickled by reference.
    class ShoalSlot:
        """Holds a slot's resources, and does nothing else."""

        def where(self) -> tuple[str, list[str]]:
            context = ray.get_runtime_context()
            return context.get_node_id(), context.get_accelerator_ids().get("GPU", [])

        def hold(self) -> None:
            import threading

            threading.Event().wait()

    class ShoalAgent:
        """Runs a node's agent, once the driver has checked the node's versions."""

        def versions(self) -> dict[str, str | None]:
            import importlib.metadata
            import importlib.util

            found: dict[str, str | None] = {"Shoal": None, "torch": None}
            if importlib.util.find_spec("shoal"):
                found["Shoal"] = getattr(importlib.import_module("shoal"), "__version__", None)
            if importlib.util.find_spec("torch"):
                found["torch"] = importlib.metadata.version("torch")
            return found

        def serve(self, payload: bytes) -> None:
            import os

            import psutil

            from shoal.cluster._agents import run_agent

            # Ray sets this inside an actor unless the user has, and it would hold every worker to one thread.
            if "OMP_NUM_THREADS" not in psutil.Process().environ():
                os.environ.pop("OMP_NUM_THREADS", None)
            run_agent(payload, ray.util.get_node_ip_address())
            ray.actor.exit_actor()

    class ShoalGroup:
        """Waits in Ray's queue for a whole group of slots, through a placement group, and holds none meanwhile.

        A placement group would outlive a driver that is a task, but it does not outlive a detached actor that made it.
        So this actor is detached, and exits when the driver has not called `is_free` for 5 s.
        """

        def __init__(self, resources: dict[str, float], at_least: int, at_most: int, labels: dict[str, str]) -> None:
            import os
            import threading

            def ask(count: int) -> Any:
                return ray.util.placement_group([resources] * count, bundle_label_selector=[labels] * count)

            def expire() -> None:
                while self._asked.wait(5):
                    self._asked.clear()
                os._exit(0)

            self._asked = threading.Event()
            self._group = ask(at_least).ready()
            # The slots beyond the minimum are requested only so that the autoscaler sees them.
            self._others = {(one := ask(1)).ready(): one for _ in range(at_most - at_least)}
            threading.Thread(target=expire, daemon=True).start()

        def is_free(self) -> bool:
            self._asked.set()
            if self._others:
                for granted in ray.wait(list(self._others), num_returns=len(self._others), timeout=0)[0]:
                    ray.util.remove_placement_group(self._others.pop(granted))
            return bool(ray.wait([self._group], timeout=0.5)[0])

    return ray.remote(ShoalSlot), ray.remote(ShoalAgent), ray.remote(ShoalGroup)


def monitor_reader_class() -> Any:
    class ShoalMonitorReader:
        """Reads the config of Ray's monitor process. It must run on the head, as an actor or as a plain object."""

        def __init__(self, session: str) -> None:
            self._session = session  # which tells this Ray's monitor from those of other Rays on the machine
            self._monitor: Any = None

        def config(self) -> dict[str, Any] | None:
            """Return the autoscaler's limits, {} if the monitor is no autoscaler, or None if there is no monitor."""
            import math
            from pathlib import Path

            import psutil
            import yaml  # type: ignore[import-untyped]  # which Ray requires

            if self._monitor is None or not self._monitor.is_running():
                self._monitor = next(filter(self._is_monitor, psutil.process_iter(["cmdline"])), None)
            if self._monitor is None:
                return None
            options = dict(word.partition("=")[::2] for word in self._monitor.cmdline())
            if not (name := options.get("--autoscaling-config")):
                return {}
            try:
                config = yaml.safe_load(Path(self._monitor.cwd(), Path(name).expanduser()).read_bytes())
            except yaml.YAMLError:  # whose text quotes the file
                raise ValueError(f"{name} is not valid YAML") from None
            kept = "resources", "min_workers", "max_workers"  # the rest may hold a cloud's credentials
            return {
                "max_workers": config.get("max_workers", math.inf),
                "head_node_type": config["head_node_type"],
                "node_types": {
                    name: {key: kind[key] for key in kept if key in kind}
                    for name, kind in config["available_node_types"].items()
                },
            }

        def _is_monitor(self, process: Any) -> bool:
            words = process.info["cmdline"] or ()
            scripts = "autoscaler/_private/monitor.py", "autoscaler/v2/monitor.py"
            return any(word.endswith(scripts) for word in words) and any(self._session in word for word in words)

    return ShoalMonitorReader
