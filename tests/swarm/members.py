"""The recipes' peers over real links, but in one event loop and with no real workers."""

import asyncio
import contextlib

import numpy as np
import pytest

from shoal.swarm._diloco import worker_messages as m

SIZE = 40 * 256 + 7


class BarePeer:
    """A peer whose every round is one step, which takes `change` off its weights."""

    def __init__(self, timeout):
        from shoal.swarm._diloco.links import Links

        self.events, self.weights, self.progress = [], np.zeros(SIZE, np.float32), m.Progress()
        self.links = Links(lambda *event: self.events.append(event), timeout)

    def told(self, kind):
        return [text for event, text, _ in self.events if event == kind]

    async def train(self, change, tokens, rounds, peers):
        from shoal.swarm._diloco.peer import Peer, RoundConfig

        peer = Peer(self.links, RoundConfig(rounds, 1, 1, 0, peers, 200, 200), lambda *one: self.events.append(one))
        running, step = asyncio.create_task(peer.run()), 0
        while not running.done():
            match await peer.answer(m.AskForOrder(step, self.progress, SIZE, to_train=step == 0)):
                case m.SendWeights():
                    await peer.answer(m.PutChunk(0, self.weights.tobytes()))
                case m.LoadWeights(version):
                    reply = await peer.answer(m.GetChunk(version.digest, 0, SIZE))
                    self.weights = np.frombuffer(reply.weights, np.float32)
                    self.progress = m.Progress(version.digest, version.tokens)
                case m.Train() if step == rounds:
                    return
                case m.Train():
                    self.weights, step = self.weights - change, step + 1
                    self.progress = m.Progress(self.progress.base, self.progress.base_tokens, tokens)
        running.result()


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    """The tests share their peers' keys, which are slow to make."""
    return tmp_path_factory.mktemp("keys")


@contextlib.asynccontextmanager
async def linked(folder, count, timeout=30):
    members = [BarePeer(timeout) for _ in range(count)]
    try:
        async with asyncio.timeout(120):
            for number, member in enumerate(members):
                await member.links.open("a secret", folder / f"key-{number}", "/ip4/127.0.0.1/tcp/0", None)
                await member.links.reach({members[0].links.name: members[0].links.addresses})
                await member.links.enter({}, needs_company=number > 0)
            for member in members:
                while len(member.links.others) < count - 1:
                    await member.links.change(1)
            yield members
    finally:
        for member in members:
            await member.links.close()


def the_weights(members):
    assert len({member.weights.tobytes() for member in members}) == 1
    assert not any("swarm's state" in text for member in members for text in member.told("fetching"))
    return members[0].weights


def random_changes(count):
    return np.random.default_rng(0).standard_normal((count, SIZE), np.float32)
