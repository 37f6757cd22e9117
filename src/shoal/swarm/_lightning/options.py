"""The checks of `HivemindStrategy`'s options. hivemind would ignore some, and fail on others only in a round."""

import hashlib
import inspect
import os
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import hivemind
import torch
from hivemind.compression import CompressionBase, CompressionInfo, NoCompression, deserialize_torch_tensor, quantization
from hivemind.compression.adaptive import AdaptiveCompressionBase
from hivemind.optim.progress_tracker import ProgressTracker
from hivemind.optim.state_averager import TrainingStateAverager
from hivemind.p2p import P2P

from shoal._base import cache_folder, check_count, check_kind, check_positive
from shoal.errors import ConfigError
from shoal.swarm._addresses import ALL_INTERFACES, addresses, beyond_loopback
from shoal.swarm._lightning.packages import misconfigured
from shoal.swarm._secret import make_secret

NETWORK_OPTIONS = frozenset({*inspect.signature(P2P.create).parameters, "client_mode"})

# The arguments that the strategy, or hivemind's optimizer, passes itself.
_OPTIMIZER_IS_GIVEN = {"dht", "optimizer", "params", "scheduler", "batch_size_per_step"}
_BOTH_ARE_GIVEN = {"dht", "prefix", "start", "client_mode", "status_loglevel", "performance_ema_alpha"}
_AVERAGER_IS_GIVEN = {
    *("optimizer", "params", "scheduler", "averaged_tensors", "tensor_infos", "extra_tensors", "auxiliary", "kwargs"),
    *("min_matchmaking_time", "allreduce_timeout", "next_chunk_timeout", "shutdown_timeout", "average_opt_statistics"),
    *("offload_optimizer", "custom_gradients", "delta_rule_averaging", "compression", "state_compression"),
}
_OF_GRADIENT_AVERAGING = ("grad_compression", "grad_averager_factory", "delay_grad_averaging", "reuse_grad_buffers")
_SAMPLE_SIZE = 1024
_MAX_CODEC_ERROR = 0.2  # as a share of the norm. A working 8-bit codec loses under a quarter of that.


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
        if name.endswith("_compression") and not isinstance(value, CompressionBase):
            raise ConfigError(f"{name} must be one of hivemind's codecs, such as Float16Compression(), not {value!r}.")
        if name.endswith("_compression"):
            _try_each_choice(name, value)
        is_for_gradients = name in _OF_GRADIENT_AVERAGING and not isinstance(value, NoCompression)
        if options.get("use_local_updates") and is_for_gradients and value:
            raise ConfigError(f"With use_local_updates no gradients are sent, so {name} cannot apply. Leave one out.")


def network_options(options: dict[str, Any], peers: Any, hosts: Any) -> dict[str, Any]:
    """The options for the DHT and for libp2p, checked, and with `initial_peers` and `host_maddrs` among them."""
    peers = os.environ.get("PL_INITIAL_PEERS", "") if peers is None else peers
    options["initial_peers"] = addresses("initial_peers", peers, of_peers=True)
    options["host_maddrs"] = addresses("host_maddrs", ALL_INTERFACES if hosts is None else hosts, of_peers=False)
    for name in filter(options.get, ("announce_maddrs", "trusted_relays")):
        options[name] = addresses(name, options[name], of_peers=name == "trusted_relays")
    if not options["host_maddrs"]:
        raise ConfigError("host_maddrs is empty. Give an address such as /ip4/127.0.0.1/tcp/0, or leave it out.")
    for name in ("quic", "use_relay_hop", "use_relay_discovery"):
        if options.get(name) is not None:
            raise ConfigError(f"hivemind ignores {name}. Leave it out: host_maddrs and use_auto_relay do its work.")
    if options.get("trusted_relays") and not options.get("use_auto_relay"):
        raise ConfigError("trusted_relays are used only with use_auto_relay=True. Add that, or leave them out.")
    if options.get("use_auto_relay") and not options.get("use_relay", True):
        raise ConfigError("use_auto_relay needs use_relay. Leave out use_relay=False.")
    for name in ("client_mode", "no_listen"):
        if options.get(name) and not options["initial_peers"]:
            raise ConfigError(f"Nobody can join a first peer that has {name}. Give initial_peers, or leave it out.")
    return options


