"""`hivemind.Optimizer`, fixed where it would stall, ignore Ctrl-C, or corrupt the swarm's weights."""

import asyncio
import concurrent.futures
import contextlib
import functools
import inspect
import logging
import math
import signal
import time
from collections.abc import Set
from typing import Any

import hivemind
import torch
from hivemind.averaging.control import AveragingStage, StepControl
from hivemind.compression import CompressionInfo, NoCompression
from hivemind.optim.progress_tracker import ProgressTracker
from hivemind.optim.state_averager import TrainingStateAverager, initialize_optimizer_state_
from hivemind.p2p import PeerID

from shoal.swarm._lightning.matchmaking import prompt_rounds
from shoal.swarm._lightning.options import try_codec
from shoal.swarm._lightning.peer_registry import PeerRegistry
from shoal.swarm._lightning.scheduler import catch_up

_Rounds = dict[StepControl, float | None]
"""The rounds that may still be running, each with the time since which it has waited only for peers."""

_log = logging.getLogger("shoal")


class _KeepsRounds(hivemind.DecentralizedAverager):  # type: ignore[misc]
    rounds: _Rounds

    def step(self, *arguments: Any, **options: Any) -> Any:
        self.rounds[control := super().step(*arguments, **options)] = None
        return control


class _StateAverager(TrainingStateAverager, _KeepsRounds):  # type: ignore[misc]
    """The bases' order puts `_KeepsRounds` below the calls that start rounds."""

    def _update_scheduler(self) -> None:
        if self.scheduler is not None:
            catch_up(self.scheduler, self.local_epoch)


class _Tracker(ProgressTracker):  # type: ignore[misc]
    departed: Set[str] = frozenset()
    """hivemind would count these peers for another minute, and look for them at every step."""

    def run(self) -> None:
        """Unlike hivemind's, it leaves no task pending, of which asyncio would complain at exit."""

        async def track() -> None:
            await asyncio.gather(self._progress_reporter(), self._progress_fetcher())

        try:
            asyncio.run(track())
        finally:
            self.shutdown_complete.set()

    def _parse_swarm_progress_data(self, metadata: Any) -> Any:
        if isinstance(metadata, dict):
            metadata = {
                key: entry
                for key, entry in metadata.items()
                if entry.value is not None and str(PeerID(entry.value["peer_id"])) not in self.departed
            }
        return super()._parse_swarm_progress_data(metadata)


class SwarmOptimizer(hivemind.Optimizer):  # type: ignore[misc]
    scheduled_grads: StepControl | None
    scheduled_state: StepControl | None

    def __init__(self, dht: hivemind.DHT, optimizer: torch.optim.Optimizer, scheduler_fn: Any, **options: Any) -> None:
        # hivemind needs this to be shorter than the matchmaking.
        averager_opts = {"request_timeout": min(options["matchmaking_time"] / 2, 3)} | options.pop("averager_opts")
        self._request_timeout = averager_opts["request_timeout"]
        options |= _optimizer_arguments(optimizer, options["offload_optimizer"], rescheduled=scheduler_fn is not None)
        handler = signal.getsignal(signal.SIGINT)
        try:
            with prompt_rounds(options["run_id"]):
                super().__init__(dht=dht, scheduler=scheduler_fn, averager_opts=averager_opts, **options)
        finally:  # an averager has its parent ignore SIGINT as it forks, and never undoes that
            if handler is not None:
                signal.signal(signal.SIGINT, handler)
        self.state_averager.rounds = {}
        self.state_averager.__class__ = _StateAverager  # only here: its own process has forked already
        self.defaults = self.opt.defaults
        self._seen_peers, self._gradient_rounds = set[str](), _Rounds()

    def start_at(self, epoch: int, *, from_peers: bool) -> None:
        """Take up a checkpoint's epoch, and then the swarm's state if there are other peers."""
        self.state_averager.local_epoch = epoch
        self.state_averager._update_scheduler()  # noqa: SLF001
        if from_peers:
            self.load_state_from_peers()
        with self.tracker.pause_updates():
            self.tracker.update_epoch(self.local_epoch)

    def try_codecs(self) -> None:
        """Try each codec on tensors like its real ones. A round sends them flat, and a download as they are."""
        state = self.state_averager
        if not isinstance(state.state_compression, NoCompression):  # or the state would be copied for nothing
            try_codec("load_state_compression", state.state_compression, state.get_current_state()[2])
        for name, averager in (("state_averaging_compression", state), ("grad_compression", self.grad_averager)):
            if averager and not isinstance(codec := averager.allreduce_kwargs["compression"], NoCompression):
                with averager.get_tensors() as tensors:
                    described = [CompressionInfo.from_tensor(one, key) for key, one in enumerate(tensors)]
                try_codec(name, codec, averager.tensor_infos or described, flat=True)

    def cancel_idle_rounds(self, registry: PeerRegistry) -> None:
        """Cancel rounds that nobody will join, for which hivemind would wait out its timeout.

        The registry's thread calls this, since the thread that trains may be the one that waits.
        """
        training = registry.in_state("training").keys()  # the other peers that may yet begin a round
        self._seen_peers |= training
        self.tracker.departed = self._seen_peers - training
        if (self.tracker.global_progress.num_peers > 1) != bool(training):
            self.tracker.global_progress.next_fetch_time = time.time()
            self.tracker.global_state_updated.set()
        meeting = self.matchmaking_time + self._request_timeout
        if training:  # they may disagree on whether the state is averaged at an epoch, and the next step waits for it
            _give_up(self.state_averager.rounds, 2 * meeting)
            _give_up(self._gradient_rounds, math.inf)
        else:
            for rounds in (self.state_averager.rounds, self._gradient_rounds):
                _give_up(rounds, meeting if registry.in_state("settling") else 0)

    def finish_rounds(self) -> None:
        """Take part in no further round, and apply those that have begun. The state can still be downloaded."""
        for control in (self.scheduled_grads, self.scheduled_state):
            if control is not None and not control.triggered:
                _cancel(control)
        self.state_averager.step(wait_for_delayed_updates=True)
        self.scheduled_grads = self.scheduled_state = None
        self.tracker.shutdown(self.shutdown_timeout)

    def shutdown(self) -> None:
        if not self.is_alive():
            return
        try:
            for control in filter(None, (self.scheduled_grads, *self._gradient_rounds, *self.state_averager.rounds)):
                _cancel(control)
            self.scheduled_grads = self.scheduled_state = None
            super().shutdown()
            self.state_averager.step_executor.shutdown(wait=False)
        finally:  # they were forked with Lightning's handler of SIGTERM, so Python would wait for them at exit
            for averager in filter(None, (self.state_averager, self.grad_averager)):
                averager.kill()

    def zero_grad(self, set_to_none: bool = True) -> None:
        if not (self.grad_averager and self.grad_averager.reuse_grad_buffers):
            super().zero_grad(set_to_none)

    def __del__(self) -> None:
        """Lightning's wrappers are of this class too, and the end of one must not end the optimizer."""

    def _make_progress_tracker(self, target_batch_size: int, **options: Any) -> _Tracker:
        options |= {"client_mode": self.client_mode, "status_loglevel": self.status_loglevel, "start": True}
        return _Tracker(self.dht, self.run_id, target_batch_size, **options)

    def _make_gradient_averager(self, factory: Any, **options: Any) -> Any:
        return super()._make_gradient_averager(factory, request_timeout=self._request_timeout, **options)

    def _begin_averaging_gradients(self, grad_scaler: Any) -> bool:
        if began := bool(super()._begin_averaging_gradients(grad_scaler)):
            self._gradient_rounds[self.scheduled_grads] = None
        return began

    def _check_and_accumulate_gradients(self, batch_size: int, grad_scaler: Any) -> bool:
        gradients = [one.grad for one in self.state_averager.main_parameters if one.grad is not None]
        if grad_scaler is not None or torch.nn.utils.get_total_norm(gradients, torch.inf).isfinite():
            return bool(super()._check_and_accumulate_gradients(batch_size, grad_scaler))
        _log.warning("A gradient at the swarm's epoch %d is not finite, and is left out.", self.local_epoch)
        if self.grad_averager.reuse_grad_buffers:  # it has been added to the others
            self.grad_averager.reset_accumulated_grads_()
            self.tracker.report_local_progress(self.local_epoch, 0)
        return False


