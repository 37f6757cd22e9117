"""The `shoal` command."""

from shoal.cli._main import main

__all__ = ["main"]
