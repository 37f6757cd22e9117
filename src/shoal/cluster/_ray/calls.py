"""Every call that a running cluster makes on Ray. Calls on actors run in one background thread, since any may block."""

import importlib.metadata
import logging
import math
import queue
import threading
import time
from collections.abc import Callable, Collection
from typing import Any, Literal, NamedTuple

import ray
from ray._private.state import state as ray_state
from ray.exceptions import OutOfMemoryError, RayError, RayTaskError, RuntimeEnvSetupError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

import shoal
from shoal.cluster._ray.actors import actor_classes
from shoal.cluster._resources import Node, Resources
from shoal.errors import ClusterError

MAX_EARLY_DEATHS = 3
"""After this many actors have died before they were of any use, Shoal reports the error."""
_FLUSH_S = 10.0
_TEXT_LIMIT = 2000
_NODE_LABEL = "ray.io/node-id"
_log = logging.getLogger("shoal")


class ActorExit(NamedTuple):
    """Why an actor has ended. "fatal" means that a new one would fail in the same way."""

    cause: Literal["done", "died", "out_of_memory", "fatal"]
    text: str = ""


OnExit = Callable[[ActorExit], None]
_DONE = ActorExit("done")


class Actor:
    """Stands for an actor from the moment it is wanted, which is before the background thread has asked Ray for it."""

    def __init__(self, calls: "RayCalls", kind: Any, on_exit: OnExit, *arguments: object, **options: Any) -> None:
        self.wanted = True  # once it is False, no more calls are made, and `on_exit` is not called
        self._later, self._on_exit = calls.later, on_exit
        self._handle: Any = None
        # "DEFAULT" keeps it out of any placement group that the driver's own task is in.
        options = {"num_cpus": 0, "scheduling_strategy": "DEFAULT", **options}
        self._later(self._try, lambda: setattr(self, "_handle", kind.options(**options).remote(*arguments)))

    def call(self, method: str, *arguments: object, then: Callable[[Any], None]) -> None:
        """Call a method, and pass its result to `then`."""

        def send() -> None:
            future = getattr(self._handle, method).remote(*arguments).future()
            future.add_done_callback(lambda _: self._later(self._try, lambda: then(future.result())))

        self._later(self._try, send)

    def kill(self) -> None:
        self.wanted = False
        self._later(lambda: self._handle and ray.kill(self._handle))

    def end(self, ended: ActorExit = _DONE) -> None:
        self.kill()
        self._on_exit(ended)

    def _try(self, step: Callable[[], None]) -> None:
        """Run a step. If it fails, end the actor with the reason."""
        try:
            if self.wanted:
                step()
        except RayTaskError as error:
            cause = error.cause
            text = str(cause) if isinstance(cause, ClusterError) else f"{type(cause).__name__}: {cause}"
            self.end(ActorExit("fatal", text))
        except (ClusterError, RuntimeEnvSetupError, ValueError) as error:
            self.end(ActorExit("fatal", str(error)))
        except OutOfMemoryError:
            self.end(ActorExit("out_of_memory", "Ray killed it, since its node was low on memory."))
        except RayError as error:  # its process or its node has died
            self.end(ActorExit("died", str(error)[-_TEXT_LIMIT:]))


