"""One call of the training function in a worker: its rank in the group, its device, and its reports."""

import functools
import os
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

import msgspec
import torch
import torch.distributed as dist

from shoal._base import fault_point
from shoal._runs import Checkpoint, FileClient, WriteRetrier
from shoal._supervision import Raised
from shoal.train import _messages as m
from shoal.train._config import TorchConfig
from shoal.train._worker.controller_link import ControllerLink
from shoal.train._worker.process_group import ProcessGroup


class LoopWorker(Protocol):
    """What the process needs of an `ElasticLoop` once the function has ended, so as to save the loop's state."""

    def conclude(self, error: Raised | None) -> m.Ended: ...

    def save_after_error(self, shards: list[int]) -> None: ...


class FunctionCall:
    def __init__(self, controller: ControllerLink, enter: m.Enter) -> None:
        self.controller = controller
        self.job = job = controller.job
        self.file_client = FileClient(job.file_server, Path(job.staging), controller.name, controller.mark_progress)
        self._checkpoint = enter.checkpoint
        self.loop_worker: LoopWorker | None = None  # set once the function has made an `ElasticLoop`
        self.step: int | None = None  # the loop step whose body is running
        self.torch_config: TorchConfig | None = None  # set under a `TorchTrainer`
        self.datasets: Mapping[str, Any] = {}  # the trainer's, as `StoredDataset`s, or as their shards once asked for
        self.fit: Any = None  # the latest `Fit` of transformers' or Lightning's trainer
        self._retrier = WriteRetrier(lambda text: controller.send(m.Retrying(text)), job.patience_s)
        self._group: ProcessGroup | None = None
        self._reporting = threading.Lock()
        self._threads = torch.get_num_threads()
        self.threads_pinned = "OMP_NUM_THREADS" in os.environ
        controller.on_abort = self._on_abort
        self.move(enter)

    @functools.cached_property
    def device(self) -> torch.device:
        # A worker sees only its own GPUs. A logical GPU has no device behind it.
        return torch.device("cuda", 0) if self.job.gpus and torch.cuda.is_available() else torch.device("cpu")

    @functools.cached_property
    def checkpoint(self) -> Checkpoint | None:
        return None if self._checkpoint is None else Checkpoint(str(self.fetch(Path(self._checkpoint))))

    def fetch(self, folder: Path) -> Path:
        """Where this worker can read one of the driver's folders: a checkpoint, or an input of the trainer's."""
        return self.file_client.fetch(folder, self.controller.check_interrupted)

    def move(self, to: m.Enter | m.Plan) -> None:
        """Leave the present process group, and take this worker's rank in a new generation."""
        self.leave_group()
        self.controller.generation, self.placement = to.generation, to.placement
        for name, value in msgspec.structs.asdict(to.placement).items():
            os.environ[name.upper()] = str(value)  # RANK, WORLD_SIZE, LOCAL_RANK, LOCAL_WORLD_SIZE and NODE_RANK
        self.threads_pinned |= torch.get_num_threads() != self._threads  # the function has chosen its own
        if not self.threads_pinned:
            self._threads = to.threads
            torch.set_num_threads(to.threads)

    def group(self) -> ProcessGroup:
        """The generation's process group, connected at the first call. A newcomer gets a group of one."""
        if self._group is None:
            alone = self.controller.generation is None
            rank, size = (0, 1) if alone else (self.placement.rank, self.placement.world_size)
            config = self.torch_config or TorchConfig()
            # NCCL refuses ranks that share a GPU.
            nccl = self.device.type == "cuda" and self.job.gpus >= 1 and config.backend != "gloo"
            self._group = ProcessGroup(self.controller, rank, size, self.device, nccl=nccl, timeout_s=config.timeout_s)
            self._group.connect()
        return self._group

    def ask(self, key: str) -> bytes:
        """A value from the controller's store."""
        return self.controller.ask_store(self.controller.generation or 0, "get", key)

    def agree(self, key: str, value: bytes) -> bytes:
        """The first value that any worker has offered for the key, in this generation or an earlier one."""
        if (generation := self.controller.generation) is None:
            return value
        self.controller.ask_store(generation, "set", key := f"{m.LASTING}{key}", value)
        return self.ask(key)

    def leave_group(self) -> None:
        group, self._group = self._group, None
        if group is not None:
            group.close()

    def close(self) -> None:
        self.leave_group()
        self.file_client.close()

    def report(self, metrics: dict[str, Any], checkpoint: Checkpoint | None, name: str | None) -> None:
        with self._reporting:
            if not self.controller.looping and self._group is not None and self._group.nccl_error is not None:
                raise dist.DistBackendError(self._group.nccl_error)  # its collectives have left garbage
            if checkpoint is not None:
                self.controller.send(m.Staging())
            self.controller.check_interrupted()  # what follows an aborted NCCL collective may be garbage
            report = m.Report(metrics, self.step, None, name, resumed="checkpoint" in vars(self))
            if checkpoint is not None:
                with checkpoint.as_directory() as folder:

                    def copy() -> None:
                        report.files = self.file_client.send(Path(folder))

                    self.retry(copy)
            self.controller.send(report)
            fault_point("reported")
            if report.waits:
                self.controller.expect(m.Proceed)

    def retry(
        self,
        write: Callable[[], None],
        *,
        unless: Callable[[], bool] = lambda: False,
        agree: Callable[[bool], bool] = lambda again: again,
    ) -> None:
        """Make a write that the run cannot go on without. If storage refuses it, try again for a while."""
        try:
            self._retrier.run(write, unless=lambda: self.controller.interrupted or unless(), agree=agree)
        except OSError as error:
            self.controller.send(m.Retrying(str(error), gave_up=True))
            raise

    def _on_abort(self) -> None:
        if self.controller.aborted and (group := self._group) is not None:
            group.abort()
