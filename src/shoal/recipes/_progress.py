"""Shows a run's progress: a live bar on a terminal, one changing line in a notebook, and plain lines elsewhere."""

import contextlib
import shlex
import statistics
import threading
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rich.progress import BarColumn, Progress

from shoal._base import Screen, counted, duration, kept_exports
from shoal._runs import Callback, Checkpoint, Result
from shoal.recipes._rollouts import RolloutConfig
from shoal.recipes._run import Job, Publisher, best_step

_SHOWN_EVENTS = {"regrouped", "checkpoint", "checkpoint_stored", "storage_back", "rescaled", "worker_draining"}
_SHOWN_EVENTS |= {"peer_joined", "peer_left", "round", "fetching", "reference"}
_LEFT_OUT = ("failed", "unscored")
_WINDOW_STEPS = 20
_LINE_EVERY_S = 1.0
_READING_EVERY_S = 10.0


class Display(Callback):
    def __init__(self, screen: Screen) -> None:
        self._screen = screen
        self._bar: Progress | None = None
        self._recent: deque[dict[str, Any]] = deque(maxlen=_WINDOW_STEPS)
        self._printed_at = time.monotonic()
        self.has_started = False

    def reading(self, name: str, rows: int) -> None:
        if self._is_due(_READING_EVERY_S):
            self.say(f"Reading {name}: {rows:,} rows so far.")

    @contextlib.contextmanager
    def training(self, job: Job, publisher: Publisher) -> Iterator[Callback]:
        self.job, self._publisher, self.has_started = job, publisher, True
        config, console = job.config, self._screen.console
        if job.start == job.steps:
            self.say(f"This run has done its {counted(job.steps, 'step')}, so nothing more is trained.")
        else:
            lora = f" with LoRA of rank {config.lora}" if config.lora else ""
            self.say(f"Fine-tuning {config.model}{lora} on {_plan(job)}, {config.device}, {job.dtype}.")
        # A bar replaces sys.stdout while it lasts, which is not safe for a thread to do.
        if console.is_interactive and not console.quiet and threading.current_thread() is threading.main_thread():
            self._bar = Progress(BarColumn(bar_width=None), "{task.description}", console=console, expand=True)
            self._task = self._bar.add_task("starting workers", total=job.steps, completed=job.start)
            self._screen.warn_above_live_display()
        with self._bar or contextlib.nullcontext():
            yield self

    def say(self, text: str) -> None:
        self._screen.say(text)

    def on_event(self, event: dict[str, Any]) -> None:
        if event["event"] in _SHOWN_EVENTS:
            self.say(event["message"])

    def on_report(self, metrics: dict[str, Any], checkpoint: Checkpoint | None) -> None:
        step, prefix = metrics["step"], self.job.eval_prefix
        if step > self.job.start and "seconds" in metrics:  # Any other report only adds an evaluation.
            self._show_held_out(metrics, f"initial_{prefix}", "before training")
            self._show_step(metrics)
        self._show_held_out(metrics, prefix, f"after step {step}")

    def on_end(self, result: Result) -> None:
        if self._bar is not None:
            self._bar.stop()
        if (where := self._publisher.model) is not None:
            if kept_exports(model := Path(where)):
                self.say(f"Earlier exports are in {model.with_name('exports')}. Delete those that nothing is based on.")
            if self.job.config.keep_best and (best := best_step(result.history, *self.job.best_by)):
                command = f"shoal export {shlex.quote(result.path)} --step best --to DIR"
                self.say(
                    f"The best step is {best[0]}, with {self.job.best_by[0]} {best[1]:.4f}. To export it:\n  {command}"
                )
            self.say(f"{'Done. ' if result.error is None else ''}The model is in {where}")
        elif result.error is None:
            saved = "before the first checkpoint" if result.checkpoint is None else f"at {result.checkpoint.path}"
            self.say(f"Stopped {saved}. The same command resumes.")

    def _show_step(self, metrics: dict[str, Any]) -> None:
        self._recent.append(metrics)
        step, total = metrics["step"], self.job.steps
        seconds = max(sum(row["seconds"] for row in self._recent), 1e-9)
        if isinstance(self.job.config, RolloutConfig):
            left_out = "".join(f"  {metrics[name]:,} {name}" for name in _LEFT_OUT if metrics.get(name))
            aim = "reward" if "reward" in vars(self.job.config) else "loss"
            turns = f"  turns {metrics['turns']:.1f}" if "turns" in metrics else ""
            figures = f"{aim} {metrics[aim]:.3f}{left_out}  length {metrics['length']:.0f}{turns}"
        else:
            figures = f"loss {metrics['loss']:.4f}" + _preferred(metrics, "", "  accuracy {:.0%}")
        tokens = sum(row.get("tokens", 0) for row in self._recent)  # a recipe with its own batches may not count them
        speed = f"{tokens / seconds:,.0f} tokens/s  " if "tokens" in metrics else ""
        if shares := [row["matrix_share"] for row in self._recent if "matrix_share" in row]:
            speed += f"{statistics.median(shares):.0%} of the matrix limit  "
        line = (
            f"step {step}/{total}  {figures}  {speed}"
            f"{counted(metrics['workers'], 'worker')}  {duration(seconds / len(self._recent) * (total - step))} left"
        )
        if self._bar is not None:
            self._bar.update(self._task, completed=step, description=line)
        elif self._is_due(_LINE_EVERY_S) or len(self._recent) == 1 or step == total:
            self._screen.say_status(line)

    def _show_held_out(self, metrics: dict[str, Any], prefix: str, when: str) -> None:
        if (loss := metrics.get(f"{prefix}loss")) is not None:
            self.say(f"Held-out loss {when}: {loss:.4f}" + _preferred(metrics, prefix, ", with an accuracy of {:.0%}"))
        if isinstance(self.job.config, RolloutConfig) and (reward := metrics.get(f"{prefix}reward")) is not None:
            start = f"{prefix}reward/"
            parts = [f"{key.removeprefix(start)} {one:.3f}" for key, one in metrics.items() if key.startswith(start)]
            text = f"{reward:.3f}" + (f" ({', '.join(parts)})" if len(parts) > 1 else "")
            for name in _LEFT_OUT:
                if count := metrics[prefix + name]:
                    text += f", with {count:,} of {len(self.job.held_out or ()):,} {name}"
            self.say(f"Held-out reward {when}: {text}")

    def _is_due(self, interval: float) -> bool:
        if due := time.monotonic() - self._printed_at >= interval:
            self._printed_at = time.monotonic()
        return due


def _preferred(metrics: dict[str, Any], prefix: str, form: str) -> str:
    """The share of pairs whose chosen answer has gained more than the rejected one, if the recipe has such."""
    return "" if (share := metrics.get(f"{prefix}reward_accuracy")) is None else form.format(share)


def _plan(job: Job) -> str:
    config, summary, steps = job.config, job.rows.summary, counted(job.steps, "step")
    batch = min(config.batch_size, summary.rows)
    if not isinstance(config, RolloutConfig):
        tokens = f"{summary.target_tokens:,} of {summary.tokens:,} tokens trained"
        return f"{counted(summary.rows, 'row')} ({tokens}): {steps} of {counted(batch, 'row')}"
    samplers = f", with {counted(config.samplers, 'sampler')}" if config.samplers else ""
    kind = f"episodes of up to {counted(config.max_turns, 'turn')}, each" if config.max_turns else "completions"
    completions = f"{batch} x {config.group_size} {kind} of up to {counted(config.max_new_tokens or 0, 'token')}"
    return f"{counted(summary.rows, 'prompt')}: {steps} of {completions}{samplers}"