class RayCalls:
    def __init__(self) -> None:
        context = ray.get_runtime_context()
        self.own_node: str = context.get_node_id()
        self.own_address: str = ray.util.get_node_ip_address()
        self._worker, self._session = context.worker, context.worker.worker_id
        self._slot, self._agent, self._group = actor_classes()
        self._known_nodes: dict[str, Node] = {}
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        threading.Thread(target=self._work, name="shoal-ray-calls", daemon=True).start()

    @property
    def connected(self) -> bool:
        """Checked before each call, since after `ray.shutdown()` one would start a new Ray."""
        worker = self._worker
        return bool(
            ray.is_initialized() and worker.worker_id == self._session and worker.current_node_id.hex() == self.own_node
        )

    def nodes(self) -> dict[str, Node]:
        """Return the living nodes by id. Like `draining`, this runs in the caller's thread."""
        nodes = {entry["NodeID"]: _node(entry) for entry in ray.nodes() if entry["Alive"]}
        self._known_nodes.update(nodes)
        return nodes

    def draining(self) -> dict[str, float]:
        """Return the seconds that each draining node has left, by its id."""
        deadlines = ray_state.get_draining_nodes()
        return {node: max(ms / 1000 - time.time(), 0) if ms else math.inf for node, ms in deadlines.items()}

    def later(self, job: Callable[..., object], *arguments: object) -> None:
        self._jobs.put(lambda: self.connected and job(*arguments))

    def flush(self) -> None:
        done = threading.Event()
        self._jobs.put(done.set)
        done.wait(_FLUSH_S)

    def close(self) -> None:
        self.flush()
        self._jobs.put(None)

    def reserve(
        self,
        resources: Resources,
        only: Collection[str],
        avoid: Collection[str],
        granted: Callable[[Node, list[str]], None],
        on_exit: OnExit,
    ) -> Actor:
        """Ask for an actor that holds one slot. While it is pending, Ray's autoscaler sees it as demand.

        It goes to one of the nodes in `only`, or if that is empty, to any that is not in `avoid`.
        """
        custom = {name: amount for name, amount in resources.items() if amount}
        options = {"num_cpus": custom.pop("CPU", 0), "num_gpus": custom.pop("GPU", 0), "resources": custom}
        if "memory" in custom:
            options["memory"] = custom.pop("memory")
        if only:
            options["label_selector"] = {_NODE_LABEL: f"in({','.join(sorted(only))})"}
        elif avoid:
            options["label_selector"] = _selector_avoiding(avoid)

        def placed(where: tuple[str, list[str]]) -> None:
            if (node := self._known_nodes.get(where[0]) or self.nodes().get(where[0])) is not None:
                granted(node, where[1])
            actor.call("hold", then=lambda _: actor.end())

        actor = Actor(self, self._slot, on_exit, **options)
        actor.call("where", then=placed)
        return actor

    def start_agent(self, node: Node, payload: bytes, running: Callable[[], None], on_exit: OnExit) -> Actor:
        def check(versions: dict[str, str | None]) -> None:
            for name, ours in (("Shoal", shoal.__version__), ("torch", importlib.metadata.version("torch"))):
                if _release(theirs := versions[name]) != _release(ours):
                    raise ClusterError(
                        f"It has {f'{name} {theirs}' if theirs else f'no {name}'}, and the driver has {name} {ours}. "
                        "Install the same version on every node, or name it in Ray's runtime_env."
                    )
            running()
            actor.call("serve", payload, then=lambda _: actor.end())

        there = NodeAffinitySchedulingStrategy(node.id, soft=False)
        actor = Actor(self, self._agent, on_exit, scheduling_strategy=there)
        actor.call("versions", then=check)
        return actor

    def await_group(
        self, resources: Resources, at_least: int, at_most: int, avoid: Collection[str], on_exit: OnExit
    ) -> Actor:
        """Start an actor that exits once Ray has room for `at_least` slots together. That room is not kept."""

        def answered(is_free: bool) -> None:
            if is_free:
                actor.end()
            else:
                actor.call("is_free", then=answered)

        bundle = {name: amount for name, amount in resources.items() if amount}
        here = NodeAffinitySchedulingStrategy(self.own_node, soft=True)
        arguments = bundle, at_least, at_most, _selector_avoiding(avoid)
        actor = Actor(self, self._group, on_exit, *arguments, lifetime="detached", scheduling_strategy=here)
        answered(False)
        return actor

    def _work(self) -> None:
        while (job := self._jobs.get()) is not None:
            try:
                job()
            except Exception as error:  # Ray's head may be restarting, and later calls must still be made
                _log.warning("A call on Ray failed: %s: %s", type(error).__name__, error)


def _node(entry: dict[str, Any]) -> Node:
    resources = dict(entry["Resources"])
    cpus, gpus = resources.pop("CPU", 0), int(resources.pop("GPU", 0))
    return Node(entry["NodeID"], cpus, gpus, resources, entry["NodeManagerAddress"])


def _selector_avoiding(nodes: Collection[str]) -> dict[str, str]:
    return {_NODE_LABEL: f"!in({','.join(sorted(nodes))})"} if nodes else {}


def _release(version: str | None) -> str | None:
    """Drop a suffix such as "+cpu", because a head's CPU build of torch works with the workers' CUDA build."""
    return version and version.partition("+")[0]
