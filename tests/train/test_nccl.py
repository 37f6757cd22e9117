"""Recovery under NCCL, on a CPU. gloo carries the tensors, and `Backend` blocks wherever torch's NCCL backend does."""

# The stand-ins for NCCL need the private members of torch that Shoal calls.
# ruff: noqa: SLF001

import collections
import contextlib
import functools
import os
import threading
import time
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import ErrorType

from shoal.errors import TrainingFailedError
from shoal.train import TorchTrainer, get_context, report
from shoal.train._worker import nccl_abort as _nccl
from shoal.train._worker import process_group as _group
from shoal.train._worker.context import current_call
from tests.support import events, first_time, wait_for
from tests.train import toy
from tests.train.toy import Fault, Outcome


class Backend:
    def __init__(self):
        self.lock, self.aborted, self.error = threading.Lock(), threading.Event(), ErrorType.SUCCESS

    def name(self):
        return "nccl"

    def get_error(self):
        return self.error

    def abort(self):
        with self.lock:
            self.aborted.set()


@functools.cache
def play_nccl():
    """For a worker. Returns each process group's backend."""
    backends = collections.defaultdict(Backend)
    allreduce, shutdown, make = dist.ProcessGroup.allreduce, dist.ProcessGroup.shutdown, _group.ProcessGroup.__init__

    def connecting(group, tensors, *options):
        if options:  # a collective of the training's own
            return allreduce(group, tensors, *options)
        with backends[group].lock:
            with contextlib.suppress(RuntimeError):
                return allreduce(group, tensors).wait()
            return toy.hang_for_ever()

    def shutting_down(group):
        with backends[group].lock:
            shutdown(group)

    dist.ProcessGroup.allreduce, dist.ProcessGroup.shutdown = connecting, shutting_down
    _group.ProcessGroup.__init__ = lambda *arguments, **options: make(*arguments, **options | {"nccl": True})
    _nccl.group_options = lambda timeout: {"backend": "gloo"}
    _nccl.nccl_backend = lambda group, device: backends[group]
    return backends


def assert_nothing_was_replayed(folder):
    assert all("live state" in event["message"] for event in events(folder / "run", "regrouped")[1:])


def test_a_second_worker_dies_while_the_rest_connect(tmp_path, calm):
    def function(config):
        play_nccl()
        toy.train(config)

    faults = [Fault("forward", 6, 2), Fault("connecting_nccl", rank=1, generation=3, delay=0.5)]
    toy.trainer(tmp_path, 3, function=function, faults=faults).fit()
    assert toy.pause_after(tmp_path, 1) < 30
    assert len(events(tmp_path / "run", "worker_lost")) == 2
    assert_nothing_was_replayed(tmp_path)
    Outcome.of(tmp_path).assert_matches(calm(False), exact=False)


def test_survivors_go_on_when_only_their_collectives_tell_them_of_a_loss(tmp_path, calm):
    toy.trainer(tmp_path, 2, function=toy.deaf_to_aborts(toy.train), faults=[Fault("forward", 6, 1)]).fit()
    assert_nothing_was_replayed(tmp_path)
    Outcome.of(tmp_path).assert_matches(calm(False), exact=False)


def test_an_error_that_only_nccl_sees_repeats_the_step(tmp_path, calm):
    def function(config):
        backends = play_nccl()

        def failing():
            if toy.Saboteur.current.step == 6 and first_time(Path(config["folder"], "fault-0")):
                backends[dist.group.WORLD].error = ErrorType.COMM_ERROR
                backends[dist.group.WORLD].aborted.wait()  # as the kernel does

        toy.at_point("waiting", failing)
        toy.train(config)

    toy.trainer(tmp_path, 2, function=function).fit()
    (failure,) = events(tmp_path / "run", "group_failed")
    assert "A collective failed" in failure["message"] and not events(tmp_path / "run", "worker_lost")
    assert_nothing_was_replayed(tmp_path)
    Outcome.of(tmp_path).assert_matches(calm(False), exact=False)


