"""Fills in the template of a run or a sweep, and writes the page."""

import contextlib
import time
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2

from shoal._base import OutputKind, expand, visible
from shoal._runs import open_bucket, open_for_reading, url_of
from shoal.cli._output_file import explaining_failures
from shoal.cli._report.run_page import describe_run
from shoal.cli._report.sweep_page import describe_sweep
from shoal.cli._times import date, seconds
from shoal.cli._trial_table import shown

_NAME, _ADVICE = "report.html", "Give --output another file."
_REPORT = OutputKind("a report", r"\s*<!DOCTYPE html>.*?<title>[^<]* · Shoal</title>".encode())


def run(directory: str, output: Path | None) -> None:
    with contextlib.ExitStack() as stack:
        is_sweep = (expand(directory) / "sweep.json").is_file()
        found = None if is_sweep else stack.enter_context(open_for_reading(directory))
        location = found.location if found else str(expand(directory).absolute())
        target = f"{location}/{_NAME}" if output is None else str(expand(output))
        bucket = open_bucket(location) if output is None and url_of(location) else None
        with explaining_failures(target, _ADVICE):
            _REPORT.check_content(target, bucket.read(_NAME) or b"") if bucket else _REPORT.check(Path(target))
        page = _render("run", describe_run(found)) if found else _render("sweep", describe_sweep(directory))
        # The page quotes samples, which may be private.
        mode = found.samples.stat().st_mode & 0o666 if found and found.samples.is_dir() else 0o666
    with explaining_failures(target, _ADVICE):
        bucket.write(_NAME, page) if bucket else _REPORT.write(Path(target), page, mode)
    print(f"The report is in {visible(target)}")


def _render(kind: str, facts: Any) -> bytes:
    templates = jinja2.Environment(
        loader=jinja2.FunctionLoader(lambda name: (files(__package__) / name).read_text("utf-8")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: visible(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"shown": shown, "duration": seconds, "date": date}
    written = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime())
    return templates.get_template(f"{kind}.html").render(page=facts, written=written).encode(errors="backslashreplace")
