"""The Lightning strategy: its settings, and what it does at each of the trainer's hooks."""

import atexit
import contextlib
import math
import shlex
import time
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, Self
from unittest import mock

import torch

from shoal._base import check_count, submodule, with_lightning_base
from shoal.errors import ConfigError
from shoal.swarm._lightning.packages import INSTALL, misconfigured, packages
from shoal.swarm._lightning.scheduler import HiveMindScheduler

if TYPE_CHECKING:
    from shoal.swarm._lightning.optimizer import SwarmOptimizer
    from shoal.swarm._lightning.peer_registry import PeerRegistry

_Base: Any = object  # `__new__` adds Lightning's


class HivemindStrategy(_Base):  # type: ignore[misc]
    """Trains one model with other peers, each a `Trainer` on one device. They may come and go.

    Peers add up gradients until they have `target_batch_size` samples among them. Then they average those, and take
    one step, which is one of the swarm's *epochs*.

    Its methods and properties other than `num_peers` and `shutdown` are Lightning's hooks, which the trainer calls.

    Args:
        target_batch_size: The samples in one step of the swarm, over all peers.
        run_id: Peers train together only if it is the same.
        batch_size: The samples in one of this peer's batches. By default it is read from the first.
        delay_state_averaging: Average the weights in the background.
        delay_optimizer_step: Step in the background too. This implies `offload_optimizer`.
        delay_grad_averaging: Average gradients in the background too. This implies `delay_optimizer_step`.
        offload_optimizer: Keep the optimizer, and a copy of the weights, in host memory.
        reuse_grad_buffers: Add gradients up in place, which saves their size in memory. They are then never zeroed.
        scheduler_fn: Makes the scheduler from an optimizer, in place of the module's. hivemind then steps it.
        matchmaking_time: Seconds for which a round waits for peers that are missing. With all there, it begins.
        averaging_timeout: Seconds after which a round is given up.
        verbose: Log hivemind's progress.
        averager_opts: For hivemind's averager of the weights.
        host_maddrs: Where to listen. By default on all interfaces, with TCP and QUIC.
        initial_peers: Addresses of peers in the swarm, as a list or with commas. By default `PL_INITIAL_PEERS`.
        secret: Without it a peer can neither contribute nor download. By default `SHOAL_SWARM_SECRET`. A first peer
            that other machines can reach makes one if it has none, and says where it is. False lets anyone in.
        **options: For `hivemind.Optimizer`, or for the network: `announce_maddrs`, `nat_port_map` and so on.

    Attributes:
        dht: The `hivemind.DHT`. It runs from now until the end of a fit.
    """

    strategy_name = "hivemind"
    global_rank, local_rank, world_size, is_global_zero = 0, 0, 1, True
    optimizers: list[Any]

    def __new__(cls, *arguments: Any, **options: Any) -> Self:
        return object.__new__(with_lightning_base(cls, "strategies.Strategy", packages()))

    def __init__(
        self,
        target_batch_size: int,
        run_id: str = "lightning_run",
        batch_size: int | None = None,
        delay_state_averaging: bool = False,
        delay_optimizer_step: bool | None = None,
        delay_grad_averaging: bool = False,
        offload_optimizer: bool | None = None,
        reuse_grad_buffers: bool = False,
        scheduler_fn: Callable[[torch.optim.Optimizer], Any] | None = None,
        matchmaking_time: float = 5.0,
        averaging_timeout: float = 30.0,
        verbose: bool = False,
        averager_opts: Mapping[str, Any] | None = None,
        host_maddrs: str | Iterable[object] | None = None,
        initial_peers: str | Iterable[object] | None = None,
        *,
        secret: str | Literal[False] | None = None,
        **options: Any,
    ) -> None:
        try:
            import hivemind  # noqa: F401
        except ImportError as error:
            raise misconfigured(f"HivemindStrategy needs hivemind ({error}). {INSTALL}") from error
        from shoal.swarm._lightning.options import NETWORK_OPTIONS, check_training, find_secret, network_options

        super().__init__()
        self.parallel_devices: list[torch.device] | None = None  # the trainer sets it
        self._batch_size, self._scheduler_fn = batch_size, scheduler_fn
        network = {name: options.pop(name) for name in options.keys() & NETWORK_OPTIONS}
        delay_optimizer_step = delay_optimizer_step or delay_grad_averaging
        self._options: dict[str, Any] = {
            "run_id": run_id,
            "target_batch_size": target_batch_size,
            "delay_state_averaging": bool(delay_state_averaging or delay_optimizer_step),
            "delay_optimizer_step": bool(delay_optimizer_step),
            "delay_grad_averaging": delay_grad_averaging,
            "offload_optimizer": bool(offload_optimizer or delay_optimizer_step),
            "reuse_grad_buffers": reuse_grad_buffers,
            "matchmaking_time": matchmaking_time,
            "averaging_timeout": averaging_timeout,
            "verbose": verbose,
            "averager_opts": {"initialize_optimizer": False, **(averager_opts or {})},
            **options,
        }
        try:
            if batch_size is not None:
                check_count("batch_size", batch_size)
            check_training(self._options)
            self._network = network_options(network, initial_peers, host_maddrs)
            self._secret, self._secret_file = find_secret(secret, run_id, self._network)
        except ConfigError as error:
            raise misconfigured(str(error)) from None
        self._swarm: SwarmOptimizer | None = None
        self._registry: PeerRegistry | None = None
        self._resumed_epoch, self._batch_s = 0, 0.0
        self._cleanup = contextlib.ExitStack()  # what the end of a fit undoes
        self._join()

    @property
    def num_peers(self) -> int:
        """How many peers are in the run, this one included. It is 1 before the first batch."""
        return 1 + (len(self._registry.others) if self._registry else 0)

    def shutdown(self) -> None:
        """Leave the swarm, and end hivemind's processes. The end of a fit, or of the program, does this itself."""
        self._cleanup.close()

    @property
    def accelerator(self) -> Any:
        return self._accelerator

    @accelerator.setter
    def accelerator(self, accelerator: Any) -> None:
        """The accelerator is the first object that shows which of the two Lightning packages the trainer is from."""
        self._accelerator = accelerator
        self._lightning = next(
            one for one in packages() if isinstance(accelerator, submodule(one, "accelerators").Accelerator)
        )
        self.__class__ = with_lightning_base(type(self), "strategies.Strategy", (self._lightning,))

    @property
    def root_device(self) -> torch.device:
        return self.parallel_devices[0] if self.parallel_devices else torch.device("cpu")

    def model_to_device(self) -> None:
        self.model.to(self.root_device)

    def reduce(self, tensor: Any, *arguments: Any, **options: Any) -> Any:
        """A peer is one process with one device, so Lightning's collectives have nothing to do."""
        return tensor

    all_gather = broadcast = reduce

    def barrier(self, name: str | None = None) -> None:
        pass

    # The hooks of a fit.

    def setup(self, trainer: Any) -> None:
        from shoal.swarm._lightning.optimizer import replace_scaler

        super().setup(trainer)
        if trainer.state.fn != "fit":
            return
        if len(self.optimizers) != 1:
            raise misconfigured(
                f"A swarm trains with one optimizer, and configure_optimizers gives {len(self.optimizers)}. "
                "Put their parameters in one, as its param groups."
            )
        if len(self.parallel_devices or ()) > 1:
            warnings.warn(f"A peer uses one device, here {self.root_device}. Start a peer for each.", stacklevel=2)
        if not self.dht.is_alive():
            self._join()
        self._swarm, self._registry, self._resumed_epoch = None, None, 0
        delays = self._options["delay_state_averaging"] or self._options["offload_optimizer"]
        if delays and self.lr_scheduler_configs and self._scheduler_fn is None:
            warnings.warn(
                "With a delay option or offload_optimizer, the module's scheduler may change the rate before a delayed "
                "step has used it. Give HivemindStrategy a scheduler_fn, so that hivemind keeps the two in order.",
                stacklevel=2,
            )
        replace_scaler(self.precision_plugin, self.root_device, reuses_buffers=self._options["reuse_grad_buffers"])
        if self._options["reuse_grad_buffers"]:
            self._stop_zeroing()

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        (stored,) = checkpoint["optimizer_states"]
        state = dict(stored["state"])
        self._resumed_epoch = state.pop("local_epoch", 0)
        super().load_optimizer_state_dict({"optimizer_states": [stored | {"state": state}]})

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        state: dict[str, Any] = super().optimizer_state(optimizer)
        state["state"].setdefault("local_epoch", self._resumed_epoch)  # as before the first batch
        return state

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        if self._swarm is None:
            self._start_optimizer(self._batch_size or self._samples_in(batch))
        self._batch_started = time.monotonic()

    def post_backward(self, closure_loss: torch.Tensor) -> None:
        """Publish how long this peer has left, so that peers that finish sooner know whether to wait."""
        assert self._registry is not None
        trainer, seconds = self.lightning_module.trainer, time.monotonic() - self._batch_started
        self._batch_s = min(self._batch_s or seconds, seconds) * 0.9 + seconds * 0.1
        steps = self._steps - trainer.global_step if self._steps >= 0 else math.inf
        self._registry.own.left_s = steps * trainer.accumulate_grad_batches * self._batch_s

    def optimizer_step(self, *arguments: Any, **options: Any) -> Any:
        output = super().optimizer_step(*arguments, **options)
        for config in self.lr_scheduler_configs:  # the swarm's epoch keeps to no interval of Lightning's
            config.scheduler.step()
        return output

    def on_train_end(self) -> None:
        from shoal.swarm._lightning.final_weights import finish_together

        if self._swarm is not None and self._registry is not None:
            finish_together(self._swarm, self._registry)

    def teardown(self) -> None:
        if self.lightning_module is None or self.lightning_module.trainer.state.fn == "fit":
            self._cleanup.close()
        super().teardown()

    def _join(self) -> None:
        from shoal.swarm._lightning.dht import join

        self.dht = join(self._secret, self._network)
        atexit.register(self._cleanup.close)
        self._cleanup.callback(atexit.unregister, self._cleanup.close)
        self._cleanup.callback(self.dht.shutdown)
        if not self._network["initial_peers"]:
            own = ",".join(map(str, self.dht.get_visible_maddrs()))
            print(f"Other peers can join with PL_INITIAL_PEERS={own}", flush=True)
            if self._secret_file is not None:
                command = f"cat {shlex.quote(str(self._secret_file))}"
                print(f"They also need SHOAL_SWARM_SECRET. Send them, in private, the output of: {command}", flush=True)

    def _samples_in(self, batch: Any) -> int:
        with contextlib.suppress(submodule(self._lightning, "utilities.exceptions").MisconfigurationException):
            if size := submodule(self._lightning, "utilities.data").extract_batch_size(batch):
                return int(size)
        raise misconfigured(
            f"The batch size cannot be inferred from a batch that is a {type(batch).__name__} with no tensor in it. "
            "Give HivemindStrategy(batch_size=...)."
        )

    def _start_optimizer(self, batch_size: int) -> None:
        from shoal.swarm._lightning.optimizer import SwarmOptimizer
        from shoal.swarm._lightning.peer_registry import PeerRegistry

        (optimizer,), trainer = self.optimizers, self.lightning_module.trainer
        self._steps = trainer.estimated_stepping_batches
        registry = self._registry = PeerRegistry(self.dht, self._options["run_id"], self._facts(optimizer))
        self._cleanup.callback(registry.leave)
        if differences := registry.differences():
            raise misconfigured(f"{differences}\nMake these the same, or use another run_id.")
        per_step = batch_size * trainer.accumulate_grad_batches
        swarm = SwarmOptimizer(self.dht, optimizer, self._scheduler_fn, batch_size_per_step=per_step, **self._options)
        self._cleanup.callback(swarm.shutdown)
        self._cleanup.callback(registry.leave)  # first, so that nobody waits for the rest
        swarm.try_codecs()
        swarm.start_at(self._resumed_epoch, from_peers=bool(registry.others))
        self._swarm, self.optimizers, registry.on_refresh = swarm, [swarm], swarm.cancel_idle_rounds
        for config in self.lr_scheduler_configs:
            config.scheduler = HiveMindScheduler(swarm, swarm.state_averager.scheduler or config.scheduler)
            config.scheduler.step()

    def _facts(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        names = {parameter: name for name, parameter in self.lightning_module.named_parameters()}
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        # Peers that differ in these would never be put in one round. One that is not in use is left out.
        averaged = {
            "use_local_updates": bool(self._options.get("use_local_updates")),
            "average_opt_statistics": ", ".join(self._options.get("average_opt_statistics", ())),
            "extra_tensors": ", ".join(str(list(one.shape)) for one in self._options.get("extra_tensors", ())),
        }
        facts = {"target_batch_size": self._options["target_batch_size"], "the optimizer": type(optimizer).__name__}
        facts |= {name: value for name, value in averaged.items() if value}
        for index, parameter in enumerate(parameters):
            facts[f"parameter {index}"] = f"{names.get(parameter, '')}{list(parameter.shape)}"
        return facts

    def _stop_zeroing(self) -> None:
        module = self.lightning_module
        if submodule(self._lightning, "utilities.model_helpers").is_overridden("optimizer_zero_grad", module):
            warnings.warn(
                "The module's optimizer_zero_grad is disabled during the fit: with reuse_grad_buffers, gradients add "
                "up until the swarm steps.",
                stacklevel=2,
            )
        for hook in ("optimizer_zero_grad", "on_validation_model_zero_grad"):
            self._cleanup.enter_context(mock.patch.object(module, hook, None))  # Lightning skips such a hook
