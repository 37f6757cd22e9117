"""Reads the code of the rewards without running it, and tells whether it has changed."""

import ast
import itertools
import os
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from shoal._runs import ErrorStatus, Fact, is_installed
from shoal.errors import ConfigError
from shoal.recipes._grpo.reward_specs import RewardSpec

_DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


@dataclass(frozen=True)
class RewardCode:
    """Each reward's file, and the user's own modules that it imports."""

    specs: list[RewardSpec]
    """The rewards that have a file."""
    fact: Fact
    """For each of them, the hashes of its modules by name. Where they are does not matter."""
    sources: dict[Path, bytes]

    def mends(self, before: Fact, error: ErrorStatus) -> bool:
        """Whether the error blames a reward, and all that has changed since is in that reward's code."""
        if len(before.value) != len(self.specs):
            return False
        changed, of_blamed = set[tuple[str, str]](), set[tuple[str, str]]()
        for spec, old, new in zip(self.specs, before.value, self.fact.value, strict=True):
            changed |= old.items() ^ new.items()
            name = Path(spec.file or "").name
            if _blames(error, spec, name) and f", {name} (" in f", {before.shown}":  # and not another in its place
                of_blamed |= old.items() | new.items()
        return changed <= of_blamed


def read_code(specs: Sequence[RewardSpec]) -> RewardCode:
    hashes, shown, sources = [], dict[Path, str](), dict[Path, bytes]()
    for file in (Path(spec.file) for spec in specs if spec.file):
        modules = _modules(file, sources)
        hashes.append({name: digest for name, (_, digest) in modules.items()})
        shown |= {path: f"{path.name} (code {digest[:8]})" for path, digest in modules.values()}
    fact = Fact(hashes, ", ".join(shown.values()) or "built in")
    return RewardCode([spec for spec in specs if spec.file], fact, sources)


def _blames(error: ErrorStatus, spec: RewardSpec, file_name: str) -> bool:
    """These errors have told the user to mend the reward, and to give the same command."""
    if error.type == "ConfigError":  # It does not import, or takes or returns the wrong things.
        return bool(re.search(rf"/{re.escape(file_name)}\b|line \d+: {spec.function} ", error.message))
    return bool(re.match(rf"Rewards failed .*?(Most often,|--eval-data:) {spec.name} ", error.message))


def _modules(file: Path, sources: dict[Path, bytes]) -> dict[str, tuple[Path, str]]:
    """The path and the hash of each, by its name. The reward's own file has the empty name. It adds to `sources`."""
    folders = [file.parent, *(Path(folder).absolute() for folder in sys.path if not _has_libraries(folder))]
    found: dict[str, tuple[Path, str]] = {}
    waiting = [("", file)]
    while waiting:
        name, path = waiting.pop()
        if name in found or (name and path == file):
            continue
        try:
            source = sources.setdefault(path, path.read_bytes())
            tree = ast.parse(source)
            # A docstring is no code, unless the program reads it, as it may for a prompt.
            code = repr(_plain(tree, keep_docstrings=b"__doc__" in source or b"getdoc" in source))
        except OSError as error:
            raise ConfigError(f"Cannot read {path}, which --reward needs: {error.strerror}.") from None
        except (SyntaxError, ValueError, RecursionError):  # Importing it tells of that, if it is ever imported.
            tree, code = ast.Module([], []), repr(source)
        found[name] = path, xxhash.xxh3_128_hexdigest(code.encode())
        package = name if path.name == "__init__.py" else name.rpartition(".")[0]
        for imported in sorted(set(_imports(tree, package))):
            if imported.partition(".")[0] != "shoal":  # which may be installed from its source tree
                waiting += _sources(imported, folders)
    return found


def _has_libraries(folder: str) -> bool:
    """`pip install --target` puts them in a folder of any name."""
    return is_installed(folder) or any(Path(folder).glob("*.dist-info"))


def _imports(tree: ast.AST, package: str) -> Iterator[str]:
    """The full names of all that may be modules, wherever in the file they are imported."""
    for node in ast.walk(tree):
        match node:
            case ast.Import(names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(module, names, level):
                above = package.rsplit(".", level - 1)[0] if level else ""
                yield from (".".join(filter(None, (above, module, alias.name))) for alias in names)
            case ast.Call(ast.Name("import_module" | "__import__") | ast.Attribute(_, "import_module"), [first, *_]):
                if isinstance(first, ast.Constant) and isinstance(first.value, str):
                    yield first.value


def _sources(name: str, folders: list[Path]) -> Iterator[tuple[str, Path]]:
    """The files of a module and of the packages that it is in, as far as they are in these folders."""
    parts = name.split(".")
    for count, part in enumerate(itertools.takewhile(str.isidentifier, parts), 1):
        files = (file for folder in folders for file in (folder / part / "__init__.py", folder / f"{part}.py"))
        if (file := next(filter(os.path.isfile, files), None)) is None:  # It may be a package with no __init__.py.
            folders = [folder / part for folder in folders]
        else:
            yield ".".join(parts[:count]), file
            folders = [file.parent] if file.name == "__init__.py" else []


def _plain(node: Any, *, keep_docstrings: bool) -> Any:
    """A syntax tree as lists. Empty fields are left out, since each version of Python adds some."""
    if isinstance(node, list):
        return [_plain(item, keep_docstrings=keep_docstrings) for item in node]
    if not isinstance(node, ast.AST):
        return node
    fields = {name: value for name, value in ast.iter_fields(node) if name != "kind" and value not in (None, [])}
    if isinstance(node, _DOCUMENTED) and not keep_docstrings and ast.get_docstring(node) is not None:
        fields["body"] = node.body[1:]
    parts = ((name, _plain(value, keep_docstrings=keep_docstrings)) for name, value in sorted(fields.items()))
    return [type(node).__name__, *parts]
