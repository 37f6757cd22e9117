"""Tells the process that started the queue where a shard or the controller listens."""

import os

from shoal.queue._protocol import Boot, ShardAddress
from shoal.wire import Connection


def announce(boot: Boot, port: int, local: str = "") -> None:
    with Connection[ShardAddress](boot.owner, ShardAddress, boot.name) as connection:
        connection.send(ShardAddress(boot.host, port, local, os.getpid()))
        while not connection.receive(1):  # wait for the owner's echo, because closing could drop the message
            pass
