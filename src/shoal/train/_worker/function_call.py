"""One call of the training function in a worker: its place in the group, its device, and its reports."""

import functools
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from shoal._base import fault_point
from shoal._runs import Checkpoint, FileClient, Retrier
from shoal.train import _messages as m
from shoal.train._worker.controller_link import Interrupted, Session
from shoal.train._worker.process_group import ProcessGroup

if TYPE_CHECKING:
    from shoal.train._loop import Member


class Call:
    def __init__(self, session: Session, job: m.Job, enter: m.Enter) -> None:
        self.session, self.job = session, job
        self.file_client = FileClient(job.file_server, Path(job.staging), session.name, session.mark_progress)
        self._checkpoint = enter.checkpoint
        self.member: Member | None = None
        """Set once the function has made an `ElasticLoop`."""
        self.step: int | None = None
        """The loop step whose body is running."""
        self._retrier = Retrier(job.patience_s, lambda text: session.send(m.Retrying(text)), session.mark_progress)
        self._group: ProcessGroup | None = None
        self._reporting = threading.Lock()
        self._threads = torch.get_num_threads()
        self.threads_pinned = "OMP_NUM_THREADS" in os.environ
        session.on_abort = self._on_abort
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

        def check() -> None:
            if self.session.interrupted:
                raise Interrupted

        return self.file_client.fetch(folder, check)

    def move(self, to: m.Enter | m.Plan) -> None:
        """Take up a place in a new generation."""
        self.leave_group()
        self.session.generation, self.placement = to.generation, to.placement
        os.environ.update(
            RANK=str(to.placement.rank),
            WORLD_SIZE=str(to.placement.world_size),
            LOCAL_RANK=str(to.placement.local_rank),
            LOCAL_WORLD_SIZE=str(to.placement.local_world_size),
            NODE_RANK=str(to.placement.node_rank),
        )
        self.threads_pinned |= torch.get_num_threads() != self._threads  # the function has chosen its own
        if not self.threads_pinned:
            self._threads = to.threads
            torch.set_num_threads(to.threads)

    def group(self) -> ProcessGroup:
        """The generation's process group, connected at the first call. A newcomer's has it alone."""
        if self._group is None:
            alone = self.session.generation is None
            rank, size = (0, 1) if alone else (self.placement.rank, self.placement.world_size)
            nccl = self.device.type == "cuda" and self.job.gpus >= 1  # NCCL refuses ranks that share a GPU
            self._group = ProcessGroup(self.session, rank, size, self.device, nccl=nccl)
            self._group.connect()
        return self._group

    def leave_group(self) -> None:
        group, self._group = self._group, None
        if group is not None:
            group.close()

    def report(self, metrics: dict[str, Any], checkpoint: Checkpoint | None, name: str | None) -> None:
        with self._reporting:
            if not self.session.looping and self._group is not None and self._group.nccl_error is not None:
                raise dist.DistBackendError(self._group.nccl_error)  # its collectives have left garbage
            if checkpoint is not None:
                self.session.send(m.Staging())
            if self.session.interrupted:  # what follows an aborted NCCL collective may be garbage
                raise Interrupted
            report = m.Report(metrics, self.step, None, name)
            if checkpoint is not None:
                with checkpoint.as_directory() as folder:

                    def copy() -> None:
                        report.files = self.file_client.send(Path(folder))

                    self.retry(copy)
            self.session.send(report)
            fault_point("reported")
            if report.waits:
                self.session.expect(m.Proceed)

    def retry(
        self,
        write: Callable[[], None],
        *,
        unless: Callable[[], bool] = lambda: False,
        agree: Callable[[bool], bool] = lambda again: again,
    ) -> None:
        """Make a write that the run cannot go on without. If storage refuses it, try again for a while."""
        try:
            self._retrier.run(write, unless=lambda: self.session.interrupted or unless(), agree=agree)
        except OSError as error:
            self.session.send(m.Retrying(str(error), gave_up=True))
            raise

    def _on_abort(self) -> None:
        if self.session.aborted and (group := self._group) is not None:
            group.abort()
