"""Reads the config that `init` is given, which has the keys of TransferQueue's."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

from msgspec import Meta

from shoal.errors import ConfigError
from shoal.queue._checks import checked_number, checked_timeout
from shoal.queue._protocol import MAX_ROWS, Count
from shoal.queue._transfer_queue import samplers
from shoal.queue._transfer_queue.samplers import BaseSampler

_DEFAULTS: dict[str, Any] = {
    "metrics": {"enabled": False, "port": 0},
    "controller": {"sampler": "SequentialSampler", "polling_mode": False, "zmq_info": None},
    "backend": {
        "storage_backend": "SimpleStorage",
        "SimpleStorage": {
            "total_storage_size": None,
            "num_data_storage_units": 2,
            "required_node_resource": None,
            "zmq_info": None,
            "ssd_offload": {
                "enabled": False,
                "path": None,
                "threshold_bytes": 1 << 20,
                "glibc_mmap_threshold_bytes": 1 << 20,
            },
        },
    },
}
_UNUSED_BACKENDS = ("backend.MooncakeStore", "backend.Yuanrong", "backend.RayStore")
_WHEN_FULL = "Values go to ssd_offload.path while the queue's memory is full, whatever their size."
_ONLY_DEFAULT = {
    "metrics.enabled": "Serve the text of get_client().stats().prometheus() yourself.",
    "backend.storage_backend": "Leave it out. Shoal's shards use shared memory on one host, and TCP between hosts.",
    "backend.SimpleStorage.required_node_resource": "SampleQueue.start(node=) puts the shards on one node.",
    "backend.SimpleStorage.zmq_info": "Leave it out. Clients learn where the shards are from the controller.",
    "backend.SimpleStorage.ssd_offload.threshold_bytes": _WHEN_FULL,
    "backend.SimpleStorage.ssd_offload.glibc_mmap_threshold_bytes": _WHEN_FULL,
}
_WAIT_S = 5.0
_log = logging.getLogger("shoal")


class Config(dict[str, Any]):
    """A dict whose keys can also be read as attributes, as with OmegaConf."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(f"The config has no key {name!r}.") from None

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value


@dataclass(frozen=True)
class QueueAddress:
    """The value of `controller.zmq_info`. Configs get printed, so it does not show the address's secret."""

    address: str = field(repr=False)


@dataclass(frozen=True)
class Setup:
    """What every client needs to know of the call that started the queue."""

    config: Config
    wait_s: float | None  # for a batch, unless polling
    expected_rows: int  # in each partition

    @property
    def sampler(self) -> BaseSampler:
        given = self.config.controller.sampler
        found = getattr(samplers, given, None) if isinstance(given, str) else given
        found = found() if isinstance(found, type) and issubclass(found, BaseSampler) else found
        if not isinstance(found, BaseSampler):
            raise ConfigError(f"controller.sampler must be a BaseSampler, its class or a built-in's name: {given!r}.")
        return found

    def start_options(self) -> dict[str, Any]:
        """Return the arguments of `SampleQueue.start`."""
        storage = self.config.backend.SimpleStorage
        if storage.ssd_offload.enabled and not storage.ssd_offload.path:
            raise ConfigError("ssd_offload is enabled, so it needs a path.")
        rows, shards = storage.total_storage_size, Annotated[int, Meta(ge=1, le=256)]
        return {
            "shards": checked_number("num_data_storage_units", storage.num_data_storage_units, shards),
            "max_rows": None if rows is None else checked_number("total_storage_size", rows, Count),
            "spill_dir": storage.ssd_offload.path if storage.ssd_offload.enabled else None,
            "max_attempts": None,  # These calls have no way to learn of rows that were set aside.
        }


def read_setup(conf: Mapping[str, Any] | None) -> Setup:
    config = _merged(_DEFAULTS, {} if conf is None else conf, "")
    if not isinstance(config.controller.zmq_info, QueueAddress | None):
        raise ConfigError("Shoal's init does not support zmq_info, unless it is from a config that init returned.")
    wait_s = checked_timeout(name := "TQ_CONTROLLER_GET_METADATA_TIMEOUT", _variable(name, _WAIT_S))
    rows = checked_number(
        name := "TQ_PRE_ALLOC_SAMPLE_NUM", _variable(name, 1), Annotated[int, Meta(ge=0, le=MAX_ROWS)]
    )
    return Setup(config, wait_s, rows)


def address_in(config: Any) -> str:
    try:
        return str(config["controller"]["zmq_info"].address)
    except (AttributeError, LookupError, TypeError):
        raise ConfigError("This config does not say where the queue is. Give the one that init() returned.") from None


def _merged(defaults: dict[str, Any], given: Any, prefix: str) -> Config:
    if not isinstance(given, Mapping):
        raise ConfigError(f"{prefix[:-1] or 'conf'} must be a dict or an OmegaConf config, not {given!r:.80}.")
    config = Config()
    for name, default in defaults.items():
        path, value = prefix + name, given.get(name, default)
        config[name] = _merged(default, value, f"{path}.") if isinstance(default, dict) else value
        if path in _ONLY_DEFAULT and value != default:
            what = "metrics" if name == "enabled" else name
            raise ConfigError(f"Shoal's init does not support {what}: {path} is {value!r:.80}. {_ONLY_DEFAULT[path]}")
    for name in given:
        if name not in defaults:
            config[name] = given[name]
            if f"{prefix}{name}" not in _UNUSED_BACKENDS:
                _log.warning("The config's key %s%s is not a setting of the queue, so it has no effect.", prefix, name)
    return config


def _variable(name: str, default: float) -> object:
    try:
        return float(text := os.environ.get(name, default))
    except ValueError:
        return text
