"""Refuses to resume a trainer's run with another `train_loop_config`."""

from collections.abc import Sequence

from shoal import _runs as runs

_CONFIG = "train_loop_config"
_AFRESH = "To start afresh, give RunConfig a new name."


def check_same_run(directory: runs.RunDirectory, arguments: Sequence[object], may_change: Sequence[str]) -> None:
    """Raise if the directory has results of another config, and otherwise record this one."""
    facts = runs.kind_fact("trainer")
    for config in arguments:
        facts |= {f"{_CONFIG}/{key}".removesuffix("/"): fact for key, fact in runs.facts_of_config(config).items()}
    if directory.identity.exists():  # The first release recorded no config, so its runs take the one that is given.
        stored = runs.read_identity(directory.identity, directory.location, runs.Identity)
        runs.check_same_kind(directory.location, stored, "trainer", _AFRESH)
        if runs.is_occupied(directory.checkpoints) or (
            directory.metrics.is_file() and directory.metrics.stat().st_size
        ):
            changes = runs.differences(
                stored.facts, facts, lambda name: name.replace(f"{_CONFIG}/", f"{_CONFIG}'s ", 1)
            )
            _check_changes(directory, changes, may_change)
    runs.write_identity(directory.identity, runs.Identity(facts=facts))


def _check_changes(directory: runs.RunDirectory, changes: dict[str, str], may_change: Sequence[str]) -> None:
    keys = {name.removeprefix(_CONFIG).removeprefix("/"): change for name, change in changes.items()}
    if refused := {key: change for key, change in keys.items() if not runs.is_within(key, may_change)}:
        advice = [_AFRESH]
        if saved := runs.find_checkpoints(directory.checkpoints)[0]:
            advice.append(
                f"To start a new run from its weights, also load {directory.locate(saved[-1].path)} in your "
                "function when get_checkpoint() gives none."
            )
        named = [*may_change, *list(refused)[:5]]
        advice.append(f"If a change is meant, such as more epochs, give the trainer may_change={named}.")
        runs.refuse_changes(directory.location, "run", refused.values(), advice)
    for change in changes.values():
        directory.pending_events.put(("change_allowed", f"{change}.", False))
