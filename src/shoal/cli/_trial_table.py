"""A sweep's trials as a table: live on a terminal, and a line for each start and end elsewhere."""

import math
import time
from dataclasses import dataclass, field
from typing import Any

from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from shoal._base import Screen, counted, duration, visible
from shoal._runs import Callback, Checkpoint, last_value, value_of
from shoal.tune import ResultGrid, TrialResult, plain

_OTHER_LINES = 6  # how many lines of the terminal the live table leaves free


@dataclass
class Row:
    searched: dict[str, Any]
    state: str = "waiting"
    last: dict[str, Any] = field(default_factory=dict)
    value: float | None = None


class Trials:
    def __init__(self, grid: ResultGrid) -> None:
        self.metric, self._sign = grid.metric, -1 if grid.mode == "max" else 1
        self.rows: dict[str, Row] = {}
        for result in grid:
            self.add(result)

    def add(self, result: TrialResult) -> None:
        value = last_value(result.history, self.metric) if self.metric else None
        self.rows[result.trial_id] = Row(result.searched, result.state, result.metrics, value)

    def table(self, most: int | None = None) -> Table:
        """Running trials come first, and then the best."""
        rows = sorted(self.rows.copy().items(), key=lambda item: self._place(item[1]))
        names = list(dict.fromkeys(name for _, row in rows for name in row.searched))
        figures = [name for name in ("step", "workers") if name not in names and any(name in r.last for _, r in rows)]
        table = Table(box=None, pad_edge=False, caption_justify="left")
        for title in ("trial", "state", *names, *figures, *filter(None, [self.metric])):
            table.add_column(Text(visible(title)), overflow="fold")
        for trial, row in rows[:most]:
            cells = [trial, row.state, *map(row.searched.get, names), *map(row.last.get, figures)]
            table.add_row(*(Text(shown(cell)) for cell in cells + [row.value] * bool(self.metric)))
        if most is not None and len(rows) > most:
            table.caption = f"and {len(rows) - most:,} more"
        return table

    def _place(self, row: Row) -> tuple[bool, bool, float]:
        value = math.inf if row.value is None or math.isnan(row.value) else self._sign * row.value
        return row.state not in ("waiting", "running"), row.state != "finished", value


class SweepDisplay(Callback):
    def __init__(self, screen: Screen) -> None:
        self._screen = screen
        self._live: Live | None = None
        self._started = time.monotonic()
        self.planned: int | None = None
        """How many trials the sweep is to have, if there is a limit."""

    def close(self) -> None:
        if self._live is not None:
            self._live.stop()

    def on_start(self, path: str) -> None:
        self._trials, console = Trials(ResultGrid.from_path(path)), self._screen.console
        if console.is_interactive:
            self._live = Live(console=console, get_renderable=self._render, transient=True, refresh_per_second=2)
            self._live.start()
            self._screen.warn_above_live_display()

    def on_event(self, event: dict[str, Any]) -> None:
        if event["event"] == "sweep_started":
            self.planned = event["trials"]
            self._screen.say(event["message"])
        elif event["event"] == "trial_started":
            self._trials.rows[event["trial_id"]] = Row(event["config"])
            if self._live is None:
                settings = ", ".join(f"{name} = {shown(value)}" for name, value in event["config"].items())
                self._screen.say(f"{event['trial_id']} started{settings and ': '}{settings}")

    def on_report(self, metrics: dict[str, Any], checkpoint: Checkpoint | None) -> None:
        row = self._trials.rows[metrics["trial_id"]]
        row.state, row.last = "running", metrics
        if self._trials.metric and (value := value_of(metrics, self._trials.metric)) is not None:
            row.value = value

    def on_end(self, result: Any) -> None:
        self._trials.add(result)
        if self._live is None:
            value = self._trials.rows[result.trial_id].value
            figure = "" if value is None else f", with {self._trials.metric} {shown(value)}"
            self._screen.say(f"{result.trial_id} {result.state} at step {result.metrics.get('step', 0)}{figure}")

    def _render(self) -> Table:
        table = self._trials.table(max(self._screen.console.height - _OTHER_LINES, 1))
        done = sum(row.state in ("finished", "pruned", "failed") for row in self._trials.rows.copy().values())
        count = f"{done:,} of {self.planned:,} trials" if self.planned else counted(done, "trial")
        table.title, table.title_justify = f"{count} done, {duration(time.monotonic() - self._started)}", "left"
        return table


def print_table(grid: ResultGrid, most: int | None = None) -> None:
    console = Console(highlight=False)
    console.width = console.width if console.is_terminal else 1000
    with console.capture() as captured:
        console.print(Trials(grid).table(most))
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def shown(value: Any) -> str:
    return "" if value is None else f"{value:.4g}" if isinstance(value, float) else visible(str(plain(value)))
