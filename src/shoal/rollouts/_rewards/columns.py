"""Which of the data's columns the rewards can read. The run stores a copy of those alone."""

import ast
from collections.abc import Sequence
from pathlib import Path

from shoal._data import column_key
from shoal.rollouts._rewards.pickled import SEE_EVERY_VARIABLE
from shoal.rollouts._rewards.specs import RewardSpec


def columns_in_use(specs: Sequence[RewardSpec]) -> frozenset[str] | None:
    """None if a reward may read any. The files are parsed, since users' code does not run in the driver."""
    names: set[str] = set()
    for spec in specs:
        if not spec.is_built_in:
            read = spec.pickled.columns if spec.pickled else _names_read(Path(spec.file or ""), spec.function)
            if read is None:
                return None
            names |= read
    return frozenset(map(column_key, names))


def _definition(module: ast.Module, name: str) -> ast.FunctionDef | ast.AsyncFunctionDef | None:
    """Only a plain `def` that nothing else could replace says for certain what is called."""
    for node in ast.walk(module):
        match node:
            case ast.Name("globals" | "setattr" | "exec"):
                return None
            case ast.Global(names) if name in names:
                return None
    last = next((statement for statement in reversed(module.body) if _binds(statement, name)), None)
    return last if isinstance(last, ast.FunctionDef | ast.AsyncFunctionDef) and not last.decorator_list else None


def _binds(node: ast.AST, name: str) -> bool:
    """Whether it binds the name in the module's own scope. A local variable or a method may have the same name."""
    match node:
        case ast.Name(found, ast.Store()) | ast.FunctionDef(found) | ast.AsyncFunctionDef(found) | ast.ClassDef(found):
            return found == name
        case ast.alias():
            return (node.asname or node.name) in (name, "*")
    return any(_binds(child, name) for child in ast.iter_child_nodes(node))


def _names_read(file: Path, name: str) -> set[str] | None:
    """A function's parameters, and the keys that it looks up in its `**` one. None if it may read others too."""
    if (function := _definition(ast.parse(file.read_bytes()), name)) is None:
        return None
    names = {parameter.arg for parameter in (*function.args.args, *function.args.kwonlyargs)}
    if function.args.kwarg is None:
        return names
    rest, nodes, lookups = function.args.kwarg.arg, list(ast.walk(function)), set[ast.Name]()
    for node in nodes:
        match node:
            case ast.Subscript(ast.Name() as mapping, ast.Constant(str(key))) | ast.Call(
                ast.Attribute(ast.Name() as mapping, "get" | "pop"), [ast.Constant(str(key)), *_]
            ) if mapping.id == rest:
                names.add(key)
                lookups.add(mapping)
    others = (node.id for node in nodes if isinstance(node, ast.Name) and node not in lookups)
    return names if SEE_EVERY_VARIABLE.union([rest]).isdisjoint(others) else None
