"""Reads paths as users type them, and finds folders and their files."""

import os
from pathlib import Path

from shoal.errors import ConfigError


def expand(path: str | Path) -> Path:
    """Expand `~`. An unknown `~user` stays as it is, as in a shell, where `Path.expanduser` would raise."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def absolute(path: str) -> str:
    """Returns the absolute path that a run records. It must be valid UTF-8, to be written in TOML and JSON."""
    whole = str(expand(path).absolute())
    try:
        whole.encode()
    except UnicodeEncodeError:
        raise ConfigError(f"The path {whole!a} is not valid UTF-8. Rename it, or choose another.") from None
    return whole


def model_folder(name: str, setting: str = "--model") -> Path | None:
    """The folder that a setting names, or None if it can only be a name on the Hub."""
    folder = expand(name)
    if folder.is_dir():
        return folder
    if folder.is_file():
        raise ConfigError(f"{setting} {name} is a file. Give the folder that holds the model.")
    if name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise ConfigError(f"{setting} {name} does not exist. Give a model's folder or its Hugging Face name.")
    return None


def cache_folder() -> Path:
    """Returns the folder for this machine's working copies of files that are stored elsewhere."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "shoal"


def files_in(folder: Path) -> list[str]:
    """Returns the sorted relative paths of all the files in a folder and its subfolders."""
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())
