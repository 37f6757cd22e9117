"""The servers of `--sampler-url`. Each is a row of the run's queue, so that only the sampler that leases it uses it."""

import math
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from shoal.errors import ConfigError, QueueTimeoutError
from shoal.queue import BatchMeta, connect
from shoal.rollouts._sampler import SamplerLost
from shoal.rollouts._settings import RolloutSettings
from shoal.rollouts._vllm.client import SILENCE_S, Check, Client, Unreachable
from shoal.rollouts._vllm.needs import Needs
from shoal.rollouts._vllm.suitability import ServerFacts, examine, starting_advice
from shoal.train import Warn, send_to_controller

_PARTITION, _COLUMN = "servers", "mark"
_MOST_LOSSES = 3
_RETRY_S, _FIRST_REMINDER_S, _REMINDER_S, _FIRST_ANSWER_S = 1.0, 5.0, 60.0, 45.0


def check_given_servers(settings: RolloutSettings) -> None:
    """In the driver, before any process starts: every server must answer, and suit the run."""
    needs, urls = Needs.of(settings, settings.model_folder), settings.config.sampler_url

    def facts_of(url: str) -> ServerFacts:
        try:
            return examine(_client(url, _FIRST_ANSWER_S), settings, needs, settings.model_folder, lambda: None)
        except SamplerLost as error:
            raise ConfigError(f"{error} Check --sampler-url. {starting_advice(settings, needs)}") from error

    first_urls: dict[str, str] = {}
    with ThreadPoolExecutor() as threads:  # This thread may have an event loop already, as in a notebook.
        for url, facts in zip(urls, threads.map(facts_of, urls), strict=True):
            if (first := first_urls.setdefault(facts.instance, url)) != url:
                raise ConfigError(f"--sampler-url {first} and {url} are the same server. Give each server once.")


def offer_given_servers(settings: RolloutSettings) -> None:
    urls = list(settings.config.sampler_url)
    with connect(settings.queue) as queue:
        queue.kv_put(urls, {_COLUMN: [None] * len(urls)}, _PARTITION, tags=[{"url": url} for url in urls])


class GivenServers:
    """A sampler's hold on one of the servers. The queue ends a lease when its holder dies.

    Attributes:
        losses: How often a server that did answer has failed it, since the sampler last got any further.
        own_model: What the server that it holds was started with.
    """

    def __init__(self, settings: RolloutSettings, needs: Needs, model_folder: Path) -> None:
        self._settings, self._needs, self._model_folder = settings, needs, model_folder
        self._queue = connect(settings.queue)
        self._lease: BatchMeta | None = None
        self._tried_at = dict.fromkeys(settings.config.sampler_url, -math.inf)
        self._last_loss = self.own_model = ""
        self.losses = 0

    def connect(self, check: Check) -> Client:
        """Tries the free servers in turn, until one answers."""
        if self.losses >= _MOST_LOSSES:
            raise ConfigError(
                f"{self._last_loss} A server has now failed {self.losses} times in a row with no progress. "
                "See its log, and give each run servers of its own."
            )
        remind_at, pause = time.monotonic() + _FIRST_REMINDER_S, _REMINDER_S
        while True:
            reason = "Other samplers hold every server of --sampler-url."
            if url := self._lease_one():
                client = _client(url, self._settings.config.step_timeout or SILENCE_S)
                try:
                    self.own_model = examine(client, self._settings, self._needs, self._model_folder, check).model
                    return client
                except SamplerLost as error:
                    reason = f"{error} It is used again when it is back."
                    self._release()
                    time.sleep(_RETRY_S)
            check()
            if time.monotonic() >= remind_at:
                send_to_controller(Warn("waiting", f"A sampler is waiting for a vLLM server. {reason}"))
                remind_at, pause = time.monotonic() + pause, 2 * pause

    def drop(self, error: SamplerLost) -> None:
        self.losses, self._last_loss = self.losses + (not isinstance(error, Unreachable)), str(error)
        self._release()

    def close(self) -> None:
        self._queue.close()

    def _lease_one(self) -> str | None:
        def least_recently_tried(ready: BatchMeta, _: int) -> list[int] | None:
            return sorted(range(len(ready)), key=lambda row: self._tried_at[ready.tags[row]["url"]])[:1] or None

        self._release()
        try:
            self._lease = self._queue.get_meta([_COLUMN], 1, _PARTITION, "use", _RETRY_S, sampler=least_recently_tried)
        except QueueTimeoutError:
            return None
        url: str = self._lease.tags[0]["url"]
        self._tried_at[url] = time.monotonic()
        return url

    def _release(self) -> None:
        lease, self._lease = self._lease, None
        if lease is not None:
            self._queue.release(lease, failed=False)


def _client(url: str, silence: float) -> Client:
    return Client(f"The vLLM server at {url}", url, key=os.environ.get("VLLM_API_KEY", "").strip(), silence=silence)
