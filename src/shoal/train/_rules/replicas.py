"""Which workers' states differ from their replicas', and whether that is corruption or rounding."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from shoal.train._messages import Checksum


@dataclass
class Comparison:
    """The names of the workers that must take another's state.

    Attributes:
        corrupt: They differ by more than rounding from most of their replicas.
        undecided: They differ from each other by more than rounding, and no side has a majority.
        drifted: They differ only by rounding, as unlike processors may.
    """

    corrupt: list[str] = field(default_factory=list)
    undecided: list[str] = field(default_factory=list)
    drifted: list[str] = field(default_factory=list)


def all_equal(checksums: Mapping[str, Checksum]) -> bool:
    return len({(one.shard, one.value) for one in checksums.values()}) == len({one.shard for one in checksums.values()})


def compare(checksums: Mapping[str, Checksum], copied_from: Mapping[str, str]) -> Comparison:
    """The checksums come in order of rank, and with their sums. A worker and its fresh copies count as one."""
    result = Comparison()
    by_shard: dict[int, dict[int, list[str]]] = {}
    for name, checksum in checksums.items():
        by_shard.setdefault(checksum.shard, {}).setdefault(checksum.value, []).append(name)
    for by_value in by_shard.values():
        sides: list[list[str]] = []  # Each begins with the largest set of workers in it that have the very same bits.
        for names in sorted(by_value.values(), key=len, reverse=True):
            side = next((one for one in sides if _are_close(checksums[one[0]], checksums[names[0]])), None)
            if side is None:
                sides.append(side := [])
            side += names
        claims = [
            (-checksums[side[0]].not_finite, len({copied_from.get(name, name) for name in side})) for side in sides
        ]
        if claims.count(max(claims)) > 1:
            result.undecided += [name for side in sides for name in side]
            continue
        right = sides.pop(claims.index(max(claims)))
        result.corrupt += [name for side in sides for name in side]
        result.drifted += [name for name in right if checksums[name].value != checksums[right[0]].value]
    return result


def _are_close(one: Checksum, other: Checksum) -> bool:
    assert one.sums is not None and other.sums is not None
    return (one.not_finite, len(one.sums)) == (other.not_finite, len(other.sums)) and all(
        abs(ours - theirs) <= min(our_slack, their_slack)
        for (ours, our_slack), (theirs, their_slack) in zip(one.sums, other.sums, strict=True)
    )
