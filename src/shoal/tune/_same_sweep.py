"""Refuses to resume a sweep with another space or seed, since its trials could then not be compared."""

from collections.abc import Sequence
from dataclasses import dataclass

from shoal._runs import Fact, Facts, differences, facts_of_config, is_within, kind_fact, refuse_changes
from shoal.tune._directory import Plan, SweepDirectory, SweepIdentity
from shoal.tune._search import Distribution, Options, Range, Space

_PREFIX = "param_space/"


@dataclass
class ResumeCheck:
    """What is about to be compared. `shoal tune` edits it first, so that files are compared by their content."""

    directory: SweepDirectory
    space: Space
    recorded: SweepIdentity | None
    """That of the sweep that is being resumed. None for a new sweep, and for one of the first release."""
    identity: SweepIdentity
    """That of this sweep. It is stored if the check passes."""
    may_change: Sequence[str]
    """The keys of the fixed values that may differ."""
    advice: Sequence[str] = ()
    """What a refusal suggests. By default, the ways on that a `Tuner` has."""


def check_same_sweep(check: ResumeCheck, stored: Plan, plan: Plan) -> None:
    """Raises `ConfigError` if the sweep in `plan` may not resume the `stored` one."""
    if check.recorded is not None:
        before, after = check.recorded.facts, check.identity.facts
    else:  # The first release recorded only the space, with a line of text for each object in it.
        before, after = (sweep_facts(one.shown_space(), one.seed) for one in (stored, plan))
    searched = [*stored.shown_space().dimensions, *check.space.dimensions]

    def is_fixed(name: str) -> bool:
        """Whether it names a value of the space on which no trial's draws depend."""
        key = name.removeprefix(_PREFIX)
        return key != name and not is_within(key, searched) and not any(is_within(one, [key]) for one in searched)

    changes = differences(before, after, _label)
    free = [_PREFIX + key for key in check.may_change]
    if refused := [name for name in changes if not (is_fixed(name) and is_within(name, free))]:
        path = str(check.directory.path)
        advice = [
            "To start afresh, give RunConfig a new name.",
            "To start a new sweep from a trial's weights, also load its checkpoint in your function. "
            f"ResultGrid.from_path({path!r}) has each trial's.",
        ]
        if fixed := [_label(name) for name in refused if is_fixed(name)]:
            advice.append(f"If a change is meant, give the tuner may_change={[*check.may_change, *fixed[:5]]}.")
        refuse_changes(path, "sweep", [changes[name] for name in refused], check.advice or advice)


def sweep_facts(space: Space, seed: int) -> Facts:
    """What decides the trials' configs. The number of trials, and how they are compared, may change."""
    values = {
        _PREFIX + key: fact for key, fact in facts_of_config(space.tree, whole=(Options, Range, Distribution)).items()
    }
    return values | kind_fact("sweep") | {"seed": Fact(str(seed), str(seed))}


def _label(name: str) -> str:
    return "the sweep's seed" if name == "seed" else name.removeprefix(_PREFIX)
