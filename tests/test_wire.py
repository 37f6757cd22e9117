import contextlib
import socket
import threading
import time

import msgspec
import pytest
import zmq

from shoal.errors import UsageError
from shoal.wire import Address, Connection, Listener, _sockets


class Note(msgspec.Struct, tag=True):
    sender: int
    number: int
    padding: bytes = b""


def collect(endpoint, count):
    received, deadline = [], time.monotonic() + 30
    while len(received) < count:
        assert time.monotonic() < deadline, f"got {len(received)} of {count} messages"
        received += endpoint.receive(1)
    return received


def test_messages_from_many_threads_arrive_whole_and_in_order():
    with Listener(Note) as listener, Connection(listener.address, Note, "a") as connection:

        def send(sender):
            for number in range(300):
                connection.send(Note(sender, number))

        for sender in range(4):
            threading.Thread(target=send, args=[sender]).start()
        received = collect(listener, 1200)
        for sender in range(4):
            assert [note.number for _, note in received if note.sender == sender] == list(range(300))
        listener.send("a", Note(9, 9))
        assert collect(connection, 1) == [Note(9, 9)]


def test_only_a_peer_with_the_secret_is_heard():
    with Listener(Note) as listener, Listener(Note) as other, zmq.Context() as context:
        endpoint, body = listener.address.endpoint, msgspec.msgpack.encode(Note(0, 0))
        assert endpoint.startswith("tcp://127.0.0.1:")
        with socket.create_connection(("127.0.0.1", int(endpoint.rpartition(":")[2])), timeout=30) as raw:
            raw.sendall(b"\x01\x00" + bytes([len(body) + 1, 0]) + body)  # a frame of the oldest protocol
            with contextlib.suppress(ConnectionResetError):
                while raw.recv(100):  # until the listener hangs up
                    pass
        with context.socket(zmq.DEALER) as plain, Connection(Address(endpoint, other.address.secret), Note) as wrong:
            plain.linger = 0
            plain.connect(endpoint)
            plain.send(body, zmq.NOBLOCK)
            wrong.send(Note(0, 1))
            with Connection(listener.address, Note, "friend") as friend:
                for number in range(20):
                    friend.send(Note(1, number))
                    assert collect(listener, 1) == [("friend", Note(1, number))]


def test_a_malformed_message_is_dropped_and_the_next_is_heard(caplog):
    with Listener(Note) as listener, Connection(listener.address, Note, "a") as connection:
        connection.send(msgspec.Raw(msgspec.msgpack.encode(Note(0, 0))[:-3]))
        connection.send(Note(0, 1))
        assert collect(listener, 1) == [("a", Note(0, 1))]
    assert "malformed" in caplog.text


def test_an_oversized_message_is_refused_by_its_sender(monkeypatch):
    monkeypatch.setattr(_sockets, "MAX_MESSAGE_BYTES", 1000)
    with Listener(Note) as listener, pytest.raises(UsageError, match="over the limit of 1,000"):
        listener.send("a", Note(0, 0, bytes(1000)))


def test_wake_ends_a_wait_and_the_secret_is_not_shown():
    with Listener(Note) as listener:
        threading.Thread(target=listener.wake).start()
        assert listener.receive(float("inf")) == []
        assert listener.address.secret not in repr(listener.address)
