"""TLS 1.3 between two ends that share a secret.

Both ends derive the same Ed25519 key and self-signed certificate from the secret, and trust no other certificate.
The certificate is valid at any date, so clocks do not matter.
"""

import contextlib
import enum
import functools
import hmac
import os
import ssl
import threading
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from typing import Any

BLOCK_BYTES = 1 << 16  # how much to encrypt or decrypt at a time; larger blocks were measured to be slower


class Encrypts(enum.StrEnum):
    """What is encrypted after the handshake. The connecting end chooses through ALPN, which cannot be tampered with."""

    ALL = "shoal"
    FRAMES = "shoal-frames-only"
    NOTHING = "shoal-handshake-only"


class Tls:
    """One end of a session. It does no I/O, and one thread may encrypt while another decrypts."""

    def __init__(self, secret: str, choice: Encrypts | None = None) -> None:
        """The connecting end gives its `choice`. The listening end gives None."""
        self._incoming, self._outgoing, self._lock = ssl.MemoryBIO(), ssl.MemoryBIO(), threading.Lock()
        self._session = _context(secret, choice).wrap_bio(self._incoming, self._outgoing, server_side=choice is None)
        self.encrypts: Encrypts | None = None  # set once the handshake is over

    @property
    def has_unread(self) -> bool:
        with self._lock:
            return bool(self._incoming.pending or self._session.pending())

    def feed(self, records: bytes | bytearray) -> None:
        if not records:
            raise ConnectionError("the connection was closed")
        with self._lock:
            self._incoming.write(records)

    def handshake(self) -> bytes:
        """Advance the handshake as far as the bytes fed so far allow, and return the bytes to send."""
        with _translating_errors("the secret is wrong"):
            self._session.do_handshake()
            self.encrypts = Encrypts(self._session.selected_alpn_protocol() or Encrypts.ALL)
        return self._outgoing.read()

    def encrypt(self, buffers: Iterable[Any]) -> Iterator[bytes]:
        """Yield the encrypted bytes, about a block at a time. All of it must be sent, in order."""
        for view in (memoryview(buffer) for buffer in buffers):
            for start in range(0, len(view), BLOCK_BYTES):
                with self._lock, _translating_errors("the connection has failed"):
                    self._session.write(view[start : start + BLOCK_BYTES])
                    records = self._outgoing.read() if self._outgoing.pending >= BLOCK_BYTES else b""
                yield records
        with self._lock:
            records = self._outgoing.read()
        yield records

    def decrypt_into(self, view: memoryview) -> memoryview:
        """Fill `view` from the records fed so far, and return the part of it that is still unfilled."""
        with self._lock, _translating_errors("a record was changed on the way"):
            while view:
                if not (size := self._session.read(min(len(view), 1 << 14), view)):
                    raise ConnectionError("the connection was closed")
                view = view[size:]  # type: ignore[index]
        return view


@contextlib.contextmanager
def _translating_errors(cause: str) -> Iterator[None]:
    """Turn a TLS error into a `ConnectionError`. If TLS only needs more input, end the block early without one."""
    try:
        yield
    except ssl.SSLWantReadError:
        pass
    except ssl.SSLError as error:
        raise ConnectionError(f"{cause} (TLS: {error.reason})") from None


@functools.lru_cache(16)
def _context(secret: str, choice: Encrypts | None) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if choice is None else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
    context.set_alpn_protocols(list(Encrypts) if choice is None else [choice])
    if choice is None:
        context.num_tickets = 0  # a session ticket could arrive in the middle of bytes that are not encrypted
    key, certificate = derive_credentials(secret)
    context.load_verify_locations(cadata=certificate.decode())
    with os.fdopen(os.memfd_create("shoal-tls"), "wb", 0) as file:  # `ssl` loads a key only from a path
        file.write(key + certificate)
        context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
    return context


def derive_credentials(secret: str) -> tuple[bytes, bytes]:
    """Return the key and its certificate as PEM. The imports are local, as they are slow and most runs need none."""
    from cryptography import x509
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    key = Ed25519PrivateKey.from_private_bytes(hmac.digest(secret.encode(), b"shoal tls key", "sha256"))
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "shoal")])
    valid = datetime(1950, 1, 1, tzinfo=UTC), datetime(9999, 12, 31, tzinfo=UTC)
    certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, *valid).sign(key, None)
    return key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()), certificate.public_bytes(Encoding.PEM)
