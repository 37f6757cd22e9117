"""The driver's part of a recipe that samples: the settings that follow from others, the prompts, and the stages."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import pickle
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

# `shoal --help` imports this module, so the heavy exports of these packages are only looked up when they are used.
from shoal import _data, _lm, rollouts
from shoal._base import absolute
from shoal._runs import ErrorStatus, Fact, Facts
from shoal.cluster import check_can_hold
from shoal.errors import ConfigError, DataError
from shoal.recipes import _run
from shoal.recipes._parse_settings import parse_workers
from shoal.recipes._rollouts.config import PromptConfig, RolloutConfig
from shoal.recipes._run import Extras, Setup
from shoal.rollouts import ENV, PRELOAD, SAMPLER_ADVICE, RewardSpec, RolloutSettings

_NEW_TOKENS, _TURNS = 256, 8
_MAX_GROUPS = 1 << 18


class RolloutSetup(Setup):
    """Prepares a run that trains on rollouts. The recipe's `train` gets the job, and the `RolloutSettings`."""

    preload = PRELOAD

    @staticmethod
    def locate(config: Any) -> Any:
        env = config.environment and config.environment.located().setting
        tools = tuple(spec.located().setting for spec in config.tools)
        return dataclasses.replace(Setup.locate(config), env=env, tool=tools, **_located_for_vllm(config))

    def resolve(self, config: Any) -> Any:
        samplers = config.samplers
        if samplers is None:
            samplers = len(config.sampler_url) or int(bool(config.max_staleness))
        staleness = int(bool(config.samplers) and not config.deterministic)
        on_gpus, workers = config.device == "cuda", config.workers
        has_frozen_model = getattr(config, "kl", 0) or self.other_models()
        if samplers and (has_frozen_model or not config.sampler_url):
            workers = workers or (f"1:{max(self.gpus - samplers, 1)}" if on_gpus else None)
            needed = samplers + parse_workers(workers or "1", "--workers")[0]
            check_can_hold(self.cluster.runtime, {"GPU" if on_gpus else "CPU": 1}, needed)
            if on_gpus and config.cluster == "local" and 0 < self.gpus < needed:
                raise ConfigError(
                    f"The samplers and the workers need a GPU each, {needed} in all, and there are {self.gpus}. "
                    "Lower --samplers or --workers. With --samplers 0, the workers sample too."
                )
        return dataclasses.replace(
            config,
            max_new_tokens=_new_tokens(config, self.source),
            max_turns=(config.max_turns or _TURNS) if config.env or config.tool else None,
            workers=workers,
            sampler="vllm" if config.uses_vllm else "builtin",
            samplers=samplers,
            max_staleness=staleness if config.max_staleness is None else config.max_staleness,
            offload=on_gpus if config.offload is None else config.offload,
        )

    def read(
        self, config: RolloutConfig, files: Sequence[Path], cache: Path, on_progress: Callable[[int], None]
    ) -> _data.Prompts:
        options = prompt_options(config, self.source)
        columns = None if config.env else rollouts.columns_in_use(config.rewards)  # `reset` gets the whole row.
        prompts = _data.prepare_prompts(
            files, self.tokenizer, options, cache, on_progress, self.resuming, columns, config.dialogue
        )
        rollouts.check_answers(config.rewards, prompts, files, resuming=self.resuming)
        return prompts

    def check(self, job: _run.Job) -> None:
        counts = {"--batch-size": min(job.config.batch_size, len(job.rows)), "--eval-data": len(job.held_out or ())}
        for name, count in counts.items():
            if count > _MAX_GROUPS:
                raise DataError(f"{count:,} prompts of {name} would be sampled at once. The limit is {_MAX_GROUPS:,}.")

    def steps_per_epoch(self, config: RolloutConfig, rows: _data.Prompts) -> int:
        return super().steps_per_epoch(config, rows) * config.iterations

    def tokens(self, config: RolloutConfig, rows: _data.Prompts) -> tuple[float, int]:
        completions = config.group_size * (config.max_new_tokens or 0)
        prompts, _ = super().tokens(config, rows)
        return prompts + min(config.batch_size, len(rows)) * completions, int(rows.lengths.max()) + completions

    def own_facts(self, job: _run.Job) -> Facts:
        config, ids = job.config, self._stop_ids(job)
        specs = {"reward": config.rewards, "env": [*filter(None, [config.environment])], "tool": config.tools}
        self._code = {setting + _run.CODE: rollouts.read_code(some) for setting, some in specs.items()}
        return {**{name: code.fact for name, code in self._code.items()}, _run.STOP_IDS: Fact(ids, str(ids))}

    def mended_facts(self, before: Facts, error: ErrorStatus) -> set[str]:
        recorded = {name: code for name, code in self._code.items() if name in before}
        blamed = [spec for name, code in recorded.items() for spec in code.blamed(before[name], error)]
        return {name for name, code in recorded.items() if code.changed_only_in(before[name], blamed)}

    def other_models(self) -> list[_lm.ModelSource]:
        """Those that the samplers load, apart from the one in training."""
        return []

    def rollout_settings(self, job: _run.Job) -> RolloutSettings:
        config, of_job = job.config, ("held_out", "eval_prefix", "steps", "steps_per_epoch", "seed", "dtype")
        return RolloutSettings(
            **{name: getattr(job, name) for name in of_job},
            config=config,
            prompts=job.rows,
            stop_ids=self._stop_ids(job),
            context=config.max_length or self.source.context,
            longest_prompt=max(int(rows.lengths.max()) for rows in (job.rows, job.held_out) if rows),
            eval_temperature=config.temperature,
            rewards=[*config.rewards, *_environments_reward(config)],
            environment=config.environment,
            tools=config.tools,
            sources={path: source for code in self._code.values() for path, source in code.sources.items()},
            data_options=prompt_options(config, self.source),
            model_folder=job.model_folder,
            scope=job.scope,
            load_model=functools.partial(_load_copy, job),
            # Most workers never need it, and a large one takes a while to unpickle.
            load_tokenizer=functools.partial(pickle.loads, pickle.dumps(self.tokenizer)),
        )

    @contextlib.contextmanager
    def beside(self, job: _run.Job) -> Iterator[Extras]:
        size = sum((job.model_folder / name).stat().st_size for name in _lm.files_to_load(job.model_folder))
        models = {str(model.folder): _lm.files_to_load(model.folder) for model in self.other_models()}
        with rollouts.start_stages(self.rollout_settings(job), self.cluster, size) as stages:
            inputs = {key: [*stages.inputs.get(key, ()), *models.get(key, ())] for key in stages.inputs | models}
            saves = job.config.saved_prompts > 0
            yield Extras((stages.settings,), stages.work, inputs, SAMPLER_ADVICE, stages.queue_error, saves)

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


