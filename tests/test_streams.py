"""Streams as they are between hosts. Here the two ends are on one, with a tap between them."""

import contextlib
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shoal.wire import Stream, _streams

TEXT = msgspec.msgpack.Decoder(str)


@contextlib.contextmanager
def tapped(*, encrypt_bulk=True, secret="secret"):
    """Both ends, and a list of what the client sends. `change[0]` may rewrite that on the way."""
    (client, left), (right, server) = socket.socketpair(), socket.socketpair()
    seen, change = [], [lambda data: data]

    def relay(source, target, watch):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 20):
                seen.extend([data] * watch)
                target.sendall(change[0](data) if watch else data)
            target.shutdown(socket.SHUT_WR)

    for ends in ((left, right, True), (right, left, False)):
        threading.Thread(target=relay, args=ends, daemon=True).start()
    with client, left, right, server, ThreadPoolExecutor(1) as pool, pytest.MonkeyPatch.context() as patch:
        patch.setattr(_streams, "_leaves_host", lambda connection: True)
        accepted = pool.submit(Stream.accept, server, "secret")
        (ours := Stream(client)).greet(secret, encrypt_bulk=encrypt_bulk)
        yield ours, accepted.result(), pool, seen, change


sizes = st.lists(st.sampled_from([0, 1, 7, (1 << 18) - 1, 1 << 18, (1 << 18) + 1, 600_000]), max_size=5)


@settings(max_examples=40)
@given(sizes, st.booleans(), st.randoms())
def test_bytes_arrive_however_the_two_ends_divide_them(sizes, encrypt_bulk, chance):
    sent = [(b"private!" * size)[:size] for size in sizes]
    cut = chance.randint(0, sum(sizes))
    received = [bytearray(cut), bytearray(sum(sizes) - cut)]
    with tapped(encrypt_bulk=encrypt_bulk) as (client, server, pool, seen, _):
        sending = pool.submit(lambda: (client.send("a name", sent), client.send("the end")))
        assert server.receive(TEXT) == "a name"
        server.receive_bytes(received)
        assert server.receive(TEXT) == "the end"
        sending.result()
        server.send("an answer")
        assert client.receive(TEXT) == "an answer"
    assert b"".join(received) == b"".join(sent)
    assert b"a name" not in b"".join(seen)
    assert (b"private!" in b"".join(seen)) == (not encrypt_bulk and max(sizes, default=0) > 8)


@pytest.mark.parametrize("change", [lambda data: data[:-1] + bytes([data[-1] ^ 1]), lambda data: data * 2])
def test_a_changed_or_repeated_record_ends_the_connection(change):
    with tapped() as (client, server, _, _, changes):
        changes[0] = change
        client.send("once")
        with pytest.raises(ConnectionError, match="changed on the way"):
            [server.receive(TEXT) for _ in range(2)]


def test_a_wrong_secret_is_refused():
    with pytest.raises(ConnectionError), tapped(secret="another"):
        pass
