"""Beginning a round as soon as every peer is waiting for it. hivemind alone would wait out `matchmaking_time`.

hivemind's peers gather around a leader some seconds before they have their gradients. Here each also tells its leader
when it has them, and the leader closes the group once all of the run's peers have. If one is missing, or is still
computing, hivemind's own rule applies.
"""

import asyncio
import contextlib
import functools
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

import hivemind
from google.protobuf.wrappers_pb2 import BytesValue
from hivemind.averaging.control import StepControl
from hivemind.averaging.key_manager import GroupKeyManager
from hivemind.averaging.matchmaking import Matchmaking
from hivemind.p2p import P2PContext, P2PDaemonError, P2PHandlerError, PeerID

from shoal.swarm._lightning.peer_registry import live_entries, registry_key

_POLL_S, _RECOUNT_S = 0.02, 0.5
_LOOKUP_PAUSES_S = (0.0, 0.05, 0.1, 0.2, 0.5)


@contextlib.contextmanager
def prompt_rounds(run_id: str) -> Iterator[None]:
    """The averagers that start in this context begin their rounds early. Each keeps the patch in its own process."""
    with mock.patch("hivemind.averaging.averager.Matchmaking", functools.partial(_PromptMatchmaking, run_id)):
        yield


class _PacedLookups(GroupKeyManager):  # type: ignore[misc]
    """A peer that waits asks the DHT for a leader again and again. hivemind would do so with no pause at all."""

    lookups = 0
    """How often it has asked in this round."""

    async def get_averagers(self, *arguments: Any, **options: Any) -> Any:
        await asyncio.sleep(_LOOKUP_PAUSES_S[min(self.lookups, len(_LOOKUP_PAUSES_S) - 1)])
        self.lookups += 1
        return await super().get_averagers(*arguments, **options)


class _PromptMatchmaking(Matchmaking):  # type: ignore[misc]
    def __init__(self, run_id: str, p2p: Any, schema_hash: bytes, dht: hivemind.DHT, **options: Any) -> None:
        super().__init__(p2p, schema_hash, dht, **options)
        self.group_key_manager.__class__ = _PacedLookups
        self._dht, self._run_id = dht, run_id
        self._handler, self._has_handler = f"shoal.ready.1.{self._prefix}", False
        self._ready: dict[PeerID, object] = {}  # each ready follower's request to join, which is new in every round

    async def look_for_group(self, step: StepControl) -> Any:
        if not (self._has_handler or self.client_mode):
            self._has_handler = True
            await asyncio.shield(self._p2p.add_protobuf_handler(self._handler, self._on_ready, BytesValue))
        self.group_key_manager.lookups = 0
        hurrying = asyncio.create_task(self._hurry(step))
        try:
            return await super().look_for_group(step)
        finally:
            hurrying.cancel()

    async def _hurry(self, step: StepControl) -> None:
        """Once this peer is ready, it says so to its leader. If it has none, it leads."""
        told, counted, recount_at = None, set[PeerID](), 0.0
        while True:
            await asyncio.sleep(_POLL_S)
            if self.step_control is not step or not step.triggered:
                continue
            if self.current_leader != told:
                if (told := self.current_leader) is not None:
                    await self._tell(told)
            elif (group := self._ready_group()) and (group != counted or time.monotonic() > recount_at):
                counted, recount_at = group, time.monotonic() + _RECOUNT_S
                await self._begin_if_complete(group)

    async def _tell(self, leader: PeerID) -> None:
        with contextlib.suppress(P2PDaemonError, P2PHandlerError, TimeoutError):  # the round then begins on time
            async with asyncio.timeout(self.request_timeout):
                await self._p2p.call_protobuf_handler(leader, self._handler, BytesValue(), BytesValue)

    async def _on_ready(self, request: BytesValue, context: P2PContext) -> BytesValue:
        self._ready = {peer: one for peer, one in self.current_followers.items() if self._is_ready(peer)}
        self._ready[context.remote_id] = self.current_followers.get(context.remote_id)
        return BytesValue()

    def _is_ready(self, follower: PeerID) -> bool:
        return self._ready.get(follower) is self.current_followers[follower]

    def _ready_group(self) -> set[PeerID] | None:
        """The group that this peer leads, if it is large enough and all of it is ready."""
        group = {self.peer_id, *self.current_followers}
        leads = self.current_followers and self.current_leader is None and not self.assembled_group.done()
        is_ready = len(group) >= self.min_group_size and all(map(self._is_ready, self.current_followers))
        return group if leads and is_ready else None

    async def _begin_if_complete(self, group: set[PeerID]) -> None:
        """The registry is read anew, so that a peer that has only just joined is waited for too."""
        entries = live_entries(await self._dht.get(registry_key(self._run_id), latest=True, return_future=True))
        expected = {name for name, entry in entries.items() if entry.state != "finished"}
        if str(self.peer_id) in entries and expected <= set(map(str, group)):  # without its own, the read has failed
            async with self.lock_request_join_group:
                if self._ready_group() == group:
                    await self.leader_assemble_group()
