"""The file in which a swarm's founder keeps the secret that it has made."""

import hashlib
import secrets
from pathlib import Path

from shoal._base import cache_folder, write_atomically


def make_secret(path: Path) -> None:
    """Only this user can read the file, or list its folder."""
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    write_atomically(path, f"{secrets.token_hex(32)}\n".encode(), 0o600)


def strategy_secret_file(run_id: str) -> Path:
    """One for each working directory and `run_id`, so that an invitation to one project opens no other.

    It is not in the working directory, from which it might be committed or uploaded.
    """
    name = hashlib.sha256(repr((str(Path.cwd()), run_id)).encode()).hexdigest()[:16]
    return cache_folder() / "swarms" / f"lightning-{name}" / "secret"
