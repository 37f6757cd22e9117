"""`shoal grpo`."""

from pathlib import Path
from typing import Any

from shoal.cli._progress import Display
from shoal.cli._text import counted
from shoal.recipes import AnyJob, GRPOConfig, GRPODriver, load_config

_LEFT_OUT = ("failed", "unscored")


def run(config: Path | None, **flags: Any) -> None:
    settings = load_config(GRPOConfig, config, flags)
    with _Display() as display:
        GRPODriver().run(settings, display)


class _Display(Display):
    def _plan(self, job: AnyJob) -> str:
        config, prompts = job.config, len(job.rows)
        layout = f", with {counted(config.samplers, 'sampler')}" if config.samplers else ""
        return (
            f"{counted(prompts, 'prompt')}: {counted(job.steps, 'step')} of {min(config.batch_size, prompts)} x "
            f"{config.group_size} completions of up to {counted(config.max_new_tokens, 'token')}{layout}"
        )

    def _figures(self, metrics: dict[str, Any]) -> str:
        left_out = "".join(f"  {metrics[name]:,} {name}" for name in _LEFT_OUT if metrics[name])
        return f"reward {metrics['reward']:.3f}{left_out}  length {metrics['length']:.0f}"

    def _held_out(self, metrics: dict[str, Any], prefix: str) -> tuple[str, str] | None:
        if (reward := metrics.get(f"{prefix}reward")) is None:
            return None
        parts = [f"{spec.name} {metrics[f'{prefix}reward/{spec.name}']:.3f}" for spec in self._job.config.rewards]
        text = f"{reward:.3f}" + (f" ({', '.join(parts)})" if len(parts) > 1 else "")
        counts = {name: count for name in _LEFT_OUT if (count := metrics[prefix + name])}
        total = len(self._job.held_out or ())
        return "reward", text + "".join(f", with {count:,} of {total:,} {name}" for name, count in counts.items())
