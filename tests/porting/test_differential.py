"""A program that is written for a peer gives the peer's answer on Shoal, or is refused by name."""

import re

import pytest

from tests.isolation import obstacle
from tests.porting.differential import PEER_PYTHON, PEERS, answers, recorded, source_of

pytestmark = pytest.mark.skipif(bool(obstacle()), reason="cannot make a network namespace")


@pytest.mark.parametrize("peer", PEERS)
def test_shoal_gives_the_peers_answers_or_refuses_by_name(peer):
    theirs, ours = recorded(peer), answers(peer, "shoal")
    assert ours.keys() == theirs.keys() and len(theirs) >= 20
    assert all("returned" in answer for answer in theirs.values())
    refused = {name for name in ours if ours[name].get("raised") == "ConfigError"}
    for name in refused:
        lacking = re.search(r"does not support (\w+)", ours[name]["message"])
        assert lacking and lacking[1] in source_of(peer), ours[name]
    assert {name: ours[name] for name in ours.keys() - refused} == {
        name: theirs[name] for name in ours.keys() - refused
    }
    assert len(refused) <= 0.1 * len(theirs)


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.skipif(not PEER_PYTHON.exists(), reason="`make test-all` installs the peers")
@pytest.mark.parametrize("peer", PEERS)
def test_the_peer_gives_the_recorded_answers(peer):
    assert answers(peer, "peer") == recorded(peer)
