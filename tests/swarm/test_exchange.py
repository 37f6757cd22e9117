"""What can go wrong in a round that is exchanged in parts, over real links. test_rounds.py tries many more orders."""

import asyncio
import contextlib
import math
import signal

import numpy as np
import pytest

from tests.swarm.members import SIZE, keys, linked, random_changes, the_weights  # noqa: F401

pytestmark = [pytest.mark.isolated, pytest.mark.slow]


def test_a_mean_too_small_for_8_bits_gets_through_in_the_end(keys):  # noqa: F811
    """Each offer is exact in 8 bits, and their mean is a third of a step."""
    changes = np.zeros((3, SIZE), np.float32)
    changes[:, ::256], changes[0, 1::256] = 127, 1

    async def run():
        async with linked(keys, 3) as members:
            await asyncio.gather(*(one.train(change, 1, 6, 3) for one, change in zip(members, changes, strict=True)))
        np.testing.assert_allclose(the_weights(members)[1::256], -2, atol=0.5)

    asyncio.run(run())


@pytest.mark.parametrize(
    ("sent", "shared", "averaged"),
    [
        (signal.SIGKILL, "offer", 3),
        (signal.SIGKILL, "mean", 4),
        (signal.SIGSTOP, "offer", 3),
    ],
)
def test_a_peer_that_is_lost_when_only_one_other_has_its_part(keys, monkeypatch, sent, shared, averaged):  # noqa: F811
    """With part of its offer missing the round goes on without it. Its part of the mean is passed on."""

    async def run():
        async with linked(keys, 4, timeout=2 if sent == signal.SIGSTOP else 30) as (lost, lucky, *rest):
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


def test_a_part_that_is_not_finite_leaves_out_only_its_offer(keys, monkeypatch):  # noqa: F811
    async def run():
        async with linked(keys, 3) as members:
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
