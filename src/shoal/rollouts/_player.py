"""The course of one episode: the model's turns, and between them the answers of its tools and its environment."""

import functools
from collections.abc import Generator
from typing import Any

from shoal import _data
from shoal._data import PromptRow
from shoal.errors import ConfigError
from shoal.rollouts._environments import Call, EnvironmentPool, Failed, ToolResult, error_text
from shoal.rollouts._episodes import Episode, GroupRequest, Turns
from shoal.rollouts._sampler import Completion, Request, StopRule
from shoal.rollouts._scoring import ReplyDecoder
from shoal.rollouts._settings import RolloutSettings
from shoal.rollouts._user_code import ENV

Play = Generator[Request | Call, Any, Episode]
"""An episode under way. It yields what it needs next, and is sent the completion or the call's answer.

If a call fails, `Failed` is thrown into it instead.
"""
_NO_LIMIT = 1 << 40


class EpisodePlayer:
    """Plays the episodes of one process.

    Attributes:
        environments: Where the user's environment and tools run, if the run has any.
    """

    def __init__(self, settings: RolloutSettings) -> None:
        self.config, self._settings, self._context = settings.config, settings, settings.context or _NO_LIMIT
        tokenizer = settings.load_tokenizer() if self.config.stop or settings.episode_code else None
        self._stop = StopRule(settings.stop_ids, self.config.stop, tokenizer)
        self._decode_row = functools.lru_cache(1)(PromptRow.decode)
        self.environments: EnvironmentPool | None = None
        if settings.episode_code:
            self.environments = pool = EnvironmentPool(*settings.code_on_this_node(settings.episode_code), self.config)
            try:
                self._learn_interface(pool, tokenizer)
            except BaseException:
                pool.close()
                raise

    def close(self) -> None:
        if self.environments is not None:
            self.environments.close()

    def play(self, group: GroupRequest, number: int) -> Play:
        episode = Episode(group.prompt)
        if self.environments is None:
            yield from self._models_turn(episode, group, [*group.seed, number])
            return episode
        episode.turns = Turns()
        try:
            yield from self._converse(episode, episode.turns, group, number)
        except Failed as error:
            episode.error = str(error)
        return episode

    def _learn_interface(self, pool: EnvironmentPool, tokenizer: Any) -> None:
        settings, self._interface = self._settings, pool.describe()
        rewards = [spec for spec in settings.rewards if spec.kind != ENV]
        if not (rewards or self._interface.has_reward or settings.load_teacher):
            assert settings.environment is not None  # Tools alone and no reward are refused with the other settings.
            raise ConfigError(
                f"The environment {settings.environment.name} has neither `step` nor `get_reward`, so nothing would "
                "score an episode. Add one of those, or give a --reward."
            )
        self._copies_environment = any(spec.kind == ENV and not spec.is_built_in for spec in settings.rewards)
        self._format = _data.ChatFormat(tokenizer, settings.data_options, self._interface.tools)
        self._decoder = ReplyDecoder(tokenizer, self._stop.ids)

    def _models_turn(
        self, episode: Episode, group: GroupRequest, seed: list[int]
    ) -> Generator[Request, Any, list[int]]:
        temperature, top_p = self.config.temperature, self.config.top_p
        if group.held_out:
            temperature, top_p = self._settings.eval_temperature, 1.0
        most = min(self.config.max_new_tokens, self._room(episode))
        drawn: Completion = yield Request(episode.prompt + episode.tokens, [seed], temperature, top_p, most, self._stop)
        episode.tokens += drawn.tokens
        episode.loss_mask += [True] * len(drawn.tokens)
        episode.logprobs += drawn.logprobs
        episode.entropy += drawn.entropy
        episode.truncated |= not self._stop.is_met(drawn.tokens)
        return drawn.tokens

    def _converse(
        self, episode: Episode, turns: Turns, group: GroupRequest, number: int
    ) -> Generator[Request | Call, Any, None]:
        row, seed = self._decode_row(group.row), [*group.seed, number]
        turns.observation = yield Call("reset", (self._columns(row), seed))
        if not (turns.observation.strip() or _has_text(row.prompt)):
            raise Failed(
                "its row has no prompt, and `reset` returned none. If the data has prompts, give --prompt-column"
            )
        if self._interface.has_step and _would_run_together(row.prompt, turns.observation):
            turns.observation = f"\n\n{turns.observation}"
        dialogue = self._format.begin(row, turns.observation)
        episode.prompt, turns.messages = dialogue.prompt, dialogue.messages
        if self._room(episode) < 1:
            raise Failed(
                "the prompt, with the tools and what `reset` added, leaves no room for a reply within the context of "
                f"{self._context:,} tokens"
            )

        while True:
            tokens = yield from self._models_turn(episode, group, [*seed, turns.count] if turns.count else seed)
            turns.count, turns.last_text = turns.count + 1, self._decoder.text(tokens)
            reply, is_over = dialogue.add_reply(tokens, turns.last_text), turns.count == self.config.max_turns
            if reply.calls or reply.malformed:
                results = [ToolResult(error_text(reply.malformed), is_error=True)] if reply.malformed else []
                for call in () if results else reply.calls:
                    results.append((yield Call("call_tool", (call.name, call.arguments))))
                turns.rejection = next(filter(None, [turns.rejection, *(one.rejection for one in results)]), None)
                turns.tool_calls += len(results)
                turns.tool_errors += sum(one.is_error for one in results)
                answer = functools.partial(dialogue.add_results, [one.text for one in results])
            elif self._interface.has_step:
                text, is_done = yield Call("step", (turns.last_text,))
                if (is_over := is_over or is_done) and not text:
                    break
                answer = functools.partial(dialogue.add_user, text)
            else:
                break
            # The last answer is only for the transcript. Any other must leave room for a token of the model's.
            context = answer(limit=0 if is_over else self._room(episode) - 1)
            if context is None:
                episode.truncated |= not is_over
                break
            episode.tokens += context
            episode.loss_mask += [False] * len(context)
        turns.reward, turns.state = yield Call("finish", (self._copies_environment,))

    def _room(self, episode: Episode) -> int:
        return self._context - len(episode.prompt) - len(episode.tokens)

    def _columns(self, row: PromptRow) -> dict[str, Any]:
        """The row as `reset` gets it: by the file's own names, and with None where it has no value."""
        summary = self._settings.prompts.summary
        columns = {
            summary.spellings.get(name, name): row.columns.get(name) for name in (*summary.columns, *row.columns)
        }
        return {"prompt": row.prompt, **({} if row.answer is None else {"answer": row.answer}), **columns}


def _has_text(prompt: Any) -> bool:
    return bool(prompt.strip()) if isinstance(prompt, str) else any(one["content"].strip() for one in prompt)


def _would_run_together(prompt: Any, observation: str) -> bool:
    text = prompt if isinstance(prompt, str) else "".join(one["content"] for one in prompt[-1:])
    return bool(text[-1:].strip() and observation[:1].strip())
