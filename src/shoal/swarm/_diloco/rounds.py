"""The rules of a round: what a peer should do next, given what it and the others have. There is no I/O here.

Each peer *offers* its change since the state that all share. Of those that have offered, the one whose name comes
first closes the round. The offers travel in one of two ways.

- *Split*, among three or more. The closer names the offers. Each of their peers averages one part of them all, and then
  copies the other parts of the mean (a reduce-scatter and an all-gather). That needs every one of these peers.
- *Whole*, between two, or once a split cannot finish. Each peer copies every offer that it sees, and applies those that
  the closer used. Any peer can pass an offer on, so none is needed for long.

A peer that has given a split up never finishes it by itself, and a round is closed whole only once all have given up.
If two still close a round differently, as when the swarm is cut in two, the greater version wins.
"""

from collections.abc import Mapping

import msgspec
import xxhash

_MIN_SPLIT = 3  # two peers would send as much in parts as they do whole, and would round their mean once more


class Version(msgspec.Struct, frozen=True, order=True):
    """A state of the swarm. The one that has learnt from more tokens is the greater."""

    tokens: int
    step: int
    digest: str


class Offer(msgspec.Struct, frozen=True):
    peer: str
    digest: str
    tokens: int


class Split(msgspec.Struct, frozen=True, array_like=True):
    """The offers of a round that is exchanged in parts. The peer of the first averages the first part, and so on."""

    offers: tuple[Offer, ...]

    def index_of(self, peer: str) -> int | None:
        return next((index for index, offer in enumerate(self.offers) if offer.peer == peer), None)

    def mean_names(self) -> list[str]:
        """A name for each part of the mean."""
        return self._names("mean")

    def input_names(self) -> list[str]:
        """A name for the part of each offer that a peer averages. Each peer has another part under that name."""
        return self._names("input")

    def _names(self, kind: str) -> list[str]:
        digest = xxhash.xxh3_128_hexdigest(msgspec.msgpack.encode(self))
        return [f"{kind} {index} of {digest}" for index in range(len(self.offers))]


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
    split: Split | None = None
    """The split that it has joined in this round."""
    parts: set[str] = set()
    """The names of the parts that it has, of offers and of the mean."""
    copies_whole: bool = False
    """Whether it copies whole offers in this round. If it had joined a split, it has given that up."""
    parent: Version | None = None
    used: dict[str, int] | Split = {}
    """What made `version` of `parent`. It still has these whole offers, or the parts of this split's mean."""
    fetching: Version | None = None
    """The state that it is downloading, or has downloaded and may be catching up from."""


class Fetch(msgspec.Struct, frozen=True):
    """Copy offers. For each digest, there is a peer that has it, and its tokens."""

    offers: dict[str, tuple[str, int]]


class Choose(msgspec.Struct, frozen=True):
    """Join this split. With none, copy whole offers for the rest of the round."""

    split: Split | None


class Source(msgspec.Struct, frozen=True):
    """The peer that has part number `index`: of this `offer`, or with none of the mean."""

    peer: str
    index: int
    offer: str | None = None


class FetchParts(msgspec.Struct, frozen=True):
    """Copy these parts, which are given by name."""

    split: Split
    parts: dict[str, Source]


class Average(msgspec.Struct, frozen=True):
    """Compute this peer's part of the mean."""

    split: Split
    index: int


class Apply(msgspec.Struct, frozen=True):
    """Take the outer step with these whole offers, or with the mean of this split."""

    used: dict[str, int] | Split
    expected: Version | None = None
    """The result that another peer got from them."""


class Download(msgspec.Struct, frozen=True):
    """Copy this peer's whole state."""

    peer: str


class Wait(msgspec.Struct, frozen=True):
    peers: list[str]


Action = Choose | Fetch | FetchParts | Average | Apply | Download | Wait


def greatest(statuses: Mapping[str, Status]) -> Version | None:
    return max((one.version for one in statuses.values() if one.version), default=None)


def lagging(own: Status, others: Mapping[str, Status]) -> list[str]:
    return [peer for peer, one in others.items() if own.version and (not one.version or one.version < own.version)]


def decide(name: str, own: Status, others: Mapping[str, Status], *, overdue: bool) -> Action:
    """`others` are the live peers. Once the round is `overdue`, those that have not offered are left out of it."""
    best = greatest(others)
    if own.version is None and (best is None or best.step == 0):
        return Wait([])  # for its own workers, which have the first weights
    if best is not None and (own.version is None or best > own.version):
        return _catch_up(own, others, best)
    in_round = {peer: one for peer, one in others.items() if one.version == own.version}
    awaited = _awaited(own, others, overdue)
    if own.copies_whole:
        return _exchange_whole(name, own, in_round, awaited)
    if own.split is not None:
        return _exchange_parts(name, own, own.split, others)
    return _choose_exchange(name, own, in_round, awaited, peers=1 + len(others))


