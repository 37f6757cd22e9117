"""How a queue's processes tell their owner where they listen."""

import os

from shoal.queue._protocol import Boot, ShardAddress
from shoal.wire import Connection


def announce(boot: Boot, port: int, local: str = "") -> None:
    connection: Connection[ShardAddress]
    with Connection(boot.owner, ShardAddress, boot.name) as connection:
        connection.send(ShardAddress(boot.host, port, local, os.getpid()))
        while not connection.receive(1):  # the echo, without which closing might drop the message
            pass
