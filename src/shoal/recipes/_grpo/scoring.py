"""The reward stage. Each of its processes takes one sampled group at a time."""

import contextlib
import dataclasses
import math
from pathlib import Path
from typing import Any

from shoal._data import PromptRow
from shoal.errors import DataError
from shoal.queue import connect
from shoal.recipes._grpo.board import Board, held_out_name, most_urgent
from shoal.recipes._grpo.groups import Score
from shoal.recipes._grpo.job import GRPOJob, Shared
from shoal.recipes._grpo.judge import Judge
from shoal.recipes._grpo.reward_calls import Call, RunFacts, pin_sources
from shoal.recipes._grpo.reward_specs import RewardSpec
from shoal.recipes._grpo.texts import ReplyDecoder
from shoal.train import Warn, fetched, report, tell

_WAIT_S = 10.0
_TRIAL = 8


def serve(job: GRPOJob, shared: Shared, tokenizer: Any) -> None:
    specs = job.config.rewards
    decoder = ReplyDecoder(tokenizer, parses=any(spec.file for spec in specs))
    specs_here, sources = _here(specs, shared.reward_sources)
    pin_sources(sources)
    judge = Judge(specs_here, _facts(job), job.config.reward_timeout, lambda text: tell(Warn("waiting", text)))
    with contextlib.closing(judge), connect(shared.queue) as client:
        board, first = Board(client), list[Score]()
        while True:
            if (lease := board.lease("score", "samples", most_urgent(lambda _: 1), _WAIT_S, most=1)) is None:
                continue
            with board.working(lease):
                if not lease.has(0, "scores"):
                    (request,), (samples,) = lease.read("request"), lease.read("samples")
                    replies = [decoder.reply(request.prompt, completion) for completion in samples.completions]
                    scores = score(judge, specs, Call(replies, PromptRow.decode(request.row), request.step))
                    lease.write(0, "scores", scores)
                    if lease.tags[0]["batch"] == held_out_name(0) and len(first) < _TRIAL:
                        _check_trial(first := first + scores)
            report({})


def _check_trial(first: list[Score]) -> None:
    """The trainer would notice only after the whole of the first evaluation, which may be hours of timeouts."""
    if len(first) == _TRIAL and all(one.error for one in first):
        raise DataError(
            f"Rewards failed on each of the first {_TRIAL} prompts of --eval-data: {first[-1].error}. "
            "Mend that, and give the same command."
        )


def score(judge: Judge, specs: list[RewardSpec], call: Call) -> list[Score]:
    scores = [Score(reply.text, []) for reply in call.replies]
    for reward, spec in enumerate(specs):
        for one, verdict in zip(scores, judge.verdicts(reward, call), strict=True):
            one.parts.append(verdict.value)
            one.logged |= verdict.logged
            one.extra |= verdict.extra
            if verdict.error is not None:
                one.failed.append(reward)
                one.error = one.error or f"{spec.name} {verdict.error}"
    return scores


def _facts(job: GRPOJob) -> RunFacts:
    config, summary = job.config, job.rows.summary
    steps_per_epoch = math.ceil(len(job.rows) / config.batch_size) * config.iterations
    trainer_state = {
        "max_steps": job.steps,
        "num_train_epochs": math.ceil(job.steps / steps_per_epoch),
        "train_batch_size": min(config.batch_size, len(job.rows)) * config.group_size,
        "logging_steps": 1,
        "eval_steps": config.eval_every or job.steps,
        "save_steps": config.checkpoint_every or job.steps,
    }
    return RunFacts(summary.columns, summary.spellings, steps_per_epoch, trainer_state)


def _here(specs: list[RewardSpec], sources: dict[Path, bytes]) -> tuple[list[RewardSpec], dict[Path, bytes]]:
    """The same, with the paths at which this process finds the files."""
    folders = {folder: fetched(folder) for folder in {Path(spec.file).parent for spec in specs if spec.file}}

    def here(path: Path) -> Path:
        return folders.get(path.parent, path.parent) / path.name

    specs = [dataclasses.replace(spec, file=spec.file and str(here(Path(spec.file)))) for spec in specs]
    return specs, {here(path): source for path, source in sources.items()}
