"""Imports the user's code, in the process that is to run it, and describes what it raises."""

import importlib.machinery
import importlib.util
import sys
import traceback
from collections.abc import Mapping
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from shoal._supervision import unpickled
from shoal.errors import ConfigError
from shoal.rollouts._user_code.spec import ENV, CodeSpec


def pin_sources(sources: Mapping[Path, bytes]) -> None:
    """From now on, this process and its forks import these files as given, whatever has been saved over them."""
    loader: Any = importlib.machinery.SourceFileLoader
    from_disk = loader.get_code

    def get_code(self: importlib.machinery.SourceFileLoader, name: str) -> CodeType:
        source = sources.get(Path(self.path).absolute())
        return from_disk(self, name) if source is None else compile(source, self.path, "exec", dont_inherit=True)

    loader.get_code = get_code


def load_code(spec: CodeSpec) -> Any:
    """The function or class itself. Each file is imported once."""
    if spec.pickled is not None:
        try:
            return unpickled(spec.pickled.data)[0]
        except (Exception, SystemExit) as error:
            raise ConfigError(
                f"The {spec.noun} {spec.name} does not load in the process that is to run it: "
                f"{describe_error(error)}. Every node must be able to import the modules that it uses."
            ) from error
    module = _import(Path(spec.file or ""), spec.noun)
    if not callable(found := getattr(module, spec.function, None)):
        own = [key for key, one in vars(module).items() if getattr(one, "__module__", None) == module.__name__]
        what = "class" if spec.kind == ENV else "function"
        raise ConfigError(f"{module.__file__} has no {what} {spec.function}. It defines: {', '.join(own) or 'none'}.")
    return found


def _import(file: Path, noun: str) -> ModuleType:
    """Like a script, the file can import the modules beside it."""
    sys.path.insert(0, str(file.parent))
    name = file.stem
    while (known := sys.modules.get(name)) is not None:
        if getattr(known, "__file__", None) == str(file):
            return known
        name += "_"
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        where = raised_at(error, str(file))
        fix = '. Put a script\'s own work under `if __name__ == "__main__":`.' * isinstance(error, SystemExit)
        raise ConfigError(f"{where}: the {noun} does not import: {describe_error(error)}{fix}") from error
    return module


def describe_error(error: BaseException) -> str:
    traceback.print_exception(error)  # whole, in the log
    return f"{type(error).__name__}: {error}"[:300].encode(errors="backslashreplace").decode()


def raised_at(error: BaseException, file: str) -> str:
    """The file, and the last of its lines that the error passed through."""
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    return f"{file}, line {lines[-1]}" if lines else file
