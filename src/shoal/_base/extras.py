"""What to say when an optional dependency is missing."""

from importlib.util import find_spec

from shoal.errors import ConfigError


def install_line(extra: str) -> str:
    return f"Install Shoal with its `{extra}` extra: 'shoal[{extra}]'."


def require(module: str, extra: str) -> None:
    """Raises an error that names the extra if a module is not installed. It does not import the module."""
    if find_spec(module) is None:
        raise ConfigError(f"{module} is not installed. {install_line(extra)}")
