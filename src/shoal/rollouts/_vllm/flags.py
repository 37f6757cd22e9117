"""Reads `--sampler-url` and `--vllm-command`."""

import shlex
import shutil
import socket
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from shoal._base import absolute, expand
from shoal.errors import ConfigError


@dataclass(frozen=True)
class Command:
    """A server is started with `program`, then `serve` and Shoal's arguments, and then `arguments`."""

    program: list[str]
    arguments: list[str]

    def __str__(self) -> str:
        return shlex.join([*self.program, "serve", *self.arguments] if self.arguments else self.program)

    def check_exists(self) -> None:
        if shutil.which(self.program[0]) is None:
            raise ConfigError(
                f"There is no program {self.program[0]} on {socket.gethostname()}. Install vLLM, best in an "
                "environment of its own, and give the path of its `vllm` program as --vllm-command."
            )


def parse_vllm_command(text: str | None) -> Command:
    """It is split as a shell would split it, unless it is the path of a file."""
    text = "vllm" if text is None else text
    try:
        words = [text] if shutil.which(expand(text)) else shlex.split(text)
    except ValueError as error:
        raise ConfigError(f"--vllm-command cannot be split into words: {error}.") from None
    if not words:
        raise ConfigError("--vllm-command is empty. Give the path of the `vllm` program.")
    if "/" in words[0]:
        words[0] = absolute(words[0])
    if "serve" in words[1:]:
        place = words.index("serve", 1)
        return Command(words[:place], words[place + 1 :])
    return Command(words[:1], words[1:]) if Path(words[0]).name == "vllm" else Command(words, [])


def parse_server_url(text: str) -> str:
    """The server's address without a last slash or /v1. An error never repeats what may be a secret."""
    if any(sign in text for sign in "@?#"):
        raise ConfigError(
            "--sampler-url may have no user, password or query, since the run records it. Give the address alone, "
            "and put the server's API key in the variable VLLM_API_KEY."
        )
    try:
        url = urlsplit(text.strip())
        is_valid = url.scheme in ("http", "https") and bool(url.hostname) and url.port != 0 and " " not in url.netloc
    except ValueError:
        is_valid = False
    if not is_valid:
        raise ConfigError(f"--sampler-url {text!r} is not a server's address, such as http://127.0.0.1:8000.")
    return f"{url.scheme}://{url.netloc.lower()}{url.path.rstrip('/').removesuffix('/v1')}"
