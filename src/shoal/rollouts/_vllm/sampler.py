"""The sampler that has a vLLM server draw the tokens."""

import asyncio
import contextlib

import torch

from shoal._base import allow_many_open, this_process
from shoal._lm import read_config
from shoal.rollouts._sampler import Requests, Sampler, SamplerLost, Weights
from shoal.rollouts._settings import RolloutSettings
from shoal.rollouts._vllm.client import Check
from shoal.rollouts._vllm.completions import Served, complete_all
from shoal.rollouts._vllm.given_servers import GivenServers
from shoal.rollouts._vllm.needs import Needs
from shoal.rollouts._vllm.own_server import OwnServer
from shoal.rollouts._vllm.updates import Updater
from shoal.rollouts._vllm.weight_files import WeightFiles
from shoal.train import Warn, fetch_input_folder, send_to_controller


class VllmSampler(Sampler):
    """The last weights stay in files, so that a server that replaces a lost one can have them too."""

    def __init__(self, settings: RolloutSettings) -> None:
        allow_many_open()  # Each row has a connection.
        self._config, folder = settings.config, fetch_input_folder(settings.model_folder)
        self._needs, self._vocabulary = Needs.of(settings, folder), read_config(folder).get_text_config().vocab_size
        self._server: OwnServer | GivenServers
        with contextlib.ExitStack() as stack:
            self._files = WeightFiles(settings, folder, as_adapter=bool(self._needs.adapter_rank))
            stack.callback(self._files.close)
            self._server = (GivenServers if self._config.sampler_url else OwnServer)(settings, self._needs, folder)
            stack.callback(self._server.close)
            self._closing = stack.pop_all()
        self._updater: Updater | None = None  # while a server is up
        self._served: Served | None = None  # while that has the last weights
        self._may_sleep = self._needs_base = False
        self._unfinished = 0  # episodes, when a `sample` that did not end well began

    def prepare(self, check: Check) -> None:
        while True:
            try:
                if self._updater is None:
                    self._updater = self._connect(check)
                self._updater.client.watch()
                if self._served is None and self._files.latest is not None:
                    self._send(self._updater, check)
                return
            except SamplerLost as error:
                self._drop_and_warn(error)

    def load(self, weights: Weights) -> None:
        self._served = None
        self._files.write(weights)
        if self._updater is not None:
            try:
                self._send(self._updater, this_process.mark_progress)
            except SamplerLost as error:
                self._drop_and_warn(error)

    def sample(self, requests: Requests) -> None:
        if self._served is None:
            raise SamplerLost("The vLLM server was lost while it took new weights.")
        if requests.unfinished < self._unfinished:  # Some groups were finished before the last loss.
            self._server.losses = 0
        self._unfinished = requests.unfinished
        try:
            asyncio.run(complete_all(self._served, requests, self._config.sampler_rows))
        except SamplerLost as error:
            self._drop(error)
            raise
        self._server.losses = self._unfinished = 0

    def sleep(self) -> None:
        if not self._config.offload:
            return
        assert isinstance(self._server, OwnServer)  # The servers of --sampler-url have separate samplers.
        if self._updater is None:
            self._server.stop()  # One that is still starting would take the device from the trainer.
            return
        self._served, self._may_sleep = None, True
        try:
            self._updater.sleep(this_process.mark_progress)
        except SamplerLost as error:
            self._drop_and_warn(error)

    def close(self) -> None:
        self._closing.close()

    def _connect(self, check: Check) -> Updater:
        """A server of the user's may be paused or asleep, and may have any earlier run's weights."""
        client, server = self._server.connect(check), self._server
        own_model = server.own_model if isinstance(server, GivenServers) else None
        self._may_sleep = self._needs_base = own_model is not None
        return Updater(client, self._files.model_bytes, self._vocabulary, own_model)

    def _send(self, updater: Updater, check: Check) -> None:
        if self._may_sleep:
            torch.cuda.empty_cache()
            updater.wake(check)
            self._may_sleep = False
        if not self._needs.adapter_rank:
            self._served = updater.update(check, checkpoint=self._files.latest, adapter=None)
            return
        with self._files.base_model() if self._needs_base else contextlib.nullcontext() as base:
            self._served = updater.update(check, checkpoint=base, adapter=self._files.latest)
        self._needs_base = False

    def _drop(self, error: SamplerLost) -> None:
        self._updater = self._served = None
        self._server.drop(error)

    def _drop_and_warn(self, error: SamplerLost) -> None:
        self._drop(error)
        send_to_controller(Warn("sampler_lost", str(error)))
