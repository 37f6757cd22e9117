"""The file in which a swarm's founder keeps the secret that it has made."""

import hashlib
import os
import secrets
from pathlib import Path

from shoal._base import cache_folder, write_atomically
from shoal.errors import ConfigError


def make_secret(path: Path) -> None:
    """Only this user can read the file, or list its folder."""
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    write_atomically(path, f"{secrets.token_hex(32)}\n".encode(), 0o600)


def strategy_secret(given: object, run_id: str, *, founds: bool, exposed: bool) -> tuple[str | None, Path | None]:
    """A `HivemindStrategy`'s secret, and the file that it is in if it was made here.

    There is a file for each working directory and `run_id`, so that an invitation to one project opens no other. It is
    not in the working directory, from which it might be committed or uploaded.
    """
    if given is False:
        return None, None
    if not isinstance(given, str | None):
        raise ConfigError(f"secret must be text, not a {type(given).__name__}.")
    if (secret := (given or os.environ.get("SHOAL_SWARM_SECRET", "")).strip()) or not exposed:
        return secret or None, None
    name = hashlib.sha256(repr((str(Path.cwd()), run_id)).encode()).hexdigest()[:16]
    path = cache_folder() / "swarms" / f"lightning-{name}" / "secret"
    if not founds:
        own = f" If this peer founded the swarm, it is in {path}." if os.path.exists(path) else ""  # noqa: PTH110
        raise ConfigError(
            f"Joining a swarm needs its secret. Set SHOAL_SWARM_SECRET to the first peer's, or give secret=.{own}"
        )
    try:
        if not (path.exists() and path.read_text().strip()):
            make_secret(path)
        return path.read_text().strip(), path
    except OSError as error:
        fix = "Set SHOAL_SWARM_SECRET, as from `openssl rand -hex 32`."
        raise ConfigError(f"Cannot keep the swarm's secret in {path}: {error.strerror}. {fix}") from None
