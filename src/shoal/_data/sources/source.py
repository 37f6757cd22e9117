"""Reads a value of `--data` or `--eval-data`: what kind of source it names, and with which config, split and weight."""

import glob
import math
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import xxhash

from shoal._base import EXPORT_RECORD, absolute, expand
from shoal.errors import ConfigError

DATA_FILE = re.compile(r".+\.(jsonl?|ndjson|csv|tsv|parquet|pq|arrow)(\.gz)?", re.IGNORECASE)
"""The names of the files that are read from a folder."""

_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_URL = re.compile(r"[A-Za-z][\w+]+://")
_HUB_NAME = re.compile(r"(?P<name>\w[\w.-]*/\w[\w.-]*)(?:#(?P<revision>[\w./-]+))?")
_OTHER_FILE = re.compile(r".+\.(txt|xlsx?|zip|zst|xz|bz2|gz|md|py|toml)", re.IGNORECASE)
_HIDDEN = "..."
_KINDS = "a file, a folder, a glob, a URL, or a dataset on the Hub as OWNER/NAME[:CONFIG][:SPLIT]"


@dataclass(frozen=True)
class Source:
    """One source of rows. As text, it means the same from any working directory.

    Attributes:
        location: An absolute path or pattern, a URL, or a name on the Hub.
        parts: The config and the split of a dataset or a folder, or either one.
        revision: The branch, tag or commit on the Hub that was asked for.
    """

    kind: Literal["file", "folder", "glob", "url", "hub"]
    location: str
    parts: tuple[str, ...] = ()
    revision: str | None = None
    weight: float | None = None

    def __str__(self) -> str:
        return self.unweighted + ("" if self.weight is None else f"@{self.weight!r}".removesuffix(".0"))

    @property
    def unweighted(self) -> str:
        return ":".join([self.location + (f"#{self.revision}" if self.revision else ""), *self.parts])

    @property
    def shown(self) -> str:
        return shown_source(self.unweighted)

    @property
    def name(self) -> str:
        """A short name, for messages."""
        return self.shown if self.kind == "hub" else self.shown.rstrip("/").rpartition("/")[2]

    @property
    def key(self) -> str:
        """Under this, a run records the revision that it read. It holds no password, but differs with one."""
        return self.unweighted if self.kind == "hub" else xxhash.xxh3_64_hexdigest(os.fsencode(self.unweighted))


def parse_source(text: str, flag: str = "--data") -> Source:
    """A path that exists is never taken for anything else, whatever characters it has."""
    weight = None
    if not _exists(text) and (weighted := re.fullmatch(rf"(?s)(.+)@({_NUMBER})", text)):
        if flag != "--data":
            raise ConfigError(f"{flag} takes no weight, since each of its rows counts once. Remove @{weighted[2]}.")
        text, weight = weighted[1], float(weighted[2])
        if not 0 < weight < math.inf:
            raise ConfigError(f"The weight of {flag} {shown_source(text)} must be above 0, not {weighted[2]}.")
    text = text.removeprefix("file://")
    if _URL.match(text):
        if text.endswith(f"?{_HIDDEN}") or f"//{_HIDDEN}@" in text:
            raise ConfigError(f"A run does not record a URL's password or query. Give all of {text} again, as {flag}.")
        return Source("url", text, weight=weight)
    if _exists(text):
        return Source("folder" if expand(text).is_dir() else "file", absolute(text), weight=weight)
    for count in (1, 2):
        location, *parts = text.rsplit(":", count)
        if len(parts) == count and _exists(location) and expand(location).is_dir():
            return Source("folder", absolute(location), tuple(parts), weight=weight)
    name, *parts = text.split(":")
    # A mistyped path must not be sent to the Hub, where somebody's dataset may have that name.
    is_like_path = DATA_FILE.fullmatch(name) or _OTHER_FILE.fullmatch(name) or _exists(name.partition("/")[0])
    if (hub := _HUB_NAME.fullmatch(name)) and len(parts) <= 2 and not is_like_path:
        return Source("hub", hub["name"], tuple(parts), hub["revision"], weight)
    if glob.has_magic(text):
        here = "" if expand(text).is_absolute() else glob.escape(absolute(".")) + "/"
        return Source("glob", here + str(expand(text)), weight=weight)
    raise ConfigError(f"The data file {text:.200} does not exist. {flag} takes {_KINDS}.")


def share_of(text: str | None) -> float | None:
    """The share of the training rows that `--eval-data` holds out, if it is a number such as 0.05 or 5%."""
    if text is None or not (match := re.fullmatch(rf"\s*({_NUMBER})\s*(%?)\s*", text)) or _exists(text):
        return None
    if not 0 < (share := float(match[1]) / (100 if match[2] else 1)) < 1:
        raise ConfigError(f"--eval-data {text} must be a share between 0 and 1, such as 0.05, or else {_KINDS}.")
    return share


def shown_source(text: str) -> str:
    """Without a URL's password and query, which may be a secret."""
    if not re.match("https?://|s?ftp://", text, re.IGNORECASE):
        return text
    base, query, _ = text.partition("?")
    return re.sub(r"(?<=://)[^/]*@(?=[^/]*/)", f"{_HIDDEN}@", base, count=1) + (f"?{_HIDDEN}" if query else "")


def is_output(folder: Path) -> bool:
    """A run's directory or an export may lie among the data, and must not become data at a resume."""
    is_run = (folder / ".lock").exists() and any((folder / name).exists() for name in ("status.json", "sweep.json"))
    return is_run or (folder / EXPORT_RECORD).exists()


def _exists(path: str) -> bool:
    """Unlike `Path.exists`, this is false for a text that is too long to be a path."""
    return os.path.exists(expand(path))  # noqa: PTH110
