"""Reads the user's code without running it, and tells whether it has changed."""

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
from shoal.rollouts._user_code.spec import CodeSpec

_DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


@dataclass(frozen=True)
class UserCode:
    """The code that one setting names, and that of the user's own modules which it imports."""

    specs: list[CodeSpec]  # Without the built-in rewards.
    fact: Fact  # For each of them, the hashes of its modules by name. Its own file, or object, has the empty name.
    sources: dict[Path, bytes]  # The files as they were read. Every process of the run imports these.

    def blamed(self, before: Fact, error: ErrorStatus) -> list[CodeSpec]:
        """Those that the run had then, and that the error told the user to mend."""
        names = ((spec, Path(spec.file).name if spec.file else spec.name) for spec in self.specs)
        return [spec for spec, name in names if f", {name} (" in f", {before.shown}" and _blames(error, spec, name)]

    def changed_only_in(self, before: Fact, blamed: Sequence[CodeSpec]) -> bool:
        """Whether all that has changed is in the code of the `blamed`, which may be those of other settings."""
        if len(before.value) != len(self.specs):
            return False
        changed, of_blamed = set[tuple[str, str]](), set[tuple[str, str]]()
        for spec, old, new in zip(self.specs, before.value, self.fact.value, strict=True):
            changed |= old.items() ^ new.items()
            if any(spec == one or (spec.file and spec.file == one.file) for one in blamed):
                of_blamed |= old.items() | new.items()
        return changed <= of_blamed


def read_code(specs: Sequence[CodeSpec]) -> UserCode:
    own = [spec for spec in specs if not spec.is_built_in]
    folders = [Path(folder).absolute() for folder in sys.path if not _has_libraries(folder)] if own else []
    hashes, shown, sources, python = [], dict[object, str](), dict[Path, bytes](), ""
    for spec in own:
        digests = {}
        if (pickled := spec.pickled) is None:
            file = Path(spec.file or "")
            modules = _modules([("", file)], [file.parent, *folders], sources, spec.kind)
        else:
            roots = [one for name in pickled.modules for one in _sources(name, folders)]
            modules = _modules(roots, folders, sources, spec.kind)
            digests[""], python = pickled.digest, pickled.python or python
            shown[spec.name] = f"{spec.name} (code and captured values {pickled.digest[:8]})"
        hashes.append(digests | {name: digest for name, (_, digest) in modules.items()})
        shown |= {path: f"{path.name} (code {digest[:8]})" for path, digest in modules.values()}
    return UserCode(own, Fact(hashes, ", ".join(shown.values()) or "built in", python), sources)


def _blames(error: ErrorStatus, spec: CodeSpec, file_name: str) -> bool:
    """Whether the error told the user to mend this code, and to give the same command."""
    if error.type == "ConfigError":  # It does not import, or takes or returns the wrong things.
        mentions = rf"/{re.escape(file_name)}\b|line \d+: {spec.function} |The {spec.noun} {spec.name}\b"
        return bool(re.search(mentions, error.message))
    if spec.kind != "reward":
        return error.message.startswith("Episodes failed")
    return bool(re.match(rf"Rewards failed .*?(Most often,|--eval-data:) {spec.name} ", error.message))


def _modules(
    roots: list[tuple[str, Path]], folders: list[Path], sources: dict[Path, bytes], kind: str
) -> dict[str, tuple[Path, str]]:
    """By name, the path and hash of these modules and of all that they import from `folders`. It adds to `sources`."""
    found: dict[str, tuple[Path, str]] = {}
    waiting = list(roots)
    while waiting:
        name, path = waiting.pop()
        if name in found or (name and ("", path) in roots):
            continue
        try:
            source = sources.setdefault(path, path.read_bytes())
            tree = ast.parse(source)
            # A docstring is no code, unless the program reads it, as it may for a prompt. The model reads a tool's.
            is_read = kind != "reward" or b"__doc__" in source or b"getdoc" in source
            code = repr(_as_lists(tree, keep_docstrings=is_read))
        except OSError as error:
            raise ConfigError(f"Cannot read {path}, which --{kind} needs: {error.strerror}.") from None
        except (SyntaxError, ValueError, RecursionError):  # Importing it tells of that, if it is ever imported.
            tree, code = ast.Module([], []), repr(source)
        found[name] = path, xxhash.xxh3_128_hexdigest(code.encode())
        package = name if path.name == "__init__.py" else name.rpartition(".")[0]
        for imported in sorted(set(_imports(tree, package))):
            waiting += _sources(imported, folders)
    return found


def _has_libraries(folder: str) -> bool:
    """Whether it holds installed packages. `pip install --target` puts them in a folder of any name."""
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
    if parts[0] in ("shoal", "__main__"):  # Shoal may be installed from its source tree.
        return
    for count, part in enumerate(itertools.takewhile(str.isidentifier, parts), 1):
        files = (file for folder in folders for file in (folder / part / "__init__.py", folder / f"{part}.py"))
        if (file := next(filter(os.path.isfile, files), None)) is None:  # It may be a package with no __init__.py.
            folders = [folder / part for folder in folders]
        else:
            yield ".".join(parts[:count]), file
            folders = [file.parent] if file.name == "__init__.py" else []


def _as_lists(node: Any, *, keep_docstrings: bool) -> Any:
    """A syntax tree as lists. Empty fields are left out, since each version of Python adds some."""
    if isinstance(node, list):
        return [_as_lists(item, keep_docstrings=keep_docstrings) for item in node]
    if not isinstance(node, ast.AST):
        return node
    fields = {name: value for name, value in ast.iter_fields(node) if name != "kind" and value not in (None, [])}
    if isinstance(node, _DOCUMENTED) and not keep_docstrings and ast.get_docstring(node) is not None:
        fields["body"] = node.body[1:]
    parts = ((name, _as_lists(value, keep_docstrings=keep_docstrings)) for name, value in sorted(fields.items()))
    return [type(node).__name__, *parts]
