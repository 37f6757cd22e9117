"""The driver's part of GRPO: the settings that follow from others, reading prompts, and starting the rollouts."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

# `shoal --help` imports this module, so the heavy exports of these packages are only looked up when they are used.
from shoal import _data, _lm, rollouts
from shoal._runs import ErrorStatus, Fact, Facts
from shoal.errors import ConfigError, DataError
from shoal.recipes import _run
from shoal.recipes._grpo.config import GRPOConfig, PromptConfig
from shoal.recipes._parse_settings import parse_workers
from shoal.recipes._run import Extras, Setup
from shoal.rollouts import PRELOAD, SAMPLER_ADVICE, RolloutSettings

_NEW_TOKENS = 256
_MAX_GROUPS = 1 << 18


class GRPOSetup(Setup):
    """Prepares a run that trains on rollouts. The recipe's `train` gets the job, and the `RolloutSettings`."""

    preload = PRELOAD

    @staticmethod
    def locate(config: GRPOConfig) -> GRPOConfig:
        rewards = tuple(spec.located().setting for spec in config.rewards)
        return dataclasses.replace(Setup.locate(config), reward=rewards)  # type: ignore[no-any-return]

    def resolve(self, config: GRPOConfig) -> GRPOConfig:
        samplers = int(bool(config.max_staleness)) if config.samplers is None else config.samplers
        staleness = int(bool(samplers) and not config.deterministic)
        on_gpus, workers = config.device == "cuda", config.workers
        if on_gpus and samplers:
            workers = workers or f"1:{max(self.gpus - samplers, 1)}"
            needed = samplers + parse_workers(workers, "--workers")[0]
            if config.cluster == "local" and 0 < self.gpus < needed:
                raise ConfigError(
                    f"The samplers and the workers need a GPU each, {needed} in all, and there are {self.gpus}. "
                    "Lower --samplers or --workers. With --samplers 0, the workers sample too."
                )
        return dataclasses.replace(
            config,
            max_new_tokens=_new_tokens(config, self.source),
            workers=workers,
            samplers=samplers,
            max_staleness=staleness if config.max_staleness is None else config.max_staleness,
            offload=on_gpus if config.offload is None else config.offload,
        )

    def read(self, config: GRPOConfig, path: Path, cache: Path, on_progress: Callable[[int], None]) -> _data.Prompts:
        options, columns = prompt_options(config, self.source), rollouts.columns_in_use(config.rewards)
        prompts = _data.prepare_prompts(path, self.tokenizer, options, cache, on_progress, self.resuming, columns)
        at_once = len(prompts) if str(path) == config.eval_data else min(config.batch_size, len(prompts))
        if at_once > _MAX_GROUPS:
            raise DataError(f"{at_once:,} prompts of {path} would be sampled at once. The limit is {_MAX_GROUPS:,}.")
        rollouts.check_answers(config.rewards, prompts, path, resuming=self.resuming)
        return prompts

    def steps_per_epoch(self, config: GRPOConfig, rows: _data.Prompts) -> int:
        return super().steps_per_epoch(config, rows) * config.iterations

    def tokens(self, config: GRPOConfig, rows: _data.Prompts) -> tuple[float, int]:
        completions = config.group_size * (config.max_new_tokens or 0)
        prompts, _ = super().tokens(config, rows)
        return prompts + min(config.batch_size, len(rows)) * completions, int(rows.lengths.max()) + completions

    def own_facts(self, job: _run.Job) -> Facts:
        self._code, ids = rollouts.read_code(job.config.rewards), self._stop_ids(job)
        return {_run.REWARD_CODE: self._code.fact, _run.STOP_IDS: Fact(ids, str(ids))}

    def fixes_error(self, before: Facts, error: ErrorStatus) -> bool:
        return _run.REWARD_CODE in before and self._code.fixes_error(before[_run.REWARD_CODE], error)

    def rollout_settings(self, job: _run.Job) -> RolloutSettings:
        """How the run samples and scores. Override this to pass in another sampler."""
        of_job = ("config", "held_out", "eval_prefix", "steps", "steps_per_epoch", "seed", "dtype")
        return RolloutSettings(
            **{name: getattr(job, name) for name in of_job},
            prompts=job.rows,
            rewards=job.config.rewards,
            stop_ids=self._stop_ids(job),
            reference=bool(job.config.kl),
            load_model=functools.partial(_load_copy, job),
        )

    @contextlib.contextmanager
    def beside(self, job: _run.Job) -> Iterator[Extras]:
        size = sum((job.model_folder / name).stat().st_size for name in _lm.files_to_load(job.model_folder))
        settings = self.rollout_settings(job)
        with rollouts.start_stages(settings, self.cluster, self.tokenizer, self._code.sources, size) as stages:
            saves = job.config.saved_prompts > 0
            yield Extras((stages.settings,), stages.work, stages.inputs, SAMPLER_ADVICE, stages.queue_error, saves)

    def _stop_ids(self, job: _run.Job) -> list[int]:
        return stop_ids(job.model_folder, self.tokenizer.eos_token_id, *job.rows.summary.stop_ids)


def stop_ids(model_folder: Path, *more: int | None) -> list[int]:
    """All that the model's files declare, and `more`."""
    from transformers import GenerationConfig, PretrainedConfig

    config, _ = PretrainedConfig.get_config_dict(model_folder)  # without the defaults that its class would add
    declared = [*more, config.get("eos_token_id"), (config.get("text_config") or {}).get("eos_token_id")]
    with contextlib.suppress(OSError):  # It may have no generation_config.json.
        declared.append(GenerationConfig.from_pretrained(model_folder).eos_token_id)
    lists = (ids if isinstance(ids, list) else [ids] for ids in declared)
    return sorted({one for ids in lists for one in ids if isinstance(one, int)})


def _load_copy(job: _run.Job, adapted: bool) -> Any:
    """The model as the run began, in the precision that it is computed in."""
    import torch

    from shoal.train import fetch_input_folder, get_device

    config = job.config
    if config.samplers:  # In a worker, the learner has checked.
        _run.check_device(job)
    model = _lm.read_model(str(fetch_input_folder(job.model_folder)), getattr(torch, job.dtype), job.scope)
    model = _lm.adapt_model(model, config.lora if adapted else 0, config.lora_alpha, False, config.seed, job.scope)
    return model.to(get_device()).eval()


def prompt_options(config: PromptConfig, source: _lm.ModelSource) -> _data.DataOptions:
    """The limits leave room for a completion."""
    options, new_tokens = _run.data_options(config, source), _new_tokens(config, source)
    max_length, context = (limit and max(limit - new_tokens, 2) for limit in (options.max_length, options.context))
    return dataclasses.replace(options, max_length=max_length, context=context)


def _new_tokens(config: PromptConfig, source: _lm.ModelSource) -> int:
    context = config.max_length or source.context or math.inf
    new_tokens = config.max_new_tokens or int(min(_NEW_TOKENS, context / 2))
    if new_tokens >= context:
        limit = f"--max-length {context}" if config.max_length else f"the model's {context} positions"
        raise ConfigError(f"--max-new-tokens {new_tokens} leaves no room for a prompt within {limit}. Lower it.")
    return new_tokens