def _located_for_vllm(config: RolloutConfig) -> dict[str, Any]:
    if config.sampler_url:
        folder = config.sampler_folder and absolute(config.sampler_folder)
        if folder and config.cluster == "local" and not Path(folder).is_dir():
            raise ConfigError(f"--sampler-folder {folder} is not a folder. Give one that the servers can read too.")
        return {"sampler_url": tuple(map(rollouts.parse_server_url, config.sampler_url)), "sampler_folder": folder}
    if not config.uses_vllm:
        return {}
    command = rollouts.parse_vllm_command(config.vllm_command)
    if config.cluster == "local":  # On a cluster, only the nodes that sample need the program.
        command.check_exists()
    return {"vllm_command": config.vllm_command and str(command)}


def _environments_reward(config: RolloutConfig) -> list[RewardSpec]:
    """It has the name of the environment's class."""
    if (spec := config.environment) is None:
        return []
    name = f"{spec.name}#env" if any(reward.name == spec.name for reward in config.rewards) else spec.name
    # A reward worker loads the environment's code only if it may have to rebuild copies of its instances.
    code = {"file": spec.file, "pickled": spec.pickled} if rollouts.reads_environments(config.rewards) else {}
    return [RewardSpec(kind=ENV, name=name, function=spec.function, **code)]  # type: ignore[arg-type]


def _load_copy(job: _run.Job, adapted: bool) -> Any:
    """The model as the run began."""
    return load_frozen(job, job.model_folder, job.scope, job.config.lora if adapted else 0, job.config.quantize)


def load_frozen(job: _run.Job, folder: Path, scope: _lm.Scope, lora_rank: int = 0, quantize: str | None = None) -> Any:
    """A model that is not trained in this process, on its device and in the precision that it is computed in."""
    import torch

    from shoal.train import fetch_input_folder, get_device

    config = job.config
    if config.samplers and not config.sampler_url:  # In a worker, the learner has checked.
        _run.check_device(job)
    quantize_on = get_device() if quantize else None
    model = _lm.read_model(str(fetch_input_folder(folder)), getattr(torch, job.dtype), scope, quantize_on=quantize_on)
    return _lm.adapt_model(model, lora_rank, config.lora_alpha, False, config.seed, scope).to(get_device()).eval()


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
