"""Shoal's three kinds of Ray actor. They are pickled whole, so they run on a node with another Shoal, or none."""

from typing import Any

import ray


def actor_classes() -> tuple[Any, Any, Any]:
    # In a function, and with no use of this module's names, since those would be pickled by reference.
    class ShoalSlot:
        """Holds a slot's resources, and does nothing else."""

        def where(self) -> tuple[str, list[str]]:
            context = ray.get_runtime_context()
            return context.get_node_id(), context.get_accelerator_ids().get("GPU", [])

        def hold(self) -> None:
            import threading

            threading.Event().wait()

    class ShoalAgent:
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
            from shoal.cluster._agents import serve

            serve(payload, ray.util.get_node_ip_address())
            ray.actor.exit_actor()

    class ShoalGroup:
        """Waits in Ray's own line for a group of slots, holding none until all are free.

        A placement group outlives the task that made it, but not a detached actor. This is one, and it ends
        itself when its driver stops asking.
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
            self._others = {(one := ask(1)).ready(): one for _ in range(at_most - at_least)}  # only to be seen
            threading.Thread(target=expire, daemon=True).start()

        def is_free(self) -> bool:
            self._asked.set()
            if self._others:
                for granted in ray.wait(list(self._others), num_returns=len(self._others), timeout=0)[0]:
                    ray.util.remove_placement_group(self._others.pop(granted))
            return bool(ray.wait([self._group], timeout=0.5)[0])

    return ray.remote(ShoalSlot), ray.remote(ShoalAgent), ray.remote(ShoalGroup)
