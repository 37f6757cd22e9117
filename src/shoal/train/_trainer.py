"""The trainers: what users construct, and how `fit()` meets signals."""

import contextlib
import inspect
import os
import signal
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import cloudpickle

from shoal.cluster import Cluster
from shoal.cluster._default import default_cluster
from shoal.cluster._runtime import Runtime, runtime_of
from shoal.errors import ClusterError, ConfigError
from shoal.train._config import RunConfig, ScalingConfig, resources_of, worker_range
from shoal.train._controller import Controller
from shoal.train._crew import ENTRY_MODULE
from shoal.train._directory import RunDirectory
from shoal.train._result import Result
from shoal.train._stored.directory import directory_at
from shoal.train._work import Work
from shoal.wire import MAX_MESSAGE_BYTES

# Slow to import and safe to fork after: what the driver has loaded of these, workers get ready-made.
_WARM_PACKAGES = ("transformers.", "peft.", "torchvision.", "shoal.engine._fsdp.")
_MEGATRON = ("shoal.engine._megatron.",)
# Optimizers import dynamo at their first step, which takes over a second.
PRELOAD = (ENTRY_MODULE, "shoal.train._loop", "shoal.train._torch", "torch._dynamo")


class DataParallelTrainer:
    """Runs one function on a group of workers, and keeps it running as they come and go.

    Args:
        train_loop_per_worker: The function. It takes the config, or nothing.
        train_loop_config: Its argument.
        cluster: Where workers run. By default Ray if this process has joined it, else this machine.
    """

    _process_group = False
    _memory_advice = "Lower micro_batch_size (the batch size, in a plain function), or run fewer workers a machine."

    def __init__(
        self,
        train_loop_per_worker: Callable[..., object],
        *,
        train_loop_config: Any = None,
        scaling_config: ScalingConfig | None = None,
        run_config: RunConfig | None = None,
        cluster: Cluster | None = None,
    ) -> None:
        self._function = train_loop_per_worker
        self._arguments = _arguments(train_loop_per_worker, {} if train_loop_config is None else train_loop_config)
        self._scaling = _checked("scaling_config", scaling_config, ScalingConfig) or ScalingConfig()
        self._config = _checked("run_config", run_config, RunConfig) or RunConfig()
        self._cluster = _checked("cluster", cluster, Cluster)
        self._controller: Controller | None = None
        self._stopping = False

    def fit(self) -> Result:
        """Run to the end, resuming the run directory if it exists. Any thread may call this.

        In the main thread, SIGINT, SIGTERM and SIGHUP save the run and then take their usual effect:
        `KeyboardInterrupt`, `SystemExit`, or the handler that was set before.

        Raises:
            TrainingFailedError: The failure budget ran out.
        """
        work, runtime = self._work(), self._runtime()
        with self._directory() as directory:
            controller = self._controller = Controller(work, runtime, directory, self._scaling, self._config)
            try:
                if self._stopping:
                    controller.request_stop()
                with _deferred_signals(controller.request_stop):
                    result = controller.run()
            finally:
                self._controller, self._stopping = None, False
            if result.error is not None:
                raise result.error
        return result

    def stop(self) -> None:
        """From another thread or a callback: make `fit()` save and return."""
        if not self._stopping:
            self._stopping = True
            if (controller := self._controller) is not None:
                controller.request_stop()

    def _directory(self) -> contextlib.AbstractContextManager[RunDirectory]:
        name = self._config.name or f"run-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}"
        return directory_at(f"{os.fspath(self._config.storage_path or 'runs').rstrip('/')}/{name}")

    def _work(self) -> Work:
        try:
            function = cloudpickle.dumps((self._function, self._arguments))
        except Exception as error:  # pickling runs the objects' own code, which may raise anything
            raise ConfigError(
                f"The training function or its config cannot be sent to workers: {error}. "
                "Create locks, open files and connections inside the function."
            ) from error
        if len(function) > MAX_MESSAGE_BYTES - (1 << 16):
            raise ConfigError(
                f"The training function and its config take {len(function):,} bytes, over the limit of "
                f"{MAX_MESSAGE_BYTES:,}. Load data and models inside the function."
            )
        # Megatron imports TransformerEngine if it can, which starts CUDA.
        packages = _WARM_PACKAGES if "transformer_engine" in sys.modules else (*_WARM_PACKAGES, *_MEGATRON)
        warm = [name for name in list(sys.modules) if f"{name}.".startswith(packages)]
        return Work(function, self._process_group, (*PRELOAD, *warm), self._memory_advice)

    def _runtime(self) -> Runtime:
        if self._cluster is not None:
            return runtime_of(self._cluster)
        cluster = default_cluster()
        if runtime_of(cluster).spans_machines:
            return runtime_of(cluster)
        # Nobody can add a node to this one, so waiting for what it lacks would be for ever.
        minimum, _ = worker_range("num_workers", self._scaling.num_workers)
        for name, amount in resources_of(self._scaling).items():
            present = cluster.nodes[0].gpus if name == "GPU" else 0
            if name != "CPU" and amount * minimum > present + 1e-9:
                raise ClusterError(
                    f"The run needs at least {amount * minimum:g} {name}, and this machine has {present}. "
                    "Ask for less, or pass a cluster= that has or will get them."
                )
        return runtime_of(cluster)


class TorchTrainer(DataParallelTrainer):
    """A `DataParallelTrainer` whose function finds torch's default process group ready."""

    _process_group = True


def _checked(name: str, value: Any, kind: type) -> Any:
    if value is not None and not isinstance(value, kind):
        raise ConfigError(f"{name} must be a {kind.__name__}, not {value!r}.")
    return value


def _arguments(function: Callable[..., object], config: Any) -> tuple[Any, ...]:
    if not callable(function) or inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function):
        raise ConfigError(f"train_loop_per_worker must be an ordinary function, not {function!r}.")
    signature = inspect.signature(function)
    for arguments in ((config,), ()):
        with contextlib.suppress(TypeError):
            signature.bind(*arguments)
            return arguments
    raise ConfigError(f"train_loop_per_worker must take the config or nothing, but it takes {signature}.")


@contextlib.contextmanager
def _deferred_signals(on_signal: Callable[[], None]) -> Iterator[None]:
    """Call `on_signal` for SIGINT, SIGTERM and SIGHUP, and give the first its usual effect after the block."""
    received: list[int] = []

    def handle(number: int, _: object) -> None:
        if not (received and number == signal.SIGHUP):  # a closing terminal sends it twice
            received.append(number)
            on_signal()

    before = {}
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            usual = signal.getsignal(number)  # None if it was set outside Python, and so is beyond restoring
            if usual is not None and (number, usual) != (signal.SIGHUP, signal.SIG_IGN):  # nohup
                before[int(number)] = signal.signal(number, handle)
    try:
        yield
    finally:
        for saved, handler in before.items():
            signal.signal(saved, handler)
    if received:
        if callable(usual := before[received[0]]):
            usual(received[0], None)
        else:
            raise SystemExit(128 + received[0])
