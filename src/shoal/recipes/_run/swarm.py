"""What `--swarm` adds to a run's driver: the secret, what peers must agree on, and the line that invites them."""

import contextlib
import dataclasses
import json
import logging
import os
import secrets
import shlex
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from shoal._base import cache_folder, expand, require
from shoal._runs import Facts, RunDirectory, url_of
from shoal.cluster import Cluster
from shoal.errors import ClusterError, ConfigError, RunDirectoryError
from shoal.recipes._parse_settings import flag, settings_of
from shoal.recipes._run.config import DataConfig, TrainConfig
from shoal.recipes._run.job import Job
from shoal.recipes._run.same_run import RunIdentity

if TYPE_CHECKING:
    from shoal.swarm import PeerService

_VARIABLE = "SHOAL_SWARM_SECRET"
_SECRET_LENGTHS = range(16, 1025)
_ROUND_SETTINGS = ("swarm_steps", "swarm_lr", "swarm_momentum")

_log = logging.getLogger("shoal")


@dataclasses.dataclass(frozen=True)
class Member:
    """This run as one peer of a swarm."""

    service: "PeerService"
    secret_file: Path | None
    trained: threading.Event
    is_newcomer: bool
    seed: int

    def enter(self, job: Job, given: TrainConfig, weights: str, code: Facts, say: Callable[[str], None]) -> Job:
        """Join the peers if they train the same thing, and `say` how others can. `code` is that of a user's recipe."""
        from shoal.swarm import RoundConfig

        config = job.config
        agreed = config.identity() | {name: getattr(config, name) for name in ("warmup_steps", *_ROUND_SETTINGS)}
        del agreed["batch_size"]  # a slow peer may want a smaller one
        facts = {"the command": f"shoal {job.recipe}", "--model": f"weights {weights[:12]}", "--steps": job.steps}
        for name, fact in code.items():
            facts[f"the recipe's {name.removeprefix('own/')}"] = f"{fact.shown} ({fact.value[:8]})"
        if job.scope.tokens:
            facts["the tokens whose embeddings LoRA trains"] = str(list(job.scope.tokens))
        rounds = (config.swarm_steps, config.swarm_lr, config.swarm_momentum)
        plan = RoundConfig(job.steps, *rounds, config.swarm_min_peers, config.swarm_wait, config.swarm_timeout)
        facts |= {flag(name): value for name, value in agreed.items()}
        self.service.enter(plan, facts, needs_company=self.is_newcomer)
        say(self._invitation(job, given, {*agreed, *settings_of(DataConfig), "batch_size", "swarm_wait"}, bool(code)))
        return dataclasses.replace(job, peer=self.service.address, seed=self.seed)

    def wait_for_other_peers(self) -> None:
        """After training, stay until slower peers have fetched the final weights."""
        self.trained.set()
        self.service.wait_for_other_peers()

    def _invitation(self, job: Job, given: TrainConfig, names: set[str], is_users: bool) -> str:
        """The command that joins this swarm, or for a user's recipe, which has no command, the call."""
        settings = {"swarm": ",".join(self.service.links.addresses), "steps": job.steps}
        for name, setting in settings_of(type(given)).items():
            if name in names and getattr(given, name) != setting.default:
                settings[name] = given.recorded().get(name)
        if self.secret_file is None:
            how = f"With the same {_VARIABLE}"
        else:
            how = f"With a private copy of {self.secret_file} named swarm.secret"
            settings["swarm_secret_file"] = "swarm.secret"
        settings["out"] = "runs/peer"
        if is_users:
            line = f"run_recipe(recipe, {', '.join(f'{name}={value!r}' for name, value in settings.items())})"
        else:
            line = shlex.join(["shoal", job.recipe, *(word for pair in settings.items() for word in _words(*pair))])
        return f"{how}, others can join with:\n  {line}"


