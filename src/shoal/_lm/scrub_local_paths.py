"""People publish exports, so an export names no absolute path of the machine that made it."""

import contextlib
import json
import os
import re
from pathlib import Path
from typing import Any

from shoal._base import write_atomically

_SNAPSHOT = re.compile(r".*/models--([^/]+)/snapshots/([0-9a-f]{40})")
_PATH = re.compile(r"/[^/\n]+(/[^/\n]+)+/?")
_PATH_KEY = re.compile(r"(path|file|dir|folder|model|tower|encoder|tokenizer|checkpoint|name|data|dataset)s?$")
_VOCABULARIES = ("tokenizer.json", "tekken.json", "vocab.json", "added_tokens.json")
_CARD_BASE = re.compile(r"^base_model:\s+(?:- )?['\"]?(/[^'\"\n]+)", re.MULTILINE)
_CARD = """\
---
library_name: peft
pipeline_tag: text-generation
{base_model}tags:
- lora
---

A LoRA adapter for `{name}`{where}. Attach it to that model with peft's `PeftModel.from_pretrained`.
"""


def remove_local_paths(export: Path, source: Path, final: Path) -> None:
    """`export` holds a model that was trained from `source`, and is about to be moved to `final`."""
    for adapter in ("adapter", "."):  # An adapter may be exported alone.
        _name_base(export / adapter, source, final / adapter)
    if _SNAPSHOT.fullmatch(str(source)):
        return  # Its files are public already.
    found = {str(source), str(source.resolve())}
    for path in export.glob("**/*.json"):
        if path.name in _VOCABULARIES:
            continue
        if (config := _read_json(path)) != (cleaned := _without_paths(config, found)):
            write_config(path, cleaned)
    for path in export.glob("*.md"):
        text = before = path.read_bytes().decode(errors="surrogateescape")
        for one in sorted(filter(_PATH.fullmatch, {*found, *_CARD_BASE.findall(text)}), key=len, reverse=True):
            text = text.replace(one, Path(one).name)
        if text != before:
            path.write_bytes(text.encode(errors="surrogateescape"))


def _name_base(adapter: Path, base: Path, final: Path) -> None:
    if not (config := _read_json(adapter / "adapter_config.json")):
        return
    if (named := config.get("base_model_name_or_path")) and not Path(named).is_absolute():
        return  # It is a copy of an adapter that was exported before.
    if snapshot := _SNAPSHOT.fullmatch(str(base)):
        name, revision = snapshot[1].replace("--", "/"), snapshot[2]
        card = _CARD.format(base_model=f"base_model: {name}\n", name=name, where=f" at commit {revision}")
    else:
        (name, where), revision = _relative_path(base, final), None
        card = _CARD.format(base_model="", name=name, where=f", {where}")  # The Hub refuses a path as `base_model`.
    write_config(adapter / "adapter_config.json", config | {"base_model_name_or_path": name, "revision": revision})
    (adapter / "README.md").write_bytes(card.encode(errors="replace"))


def _relative_path(base: Path, adapter: Path) -> tuple[str, str]:
    """The path, and what it is relative to. It begins with a dot, so that it is never taken for a name on the Hub."""
    base, adapter = base.parent.resolve() / base.name, adapter.resolve()
    # From these, a relative path would spell out as much as an absolute one.
    too_high = {Path("/"), *Path(os.path.expanduser("~")).parents}  # noqa: PTH111
    with contextlib.suppress(FileNotFoundError):  # The working directory may have been deleted.
        if base.is_relative_to(here := Path.cwd()) and here not in too_high:  # peft looks for the base from there
            return f"./{base.relative_to(here)}", "a path from the folder in which the training was started"
    if Path(os.path.commonpath([base, adapter])) not in too_high:
        return os.path.relpath(base, adapter), "a path from the folder that this adapter was exported to"
    return f"./{base.name}", "the name of a local folder"


def _without_paths(value: Any, found: set[str], key: str = "") -> Any:
    """A setting keeps only the last part of its path. One that names a file goes, since loaders look in the folder."""
    if isinstance(value, list):
        return [_without_paths(one, found, key) for one in value]
    if isinstance(value, dict):
        cleaned = {name: _without_paths(one, found, name) for name, one in value.items()}
        return {name: one for name, one in cleaned.items() if one == value[name] or not name.endswith("_file")}
    if isinstance(value, str) and _PATH.fullmatch(value) and (_PATH_KEY.search(key) or value in found):
        found.add(value)
        return Path(value).name
    return value


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return None


def write_config(path: Path, value: Any) -> None:
    """Atomically, so that a failed export can be repeated. A config may hold Infinity, which msgspec would lose."""
    write_atomically(path, json.dumps(value, indent=2).encode() + b"\n")
