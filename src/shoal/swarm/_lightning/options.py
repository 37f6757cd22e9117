"""The checks of `HivemindStrategy`'s options. hivemind would ignore some, and fail on others only in a round."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import hivemind
from hivemind.optim.progress_tracker import ProgressTracker
from hivemind.optim.state_averager import TrainingStateAverager

from shoal._base import check_count, check_kind, check_positive
from shoal.errors import ConfigError
from shoal.swarm._lightning.codecs import check_codec

# The arguments that the strategy, or hivemind's optimizer, passes itself.
_OPTIMIZER_IS_GIVEN = {"dht", "optimizer", "params", "scheduler", "batch_size_per_step"}
_BOTH_ARE_GIVEN = {"dht", "prefix", "start", "client_mode", "status_loglevel", "performance_ema_alpha"}
_AVERAGER_IS_GIVEN = {
    *("optimizer", "params", "scheduler", "averaged_tensors", "tensor_infos", "extra_tensors", "auxiliary", "kwargs"),
    *("min_matchmaking_time", "allreduce_timeout", "next_chunk_timeout", "shutdown_timeout", "average_opt_statistics"),
    *("offload_optimizer", "custom_gradients", "delta_rule_averaging", "compression", "state_compression"),
}
_OF_GRADIENT_AVERAGING = ("grad_compression", "grad_averager_factory", "delay_grad_averaging", "reuse_grad_buffers")
_WITHOUT_EFFECT = ("quic", "use_relay_hop", "use_relay_discovery")


def check_training(options: Mapping[str, Any]) -> None:
    """The options for `hivemind.Optimizer`."""
    _check_names("HivemindStrategy", options, [hivemind.Optimizer], _OPTIMIZER_IS_GIVEN)
    averagers = [TrainingStateAverager, hivemind.DecentralizedAverager]
    _check_names("averager_opts", options["averager_opts"], averagers, _BOTH_ARE_GIVEN | _AVERAGER_IS_GIVEN)
    check_kind("tracker_opts", tracker := options.get("tracker_opts"), dict)
    _check_names("tracker_opts", tracker or {}, [ProgressTracker], _BOTH_ARE_GIVEN | {"target_batch_size"})
    check_count("target_batch_size", options["target_batch_size"])
    check_count("average_state_every", options.get("average_state_every", 1))
    for name in ("matchmaking_time", "averaging_timeout"):
        check_positive(name, options[name])
    if options["averaging_timeout"] <= options["matchmaking_time"]:
        raise ConfigError("averaging_timeout includes matchmaking_time, and so must be longer. Raise it.")
    if not isinstance(run_id := options["run_id"], str) or not run_id or "." in run_id:
        raise ConfigError(f"run_id must be text with no '.' in it, not {run_id!r}.")
    if options.get("auxiliary"):
        raise ConfigError("An auxiliary peer trains nothing, so it cannot be a Trainer's. Leave out auxiliary.")
    for name, value in options.items():
        if name.endswith("_compression"):
            check_codec(name, value)
        if options.get("use_local_updates") and name in _OF_GRADIENT_AVERAGING and _is_set(value):
            raise ConfigError(f"With use_local_updates no gradients are sent, so {name} cannot apply. Leave one out.")


def check_network(options: Mapping[str, Any], hosts: list[str], *, founds: bool) -> None:
    """The options for the DHT and for libp2p."""
    if not hosts:
        raise ConfigError("host_maddrs is empty. Give an address such as /ip4/127.0.0.1/tcp/0, or leave it out.")
    for name in _WITHOUT_EFFECT:
        if options.get(name) is not None:
            raise ConfigError(f"hivemind ignores {name}. Leave it out: host_maddrs and use_auto_relay do its work.")
    if options.get("trusted_relays") and not options.get("use_auto_relay"):
        raise ConfigError("trusted_relays are used only with use_auto_relay=True. Add that, or leave them out.")
    if options.get("use_auto_relay") and not options.get("use_relay", True):
        raise ConfigError("use_auto_relay needs use_relay. Leave out use_relay=False.")
    for name in ("client_mode", "no_listen"):
        if founds and options.get(name):
            raise ConfigError(f"Nobody can join a first peer that has {name}. Give initial_peers, or leave it out.")


def _is_set(value: object) -> bool:
    return bool(value) and not isinstance(value, hivemind.compression.NoCompression)


def _check_names(where: str, names: Iterable[str], takers: list[type], given: set[str]) -> None:
    known = {name for taker in takers for name in inspect.signature(taker).parameters}
    for name in sorted(set(names) - (known - given)):
        if name in known:
            raise ConfigError(f"{name} cannot be given to {where}: it follows from the module and the other arguments.")
        raise ConfigError(f"Neither {where} nor hivemind takes {name} here. Check its spelling.")
