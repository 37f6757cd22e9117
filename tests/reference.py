"""Writes docs/reference.md from the docstrings of the public names: `python -m tests.reference`."""

import ast
import dataclasses
import importlib
import inspect
import itertools
import re
import textwrap

from shoal.recipes import TrainConfig, settings_of
from tests.released.test_names import PACKAGES, public
from tests.support import ROOT

PAGE = ROOT / "docs/reference.md"
_OPENING = """# API reference

Look up any public name here. The page is made from the docstrings, so `help(shoal.train.ElasticLoop)` shows the same
text. A name that is not here is private, and may change in any release. The [README](../README.md#docs) lists the pages
with examples.
"""
_SECTION = re.compile(r"^(Args|Attributes|Raises|Returns):\n((?: {4}.*\n?)+)", re.MULTILINE)


def make():
    """Returns the page, and the public names that have no text."""
    undocumented.clear()
    parts, homes, pinned = (
        [_OPENING, " · ".join(f"[shoal.{name}](#shoal{name.replace('.', '')})" for name in PACKAGES)],
        {},
        public(),
    )
    for package in PACKAGES:
        module = importlib.import_module(f"shoal.{package}")
        parts += [f"## shoal.{package}", _markdown(module.__doc__)]
        elsewhere = []
        for name in sorted(module.__all__, key=str.lower):
            value = getattr(module, name)
            if homes.setdefault(id(value), package) != package:
                elsewhere.append(f"`{name}` from `shoal.{homes[id(value)]}`")
                continue
            members = {key.rpartition(".")[2] for key in pinned if key.startswith(f"{package}.{name}.")}
            parts += _entry(module, name, value, members)
        if elsewhere:
            parts.append(textwrap.fill(f"This package also has {', '.join(elsewhere)}.", 120))
    return "\n\n".join(part.strip() for part in parts if part) + "\n", undocumented


def _entry(module, name, value, members):
    if inspect.isfunction(value):
        return [f"### {name}", _signature(name, value), _markdown(_required(name, value.__doc__))]
    if not (inspect.isclass(value) or type(value).__module__.startswith("shoal")):
        return [f"### {name}", _required(name, _constants().get(name))]
    kind = value if inspect.isclass(value) else type(value)
    constructor = kind.__init__ if "__new__" in vars(kind) and not issubclass(kind, tuple) else kind
    text = _markdown(_required(name, vars(kind).get("__doc__"), kind))
    parts = [f"### {name}", _signature(name, constructor) if "__init__" in members and kind is value else "", text]
    if issubclass(kind, BaseException):
        parts.append(f"It is a {' and a '.join(f'`{base.__name__}`' for base in kind.__bases__)}.")
    lines = []
    if name == "HivemindStrategy":  # Its docstring says that the rest are Lightning's hooks.
        members = {"num_peers", "shutdown"}
    for member in sorted(one for one in members if one[0] != "_"):
        found = getattr(kind, member, None)
        if member.startswith("async_") and member.removeprefix("async_") in members:
            lines.append(f"- `{member}`: `{member.removeprefix('async_')}`, to be awaited.")
        elif inspect.isroutine(found) and callable(found) and member not in getattr(kind, "__dataclass_fields__", ()):
            body = _markdown(_required(f"{name}.{member}", inspect.getdoc(found)))
            lines.append(_item(member + _parameters(found), body))
        elif (
            about := inspect.getdoc(found) if hasattr(found, "fget") or hasattr(found, "func") else _field(kind, member)
        ):
            lines.append(_item(member, _markdown(about)))
        elif not any(re.search(rf"`{member}`|\b{member}\b[\w, ]*:", base.__doc__ or "") for base in kind.__mro__[:-1]):
            _required(f"{name}.{member}", None)
    return [*parts, "Members:" if lines else "", "\n".join(lines)]


def _required(name, text, kind=None):
    if not text or (dataclasses.is_dataclass(kind) and text.startswith(f"{kind.__name__}(")):
        undocumented.append(name)
    return text or ""


undocumented = []


def _documented_assignments(body):
    """The names in a class or a module whose assignment is followed by a string."""
    for node, after in itertools.pairwise(body):
        if isinstance(node, ast.Assign | ast.AnnAssign) and isinstance(getattr(after, "value", None), ast.Constant):
            target = node.target if isinstance(node, ast.AnnAssign) else node.targets[0]
            if isinstance(after, ast.Expr):
                yield ast.unparse(target).removeprefix("self."), after.value.value


def _constants():
    modules = (ast.parse(path.read_text()) for path in sorted(ROOT.glob("src/**/*.py")))
    return {name: text for module in modules for name, text in _documented_assignments(module.body)}


def _field(kind, member):
    for field in dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ():
        if field.name == member and "help" in field.metadata:
            return field.metadata["help"]
    if issubclass(kind, TrainConfig) and member in (settings := settings_of(kind)):
        return settings[member].meta.description
    for base in (base for base in kind.__mro__ if base.__module__.startswith("shoal")):
        for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(base)))):
            body = node.body if isinstance(node, ast.ClassDef | ast.FunctionDef) else []
            if text := dict(_documented_assignments(body)).get(member):
                return text
    return None


def _parameters(function):
    def shown(one):
        plain = one.default is one.empty or isinstance(one.default, int | float | str | tuple | None)
        return one.replace(annotation=one.empty, default=one.default if plain else ...)

    given = [shown(one) for one in inspect.signature(function).parameters.values() if one.name != "self"]
    return str(inspect.Signature([one for one in given if one.name[0] != "_"])).replace("=Ellipsis", "=...")


def _signature(name, function):
    return f"```text\n{textwrap.fill(name + _parameters(function), 116, subsequent_indent='    ')}\n```"


def _item(title, body):
    return f"- `{title}`: {textwrap.indent(body.strip(), '  ').lstrip()}"


def _markdown(docstring):
    def as_list(section):
        entries = re.split(r"\n(?! )", textwrap.dedent(section[2]).strip())
        items = (re.sub(r"^([\w*, ]+): ", r"`\1`: ", " ".join(entry.split())) for entry in entries)
        return f"{section[1].replace('Args', 'Arguments')}:\n\n" + "".join(f"- {item}\n" for item in items)

    return _SECTION.sub(as_list, inspect.cleandoc(docstring or "") + "\n")


if __name__ == "__main__":
    text, missing = make()
    PAGE.write_text(text)
    print(*(f"{name} has no docstring." for name in missing), sep="\n")