def test_a_plain_function_cannot_report_what_an_aborted_collective_has_left(tmp_path):
    def function():
        backends, call = play_nccl(), current_call()
        call.leave_group()
        call.group()
        backends[dist.group.WORLD].error = ErrorType.COMM_ERROR
        backends[dist.group.WORLD].aborted.wait()
        report({"garbage": 1})

    with pytest.raises(TrainingFailedError, match="NCCL reported COMM_ERROR"):
        toy.trainer(tmp_path, 1, function=function, kind=TorchTrainer).fit()


@pytest.mark.parametrize("stuck", ["abort", "call"])
def test_a_worker_that_nccl_does_not_let_go_is_replaced(tmp_path, calm, stuck):
    def function(config):
        backends = play_nccl()

        def hanging():
            doomed = toy.Saboteur.current.step == 6 and get_context().get_world_rank() == 1
            if doomed and first_time(Path(config["folder"], "hung")):
                _nccl.STUCK_S = 0.5
                if stuck == "abort":
                    backends[dist.group.WORLD].lock.acquire()
                    toy.hang_for_ever()
                dist.ProcessGroup.broadcast = lambda *_: toy.hang_for_ever()
                dist.broadcast(torch.empty(1), 0)

        toy.at_point("waiting", hanging)
        toy.train(config)

    toy.trainer(tmp_path, 3, function=function, faults=[Fault("reduced", 6, 2)]).fit()
    lost = events(tmp_path / "run", "worker_lost")
    assert [event["rank"] for event in lost] == [2, 1]
    assert "NCCL has not let go" in (tmp_path / "run" / "logs" / f"{lost[1]['worker']}.log").read_text()
    assert_nothing_was_replayed(tmp_path)
    Outcome.of(tmp_path).assert_matches(calm(False), exact=False)


class Group:
    def __init__(self):
        self.backend, self.entered, self.peers_came = Backend(), threading.Event(), threading.Event()

    def _get_backend(self, device):
        return self.backend

    def allreduce(self, tensors):
        with self.backend.lock:
            self.entered.set()
            self.peers_came.wait()


def test_a_communicator_that_connects_after_it_was_given_up_is_aborted():
    """Its first collective would otherwise keep a kernel waiting on the GPU."""
    ready, late = Group(), Group()
    communicators = _nccl.Communicators(torch.device("cpu"), lambda: [ready, late], pytest.fail, pytest.fail)

    def check():
        if late.entered.is_set():
            raise InterruptedError

    with pytest.raises(InterruptedError):
        communicators.connect(late, check)
    started = time.monotonic()
    communicators.close()
    assert ready.backend.aborted.is_set() and not late.backend.aborted.is_set()
    assert time.monotonic() - started < _nccl.STUCK_S
    late.peers_came.set()
    wait_for(late.backend.aborted.is_set, "the late communicator to be aborted")


def test_a_batch_of_sends_that_an_abort_has_ended_is_closed(monkeypatch):
    monkeypatch.setattr(dist.distributed_c10d._world, "_pg_coalesce_state", {})
    group, calls = Group(), []
    group._start_coalescing, group.backend._group_end = lambda _: calls.append("open"), lambda: calls.append("close")
    communicators = _nccl.Communicators(cpu := torch.device("cpu"), lambda: [group], pytest.fail, pytest.fail)
    with contextlib.suppress(dist.DistBackendError), dist._coalescing_manager(group, cpu):
        raise dist.DistBackendError("NCCL communicator was aborted")
    communicators.close()
    assert calls == ["open", "close"]


def test_torchs_watchdog_neither_sleeps_nor_kills_unless_the_user_says_so(monkeypatch):
    backend = SimpleNamespace(Options=lambda: SimpleNamespace(config=SimpleNamespace()))
    monkeypatch.setattr(dist, "ProcessGroupNCCL", backend, raising=False)
    monkeypatch.setattr(os, "environ", {"TORCH_NCCL_DUMP_ON_TIMEOUT": "1"})
    assert _nccl.group_options(timedelta(hours=1))["pg_options"].config.blocking == 0
    assert os.environ["TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"] == os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == "0"
    assert os.environ["TORCH_NCCL_DUMP_ON_TIMEOUT"] == "1"
