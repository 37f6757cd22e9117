"""What a worker records of each step: its metrics, its saved samples, and signs that the run is learning nothing."""

import collections
import json
import math
from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from shoal._base import counted
from shoal._data import PromptRow
from shoal.errors import DataError
from shoal.rollouts._episodes import Episode, Group, Score
from shoal.rollouts._scoring import mean, reported_rewards, total_rewards, with_observation
from shoal.rollouts._settings import RolloutSettings
from shoal.train import Samples, Step, Turn, send_to_controller

_RECENT_STEPS, _ENOUGH_GROUPS = 5, 8
_MOST_WARNINGS = 5
_LEFT_OUT = (
    "Such samples are left out of training, and counted as `failed`. "
    "In reported rewards they count as 0, or as the reward's worst value if that is worse."
)
_WARNINGS = {
    "reward_failed": "The reward {}. " + _LEFT_OUT,
    "episode_failed": "An episode failed: {}. " + _LEFT_OUT,
    "tool_raised": "The tool {}. The model is told of such errors, which are counted as `tool_errors`.",
}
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
        self._idle_steps, self._has_called_well = 0, False

    def sampled(
        self, turn: Turn, groups: list[Group], rewards: Values, advantages: Values, staleness: list[int]
    ) -> None:
        episodes = [one for group in groups for one in group.episodes]
        drawn = sum(len(one.logprobs) for one in episodes) or math.nan
        self._figures = {
            **self._outcomes(groups, rewards),
            "entropy": sum(one.entropy for one in episodes) / drawn,
            "staleness": mean(staleness),
            "idle_groups": mean(not any(group) for group in advantages),
            "tokens": sum(len(one.tokens) for one in episodes) + sum(len(one.episodes[0].prompt) for one in groups),
        }
        if turn.index % self._settings.config.iterations == 0 or any(turn.index in one.versions for one in episodes):
            self._save(turn, f"step-{turn.index + 1:08d}", groups, rewards, advantages)
        self._check_failures(turn, groups)
        steps = self._idle_steps + 1 if self._figures["idle_groups"] == 1 else 0
        if steps and (steps == min(_RECENT_STEPS, self._settings.steps) or steps % 100 == 0):
            cause = (
                "all the completions of each prompt have had equal rewards, or none. Read them in samples/. An easier "
                "task, partial credit, or a higher --group-size, --temperature or --max-new-tokens may make them "
                "differ."
            )
            if self._settings.config.drop_truncated and self._figures["truncated"] == 1:
                cause = "--drop-truncated has left out every completion. Raise --max-new-tokens."
            turn.warn("nothing_learnt", f"Nothing is being learnt: for {counted(steps, 'step')}, {cause}")

    def timed(self, groups: list[Group], waited: float, publishing: float) -> None:
        loading = max(one.weights_seconds for group in groups for one in group.episodes)
        self._figures |= {"sample_seconds": round(waited, 6), "weights_seconds": round(publishing + loading, 6)}

    def computed(self, rows: list[ComputedRow]) -> None:
        tokens = sum(row.tokens for row in rows) or math.nan
        for name in dict.fromkeys(["logprob_gap", *(name for row in rows for name in row.sums)]):
            self._figures[name] = sum(row.sums.get(name, 0.0) for row in rows) / tokens
        self._figures["logprob_gap_max"] = max((row.largest_gap for row in rows), default=math.nan)

    def evaluated(self, turn: Turn, groups: list[Group]) -> None:
        rewards = [total_rewards(group.scores, self._settings.rewards) for group in groups]
        prefix, initial = self._settings.eval_prefix, "" if turn.index else "initial_"
        outcomes = self._outcomes(groups, rewards)
        if self._settings.load_teacher is not None:
            pairs = (zip(one.logprobs, one.reference, strict=True) for group in groups for one in group.episodes)
            outcomes["loss"] = mean(own - teachers for tokens in pairs for own, teachers in tokens)
        figures = {initial + prefix + name: value for name, value in outcomes.items()}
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
        outcomes = {
            "length": mean(len(one.logprobs) for one in episodes),
            "truncated": mean(one.truncated for one in episodes),
            "failed": failed,
        }
        if turns := [one.turns for one in episodes if one.turns is not None]:
            outcomes |= {
                "turns": mean(one.count for one in turns),
                "tool_calls": mean(one.tool_calls for one in turns),
                "tool_errors": sum(one.tool_errors for one in turns),
            }
        if not self._settings.rewards:
            return outcomes
        reported = reported_rewards([group.scores for group in groups], self._settings.rewards)
        if self._settings.environment and math.isnan(reported[name := f"reward/{self._settings.rewards[-1].name}"]):
            del reported[name]  # It has no reward of its own.
        return {
            **reported,
            **{f"logged/{name}": mean(score.logged.get(name) for score in scores) for name in logged},
            **outcomes,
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
                    "prompt": with_observation(row.prompt, episode.turns.observation) if episode.turns else row.prompt,
                    "completion": score.text,
                    "answer": row.answer,
                    "reward": reward,
                    "rewards": dict(zip(names, score.parts, strict=True)),
                    "advantage": advantage,
                    "tokens": len(episode.tokens),
                    "truncated": episode.truncated,
                    "version": min(episode.versions, default=None),
                    "error": score.error,
                }
                if episode.turns is not None:
                    line["transcript"] = episode.turns.messages
                if score.extra:
                    line["extra"] = {column: json.loads(value) for column, value in score.extra.items()}
                lines.append(json.dumps(line, ensure_ascii=False, default=str).translate(_LINE_BREAKS) + "\n")
        if lines and turn.rank == 0:
            send_to_controller(Samples(f"{name}.jsonl", "".join(lines).encode(errors="backslashreplace")))

    def _check_failures(self, turn: Turn, groups: list[Group]) -> None:
        failures, turns = _failures(groups), [one.turns for group in groups for one in group.episodes if one.turns]
        self._has_called_well |= any(one.tool_calls > one.tool_errors for one in turns)
        if self._has_called_well:  # Otherwise a tool that raises `ValueError` may be broken, and not the model wrong.
            failures = collections.Counter({key: count for key, count in failures.items() if key[0] != "tool_raised"})
        self._recent = {step: one for step, one in self._recent.items() if 0 < turn.index - step < _RECENT_STEPS}
        self._recent[turn.index] = failures.total(), sum(len(group.scores) for group in groups)
        failed, total = map(sum, zip(*self._recent.values(), strict=True))
        # A new process has seen few samples, and one bad row among them must not stop the run.
        has_many_samples = total >= _ENOUGH_GROUPS * max(self._settings.config.group_size, 2)
        has_many_steps = len(self._recent) >= min(_RECENT_STEPS, self._settings.steps)
        if (has_many_samples or has_many_steps) and 2 * failed > total and failures:
            (kind, error), _ = failures.most_common(1)[0]
            hint = " To tell the model of its mistake, a tool can return a text." * (kind == "tool_raised")
            raise DataError(
                f"{'Rewards' if kind == 'reward_failed' else 'Episodes'} failed on most samples: {failed:,} of the "
                f"last {total:,}. Most often, {error}.{hint} Mend that, and the same command resumes the run."
            )
        self._warn_of_failures(turn, groups)

    def _warn_of_failures(self, turn: Turn, groups: list[Group]) -> None:
        for kind, error in _failures(groups):
            if error not in self._warned_of and len(self._warned_of) < _MOST_WARNINGS:
                self._warned_of.add(error)
                turn.warn(kind, _WARNINGS[kind].format(error))


def _failures(groups: list[Group]) -> collections.Counter[tuple[str, str]]:
    """By the name of its warning and its cause."""

    def failure(episode: Episode, score: Score) -> tuple[str, str] | None:
        if score.error is not None:
            return "reward_failed" if episode.error is None else "episode_failed", score.error
        return ("tool_raised", episode.turns.rejection) if episode.turns and episode.turns.rejection else None

    return collections.Counter(one for group in groups for one in map(failure, group.episodes, group.scores) if one)
