"""What a worker records of each step: its metrics, its saved samples, and signs that the run is learning nothing."""

import collections
import json
import math
from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from shoal._data import PromptRow
from shoal.errors import DataError
from shoal.rollouts._episodes import Group
from shoal.rollouts._scoring import mean, reported_rewards, total_rewards
from shoal.rollouts._settings import RolloutSettings
from shoal.train import Samples, Step, Turn, send_to_controller

_RECENT_STEPS, _ENOUGH_GROUPS = 5, 8
_MOST_WARNINGS = 5
# JSON allows these in a string, but many readers would break the line there.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}

Values = Sequence[Sequence[float | None]]
"""By group, and by episode."""


class ComputedRow(Struct):
    """What a worker found when it computed a row's loss. `proximal` is empty unless later steps will need it."""

    tokens: int
    sums: dict[str, float]
    largest_gap: float
    proximal: list[float]


class RolloutMetrics:
    def __init__(self, settings: RolloutSettings) -> None:
        self._settings = settings
        self._figures: dict[str, Any] = {}
        self._evaluations: dict[int, dict[str, Any]] = {}
        self._recent: dict[int, tuple[int, int]] = {}  # by step: the samples that failed, and all
        self._warned_of: set[str] = set()
        self._idle_steps = 0

    def sampled(
        self, turn: Turn, groups: list[Group], rewards: Values, advantages: Values, staleness: list[int], seconds: float
    ) -> None:
        episodes = [one for group in groups for one in group.episodes]
        drawn = sum(len(one.logprobs) for one in episodes)
        self._figures = {
            **self._outcomes(groups, rewards),
            "entropy": sum(one.entropy for one in episodes) / drawn,
            "staleness": mean(staleness),
            "idle_groups": mean(not any(group) for group in advantages),
            "tokens": sum(len(one.tokens) for one in episodes) + sum(len(group.request.prompt) for group in groups),
            "sample_seconds": round(seconds, 6),
        }
        if turn.index % self._settings.config.iterations == 0 or any(one.version == turn.index for one in episodes):
            self._save(turn, f"step-{turn.index + 1:08d}", groups, rewards, advantages)
        self._check_failures(turn, groups)
        steps = self._idle_steps + 1 if self._figures["idle_groups"] == 1 else 0
        if steps and (steps == min(_RECENT_STEPS, self._settings.steps) or steps % 100 == 0):
            turn.warn(
                "nothing_learnt",
                f"Nothing is being learnt: for {steps} step{'s' * (steps > 1)}, all the completions of each prompt "
                "have had equal rewards, or none. Read them in samples/. An easier task, partial credit, or a higher "
                "--group-size, --temperature or --max-new-tokens may make them differ.",
            )

    def computed(self, rows: list[ComputedRow]) -> None:
        tokens = sum(row.tokens for row in rows) or math.nan
        for name in dict.fromkeys(["logprob_gap", *(name for row in rows for name in row.sums)]):
            self._figures[name] = sum(row.sums.get(name, 0.0) for row in rows) / tokens
        self._figures["logprob_gap_max"] = max((row.largest_gap for row in rows), default=math.nan)

    def evaluated(self, turn: Turn, groups: list[Group]) -> None:
        rewards = [total_rewards(group.scores, self._settings.rewards) for group in groups]
        prefix, initial = self._settings.eval_prefix, "" if turn.index else "initial_"
        figures = {initial + prefix + name: value for name, value in self._outcomes(groups, rewards).items()}
        self._evaluations.setdefault(max(turn.index - 1, 0), {}).update(figures)
        self._save(turn, f"{prefix.removesuffix('_')}-{turn.index:08d}", groups, rewards, [[None]] * len(groups))
        self._warn_of_failures(turn, groups)

    def committed(self, step: Step) -> dict[str, Any]:
        """The step's metrics."""
        self._idle_steps = self._idle_steps + 1 if self._figures["idle_groups"] == 1 else 0
        return {"loss": step.loss if step.weight else 0.0, **self._figures, **self.take_evaluation(step.index)}

    def take_evaluation(self, index: int) -> dict[str, Any]:
        """The held-out metrics for the line of the step with this index."""
        return self._evaluations.pop(index, {})

    def _outcomes(self, groups: list[Group], rewards: Values) -> dict[str, Any]:
        scores = [score for group in groups for score in group.scores]
        episodes = [one for group in groups for one in group.episodes]
        failed = sum(score.error is not None for score in scores)
        logged = sorted({name for score in scores for name in score.logged})
        return {
            **reported_rewards([group.scores for group in groups], self._settings.rewards),
            **{f"logged/{name}": mean(score.logged.get(name) for score in scores) for name in logged},
            "length": mean(len(one.logprobs) for one in episodes),
            "truncated": mean(one.truncated for one in episodes),
            "failed": failed,
            "unscored": sum(reward is None for group in rewards for reward in group) - failed,
        }

    def _save(self, turn: Turn, name: str, groups: list[Group], rewards: Values, advantages: Values) -> None:
        """Saves before the commit, since rank 0 may die just after it. A step that is done again replaces its file."""
        lines = []
        names = [spec.name for spec in self._settings.rewards]
        for n, group in enumerate(groups[: self._settings.config.saved_prompts]):
            row = PromptRow.decode(group.request.row)
            for score, episode, reward, advantage in zip(
                group.scores, group.episodes, rewards[n], advantages[n], strict=True
            ):
                line = {
                    "row": group.request.index,
                    "prompt": row.prompt,
                    "completion": score.text,
                    "answer": row.answer,
                    "reward": reward,
                    "rewards": dict(zip(names, score.parts, strict=True)),
                    "advantage": advantage,
                    "tokens": len(episode.tokens),
                    "truncated": episode.truncated,
                    "version": episode.version,
                    "error": score.error,
                }
                if score.extra:
                    line["extra"] = {column: json.loads(value) for column, value in score.extra.items()}
                lines.append(json.dumps(line, ensure_ascii=False, default=str).translate(_LINE_BREAKS) + "\n")
        if lines and turn.rank == 0:
            send_to_controller(Samples(f"{name}.jsonl", "".join(lines).encode(errors="backslashreplace")))

    def _check_failures(self, turn: Turn, groups: list[Group]) -> None:
        self._recent = {step: one for step, one in self._recent.items() if 0 < turn.index - step < _RECENT_STEPS}
        self._recent[turn.index] = self._figures["failed"], sum(len(group.scores) for group in groups)
        failed, total = map(sum, zip(*self._recent.values(), strict=True))
        # A new process has seen few samples, and one bad row among them must not stop the run.
        has_many_samples = total >= _ENOUGH_GROUPS * self._settings.config.group_size
        has_many_steps = len(self._recent) >= min(_RECENT_STEPS, self._settings.steps)
        if (has_many_samples or has_many_steps) and 2 * failed > total and (errors := _errors(groups)):
            raise DataError(
                f"Rewards failed on most samples: {failed:,} of the last {total:,}. Most often, "
                f"{errors.most_common(1)[0][0]}. Mend that, and the same command resumes the run."
            )
        self._warn_of_failures(turn, groups)

    def _warn_of_failures(self, turn: Turn, groups: list[Group]) -> None:
        for error in _errors(groups):
            if error not in self._warned_of and len(self._warned_of) < _MOST_WARNINGS:
                self._warned_of.add(error)
                turn.warn(
                    "reward_failed",
                    f"The reward {error}. Such samples are left out of training, and counted as `failed`. "
                    "In reported rewards they count as 0, or as the reward's worst value if that is worse.",
                )


def _errors(groups: list[Group]) -> collections.Counter[str]:
    return collections.Counter(score.error for group in groups for score in group.scores if score.error)
