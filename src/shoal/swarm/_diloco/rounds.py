"""The rules of a round: what a peer should do next, given what it and the others have. There is no I/O here.

Each peer *offers* its change since the state that all share, and copies every offer that it sees. Of those that have
offered, the one whose name comes first closes the round, and the rest apply the offers that it used. Any peer can pass
an offer on, so none is needed for long. If two close a round differently, the greater version wins.
"""

from collections.abc import Mapping

import msgspec


class Version(msgspec.Struct, frozen=True, order=True):
    """A state of the swarm. The one that has learnt from more tokens is the greater."""

    tokens: int
    step: int
    digest: str


class Status(msgspec.Struct):
    """What a peer tells the others."""

    version: Version | None = None
    size: int = 0
    """The number of weights."""
    step: int | None = None
    """The step that its workers have reached. It is None until they are first ready."""
    offered: str | None = None
    """The digest of its own offer, once it has finished the round. It is empty if it has nothing to offer."""
    offers: dict[str, int] = {}
    """The tokens of each whole offer that it has, by digest."""
    parent: Version | None = None
    used: dict[str, int] = {}
    """The offers that made `version` of `parent`. It has these too."""
    fetching: Version | None = None
    """The state that it is downloading, or has downloaded and may be catching up from."""


class Fetch(msgspec.Struct, frozen=True):
    """Copy offers. For each digest, there is a peer that has it, and its tokens."""

    offers: dict[str, tuple[str, int]]


class Apply(msgspec.Struct, frozen=True):
    """Take the outer step with these offers."""

    offers: dict[str, int]
    expected: Version | None = None
    """The result that another peer got from them."""


class Download(msgspec.Struct, frozen=True):
    """Copy this peer's whole state."""

    peer: str


class Wait(msgspec.Struct, frozen=True):
    peers: list[str]


def greatest(statuses: Mapping[str, Status]) -> Version | None:
    return max((one.version for one in statuses.values() if one.version), default=None)


def lagging(own: Status, others: Mapping[str, Status]) -> list[str]:
    return [peer for peer, one in others.items() if own.version and (not one.version or one.version < own.version)]


def decide(name: str, own: Status, others: Mapping[str, Status], *, overdue: bool) -> Fetch | Apply | Download | Wait:
    """`others` are the live peers. Once the round is `overdue`, those that have not offered are left out of it."""
    best = greatest(others)
    if own.version is None and (best is None or best.step == 0):
        return Wait([])  # for its own workers, which have the first weights
    if best is not None and (own.version is None or best > own.version):
        ahead = sorted(peer for peer, one in others.items() if one.version == best)
        for peer in ahead:
            if own.version is not None and others[peer].parent == own.version:
                used = others[peer].used
                lacking = {key: (peer, tokens) for key, tokens in used.items() if key not in own.offers}
                return Fetch(lacking) if lacking else Apply(used, best)
        return Download(ahead[0])

    same_version = {peer: one for peer, one in others.items() if one.version == own.version}
    lacking = {}
    for peer, one in same_version.items():
        for key, tokens in one.offers.items():
            if key not in own.offers and (key not in lacking or key == one.offered):
                lacking[key] = peer, tokens
    if lacking:
        return Fetch(lacking)
    if own.offered is None:
        return Wait([])
    offered = {peer for peer, one in same_version.items() if one.offered is not None}
    # A download may miss one round, whose offers are kept. If it missed two, it would have to start again.
    if awaited := sorted(peer for peer, one in others.items() if one.fetching not in (None, own.version)):
        return Wait(awaited)
    late = sorted(
        peer for peer, one in others.items() if peer not in offered and (peer in same_version or not one.fetching)
    )
    if late and not overdue:
        return Wait(late)
    if (closer := min({name, *offered})) != name:
        return Wait([closer])
    return Apply({key: tokens for key, tokens in own.offers.items() if tokens})
