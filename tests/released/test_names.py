"""Programs written against the names in `public.txt` keep working.

`python -m tests.released.test_names` writes that file again. It accepts only optional additions.
"""

# ruff: noqa: SLF001  (argparse has no public way to list a parser's flags)

import argparse
import dataclasses
import importlib
import inspect
import re
import sys
from pathlib import Path

import pytest

from shoal.cli._flags import build_parser

PINNED = Path(__file__).with_name("public.txt")
PACKAGES = ("cluster", "engine", "errors", "queue", "recipes", "rewards", "rollouts", "swarm", "train", "tune")
PACKAGES += ("train.huggingface", "train.lightning")
_PROTOCOLS = ("__enter__", "__aenter__", "__iter__", "__len__", "__getitem__", "__add__")
# Users get these, and never construct them.
_GIVEN = re.compile(
    r"\.(BatchMeta|Node|Run|Learner|Job|RolloutSettings|\w*Result\w*|SampleQueue|\w+Stats|Step|TaskStatus|Transfer|Turn)$"
)


def public():
    """For each name, its parameters, bases or flags."""
    found = {}
    for package in PACKAGES:
        module = importlib.import_module(f"shoal.{package}")
        for name in module.__all__:
            found |= _describe(f"{package}.{name}", getattr(module, name))
    for name, parser in build_parser()[1].items():
        found |= _command(f"shoal {name}", parser)
    return found


def _describe(name, value):
    if inspect.isfunction(value):
        return {name: _parameters(value)}
    kind = value if inspect.isclass(value) else type(value)
    if name.count(".") == 2:  # Its other members are a framework's hooks.
        return {name: []} | ({f"{name}.__init__": _parameters(kind.__init__)} if "__init__" in vars(kind) else {})
    found = {name: [base.__name__ for base in kind.__mro__[1:-2] if issubclass(kind, Exception)]}
    if dataclasses.is_dataclass(kind):
        found |= {f"{name}.{field.name}": [] for field in dataclasses.fields(kind) if field.name[0] != "_"}
    for owner in reversed([base for base in kind.__mro__ if base.__module__.startswith("shoal")]):
        for member in [*getattr(owner, "__annotations__", ()), *vars(owner)]:
            if member[0] != "_" or member in _PROTOCOLS or (member == "__init__" and not _GIVEN.search(name)):
                method = getattr(kind, member, None)
                found[f"{name}.{member}"] = (
                    _parameters(method) if inspect.isroutine(method) and callable(method) else []
                )
    return found


def _parameters(function):
    words = []
    for one in inspect.signature(function).parameters.values():
        if one.kind is one.KEYWORD_ONLY and not any(word.startswith("*") for word in words):
            words.append("*")
        plain = isinstance(one.default, int | float | str | None)
        stars = {one.VAR_POSITIONAL: "*", one.VAR_KEYWORD: "**"}.get(one.kind, "")
        words.append(stars + one.name + ("" if one.default is one.empty else f"={one.default!r}" if plain else "=..."))
    return [word for word in words if word != "self" and word[0] != "_"]


def _command(name, parser):
    found = {}
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for word, inner in action.choices.items():
                found |= _command(f"{name} {word}", inner)
    flags = [flag for action in parser._actions for flag in action.option_strings if flag not in ("-h", "--help")]
    positional = [] if found else [action.dest for action in parser._actions if not action.option_strings]
    return found | {name: positional + flags}


def pinned():
    lines = (re.fullmatch(r"([^(]+)(?:\((.*)\))?", line) for line in PINNED.read_text().splitlines())
    return {line[1]: line[2].split(", ") if line[2] else [] for line in lines}


def is_compatible(old, new):
    def in_order(words):
        return words[: next((at for at, word in enumerate(words) if word.startswith(("*", "--"))), None)]

    optional = all("=" in word or word.startswith(("*", "--")) for word in set(new) - set(old))
    return set(old) - {"*"} <= set(new) and optional and in_order(new)[: len(in_order(old))] == in_order(old)


def breaks(old, new):
    return [name for name, words in old.items() if name not in new or not is_compatible(words, new[name])]


def test_the_public_names_and_signatures_are_the_pinned_ones():
    assert breaks(pinned(), public()) == []
    assert public() == pinned(), "Additions are a promise too. Pin them: python -m tests.released.test_names"


@pytest.mark.parametrize(
    ("new", "allowed"),
    [("a b=1 c=2 * d=3 e=4", True), ("a c=2 b=1 * d=3", False), ("a b=2 * d=3", False), ("a b=1 * d=3 e", False)],
)
def test_only_optional_additions_count_as_compatible(new, allowed):
    assert is_compatible(["a", "b=1", "*", "d=3"], new.split()) == allowed


if __name__ == "__main__":
    if broken := breaks(pinned(), public()):
        sys.exit(f"These changes would break users' programs: {', '.join(broken)}")
    shown = (f"{name}({', '.join(words)})" if words else name for name, words in sorted(public().items()))
    PINNED.write_text("\n".join(shown) + "\n")
