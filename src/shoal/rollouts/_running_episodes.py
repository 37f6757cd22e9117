"""Runs episodes side by side, as a sampler's `Requests`. Each goes on as soon as what it waits for has come."""

import collections
import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from shoal.rollouts._environments import Call, Failed, ProcessLost
from shoal.rollouts._episodes import Episode, GroupRequest
from shoal.rollouts._player import EpisodePlayer, Play
from shoal.rollouts._sampler import Completion, Request


@dataclass(eq=False)
class _Running:
    group: int
    number: int
    play: Play
    has_restarted: bool = False


class RunningEpisodes:
    def __init__(
        self,
        player: EpisodePlayer,
        groups: Sequence[GroupRequest],
        on_group: Callable[[int, list[Episode]], None],
        check: Callable[[], None],
    ) -> None:
        """`on_group` gets a group's index and its episodes, once all of those have ended."""
        self._player, self._pool, self._groups = player, player.environments, groups
        self._on_group, self._check = on_group, check
        self._unstarted = collections.deque((g, n) for g, group in enumerate(groups) for n in range(group.count))
        self.unfinished = len(self._unstarted)
        self._ended: list[dict[int, Episode]] = [{} for _ in groups]
        self._ready: list[tuple[_Running, Request]] = []  # for a turn of the model's
        self._sampling: dict[tuple[Request, int], _Running] = {}

    def check(self) -> None:
        self._check()

    def take(self, timeout: float) -> list[Request]:
        self._check()
        # In a deterministic run, timing may not decide what is computed together. So episodes go on in rounds.
        in_rounds = self._player.config.deterministic
        if not (in_rounds and (self._sampling or (self._pool and self._pool.is_busy))):
            self._start_episodes()
        if self._pool is not None:
            for running, answer in self._pool.answers(0 if self._ready and not in_rounds else timeout):
                self._resume(running, answer)
        if in_rounds and (self._sampling or (self._pool and self._pool.is_busy)):
            return []
        return self._merged_requests()

    def deliver(self, request: Request, number: int, completion: Completion) -> None:
        self._resume(self._sampling.pop((request, number)), completion)

    def close(self) -> None:
        if self._pool is not None:
            self._pool.abandon()

    def _start_episodes(self) -> None:
        """An episode with an environment takes a process, so only as many run as the sampler works on at once."""
        most = self.unfinished if self._pool is None else self._player.config.sampler_rows
        for _ in range(min(most - (self.unfinished - len(self._unstarted)), len(self._unstarted))):
            group, number = self._unstarted.popleft()
            self._resume(_Running(group, number, self._player.play(self._groups[group], number)), None)
            self._check()

    def _resume(self, running: _Running, answer: Any) -> None:
        if isinstance(answer, ProcessLost) and not running.has_restarted:
            # The process may have been killed from outside. If the episode itself is at fault, it will fail again.
            running.play, answer = self._player.play(self._groups[running.group], running.number), None
            running.has_restarted = True
        try:
            need = running.play.throw(answer) if isinstance(answer, Failed) else running.play.send(answer)
        except StopIteration as end:
            self._end(running, end.value)
            return
        if isinstance(need, Call):
            assert self._pool is not None
            self._pool.call(running, need)
        else:
            self._ready.append((running, need))

    def _end(self, running: _Running, episode: Episode) -> None:
        if self._pool is not None:
            self._pool.release(running)
        self.unfinished -= 1
        ended = self._ended[running.group]
        ended[running.number] = episode
        if len(ended) == self._groups[running.group].count:
            self._on_group(running.group, [ended.pop(number) for number in range(len(ended))])

    def _merged_requests(self) -> list[Request]:
        """The episodes of a group that are at the same tokens share a request, so that those are computed once."""
        alike: dict[tuple[int, ...], list[tuple[_Running, Request]]] = {}
        for running, request in sorted(self._ready, key=lambda pair: (pair[0].group, pair[0].number)):
            alike.setdefault((running.group, *request.prompt), []).append((running, request))
        self._ready, requests = [], []
        for members in alike.values():
            requests.append(merged := dataclasses.replace(members[0][1], seeds=[one.seeds[0] for _, one in members]))
            self._sampling |= {(merged, number): running for number, (running, _) in enumerate(members)}
        return requests
