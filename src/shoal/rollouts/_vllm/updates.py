"""Gives a vLLM server new weights.

The server is never paused, so a sampler that is killed in an update cannot leave it so. Its engine loads weights
between two of its steps, and the sampler has no request under way then.
"""

import contextlib
import uuid
from pathlib import Path

from shoal._base import this_process
from shoal.errors import ConfigError
from shoal.rollouts._sampler import SamplerLost
from shoal.rollouts._vllm.client import Check, Client, ErrorAnswer
from shoal.rollouts._vllm.completions import Served

_PREFIX = "shoal-"
_SLOWEST_BYTES_PER_S = 20e6


class Updater:
    """Updates one server, for as long as that is not lost.

    Args:
        own_model: For a server of the user's, the model that it was started with. If it cannot load our files, it gets
            that back, since vLLM cannot sample after a load that has failed.
    """

    def __init__(self, client: Client, model_bytes: int, vocabulary: int, own_model: str | None) -> None:
        self.client, self._vocabulary, self._own_model = client, vocabulary, own_model
        self._load_seconds = model_bytes / _SLOWEST_BYTES_PER_S
        self._last: Served | None = None

    def sleep(self, check: Check) -> None:
        """The weights wait in the host's memory, and the cache is dropped."""
        self.client.call("/sleep?level=1", check, {}, more_seconds=self._load_seconds)

    def wake(self, check: Check) -> None:
        """This also ends a pause."""
        self.client.call("/wake_up", check, {}, more_seconds=self._load_seconds)

    def update(self, check: Check, *, checkpoint: Path | None, adapter: Path | None) -> Served:
        """The version is set first. So whatever comes after it, a restart or another run's update, changes it again."""
        version = _PREFIX + uuid.uuid4().hex
        served = Served(self.client, version, version if adapter else None, self._vocabulary)
        if checkpoint is None and self._last is not None:  # An adapter relies on the weights that the server has kept.
            self._last.check_version(self.client.call("/weight_info", check))
        self.client.call("/update_weight_version", this_process.mark_progress, {"new_version": version})
        self._last = served
        try:
            if checkpoint is not None:
                self._load_checkpoint(str(checkpoint), check)
            if adapter is not None:
                self._load_adapter(version, adapter, check)
        except (ErrorAnswer, ConfigError) as error:
            served.check_version(self.client.call("/weight_info", check))  # It raises if the server was at fault.
            raise self._refusal(error, checkpoint or adapter, check) from error
        try:
            served.check_version(self.client.call("/weight_info", check))
        except SamplerLost:
            # Another run may have begun an update during ours, and must not trust the weights that the server now has.
            with contextlib.suppress(SamplerLost):
                self.client.call(
                    "/update_weight_version", this_process.mark_progress, {"new_version": f"{_PREFIX}mixed"}
                )
            raise
        return served

    def _load_checkpoint(self, path: str, check: Check) -> None:
        body = {"method": "reload_weights", "kwargs": {"weights_path": path}}
        self.client.call("/collective_rpc", check, body, more_seconds=self._load_seconds)
        self.client.call("/reset_prefix_cache", check, {})

    def _load_adapter(self, name: str, folder: Path, check: Check) -> None:
        """Each has a new name. One that was replaced in place would be read again at every step of the engine."""
        for model in self.client.call("/v1/models", check)["data"]:
            if model["parent"] and model["id"].startswith(_PREFIX):
                self.client.call("/v1/unload_lora_adapter", check, {"lora_name": model["id"]})
        self.client.call("/v1/load_lora_adapter", check, {"lora_name": name, "lora_path": str(folder)})

    def _refusal(self, error: Exception, folder: Path | None, check: Check) -> Exception:
        if self._own_model is None:  # It is started again, and its output is shown if this goes on.
            return SamplerLost(f"{self.client.name} cannot load the run's weights. {error}")
        with contextlib.suppress(SamplerLost, ConfigError):
            self._load_checkpoint(self._own_model, check)
        return ConfigError(
            f"{self.client.name} cannot load the weights in {folder}. It must run as the same user as Shoal, and see "
            f"that folder at the same path. For a server on another host, give a shared one as --sampler-folder.\n"
            f"{error}"
        )
