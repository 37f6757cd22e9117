"""The reward stage. Each of its processes takes one sampled group at a time."""

import contextlib
import dataclasses
from pathlib import Path
from typing import Any

from shoal.errors import DataError
from shoal.queue import connect
from shoal.recipes._data.prompts import PromptRow
from shoal.recipes._grpo.board import Board, held_out_name, most_urgent
from shoal.recipes._grpo.groups import Completion, Score
from shoal.recipes._grpo.job import GRPOJob, Shared
from shoal.recipes._grpo.judge import Judge
from shoal.recipes._grpo.reward_specs import RewardSpec
from shoal.train import report
from shoal.train._context import fetched, tell
from shoal.train._messages import Warn

_WAIT_S = 10.0
_TRIAL = 8


def serve(job: GRPOJob, shared: Shared, tokenizer: Any) -> None:
    specs, columns = job.config.rewards, job.rows.summary.columns
    judge = Judge([*map(_here, specs)], columns, job.config.reward_timeout, lambda text: tell(Warn("waiting", text)))
    with contextlib.closing(judge), connect(shared.queue) as client:
        board, known, first = Board(client), len(tokenizer), list[Score]()
        while True:
            if (lease := board.lease("score", "samples", most_urgent(lambda _: 1), _WAIT_S, most=1)) is None:
                continue
            with board.working(lease):
                if not lease.has(0, "scores"):
                    (request,), (samples,) = lease.read("request"), lease.read("samples")
                    texts = [_text(tokenizer, completion, known) for completion in samples.completions]
                    lease.write(0, "scores", scores := score(judge, specs, texts, PromptRow.decode(request.row)))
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


def score(judge: Judge, specs: list[RewardSpec], texts: list[str], row: PromptRow) -> list[Score]:
    scores = [Score(text, []) for text in texts]
    for reward, spec in enumerate(specs):
        for one, verdict in zip(scores, judge.verdicts(reward, texts, row), strict=True):
            one.parts.append(None if isinstance(verdict, str) else verdict)
            if isinstance(verdict, str):
                one.error = one.error or f"{spec.name} {verdict}"
    return scores


def _text(tokenizer: Any, completion: Completion, known: int) -> str:
    """A model may have more embeddings than its tokenizer has tokens."""
    tokens = completion.tokens if completion.truncated else completion.tokens[:-1]
    ids = [token for token in tokens if token < known]
    return str(tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))


def _here(spec: RewardSpec) -> RewardSpec:
    if spec.file is None:
        return spec
    return dataclasses.replace(spec, file=str(fetched(Path(spec.file).parent) / Path(spec.file).name))