def _catch_up(own: Status, others: Mapping[str, Status], best: Version) -> Action:
    ahead = sorted(peer for peer, one in others.items() if one.version == best)
    peer = next((peer for peer in ahead if own.version is not None and others[peer].parent == own.version), None)
    if peer is None:
        return Download(ahead[0])
    if not isinstance(used := others[peer].used, Split):
        offers = {key: (peer, tokens) for key, tokens in used.items() if key not in own.offers}
        return Fetch(offers) if offers else Apply(used, best)
    parts = {}
    for index, (part, offer) in enumerate(zip(used.mean_names(), used.offers, strict=True)):
        if part not in own.parts:  # from the peer that averaged it, or else the first to finish would serve them all
            maker = others.get(offer.peer, Status())
            asks_maker = (maker.offered == offer.digest or maker.used == used) and not own.copies_whole
            parts[part] = Source(offer.peer if asks_maker else peer, index)
    return FetchParts(used, parts) if parts else Apply(used, best)


def _awaited(own: Status, others: Mapping[str, Status], overdue: bool) -> list[str]:
    """The peers without which the round is not closed yet."""
    # A download may miss one round, whose offers are kept. If it missed two, it would have to start again.
    fetching = sorted(peer for peer, one in others.items() if one.fetching not in (None, own.version))
    if fetching or overdue:
        return fetching
    training = [peer for peer, one in others.items() if one.version == own.version and one.offered is None]
    behind = [peer for peer, one in others.items() if one.version != own.version and not one.fetching]
    return sorted(training + behind)


def _choose_exchange(name: str, own: Status, in_round: Mapping[str, Status], awaited: list[str], peers: int) -> Action:
    everyone = sorted({name: own, **in_round}.items())
    offers = [Offer(peer, one.offered, one.offers[one.offered]) for peer, one in everyone if one.offered]
    if splits := {peer: one.split for peer, one in everyone if one.split and not one.copies_whole}:
        for split in splits.values():
            if (index := split.index_of(name)) is not None:
                # If this peer was started again, it no longer has that offer. If the split lacks an offer that this
                # peer can see, the two have no link, and only whole offers can be passed on between them.
                return Choose(split if split.offers[index] in offers and {*offers} <= {*split.offers} else None)
        return Wait(list(splits))  # it is not in the split, and catches up once that is done
    if any(one.copies_whole for one in in_round.values()) or (offers and peers < _MIN_SPLIT):
        return Choose(None)
    if own.offered is None:
        return Wait([])
    if awaited:
        return Wait(awaited)
    if len(offers) < _MIN_SPLIT:
        return Choose(None)
    return Choose(Split(tuple(offers))) if offers[0].peer == name else Wait([offers[0].peer])


def _exchange_parts(name: str, own: Status, split: Split, others: Mapping[str, Status]) -> Action:
    """A split goes on without a peer that is lost, for as long as the others have all that is needed of it."""
    own_index, means, inputs = split.index_of(name), split.mean_names(), split.input_names()
    assert own_index is not None
    parts, awaited = {}, []
    for index, (offer, mean, part) in enumerate(zip(split.offers, means, inputs, strict=True)):
        if index == own_index or {part, mean} <= own.parts:
            continue
        one = others.get(offer.peer, Status())
        if _is_old_news(own, one):
            awaited.append(offer.peer)
            continue
        has_offer = one.offered == offer.digest
        if part not in own.parts:
            if not has_offer:
                return Choose(None)
            parts[part] = Source(offer.peer, own_index, offer.digest)
        if mean in own.parts:
            continue
        if mean in one.parts:
            parts[mean] = Source(offer.peer, index)
        elif has_offer and one.split in (None, split) and not one.copies_whole:
            awaited.append(offer.peer)
        elif holders := sorted(peer for peer, other in others.items() if mean in other.parts):
            parts[mean] = Source(holders[0], index)
        else:
            return Choose(None)
    if means[own_index] not in own.parts and set(inputs) - own.parts == {inputs[own_index]}:
        return Average(split, own_index)
    if parts:
        return FetchParts(split, parts)
    return Wait(awaited) if awaited else Apply(split)


def _is_old_news(own: Status, member: Status) -> bool:
    """Whether this status of a split's member is from before its offer. News of the split may well come first."""
    is_training = member.offered is None and not member.copies_whole
    return member.version is not None and (member.version != own.version or is_training)


def _exchange_whole(name: str, own: Status, in_round: Mapping[str, Status], awaited: list[str]) -> Action:
    lacking = {}
    for peer, one in in_round.items():
        for key, tokens in one.offers.items():
            if key not in own.offers and (key not in lacking or key == one.offered):
                lacking[key] = peer, tokens
    if lacking:
        return Fetch(lacking)
    if own.offered is None:
        return Wait([])
    if awaited:
        return Wait(awaited)
    offered = {peer: one for peer, one in in_round.items() if one.offered is not None}
    if (closer := min({name, *offered})) != name:
        return Wait([closer])
    if undecided := sorted(peer for peer, one in offered.items() if not one.copies_whole):
        return Wait(undecided)  # they may yet finish a split
    return Apply({key: tokens for key, tokens in own.offers.items() if tokens})
