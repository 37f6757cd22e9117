"""Telling a peer how its settings differ from those that all of the swarm must share."""

from collections.abc import Mapping
from typing import Any

_SHOWN = 5


def differences(ours: Mapping[str, Any], theirs: Mapping[str, Any], peer: str) -> str | None:
    lines = [
        f"\n  {fact} is {ours.get(fact, 'absent')} here, and {theirs.get(fact, 'absent')} on {peer}"
        for fact in {**ours, **theirs}
        if ours.get(fact) != theirs.get(fact)
    ]
    more = f"\n  and {len(lines) - _SHOWN} more" if len(lines) > _SHOWN else ""
    return f"The swarm trains something else:{''.join(lines[:_SHOWN])}{more}" if lines else None
