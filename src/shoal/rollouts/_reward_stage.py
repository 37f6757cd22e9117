"""The reward stage. Each of its processes scores one sampled group at a time."""

import contextlib
import functools
import math
from typing import Any

from shoal._base import this_process
from shoal._data import PromptRow
from shoal.errors import DataError
from shoal.queue import connect
from shoal.rollouts._episodes import Episode, Score
from shoal.rollouts._scoring import Call, ReplyDecoder, RewardContext, RewardProcess
from shoal.rollouts._settings import RolloutSettings
from shoal.rollouts._store import RolloutStore, most_urgent
from shoal.rollouts._user_code import pin_sources
from shoal.train import Warn, report, send_to_controller

_WAIT_S = 10.0
_FIRST_PROMPTS = 8


def serve(settings: RolloutSettings) -> None:
    specs, sources = settings.code_on_this_node(settings.rewards)
    pin_sources(sources)
    parses = not all(spec.is_built_in for spec in specs)
    decoder = ReplyDecoder(settings.load_tokenizer(), settings.stop_ids, parses=parses)
    summary, trainer_state = settings.prompts.summary, functools.partial(_trainer_state, settings)
    context = RewardContext(summary.columns, summary.spellings, trainer_state, settings.environment is not None)
    timeout = getattr(settings.config, "reward_timeout", math.inf)  # A recipe with no rewards has no such setting.
    rewards = RewardProcess(specs, context, timeout, lambda text: send_to_controller(Warn("waiting", text)))

    def score(episodes: list[Episode], row: PromptRow, step: int) -> list[Score]:
        """An episode that has failed counts as a failure of every reward."""
        replies = [decoder.reply(episode) for episode in episodes]
        whole = [reply for reply, episode in zip(replies, episodes, strict=True) if episode.error is None]
        scores, every = iter(rewards.score(Call(whole, row, step)) if whole else ()), range(len(specs))
        return [
            next(scores) if episode.error is None else Score(reply.text, [None for _ in every], episode.error, [*every])
            for reply, episode in zip(replies, episodes, strict=True)
        ]

    with contextlib.closing(rewards), connect(settings.queue) as client:
        store, first = RolloutStore(client), list[Score]()
        while True:
            if (lease := store.lease("score", "episodes", most_urgent(lambda _: 1), _WAIT_S, most=1)) is None:
                continue
            with this_process.known_work(), lease.working():
                if not lease.has(0, "scores"):
                    (request,), (episodes,) = lease.read("request"), lease.read("episodes")
                    lease.write("scores", [scores := score(episodes, PromptRow.decode(request.row), request.step)])
                    if request.held_out and request.step == 0 and len(first) < _FIRST_PROMPTS:
                        _check_first_scores(first := first + scores, episodes[-1])
            report({})


def _check_first_scores(first: list[Score], last: Episode) -> None:
    """The trainer would notice only after the whole of the first evaluation, which may be hours of timeouts."""
    if len(first) == _FIRST_PROMPTS and all(one.error for one in first):
        raise DataError(
            f"{'Episodes' if last.error else 'Rewards'} failed on each of the first {_FIRST_PROMPTS} prompts of "
            f"--eval-data: {first[-1].error}. Mend that, and give the same command."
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
