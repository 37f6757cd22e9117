"""Streams as they are between hosts. Here the two ends are on one, with a tap between them."""

import asyncio
import contextlib
import socket
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shoal.wire import AsyncStream, Stream, _streams, _tls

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


sizes = st.lists(st.sampled_from([0, 1, 7, 1 << 14, (1 << 16) - 1, 1 << 16, (1 << 16) + 1, 600_000]), max_size=5)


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
    assert seen[0].startswith(b"\x16\x03")  # a TLS handshake
    assert b"a name" not in b"".join(seen)
    assert (b"private!" in b"".join(seen)) == (not encrypt_bulk and max(sizes, default=0) > 8)


@pytest.mark.parametrize("change", [lambda data: data[:-1] + bytes([data[-1] ^ 1]), lambda data: data * 2])
def test_a_changed_or_repeated_record_ends_the_connection(change):
    with tapped() as (client, server, _, _, changes):
        changes[0] = change
        client.send("once")
        with pytest.raises(ConnectionError, match="changed on the way"):
            [server.receive(TEXT) for _ in range(2)]


def test_one_thread_sends_while_another_receives():
    def echo(stream):
        while True:
            stream.send(stream.receive(TEXT))

    texts = [str(number) * 3000 for number in range(400)]
    with tapped() as (client, server, pool, _, _), ThreadPoolExecutor(1) as sender:
        echoing = pool.submit(echo, server)
        sender.submit(lambda: [client.send(text) for text in texts])
        assert [client.receive(TEXT) for _ in texts] == texts
        server.interrupt()
        assert isinstance(echoing.exception(30), ConnectionError)


@pytest.mark.parametrize("encrypt_bulk", [True, False])
def test_wait_sees_a_message_that_came_with_the_last_one(encrypt_bulk):
    with tapped(encrypt_bulk=encrypt_bulk) as (client, server, *_):
        client.send_frame(_streams.frame("one") + _streams.frame("two"))
        assert [server.wait(30) and server.receive(TEXT) for _ in range(2)] == ["one", "two"]
        assert not server.wait(0)


@pytest.fixture(params=["blocking", "async"])
def listener(request):
    """The address of a listener that takes one connection and echoes one message, and a future of that message."""

    def blocking():
        with server.accept()[0] as connection:
            (stream := Stream.accept(connection, "secret")).send(text := stream.receive(TEXT))
            return text

    async def in_loop():
        with contextlib.closing(AsyncStream(*await asyncio.open_connection(sock=server.accept()[0]))) as stream:
            await stream.accept("secret")
            stream.send(text := await stream.receive(TEXT))
            return text

    with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor(1) as pool:
        server.settimeout(30)
        work = blocking if request.param == "blocking" else lambda: asyncio.run(in_loop())
        yield server.getsockname(), pool.submit(work)


@pytest.mark.parametrize("leaves_host", [True, False])
@pytest.mark.parametrize("secret", ["secret", "another"])
def test_only_a_peer_with_the_secret_is_heard(listener, monkeypatch, leaves_host, secret):
    monkeypatch.setattr(_streams, "_leaves_host", lambda connection: leaves_host)
    address, heard = listener
    if secret == "another":
        with pytest.raises(ConnectionError):
            Stream.connect(address, secret)
        assert isinstance(heard.exception(30), ConnectionError)
        return
    with contextlib.closing(Stream.connect(address, secret)) as stream:
        stream.send(text := "long " * 20_000)
        assert (stream.receive(TEXT), heard.result(30), stream.tls is not None) == (text, text, leaves_host)


@pytest.mark.parametrize("secret", [None, "another"])
def test_a_tls_client_that_checks_nothing_must_still_have_the_secret(listener, tmp_path, secret):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    if secret is not None:
        (tmp_path / "key").write_bytes(b"".join(_tls.derive_credentials(secret)))
        context.load_cert_chain(tmp_path / "key")
    address, heard = listener
    with context.wrap_socket(socket.create_connection(address, 30)) as stranger:
        assert stranger.version() == "TLSv1.3"
        with contextlib.suppress(OSError):
            stranger.sendall(_streams.frame("let me in"))
        assert "the secret is wrong" in str(heard.exception(30))
