"""Replays a step's kernels as one CUDA graph, once the device has shown that the replay gives the same bits.

A token of a small model takes the GPU less time than it takes Python to launch its kernels.
"""

import contextlib
import logging
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

logger = logging.getLogger(__name__)

Step = Callable[[Tensor], Tensor]
"""Whatever changes between its calls must be in its input, or in tensors that are changed in place. A second call
with the same input must give the same output."""

_CALLS_BEFORE_CAPTURE = 3  # A capture costs several calls, which a shape that soon passes would not repay.


class GraphSwitch:
    """Whether one model's steps use graphs. The first trouble turns them off for good."""

    def __init__(self, device: torch.device) -> None:
        self.is_on = _is_wanted(device)

    def turn_off(self, why: object) -> None:
        self.is_on = False
        logger.warning("Sampling goes on without CUDA graphs, and so more slowly: %s", why)


class GraphedStep:
    """Runs one step for inputs of one shape: at first eagerly, then once both ways, and from then on as a graph."""

    def __init__(self, switch: GraphSwitch) -> None:
        self._switch, self._calls = switch, 0
        self._graph: _Graph | None = None
        self._is_checked = False

    def run(self, step: Step, inputs: Tensor) -> Tensor:
        """`step` is given each time, since keeping it would make a cycle that holds on to its owner's memory."""
        self._calls += 1
        if not self._switch.is_on or self._calls < _CALLS_BEFORE_CAPTURE:
            return step(inputs)
        if self._graph is None:
            return self._run_and_capture(step, inputs)
        replayed = self._graph.replay(inputs)
        if self._is_checked:
            return replayed
        # These inputs are not those of the capture. The eager call comes last, so that what it writes is what stays.
        expected = step(inputs)
        self._is_checked = torch.equal(replayed, expected)
        if not self._is_checked:
            self._switch.turn_off("a graph's replay differed from the model's own result.")
        return expected

    def _run_and_capture(self, step: Step, inputs: Tensor) -> Tensor:
        with _noting_waits(inputs.device) as waits:
            output = step(inputs)
        if waits:  # A capture would fail, and torch does not clean up well after that.
            self._switch.turn_off("the model reads values from the GPU as it computes.")
            return output
        try:
            self._graph = _Graph(step, inputs)
        except RuntimeError as error:
            self._switch.turn_off(error)
        return output


class _Graph:
    """A graph has only the addresses of its tensors, so this keeps them alive. Autocast's weights are among them."""

    def __init__(self, step: Step, inputs: Tensor) -> None:
        self._inputs, self._used = inputs.clone(), _OutsideTensors()
        with _capturing() as self._launch, self._used:
            self._output = step(self._inputs)

    def replay(self, inputs: Tensor) -> Tensor:
        self._inputs.copy_(inputs)
        self._launch()
        return self._output.clone()


class _OutsideTensors(TorchDispatchMode):
    """Keeps the memory of each tensor that a block of code uses and has not made itself."""

    def __init__(self) -> None:
        super().__init__()
        self.by_address: dict[int, torch.UntypedStorage] = {}
        self._made: set[int] = set()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), options: Any = None) -> Any:
        self.by_address |= {at: storage for at, storage in _storages((args, options)) if at not in self._made}
        result = function(*args, **options or {})
        self._made.update(at for at, _ in _storages(result))
        return result


def _storages(values: Any) -> Iterator[tuple[int, torch.UntypedStorage]]:
    storages = (one.untyped_storage() for one in tree_leaves(values) if isinstance(one, Tensor))
    return ((storage.data_ptr(), storage) for storage in storages)


def _is_wanted(device: torch.device) -> bool:
    return device.type == "cuda" and os.environ.get("SHOAL_CUDA_GRAPHS") == "1"


@contextlib.contextmanager
def _capturing() -> Iterator[Callable[[], None]]:
    """Records the block's kernels without running them. Gives the function that runs them."""
    graph = torch.cuda.CUDAGraph()
    # After a capture that fails, torch would stay on its own stream. Other threads may use the GPU meanwhile.
    with torch.cuda.stream(torch.cuda.current_stream()), torch.cuda.graph(graph, capture_error_mode="thread_local"):
        yield graph.replay


@contextlib.contextmanager
def _noting_waits(device: torch.device) -> Iterator[list[str]]:
    """Lists torch's warnings that this thread has waited for the GPU."""
    waits, thread = list[str](), threading.get_ident()

    def note(message: Warning | str, *_: Any, **__: Any) -> None:
        if threading.get_ident() == thread and "called a synchronizing" in str(message):
            waits.append(str(message))

    with warnings.catch_warnings(), contextlib.ExitStack() as undo:
        warnings.simplefilter("always")
        warnings.showwarning = note
        if device.type == "cuda":
            undo.callback(torch.cuda.set_sync_debug_mode, torch.cuda.get_sync_debug_mode())
            torch.cuda.set_sync_debug_mode("warn")
        yield waits
