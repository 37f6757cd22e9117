"""The driver's part of distillation: finds the teacher, and checks that it has the student's tokens."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

# `shoal --help` imports this module, so the heavy exports of these packages are only looked up when they are used.
from shoal import _data, _lm
from shoal._base import absolute, model_folder
from shoal._runs import Fact, Facts
from shoal.errors import ConfigError
from shoal.recipes._rollouts import RolloutSetup, load_frozen
from shoal.recipes._run import Job
from shoal.rollouts import RolloutSettings

_FLAG = "--teacher"


class DistillSetup(RolloutSetup):
    @staticmethod
    def locate(config: Any) -> Any:
        teacher = absolute(config.teacher) if model_folder(config.teacher, _FLAG) else config.teacher
        return dataclasses.replace(RolloutSetup.locate(config), teacher=teacher)

    def resolve(self, config: Any) -> Any:
        self._teacher = teacher = _lm.describe_model(config.teacher, setting=_FLAG)
        self._check_vocabulary(config)
        contexts = filter(None, (self.source.context, teacher.context))  # The teacher reads the whole of each episode.
        self.source = dataclasses.replace(self.source, context=min(contexts, default=None))
        return super().resolve(config)

    def own_facts(self, job: Job) -> Facts:
        _lm.fetch_weights(job.config.teacher, self._teacher, _FLAG)
        weights = _lm.fingerprint(self._teacher.folder)
        return super().own_facts(job) | {"teacher": Fact(weights, f"{job.config.teacher} (weights {weights[:8]})")}

    def rollout_settings(self, job: Job) -> RolloutSettings:
        load = functools.partial(load_frozen, job, self._teacher.folder, _lm.DEFAULT_SCOPE)
        return dataclasses.replace(super().rollout_settings(job), reference=True, load_teacher=load)

    def other_models(self) -> list[_lm.ModelSource]:
        return [self._teacher]

    def _check_vocabulary(self, config: Any) -> None:
        try:
            theirs = _data.load_tokenizer(config.teacher, self._teacher.revision).get_vocab()
        except ConfigError as error:
            raise ConfigError(str(error).replace("--model", _FLAG)) from error
        own, fix = self.tokenizer.get_vocab(), "Use a teacher of the student's own family."
        if differing := sorted(own.items() ^ theirs.items(), key=lambda pair: pair[::-1]):
            token = differing[0][0]
            raise ConfigError(
                f"--teacher {config.teacher} has another vocabulary than --model {config.model}: {token!r} is "
                f"{_place(token, own)} the student, and {_place(token, theirs)} the teacher. {fix}"
            )
        # Models of one family may pad their embeddings to different sizes, and the student can draw its padding.
        if (drawn := self.source.vocabulary or 0) > (scored := self._teacher.vocabulary or drawn):
            raise ConfigError(
                f"--teacher {config.teacher} has a smaller vocabulary than --model {config.model}: the student can "
                f"draw {drawn:,} tokens, and the teacher scores {scored:,}. {fix}"
            )


def _place(token: str, vocabulary: dict[str, int]) -> str:
    return f"token {vocabulary[token]} of" if token in vocabulary else "unknown to"