def _optimizer_arguments(optimizer: torch.optim.Optimizer, offload: bool, *, rescheduled: bool) -> dict[str, Any]:
    """The arguments that give hivemind this optimizer, or have it build one in the same state."""
    rates = [group.get("initial_lr", group["lr"]) if rescheduled else group["lr"] for group in optimizer.param_groups]
    if not optimizer.state:  # hivemind needs it to exist, and its own way to make it would decay the weights
        for group in optimizer.param_groups:
            group["lr"] = 0.0
        initialize_optimizer_state_(optimizer)
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        group["lr"] = rate
    if not offload:
        return {"optimizer": optimizer}

    def rebuild(groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        takes = inspect.signature(type(optimizer)).parameters
        copy = type(optimizer)(groups, **{name: value for name, value in optimizer.defaults.items() if name in takes})
        copy.load_state_dict(optimizer.state_dict())
        optimizer.state.clear()
        return copy

    return {"optimizer": rebuild, "params": optimizer.param_groups}


def _give_up(rounds: _Rounds, patience_s: float) -> None:
    for control, since in list(rounds.items()):
        if control.done():
            del rounds[control]
        elif control.triggered:
            rounds[control] = since = since or time.monotonic()
            if control.stage is AveragingStage.LOOKING_FOR_GROUP and time.monotonic() - since >= patience_s:
                _cancel(control)


def _cancel(control: StepControl) -> None:
    with contextlib.suppress(concurrent.futures.InvalidStateError):  # it has been cancelled before
        control.cancel()


class _PerStepScaler(hivemind.GradScaler):  # type: ignore[misc]
    """For gradients that are copied out after each step. hivemind's own methods would leave those scaled."""

    unscale_ = functools.partialmethod(torch.amp.GradScaler.unscale_)
    step = functools.partialmethod(torch.amp.GradScaler.step)
    update = functools.partialmethod(torch.amp.GradScaler.update)


def replace_scaler(plugin: Any, device: torch.device, *, reuses_buffers: bool) -> None:
    """If Lightning's precision plugin scales the loss, give it a scaler that works with hivemind."""
    stock = getattr(plugin, "scaler", None)
    if stock is not None and not isinstance(stock, hivemind.GradScaler):
        kind = hivemind.GradScaler if reuses_buffers else _PerStepScaler
        plugin.scaler = kind(device.type, enabled=stock.is_enabled())
        plugin.scaler.load_state_dict(stock.state_dict())
