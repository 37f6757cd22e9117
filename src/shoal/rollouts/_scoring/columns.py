"""What the rewards need of the data's columns: answers that they can use, and the others that they may read."""

import ast
import logging
import reprlib
from collections.abc import Sequence
from pathlib import Path

from shoal import rewards
from shoal._base import counted
from shoal._data import ANSWER_COLUMNS, PromptRow, Prompts, column_key
from shoal.errors import DataError
from shoal.rollouts._scoring.specs import RewardSpec
from shoal.rollouts._user_code import ENV, SEE_EVERY_VARIABLE

_log = logging.getLogger("shoal")


def check_answers(specs: Sequence[RewardSpec], prompts: Prompts, paths: Sequence[Path], *, resuming: bool) -> None:
    """Checks that the built-in rewards can use the files' answers, before anything is sampled."""
    names = [spec.function for spec in specs if spec.is_built_in and spec.pattern is None]
    unanswered, path = prompts.summary.unanswered, paths[0]
    if names and unanswered == len(prompts):
        raise DataError(
            f"--reward {names[0]} needs answers, and {path} has none. Name their column with "
            f"--completion-column, or call it one of: {', '.join(ANSWER_COLUMNS)}."
        )
    if "number" in names:
        _check_numbers(prompts, paths, resuming)
    if names and unanswered:
        rows = counted(unanswered, "row")
        where = path.name if len(paths) == 1 else "The data"
        _log.warning("%s: --reward %s does not apply to %s with no answer.", where, names[0], rows)


def _check_numbers(prompts: Prompts, paths: Sequence[Path], resuming: bool) -> None:
    def answer(index: int) -> str | None:
        return PromptRow.decode(prompts.row(index)).answer

    unread = [n for n in range(len(prompts)) if (text := answer(n)) and rewards.number([""], [text]) == [None]]
    if not unread:
        return
    problem = (
        f"--reward number cannot read the answer {reprlib.repr(answer(unread[0]))} as one number. It would leave "
        f"{len(unread):,} of {counted(len(prompts), 'row')} unscored."
    )
    place = prompts.place(unread[0], paths)
    path = paths[0] if place is None else place.path
    if resuming:  # A resumed run may change neither its rewards nor its data, so the user could not fix it.
        _log.warning("%s: %s", path.name, problem)
        return
    problem += (
        " Use --reward math for algebra, or --reward exact for words. Or end a worked solution with #### and its "
        "number, or leave the answer empty in rows that are for another reward."
    )
    raise DataError(f"{path}: {problem}") if place is None else place.error(problem)


def columns_in_use(specs: Sequence[RewardSpec]) -> frozenset[str] | None:
    """The columns to store, or None for all. The files are parsed, since users' code does not run in the driver."""
    names: set[str] = set()
    for spec in specs:
        if not spec.is_built_in:
            read = spec.pickled.columns if spec.pickled else _names_read(Path(spec.file or ""), spec.function)
            if read is None:
                return None
            names |= read
    return frozenset(map(column_key, names))


def reads_environments(specs: Sequence[RewardSpec]) -> bool:
    """Whether any of the rewards may read the argument `environments`."""
    names = columns_in_use([spec for spec in specs if spec.kind != ENV])
    return names is None or "environments" in names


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
