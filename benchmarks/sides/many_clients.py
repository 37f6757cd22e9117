"""The queue's real ledger, with clients that are only requests: `many_clients COUNT`.

Each figure is the ledger's time for one row, in microseconds, while all the other clients wait.
"""

import itertools
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from shoal.errors import EndOfPartition
from shoal.queue import _protocol as p
from shoal.queue._server.callers import Client
from shoal.queue._server.ledger import Ledger

ROWS, ROW_BYTES = 2048, 64
PUT = p.Reserve("rows", 1, [p.Column(("a",), p.Kind("dense", "uint8", 1, 1, (ROW_BYTES,)), None)])
TAKE = p.Take(p.Query("rows", "train", [("a",)]), 1, None)


class Clients:
    def __init__(self, count: int, capacity: int = 1 << 30) -> None:
        self.ledger = Ledger(p.Settings(2, capacity, 1, None, 30, 30, 3), "queue")
        self.one, *self.many = (self.ledger.connect() for _ in range(count + 1))
        self._numbers = itertools.count(1)

    def ask(self, client: Client, body: p.Body) -> dict[Client, tuple[int, Any]]:
        """The answers that it brings about, with their requests' numbers."""
        self.ledger.request(client, next(self._numbers), body)
        answers, self.ledger.answers = self.ledger.answers, []
        return {call.client: (call.number, answer) for call, answer in answers}

    def put(self) -> dict[Client, tuple[int, Any]]:
        return self.ask(self.one, p.Commit(self.ask(self.one, PUT)[self.one][0]))


def consumers_wait(count: int) -> Callable[[], None]:
    clients = Clients(count)
    for client in clients.many:
        clients.ask(client, TAKE)

    def row() -> None:
        [(client, (_, batch))] = (item for item in clients.put().items() if item[0] is not clients.one)
        clients.ask(client, p.Ack(batch.rows))
        clients.ask(client, TAKE)

    return row


def producers_wait(count: int) -> Callable[[], None]:
    clients = Clients(count, capacity=ROW_BYTES)
    clients.put()
    for client in clients.many:
        clients.ask(client, PUT)

    def row() -> None:
        _, batch = clients.ask(clients.one, TAKE)[clients.one]
        answers = clients.ask(clients.one, p.Clear(batch.rows))
        [(client, (number, _))] = (item for item in answers.items() if item[0] is not clients.one)
        clients.ask(client, p.Commit(number))
        clients.ask(client, PUT)

    return row


def all_finish(count: int) -> float:
    """Each client holds a row of a sealed partition. In turn they acknowledge it, and wait for the end."""
    clients = Clients(count)
    for _ in clients.many:
        clients.put()
    clients.ask(clients.one, p.Seal("rows"))
    held = [clients.ask(client, TAKE)[client][1].rows for client in clients.many]
    started, answers = time.process_time(), {}
    for client, rows in zip(clients.many, held, strict=True):
        answers |= clients.ask(client, p.Ack(rows)) | clients.ask(client, TAKE)
    assert all(isinstance(answer, EndOfPartition) for _, answer in answers.values())
    return 1e6 * (time.process_time() - started) / count


def timed(row: Callable[[], None]) -> float:
    started = time.process_time()
    for _ in range(ROWS):
        row()
    return 1e6 * (time.process_time() - started) / ROWS


if __name__ == "__main__":
    count = int(sys.argv[1])
    figures = {"get": timed(consumers_wait(count)), "put": timed(producers_wait(count)), "end": all_finish(count)}
    Path("figures.json").write_text(json.dumps(figures))
