"""Which peers are in a run, and how far each has got. Each peer keeps its own entry in the DHT from expiring."""

import contextlib
import threading
import time
from collections.abc import Callable
from typing import Any, Literal

import hivemind
import msgspec

from shoal.errors import ClusterError
from shoal.swarm._compare_settings import differences

_REFRESH_S = 1.0
_EXPIRY_S = 10.0
_ANSWER_S = 30.0


class Entry(msgspec.Struct):
    since: float
    facts: dict[str, Any]
    """What all of a run's peers must agree on."""
    state: Literal["training", "settling", "finished", "gone"] = "training"
    """A peer that is "settling" begins no further round, but finishes those that it has begun."""
    epoch: int = 0
    left_s: float = 0.0
    """About how many seconds of computing it has left."""


def registry_key(run_id: str) -> str:
    return f"{run_id}_shoal_roster_1"


def live_entries(found: Any) -> dict[str, Entry]:
    """The peers that have neither left nor expired, from what the DHT has under `registry_key`."""
    entries = {}
    for name, stored in found.value.items() if found and isinstance(found.value, dict) else ():
        with contextlib.suppress(msgspec.DecodeError, TypeError):
            entry = msgspec.msgpack.decode(stored.value, type=Entry)
            if entry.state != "gone" and stored.expiration_time > time.time():
                entries[name] = entry
    return entries


class PeerRegistry:
    def __init__(self, dht: hivemind.DHT, run_id: str, facts: dict[str, Any]) -> None:
        self.name = str(dht.peer_id)
        self.own = Entry(time.time(), facts)
        self.others: dict[str, Entry] = {}
        self.on_refresh: Callable[[PeerRegistry], None] = lambda _: None  # called in the registry's own thread
        self._dht, self._key = dht, registry_key(run_id)
        self._lock, self._leaving = threading.Lock(), threading.Event()
        self.refresh()
        threading.Thread(target=self._keep_refreshing, name="shoal-registry", daemon=True).start()

    def in_state(self, *states: str) -> dict[str, Entry]:
        return {name: entry for name, entry in self.others.items() if entry.state in states}

    def refresh(self) -> None:
        with self._lock:
            expiry, own = time.time() + _EXPIRY_S, msgspec.msgpack.encode(self.own)
            try:
                self._dht.store(self._key, own, expiry, self.name, return_future=True).result(_ANSWER_S)
                found = self._dht.get(self._key, latest=True, return_future=True).result(_ANSWER_S)
            except (OSError, TimeoutError) as error:
                raise ClusterError(f"This peer's DHT process does not answer: {error!r}. Start it again.") from error
            self.others = {name: entry for name, entry in live_entries(found).items() if name != self.name}

    def differences(self) -> str | None:
        """How this peer's settings differ from those of the peer that joined first, if they do."""
        name, first = min([(self.name, self.own), *self.others.items()], key=lambda item: (item[1].since, item[0]))
        return differences(self.own.facts, first.facts, name)

    def leave(self) -> None:
        if not self._leaving.is_set():
            self._leaving.set()
            self.own.state = "gone"
            with contextlib.suppress(ClusterError):  # the entry expires anyway
                self.refresh()

    def _keep_refreshing(self) -> None:
        while not self._leaving.wait(_REFRESH_S):
            with contextlib.suppress(ClusterError):
                self.refresh()
            self.on_refresh(self)
