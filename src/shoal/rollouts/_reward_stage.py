"""The reward stage. Each of its processes scores one sampled group at a time."""

import contextlib
import functools
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from shoal._base import this_process
from shoal._data import PromptRow
from shoal.errors import DataError
from shoal.queue import connect
from shoal.rollouts._episodes import Score
from shoal.rollouts._scoring import Call, ReplyDecoder, RewardContext, RewardProcess, pin_sources
from shoal.rollouts._settings import RolloutSettings
from shoal.rollouts._store import RolloutStore, most_urgent
from shoal.train import Warn, fetch_input_folder, report, send_to_controller

_WAIT_S = 10.0
_FIRST_PROMPTS = 8


def serve(settings: RolloutSettings, tokenizer: Any, sources: dict[Path, bytes]) -> None:
    """`sources` are the rewards' files, as the driver read them."""
    decoder = ReplyDecoder(tokenizer, parses=not all(spec.is_built_in for spec in settings.rewards))
    folders = {folder: fetch_input_folder(folder) for folder in reward_folders(settings)}

    def on_this_node(path: Path) -> Path:
        return folders.get(path.parent, path.parent) / path.name

    pin_sources({on_this_node(path): source for path, source in sources.items()})
    specs = [replace(spec, file=spec.file and str(on_this_node(Path(spec.file)))) for spec in settings.rewards]
    summary, timeout = settings.prompts.summary, settings.config.reward_timeout
    context = RewardContext(summary.columns, summary.spellings, functools.partial(_trainer_state, settings))
    rewards = RewardProcess(specs, context, timeout, lambda text: send_to_controller(Warn("waiting", text)))
    with contextlib.closing(rewards), connect(settings.queue) as client:
        store, first = RolloutStore(client), list[Score]()
        while True:
            if (lease := store.lease("score", "episodes", most_urgent(lambda _: 1), _WAIT_S, most=1)) is None:
                continue
            with this_process.known_work(), lease.working():
                if not lease.has(0, "scores"):
                    (request,), (episodes,) = lease.read("request"), lease.read("episodes")
                    replies = [decoder.reply(request.prompt, episode) for episode in episodes]
                    scores = rewards.score(Call(replies, PromptRow.decode(request.row), request.step))
                    lease.write("scores", [scores])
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


def _trainer_state(settings: RolloutSettings, step: int) -> Any:
    from transformers import TrainerState

    return TrainerState(
        global_step=step,
        epoch=step / settings.steps_per_epoch,
        max_steps=settings.steps,
        num_train_epochs=math.ceil(settings.steps / settings.steps_per_epoch),
        train_batch_size=min(settings.config.batch_size, len(settings.prompts)) * settings.config.group_size,
        logging_steps=1,
        eval_steps=settings.config.eval_every or settings.steps,
        save_steps=settings.config.checkpoint_every or settings.steps,
    )


def reward_folders(settings: RolloutSettings) -> set[Path]:
    return {Path(spec.file).parent for spec in settings.rewards if spec.file}