def find_secret(given: object, run_id: str, network: Mapping[str, Any]) -> tuple[str | None, Path | None]:
    """The swarm's secret, and the file that it is in if it was made here.

    There is a file for each working directory and `run_id`, so that an invitation to one project opens no other. It is
    not in the working directory, from which it might be committed or uploaded.
    """
    if given is False:
        return None, None
    if not isinstance(given, str | None):
        raise ConfigError(f"secret must be text, not a {type(given).__name__}.")
    # Other machines might reach this peer directly, through a forwarded port, or through a relay.
    relayed = any(network.get(name) for name in ("use_relay", "use_auto_relay", "use_ipfs"))
    exposed = relayed or beyond_loopback([*network["host_maddrs"], *(network.get("announce_maddrs") or ())])
    if (secret := (given or os.environ.get("SHOAL_SWARM_SECRET", "")).strip()) or not exposed:
        return secret or None, None
    name = hashlib.sha256(repr((str(Path.cwd()), run_id)).encode()).hexdigest()[:16]
    path = cache_folder() / "swarms" / f"lightning-{name}" / "secret"
    if network["initial_peers"]:
        own = f" If this peer founded the swarm, it is in {path}." if os.path.exists(path) else ""  # noqa: PTH110
        raise ConfigError(
            f"Joining a swarm needs its secret. Set SHOAL_SWARM_SECRET to the first peer's, or give secret=.{own}"
        )
    try:
        if not (path.exists() and path.read_text().strip()):
            make_secret(path)
        return path.read_text().strip(), path
    except OSError as error:
        fix = "Set SHOAL_SWARM_SECRET, as from `openssl rand -hex 32`."
        raise ConfigError(f"Cannot keep the swarm's secret in {path}: {error.strerror}. {fix}") from None


def try_codec(name: str, codec: CompressionBase, tensors: Iterable[CompressionInfo], *, flat: bool = False) -> None:
    """Send and read back a sample of each tensor. If a codec fails in a round, hivemind goes on with wrong values."""
    # Threads left in hivemind's own pool would be missing from the averagers, which fork from this process.
    with ThreadPoolExecutor(1) as pool, mock.patch.object(quantization, "EXECUTOR", pool):
        for info in tensors:
            sent = torch.linspace(-1, 2, _SAMPLE_SIZE, dtype=torch.float32).to(info.descriptor.dtype)
            sent = sent if flat or info.descriptor.size else sent[-1]
            try:
                received = deserialize_torch_tensor(codec.compress(sent.clone(), info)).reshape(sent.shape)
                if (received.float() - sent.float()).norm() <= _MAX_CODEC_ERROR * sent.float().norm():
                    continue
                problem = "other values come back"
            except Exception as error:
                problem = f"{type(error).__name__}: {error}"
            kind = f"{sent.dtype} {'values' if sent.dim() else 'scalars'}"
            instead = "use Float16Compression()" if sent.dtype == torch.float32 else "train in float32"
            raise misconfigured(
                f"{name}: {type(codec).__name__} cannot carry {kind} here ({problem}). Leave it out, or {instead}."
            )


def _try_each_choice(name: str, part: Any) -> None:
    """Before the model is known: try a codec, or each of those that it chooses among, on 32-bit numbers."""
    if isinstance(part, AdaptiveCompressionBase):
        _try_each_choice(name, vars(part))
    elif isinstance(part, CompressionBase):
        try_codec(name, part, [CompressionInfo.from_tensor(torch.empty(_SAMPLE_SIZE, dtype=torch.float32))])
    elif isinstance(part, Mapping | list | tuple):
        for inner in part.values() if isinstance(part, Mapping) else part:
            _try_each_choice(name, inner)


def _check_names(where: str, names: Iterable[str], takers: list[type], given: set[str]) -> None:
    known = {name for taker in takers for name in inspect.signature(taker).parameters}
    for name in sorted(set(names) - (known - given)):
        if name in known:
            raise ConfigError(f"{name} cannot be given to {where}: it follows from the module and the other arguments.")
        raise ConfigError(f"Neither {where} nor hivemind takes {name} here. Check its spelling.")
