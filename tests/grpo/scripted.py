"""Plays episodes with real environments, and a sampler that says what a script tells it to."""

import contextlib
import json
from pathlib import Path
from types import SimpleNamespace

from shoal._data import DataOptions, prepare_prompts
from shoal.recipes import GRPOConfig
from shoal.rollouts import Completion, RolloutSettings, Sampler
from shoal.rollouts._episodes import GroupRequest
from shoal.rollouts._player import EpisodePlayer
from shoal.rollouts._running_episodes import RunningEpisodes

GAMES, FOR_TRL = (Path(__file__).with_name("agents") / name for name in ("games.py", "for_trl.py"))


class Scripted(Sampler):
    """`script(group, number, turn)` gives a turn's tokens. It keeps each turn with the tokens that came before it."""

    def __init__(self, script):
        self._script, self.turns = script, {}

    def load(self, weights):
        list(weights)

    def sample(self, requests):
        while requests.unfinished:
            for request in requests.take(0.1):
                for place, seed in enumerate(request.seeds):
                    key = group, number, turn = (*seed[4:], 0)[:3]
                    tokens = self._script(group, number, turn)[: request.max_new_tokens]
                    self.turns[key] = request.prompt, tokens
                    requests.deliver(request, place, Completion(tokens, [-1.0 - turn] * len(tokens)))


def spelled(tokenizer, text, stop=True):
    """A token for each character, which is not how the tokenizer would encode the text."""
    tokens = [token for character in text for token in tokenizer.encode(character, add_special_tokens=False)]
    return [*tokens, tokenizer.eos_token_id] if stop else tokens


def call(name, **arguments):
    """As Qwen writes it."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@contextlib.contextmanager
def playing(folder, tokenizer, rows, context=4000, rewards=("exact",), **given):
    """Gives a function that plays a script on the rows. It returns the episodes by row, and the sampler."""
    given = {"max_new_tokens": 400, "max_turns": 8, "reward": rewards, **given}
    config = GRPOConfig(model="m", data="d", out="o", **given)
    (path := folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "tokens").mkdir(exist_ok=True)
    prompts = prepare_prompts(
        path, tokenizer, DataOptions(), folder / "tokens", lambda _: None, dialogue=config.dialogue
    )
    settings = SimpleNamespace(config=config, prompts=prompts, stop_ids=prompts.summary.stop_ids, context=context)
    settings.environment, settings.tools, settings.rewards = config.environment, config.tools, config.rewards
    settings.episode_code, settings.load_teacher = RolloutSettings.episode_code.fget(settings), None
    settings.load_tokenizer, settings.data_options = lambda: tokenizer, DataOptions()
    settings.code_on_this_node = lambda specs: (specs, {})

    def play(script, count=1):
        groups = [GroupRequest(n, prompts.row(n), prompts.tokens(n), count, [0, 0, 0, 0, n]) for n in range(len(rows))]
        ended, sampler = {}, Scripted(script)
        with contextlib.closing(RunningEpisodes(player, groups, ended.__setitem__, lambda: None)) as running:
            sampler.sample(running)
        return [ended[n] for n in range(len(rows))], sampler

    with contextlib.closing(EpisodePlayer(settings)) as player:
        yield play
