"""Making and proving a swarm's secret. Two peers exchange no message of hivemind's until each has proved it.

libp2p authenticates a peer's id and encrypts the link. A proof is bound to both ids, so nobody else can use it.
"""

import hashlib
import hmac
import secrets
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from google.protobuf.wrappers_pb2 import BytesValue
from hivemind.p2p import P2P, P2PContext, P2PDaemonError, P2PHandlerError, PeerID

from shoal._base import write_atomically

_PROVE = "shoal.prove.1"


class OtherSecret(P2PHandlerError):  # type: ignore[misc]
    """The other peer's proof is for another secret."""


def make_secret(path: Path) -> None:
    """Only this user can read the file, or list its folder."""
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    write_atomically(path, f"{secrets.token_hex(32)}\n".encode(), 0o600)


def p2p_with_secret(secret: str) -> Any:
    """A subclass of `P2P` that talks only to peers that know the secret."""
    # Anyone may ask for a proof, and try guesses against it. This makes each guess slow.
    key = hashlib.scrypt(secret.encode(errors="surrogateescape"), salt=_PROVE.encode(), n=1 << 14, r=8, p=1)
    return type("P2PWithSecret", (_P2PWithSecret,), {"_key": key})


def _proof(key: bytes, prover: PeerID, asker: PeerID) -> bytes:
    return hmac.digest(key, f"{prover} to {asker}".encode(), "sha256")


class _P2PWithSecret(P2P):  # type: ignore[misc]
    _key: bytes

    @classmethod
    async def create(cls, *arguments: Any, **options: Any) -> P2P:
        async def prove(request: BytesValue, context: P2PContext) -> BytesValue:
            return BytesValue(value=_proof(cls._key, p2p.peer_id, context.remote_id))

        p2p = await super().create(*arguments, **options)
        await P2P.add_protobuf_handler(p2p, _PROVE, prove, BytesValue)
        return p2p

    async def add_protobuf_handler(self, name: str, handler: Any, *arguments: Any, **options: Any) -> None:
        async def unary(request: Any, context: P2PContext) -> Any:
            await self.check(context.remote_id)
            return await handler(request, context)

        async def streaming(request: Any, context: P2PContext) -> AsyncIterator[Any]:
            await self.check(context.remote_id)
            async for part in handler(request, context):
                yield part

        checked = streaming if options.get("stream_output") else unary
        await super().add_protobuf_handler(name, checked, *arguments, **options)

    async def call_protobuf_handler(self, peer: PeerID, *arguments: Any) -> Any:
        await self.check(peer)
        return await super().call_protobuf_handler(peer, *arguments)

    async def iterate_protobuf_handler(self, peer: PeerID, *arguments: Any) -> Any:
        await self.check(peer)
        return await super().iterate_protobuf_handler(peer, *arguments)

    async def check(self, peer: PeerID) -> None:
        members = self.__dict__.setdefault("_members", {self.peer_id})
        if peer in members:
            return
        try:
            answer = await super().call_protobuf_handler(peer, _PROVE, BytesValue(), BytesValue)
        except (P2PDaemonError, P2PHandlerError) as error:
            raise P2PHandlerError(f"{peer} gave no proof of the swarm's secret: {error}") from None
        if not hmac.compare_digest(answer.value, _proof(self._key, peer, self.peer_id)):
            raise OtherSecret(f"{peer} has another secret than this swarm's")
        members.add(peer)
