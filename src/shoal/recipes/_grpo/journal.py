"""What a worker makes known of each step: its metrics, its samples, and signs that the run is in vain."""

import collections
import json
import math
from collections.abc import Iterable, Sequence
from typing import Any

from shoal._data import PromptRow
from shoal.errors import DataError
from shoal.recipes._grpo.groups import Group
from shoal.recipes._grpo.job import GRPOJob
from shoal.recipes._grpo.loss import Seen, rewards_of
from shoal.recipes._grpo.reported import mean, reported_rewards
from shoal.recipes._run import step_metrics
from shoal.train import Samples, Step, Turn, tell

_RECENT_STEPS, _ENOUGH_GROUPS = 5, 8
_FAILURES_TOLD = 5

Values = Sequence[Sequence[float | None]]
"""By group, and by completion."""


class Journal:
    def __init__(self, job: GRPOJob, batches_per_epoch: int) -> None:
        self._job, self._config, self._batches_per_epoch = job, job.config, batches_per_epoch
        self._specs = job.config.rewards
        self._figures: dict[str, Any] = {}
        self._evaluations: dict[int, dict[str, Any]] = {}
        self._recent: dict[int, tuple[int, int]] = {}  # by step: the samples that failed, and all
        self._told: set[str] = set()
        self._idle_steps = 0

    def sampled(
        self, turn: Turn, groups: list[Group], rewards: Values, advantages: Values, staleness: list[int], seconds: float
    ) -> None:
        completions = [one for group in groups for one in group.samples.completions]
        tokens = sum(len(one.tokens) for one in completions)
        self._figures = {
            **self._outcomes(groups, rewards),
            "entropy": sum(one.entropy for one in completions) / tokens,
            "staleness": mean(staleness),
            "idle_groups": mean(not any(group) for group in advantages),
            "tokens": tokens + sum(len(group.request.prompt) for group in groups),
            "sample_seconds": round(seconds, 6),
        }
        if turn.index % self._config.iterations == 0 or any(one.samples.version == turn.index for one in groups):
            self._save(turn, f"step-{turn.index + 1:08d}", groups, rewards, advantages)
        self._check_failures(turn, groups)
        if self._figures["idle_groups"] == 1:
            self._warn_if_in_vain(turn)

    def computed(self, seen: Iterable[Seen]) -> None:
        rows = list(seen)
        tokens = sum(row.tokens for row in rows) or math.nan
        self._figures |= {
            "logprob_gap": sum(row.gap for row in rows) / tokens,
            "logprob_gap_max": max((row.widest_gap for row in rows), default=math.nan),
            "clipped": sum(row.clipped for row in rows) / tokens,
            "kl": sum(row.kl for row in rows) / tokens if self._config.kl else None,
        }

    def evaluated(self, turn: Turn, groups: list[Group]) -> None:
        rewards = [rewards_of(group.scores, [spec.weight for spec in self._specs]) for group in groups]
        prefix = "initial_" * (not turn.index) + self._job.eval_prefix
        figures = {prefix + name: value for name, value in self._outcomes(groups, rewards).items()}
        self._evaluations[max(turn.index - 1, 0)] = self._evaluations.get(max(turn.index - 1, 0), {}) | figures
        self._save(
            turn, f"{self._job.eval_prefix.removesuffix('_')}-{turn.index:08d}", groups, rewards, [[None]] * len(groups)
        )
        self._tell_failures(turn, groups)

    def metrics(self, step: Step) -> dict[str, Any]:
        """Once the step has committed."""
        self._idle_steps = self._idle_steps + 1 if self._figures["idle_groups"] == 1 else 0
        own = {
            "epoch": step.index // self._config.iterations // self._batches_per_epoch + 1,
            "loss": step.loss if step.weight else 0.0,
        }
        return step_metrics(self._job, step, **own, **self._figures, **self.take_evaluation(step.index))

    def take_evaluation(self, index: int) -> dict[str, Any]:
        """The held-out metrics for the line of the step with this index."""
        return self._evaluations.pop(index, {})

    def _outcomes(self, groups: list[Group], rewards: Values) -> dict[str, Any]:
        scores = [score for group in groups for score in group.scores]
        completions = [one for group in groups for one in group.samples.completions]
        failed = sum(score.error is not None for score in scores)
        logged = sorted({name for score in scores for name in score.logged})
        return {
            **reported_rewards([group.scores for group in groups], self._specs),
            **{f"logged/{name}": mean(score.logged.get(name) for score in scores) for name in logged},
            "length": mean(len(one.tokens) for one in completions),
            "truncated": mean(one.truncated for one in completions),
            "failed": failed,
            "unscored": sum(reward is None for group in rewards for reward in group) - failed,
        }

    def _save(self, turn: Turn, name: str, groups: list[Group], rewards: Values, advantages: Values) -> None:
        """Before the commit, since rank 0 might not live to see it. A step that is done again replaces its file."""
        lines = []
        for group, sums, gains in list(zip(groups, rewards, advantages, strict=True))[: self._config.saved_prompts]:
            row = PromptRow.decode(group.request.row)
            for score, completion, reward, gain in zip(
                group.scores, group.samples.completions, sums, gains, strict=True
            ):
                line = {
                    "row": group.request.index,
                    "prompt": row.prompt,
                    "completion": score.text,
                    "answer": row.answer,
                    "reward": reward,
                    "rewards": {spec.name: part for spec, part in zip(self._specs, score.parts, strict=True)},
                    "advantage": gain,
                    "tokens": len(completion.tokens),
                    "truncated": completion.truncated,
                    "version": group.samples.version,
                    "error": score.error,
                }
                if score.extra:
                    line["extra"] = {column: json.loads(value) for column, value in score.extra.items()}
                lines.append(json.dumps(line, ensure_ascii=False, default=str).translate(_LINE_BREAKS) + "\n")
        if lines and turn.rank == 0:
            tell(Samples(f"{name}.jsonl", "".join(lines).encode(errors="backslashreplace")))

    def _check_failures(self, turn: Turn, groups: list[Group]) -> None:
        self._recent = {step: one for step, one in self._recent.items() if 0 < turn.index - step < _RECENT_STEPS}
        self._recent[turn.index] = self._figures["failed"], sum(len(group.scores) for group in groups)
        failed, total = map(sum, zip(*self._recent.values(), strict=True))
        # A new process has seen little, and one bad row must not be most of that.
        enough = total >= _ENOUGH_GROUPS * self._config.group_size or len(self._recent) >= min(
            _RECENT_STEPS, self._job.steps
        )
        if enough and 2 * failed > total and (errors := _errors(groups)):
            raise DataError(
                f"Rewards failed on most samples: {failed:,} of the last {total:,}. Most often, "
                f"{errors.most_common(1)[0][0]}. Mend that, and the same command resumes the run."
            )
        self._tell_failures(turn, groups)

    def _tell_failures(self, turn: Turn, groups: list[Group]) -> None:
        for error in _errors(groups):
            if error not in self._told and len(self._told) < _FAILURES_TOLD:
                self._told.add(error)
                turn.warn(
                    "reward_failed",
                    f"The reward {error}. Such samples are left out of training, and counted as `failed`. "
                    "In reported rewards they count as 0, or as the reward's worst value if that is worse.",
                )

    def _warn_if_in_vain(self, turn: Turn) -> None:
        steps = self._idle_steps + 1
        if steps == min(_RECENT_STEPS, self._job.steps) or steps % 100 == 0:
            turn.warn(
                "nothing_learnt",
                f"Nothing is being learnt: for {steps} step{'s' * (steps > 1)}, all the completions of each prompt "
                "have had equal rewards, or none. Read them in samples/. An easier task, partial credit, or a higher "
                "--group-size, --temperature or --max-new-tokens may make them differ.",
            )


# JSON allows these in a string, but many readers of lines would break there.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


def _errors(groups: list[Group]) -> collections.Counter[str]:
    return collections.Counter(score.error for group in groups for score in group.scores if score.error)
