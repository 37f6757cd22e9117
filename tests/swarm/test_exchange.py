"""Rounds among three or more peers over real links. The peers share an event loop, and have no real workers."""

import asyncio
import contextlib
import math
import signal

import numpy as np
import pytest

from shoal.errors import ConfigError
from shoal.swarm._diloco import worker_messages as m

pytestmark = pytest.mark.isolated
SIZE = 40 * 256 + 7


class Member:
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
async def swarm(folder, count, timeout=30):
    members = [Member(timeout) for _ in range(count)]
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


def test_a_peer_of_four_sends_half_as_much_again_as_one_of_two_and_no_rounding_is_lost(keys):
    async def most_bytes(count, rounds=5):
        changes, tokens = random_changes(count), range(1, count + 1)
        async with swarm(keys, count) as members:
            await asyncio.gather(*map(Member.train, members, changes, tokens, [rounds] * count, [count] * count))
        # The error is that of one round's two roundings, however many rounds there were.
        step = np.abs(changes).max() / 127
        np.testing.assert_allclose(the_weights(members), -rounds * np.average(changes, 0, tokens), atol=step, rtol=0)
        return max(member.links.bytes for member in members)

    assert asyncio.run(most_bytes(4)) <= 1.6 * asyncio.run(most_bytes(2))


def test_a_mean_too_small_for_8_bits_gets_through_in_the_end(keys):
    """Each offer is exact in 8 bits, and their mean is a third of a step."""
    changes = np.zeros((3, SIZE), np.float32)
    changes[:, ::256], changes[0, 1::256] = 127, 1

    async def run():
        async with swarm(keys, 3) as members:
            await asyncio.gather(*(one.train(change, 1, 6, 3) for one, change in zip(members, changes, strict=True)))
        np.testing.assert_allclose(the_weights(members)[1::256], -2, atol=0.5)

    asyncio.run(run())


@pytest.mark.parametrize(
    ("sent", "shared", "averaged"),
    [
        (signal.SIGKILL, "offer", 3),
        (signal.SIGKILL, "mean", 4),
        pytest.param(signal.SIGSTOP, "offer", 3, marks=pytest.mark.slow),
    ],
)
def test_a_peer_that_is_lost_when_only_one_other_has_its_part(keys, monkeypatch, sent, shared, averaged):
    """With part of its offer missing the round goes on without it. Its part of the mean is passed on."""

    async def run():
        async with swarm(keys, 4, timeout=2 if sent == signal.SIGSTOP else 30) as (lost, lucky, *rest):
            daemon, has_read, gone = lost.links._p2p._child, asyncio.Event(), asyncio.Event()  # noqa: SLF001

            def reading(member, read):
                async def hooked(peer, name, *span):
                    is_shared = peer == lost.links.name and name.startswith("mean") == (shared == "mean")
                    if is_shared and member is not lucky:
                        await gone.wait()
                    data = await read(peer, name, *span)
                    if is_shared:
                        has_read.set()
                    return data

                return hooked

            def is_time():
                if shared == "offer":
                    return has_read.is_set()
                return all(member.links.others[lucky.links.name].used for member in rest)  # it has the whole mean

            for member in (lucky, *rest):
                monkeypatch.setattr(member.links, "read", reading(member, member.links.read))
            pairs = zip((lost, lucky, *rest), random_changes(4), strict=True)
            runs = [asyncio.create_task(member.train(change, 1, 2, 4)) for member, change in pairs]
            while not is_time():
                await lucky.links.change(0.01)
            daemon.send_signal(sent)
            gone.set()
            await asyncio.gather(*runs[1:])
            with contextlib.suppress(ProcessLookupError):
                daemon.kill()
        the_weights([lucky, *rest])
        for member in (lucky, *rest):
            first, second = member.told("round")
            assert f"from {averaged} peers" in first and "from 3 peers" in second

    asyncio.run(run())


def test_a_part_that_is_not_finite_leaves_out_only_its_offer(keys, monkeypatch):
    async def run():
        async with swarm(keys, 3) as members:
            links = members[0].links

            def spoil(announce=links.announce):
                if key := links.own.offered:
                    links.find_data(key).view(np.float32)[0] = math.nan
                    links.own.offers[key] = 0  # as the others will count it
                announce()

            monkeypatch.setattr(links, "announce", spoil)
            changes = random_changes(3)
            await asyncio.gather(*(one.train(change, 1, 1, 3) for one, change in zip(members, changes, strict=True)))
        np.testing.assert_allclose(the_weights(members), -changes[1:].mean(0), atol=0.02)

    asyncio.run(run())


def test_a_peer_of_another_protocol_is_refused(keys):
    async def run():
        async with swarm(keys, 1) as (earlier,):
            earlier.links._facts = {"--steps": 1}  # noqa: SLF001  # as before the protocol had a number
            newcomer = Member(30).links
            await newcomer.open("a secret", keys / "key-1", "/ip4/127.0.0.1/tcp/0", None)
            try:
                await newcomer.reach({earlier.links.name: earlier.links.addresses})
                with pytest.raises(ConfigError, match=r"version 2 of the swarm's protocol.*version 1\. Install"):
                    await newcomer.enter({"--steps": 1}, needs_company=True)
            finally:
                await newcomer.close()

    asyncio.run(run())
