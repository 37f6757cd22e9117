"""The reward stage. Each of its processes scores one sampled group at a time."""

import contextlib
import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from shoal._data import PromptRow
from shoal.errors import DataError
from shoal.queue import connect
from shoal.rollouts._episodes import Score
from shoal.rollouts._rewards import Call, ReplyDecoder, RewardContext, RewardProcess, RewardSpec, pin_sources
from shoal.rollouts._settings import RolloutSettings
from shoal.rollouts._store import RolloutStore, most_urgent
from shoal.train import Warn, fetch_input_folder, report, send_to_controller

_WAIT_S = 10.0
_FIRST_PROMPTS = 8


def serve(settings: RolloutSettings, tokenizer: Any, sources: dict[Path, bytes]) -> None:
    """`sources` are the rewards' files, as the driver read them."""
    decoder = ReplyDecoder(tokenizer, parses=not all(spec.is_built_in for spec in settings.rewards))
    specs, sources = _on_this_node(settings.rewards, sources)
    pin_sources(sources)
    rewards = RewardProcess(
        specs, _context(settings), settings.reward_timeout, lambda text: send_to_controller(Warn("waiting", text))
    )
    with contextlib.closing(rewards), connect(settings.queue) as client:
        store, first = RolloutStore(client), list[Score]()
        while True:
            if (lease := store.lease("score", "episodes", most_urgent(lambda _: 1), _WAIT_S, most=1)) is None:
                continue
            with lease.working():
                if not lease.has(0, "scores"):
                    (request,), (episodes,) = lease.read("request"), lease.read("episodes")
                    replies = [decoder.reply(request.prompt, episode) for episode in episodes]
                    scores = rewards.score(Call(replies, PromptRow.decode(request.row), request.step))
                    lease.write(0, "scores", scores)
                    if request.held_out and request.step == 0 and len(first) < _FIRST_PROMPTS:
                        _check_first_scores(first := first + scores)
            report({})


def _check_first_scores(first: list[Score]) -> None:
    """The trainer would notice only after the whole of the first evaluation, which may be hours of timeouts."""
    if len(first) == _FIRST_PROMPTS and all(one.error for one in first):
        raise DataError(
            f"Rewards failed on each of the first {_FIRST_PROMPTS} prompts of --eval-data: {first[-1].error}. "
            "Mend that, and give the same command."
        )


def _context(settings: RolloutSettings) -> RewardContext:
    trainer_state = {
        "max_steps": settings.steps,
        "num_train_epochs": math.ceil(settings.steps / settings.steps_per_epoch),
        "train_batch_size": min(settings.batch_size, len(settings.prompts)) * settings.group_size,
        "logging_steps": 1,
        "eval_steps": settings.eval_every or settings.steps,
        "save_steps": settings.checkpoint_every or settings.steps,
    }
    summary = settings.prompts.summary
    return RewardContext(summary.columns, summary.spellings, settings.steps_per_epoch, trainer_state)


def _on_this_node(
    specs: Sequence[RewardSpec], sources: dict[Path, bytes]
) -> tuple[list[RewardSpec], dict[Path, bytes]]:
    """The same, with the paths at which this process finds the files."""
    folders = {folder: fetch_input_folder(folder) for folder in {Path(spec.file).parent for spec in specs if spec.file}}

    def here(path: Path) -> Path:
        return folders.get(path.parent, path.parent) / path.name

    moved = [dataclasses.replace(spec, file=spec.file and str(here(Path(spec.file)))) for spec in specs]
    return moved, {here(path): source for path, source in sources.items()}
