"""A run's progress: a live bar on a terminal, and plain lines elsewhere."""

import contextlib
import logging
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from shoal._base import kept_exports
from shoal._runs import Callback, Checkpoint, Result
from shoal.cli._text import counted, duration, visible
from shoal.recipes import AnyJob

_SHOWN_EVENTS = {"regrouped", "checkpoint", "checkpoint_stored", "storage_back", "rescaled", "worker_draining"}
_SHOWN_EVENTS |= {"peer_joined", "peer_left", "round", "fetching"}
_WINDOW_STEPS = 20
_LINE_EVERY_S = 1.0
_READING_EVERY_S = 10.0


class Screen(Callback):
    """Progress goes to standard output, and the warnings of the "shoal" logger to standard error."""

    def __init__(self) -> None:
        self._out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._err = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)
        self._handler = _Warnings(self._err)

    def __enter__(self) -> Self:
        logging.getLogger("shoal").addHandler(self._handler)
        return self

    def __exit__(self, *_: object) -> None:
        logging.getLogger("shoal").removeHandler(self._handler)

    def say(self, text: str) -> None:
        _print(self._out, text)

    def _warn_above(self) -> None:
        """For while something live is shown."""
        if self._err.is_terminal:
            self._handler.console = self._out


class Display(Screen):
    def __init__(self) -> None:
        super().__init__()
        self._bar: Progress | None = None
        self._recent: deque[dict[str, Any]] = deque(maxlen=_WINDOW_STEPS)
        self._printed_at = time.monotonic()
        self._model: str | None = None

    def reading(self, path: Path, rows: int) -> None:
        if self._is_due(_READING_EVERY_S):
            self.say(f"Reading {path.name}: {rows:,} rows so far.")

    @contextlib.contextmanager
    def training(self, job: AnyJob) -> Iterator[Callback]:
        self._job, config = job, job.config
        if job.start == job.steps:
            self.say(f"This run has done its {counted(job.steps, 'step')}, so nothing more is trained.")
        else:
            self.say(
                f"Fine-tuning {config.model}{f' with LoRA of rank {config.lora}' if config.lora else ''} on "
                f"{self._plan(job)}, {config.device}, {job.dtype}."
            )
        if not self._out.is_interactive:
            yield self
            return
        self._bar = Progress(
            BarColumn(bar_width=None), TextColumn("{task.description}"), console=self._out, expand=True
        )
        self._task = self._bar.add_task("starting workers", total=job.steps, completed=job.start)
        self._warn_above()
        with self._bar:
            yield self

    def invite(self, text: str) -> None:
        self.say(text)

    def published(self, model: str) -> None:
        self._model = model

    def already_finished(self, model: str) -> None:
        self.say(f"This run has already finished. The model is in {model}")

    def on_event(self, event: dict[str, Any]) -> None:
        if event["event"] in _SHOWN_EVENTS:
            self.say(event["message"])

    def on_report(self, metrics: dict[str, Any], checkpoint: Checkpoint | None) -> None:
        step, prefix = metrics["step"], self._job.eval_prefix
        if step > self._job.start and "seconds" in metrics:  # else it only adds an evaluation
            if before := self._held_out(metrics, f"initial_{prefix}"):
                self.say(f"Held-out {before[0]} before training: {before[1]}")
            self._show_step(metrics)
        if after := self._held_out(metrics, prefix):
            self.say(f"Held-out {after[0]} after step {step}: {after[1]}")

    def _show_step(self, metrics: dict[str, Any]) -> None:
        self._recent.append(metrics)
        step, total = metrics["step"], self._job.steps
        seconds = max(sum(row["seconds"] for row in self._recent), 1e-9)
        line = (
            f"step {step}/{total}  {self._figures(metrics)}  "
            f"{sum(row['tokens'] for row in self._recent) / seconds:,.0f} tokens/s  "
            f"{counted(metrics['workers'], 'worker')}  {duration(seconds / len(self._recent) * (total - step))} left"
        )
        if self._bar is not None:
            self._bar.update(self._task, completed=step, description=line)
        elif self._is_due(_LINE_EVERY_S) or len(self._recent) == 1 or step == total:
            self.say(line)

    def on_end(self, result: Result) -> None:
        if self._bar is not None:
            self._bar.stop()
        if self._model is not None:
            if kept_exports(model := Path(self._model)):
                self.say(f"Earlier exports are in {model.with_name('exports')}. Delete those that nothing is based on.")
            self.say(f"{'Done. ' if result.error is None else ''}The model is in {self._model}")
        elif result.error is None:
            saved = "before the first checkpoint" if result.checkpoint is None else f"at {result.checkpoint.path}"
            self.say(f"Stopped {saved}. The same command resumes.")

    def _plan(self, job: AnyJob) -> str:
        summary = job.rows.summary
        return (
            f"{counted(summary.rows, 'row')} ({summary.target_tokens:,} of {summary.tokens:,} tokens trained): "
            f"{counted(job.steps, 'step')} of {counted(min(job.config.batch_size, summary.rows), 'row')}"
        )

    def _figures(self, metrics: dict[str, Any]) -> str:
        return f"loss {metrics['loss']:.4f}"

    def _held_out(self, metrics: dict[str, Any], prefix: str) -> tuple[str, str] | None:
        """What was measured, and how it came out."""
        return ("loss", f"{metrics[f'{prefix}loss']:.4f}") if f"{prefix}loss" in metrics else None

    def _is_due(self, interval: float) -> bool:
        if due := time.monotonic() - self._printed_at >= interval:
            self._printed_at = time.monotonic()
        return due


class _Warnings(logging.Handler):
    def __init__(self, console: Console) -> None:
        super().__init__(logging.WARNING)
        self.console = console

    def emit(self, record: logging.LogRecord) -> None:
        _print(self.console, f"warning: {record.getMessage()}", "yellow")


def _print(console: Console, text: str, style: str | None = None) -> None:
    with contextlib.suppress(OSError):  # a closed terminal or pipe is no reason to stop training
        if console.is_terminal:
            console.print(visible(text), style=style)
        else:
            print(visible(text), file=console.file, flush=True)
