"""Encryption for a stream that leaves its host: AES-GCM records, under keys that only this connection has.

The keys come from an X25519 exchange, salted with the secret. So a stranger in the middle cannot derive them,
and one who learns the secret later cannot read what was recorded. A record's nonce is its number, so records
cannot be dropped, repeated or reordered unnoticed.
"""

import itertools
import struct
from collections.abc import Iterable, Iterator

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

_RECORD_BYTES = 1 << 18  # small enough to stay in a core's cache between the cipher and the socket
_TAG_BYTES = 16
_LENGTH = struct.Struct("<I")


class Cipher:
    """One end's. One thread may seal while another opens."""

    def __init__(self) -> None:
        self._private = X25519PrivateKey.generate()
        self.public = self._private.public_key().public_bytes_raw()
        self._sent, self._received = itertools.count(), itertools.count()

    def agree(self, theirs: bytes, secret: str) -> None:
        try:
            shared = self._private.exchange(X25519PublicKey.from_public_bytes(theirs))
        except ValueError:
            raise ConnectionError("the peer's key is invalid") from None
        self._sealer, self._opener = (
            AESGCM(HKDF(SHA256(), 32, secret.encode(), direction).derive(shared))
            for direction in (self.public + theirs, theirs + self.public)
        )

    def seal(self, views: Iterable[memoryview]) -> Iterator[tuple[bytes, bytes]]:
        """Each record's header and body. Every one of them must be sent, in order."""
        for plain in _regrouped(views):
            yield _LENGTH.pack(len(plain) + _TAG_BYTES), self._sealer.encrypt(_nonce(self._sent), plain, None)

    def length(self, header: bytes | bytearray) -> int:
        """Of the body that follows."""
        (length,) = _LENGTH.unpack(header)
        if not _TAG_BYTES < length <= _RECORD_BYTES + _TAG_BYTES:
            raise ConnectionError("a record was changed on the way")
        return int(length)

    def open(self, body: bytes | bytearray) -> memoryview:
        try:
            return memoryview(self._opener.decrypt(_nonce(self._received), body, None))
        except InvalidTag:
            raise ConnectionError("a record was changed on the way") from None


def _nonce(numbers: Iterator[int]) -> bytes:
    return next(numbers).to_bytes(12, "little")


def _regrouped(views: Iterable[memoryview]) -> Iterator[bytearray | memoryview]:
    """The same bytes in pieces of up to a record. Short views are joined."""
    short = bytearray()
    for view in views:
        for start in range(0, len(view), _RECORD_BYTES):
            piece = view[start : start + _RECORD_BYTES]
            if len(short) + len(piece) > _RECORD_BYTES:
                yield short
                short = bytearray()
            if len(piece) == _RECORD_BYTES:
                yield piece
            else:
                short += piece
    if short:
        yield short