@contextlib.contextmanager
def reached(config: Any, directory: RunDirectory, cluster: Cluster, earlier: RunIdentity | None) -> Iterator[Member]:
    """Listen, and connect to the swarm. Call it before anything slow, so that a bad address is refused at once."""
    require("hivemind", "swarm")
    listen = _host_and_port("--swarm-listen", config.swarm_listen or "0", "0.0.0.0")
    announce = None if config.swarm_announce is None else _host_and_port("--swarm-announce", config.swarm_announce, "")
    folder, founds = directory.path / "swarm", config.swarm == "new"
    if url_of(directory.location):  # its local copy is removed at every stop
        folder = cache_folder() / "swarms" / directory.path.name
    secret, secret_file = _secret(config, folder / "secret", may_make=founds)

    from shoal.swarm import PeerService, addresses, has_met_peers

    given = [] if founds else addresses("--swarm", config.swarm, of_peers=True)
    if not (founds or given):
        raise ConfigError(f"--swarm must be new, or a peer's address, not {config.swarm!r}.")

    trained = threading.Event()

    def tell(event: str, text: str, warning: bool) -> None:
        if trained.is_set():
            directory.tell(event, text, warning)
        else:  # also before the controller has started
            directory.pending_events.put((event, text, warning))

    with PeerService(folder, tell, config.swarm_timeout, cluster.runtime.host) as service:
        service.open(secret, listen, announce)
        silent = ", ".join(service.reach(given))
        if service.has_reached_any:
            if silent:
                _log.warning("Joined the swarm, but cannot reach %s.", silent)
        elif silent and earlier is None:
            fix = "Check that the peer is running, and that its port is open to this machine."
            raise ClusterError(f"Cannot reach the swarm at {silent}. {fix}")
        elif silent or has_met_peers(folder):
            _log.warning("Cannot reach %s. This peer goes on, and keeps trying.", silent or "the peers that it knew")
        seed = secrets.randbits(63) if earlier is None or earlier.seed is None else earlier.seed
        yield Member(service, secret_file, trained, is_newcomer=not founds and earlier is None, seed=seed)


def _secret(config: TrainConfig, own: Path, *, may_make: bool) -> tuple[str, Path | None]:
    path = None
    if config.swarm_secret_file is None and (secret := os.environ.get(_VARIABLE, "")):
        where = _VARIABLE
    else:
        path = own if config.swarm_secret_file is None else expand(config.swarm_secret_file)
        if path == own and not own.exists():
            if not may_make:
                raise ConfigError(f"Joining a swarm needs its secret. Give --swarm-secret-file, or set {_VARIABLE}.")
            _make_secret(own)
        secret, where = _read_secret(path), str(path)
    if len(secret := secret.strip()) not in _SECRET_LENGTHS or not secret.isprintable():
        fix = "Copy the founder's. To make one: openssl rand -hex 32"
        raise ConfigError(f"The secret in {where} must be one line of 16 to 1,024 characters. {fix}")
    return secret, path


def _make_secret(path: Path) -> None:
    from shoal.swarm import has_met_peers, make_secret

    if has_met_peers(path.parent):
        raise ConfigError(
            "This run's peers share a secret that it has not kept, and a new one would lock them out. Give "
            f"--swarm-secret-file, or set {_VARIABLE}."
        )
    try:
        make_secret(path)
    except OSError as error:
        raise RunDirectoryError(f"Cannot write {path}: {error.strerror}.") from error


def _read_secret(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data, mode = file.read(8 * _SECRET_LENGTHS.stop), os.fstat(file.fileno()).st_mode
        secret = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise ConfigError(f"Cannot read the secret in {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise ConfigError(f"The secret in {path} is not text. Copy the founder's file again.") from None
    if mode & 0o044:
        _log.warning("Other users can read the secret in %s. Run: chmod 600 %s", path, shlex.quote(str(path)))
    return secret


def _host_and_port(name: str, text: str, default_host: str) -> tuple[str, int]:
    """Port 0 stands for any free port."""
    place = f":{text}" if (text := text.strip()).isdecimal() else text
    with contextlib.suppress(ValueError):
        url = urlsplit(f"//{place}")
        if url.netloc == place and url.username is None and (host := url.hostname or default_host):
            return host, url.port or 0
    raise ConfigError(f"{name} must be like 192.0.2.1, 192.0.2.1:31337 or [2001:db8::1]:31337, not {text!r}.")


def _words(name: str, value: Any) -> list[str]:
    if isinstance(value, list):
        return [word for one in value for word in _words(name, one)]
    if isinstance(value, bool):
        return [flag(name if value else f"no_{name}")]
    return [f"{flag(name)}={value}"] if str(value).startswith("-") else [flag(name), str(value)]
