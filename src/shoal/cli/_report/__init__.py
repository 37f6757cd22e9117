"""`shoal report`: one page, with no script in it and nothing to fetch."""

import time
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2

from shoal._base.files import write_atomically
from shoal._base.paths import expand
from shoal.cli._report.runs import describe_run
from shoal.cli._report.sweeps import describe_sweep
from shoal.cli._text import duration, visible
from shoal.cli._trials import shown
from shoal.errors import RunDirectoryError, StorageError
from shoal.train._stored.bucket import Bucket, url_of
from shoal.train._stored.directory import reading

_NAME = "report.html"


def run(directory: str, output: Path | None) -> None:
    if (expand(directory) / "sweep.json").is_file():
        page, location = _render("sweep", describe_sweep(directory)), str(expand(directory).absolute())
    else:
        with reading(directory) as found:
            page, location = _render("run", describe_run(found)), found.location
    target = f"{location}/{_NAME}" if output is None else str(expand(output))
    try:
        if output is None and url_of(location):
            Bucket(location).write(_NAME, page)
        else:
            write_atomically(Path(target), page)
    except (OSError, ValueError, StorageError) as error:
        reason = getattr(error, "strerror", None) or error
        raise RunDirectoryError(f"Cannot write {target}: {reason}. Give --output another file.") from error
    print(f"The report is in {visible(target)}")


def _render(kind: str, facts: Any) -> bytes:
    templates = jinja2.Environment(
        loader=jinja2.FunctionLoader(lambda name: (files(__name__) / name).read_text("utf-8")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: visible(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"shown": shown, "duration": lambda s: f"{s:.2f} s" if s < 60 else duration(s)}
    written = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime())
    return templates.get_template(f"{kind}.html").render(page=facts, written=written).encode(errors="backslashreplace")
