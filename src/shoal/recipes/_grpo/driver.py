"""`shoal grpo`, as its driver sees it: the settings that follow from others, the queue, and the stages."""

import contextlib
import dataclasses
import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from shoal._data import DataOptions, Prompts, prepare_prompts
from shoal._lm import ModelSource, files_to_load
from shoal._runs import ErrorStatus, Fact, Facts
from shoal._supervision import pickled
from shoal.cluster import Cluster, runtime_of
from shoal.errors import ConfigError, DataError, QueueClosedError, RowsLostError, TrainingFailedError
from shoal.queue import SampleQueue
from shoal.recipes._grpo.answers import check_answers
from shoal.recipes._grpo.config import REWARD, SAMPLER, GRPOConfig, PromptConfig
from shoal.recipes._grpo.job import GRPOJob, Shared
from shoal.recipes._grpo.reward_code import RewardCode, read_code
from shoal.recipes._grpo.reward_columns import columns_in_use
from shoal.recipes._run import REWARD_CODE, STOP_IDS, Driver, Entry, data_options, default_workers, uses_gpus
from shoal.recipes._settings import parse_workers
from shoal.train import StageWork, Work

_SAMPLING, _SCORING = "shoal.recipes._grpo.sampling", "shoal.recipes._grpo.scoring"
_NEW_TOKENS = 256
_ROOM_FOR_SAMPLES = 16 << 30  # the queue takes memory only as it is needed
_MAX_GROUPS = 1 << 18
_QUEUE_LOST = "The run's sample queue was lost. The same command resumes the run."
_SAMPLER_ADVICE = "For sampling, lower --sampler-rows or --max-new-tokens."


class GRPODriver(Driver[GRPOConfig, Prompts]):
    name = "grpo"
    worker = "shoal.recipes._grpo.algorithm:train"
    rates = (1e-6, 1e-5)

    _code: RewardCode

    def preload(self) -> tuple[str, ...]:
        return *super().preload(), _SCORING, "shoal.queue._client.values"

    def own_facts(self, job: GRPOJob) -> Facts:
        self._code, stop_ids = read_code(job.config.rewards), self._stop_ids(job)
        return {REWARD_CODE: self._code.fact, STOP_IDS: Fact(stop_ids, str(stop_ids))}

    def mends(self, before: Facts, error: ErrorStatus) -> bool:
        return REWARD_CODE in before and self._code.mends(before[REWARD_CODE], error)

    def saves_samples(self, config: GRPOConfig) -> bool:
        return config.saved_prompts > 0

    def locate(self, config: GRPOConfig) -> GRPOConfig:
        return dataclasses.replace(super().locate(config), reward=tuple(str(one.located()) for one in config.rewards))

    def resolve(self, config: GRPOConfig) -> GRPOConfig:
        samplers = int(bool(config.max_staleness)) if config.samplers is None else config.samplers
        staleness = int(bool(samplers) and not config.deterministic)
        on_gpus, workers = uses_gpus(config, self.gpus), config.workers or default_workers(config)
        if on_gpus and samplers:
            workers = workers or f"1:{max(self.gpus - samplers, 1)}"
            if config.cluster == "local" and 0 < self.gpus < (
                needed := samplers + parse_workers(workers, "--workers")[0]
            ):
                raise ConfigError(
                    f"The samplers and the workers need a GPU each, {needed} in all, and there are {self.gpus}. "
                    "Lower --samplers or --workers. With --samplers 0, the workers sample too."
                )
        resolved = dataclasses.replace(
            config,
            max_new_tokens=_new_tokens(config, self.source),
            workers=workers,
            samplers=samplers,
            max_staleness=staleness if config.max_staleness is None else config.max_staleness,
            offload=on_gpus if config.offload is None else config.offload,
        )
        return super().resolve(resolved)

    def read(self, config: GRPOConfig, path: Path, cache: Path, on_progress: Callable[[int], None]) -> Prompts:
        options, columns = prompt_options(config, self.source), columns_in_use(config.rewards)
        prompts = prepare_prompts(path, self.tokenizer, options, cache, on_progress, self.resuming, columns)
        at_once = len(prompts) if str(path) == config.eval_data else min(config.batch_size, len(prompts))
        if at_once > _MAX_GROUPS:
            raise DataError(f"{at_once:,} prompts of {path} would be sampled at once. The limit is {_MAX_GROUPS:,}.")
        check_answers(config.rewards, prompts, path, resuming=self.resuming)
        return prompts

    def steps_per_epoch(self, config: GRPOConfig, rows: Prompts) -> int:
        return super().steps_per_epoch(config, rows) * config.iterations

    def tokens(self, config: GRPOConfig, rows: Prompts) -> tuple[float, int]:
        completions = config.group_size * (config.max_new_tokens or 0)
        prompts, _ = super().tokens(config, rows)
        return prompts + min(config.batch_size, len(rows)) * completions, int(rows.lengths.max()) + completions

    @contextlib.contextmanager
    def plan_work(self, job: GRPOJob, cluster: Cluster) -> Iterator[tuple[tuple[Any, ...], Callable[[Work], Work]]]:
        config, folder = job.config, job.model_folder
        # Two versions of the weights at a time, in float32 even if they are stored in half that.
        capacity = _ROOM_FOR_SAMPLES + 4 * sum((folder / name).stat().st_size for name in files_to_load(folder))
        # Beside the driver, whose loss ends the run anyway. The trainer notices a frozen process, and kills it.
        (slot,) = runtime_of(cluster).place([None])
        runtime_of(cluster).stop(slot)
        with SampleQueue.start(
            1, min(capacity, 1 << 40), cluster, node=slot.node, lease_timeout_s=None, max_attempts=None
        ) as queue:
            shared = Shared(queue.address, self._stop_ids(job), self._code.sources)
            scoring = pickled("reward stage", (Entry(f"{_SCORING}:serve", job, shared, self.tokenizer), ()))
            stages = [StageWork(REWARD, scoring, config.reward_workers, {}, "Lower --reward-workers.")]
            if config.samplers:
                sampling = pickled("sampling stage", (Entry(f"{_SAMPLING}:serve", job, shared), ()))
                device = "GPU" if config.device == "cuda" else "CPU"
                stages.insert(0, StageWork(SAMPLER, sampling, config.samplers, {device: 1}, _SAMPLER_ADVICE))

            def lost() -> QueueClosedError | None:
                return QueueClosedError(_QUEUE_LOST) if queue._failure else None

            def amend(work: Work) -> Work:
                inputs = dict(work.inputs)
                for code in {Path(spec.file).parent for spec in config.rewards if spec.file}:
                    beside = [path.name for path in sorted(code.glob("*.py")) if path.is_file()]
                    inputs[str(code)] = [*inputs.get(str(code), ()), *beside]
                advice = f"{work.memory_advice} {_SAMPLER_ADVICE}"
                return dataclasses.replace(
                    work, inputs=inputs, stages=tuple(stages), memory_advice=advice, obstacle=lost
                )

            try:
                yield (shared,), amend
            except TrainingFailedError as error:
                # The queue's own advice is for those who run one themselves.
                if error.error_type in (QueueClosedError.__name__, RowsLostError.__name__):
                    error.error_message = _QUEUE_LOST
                raise

    def _stop_ids(self, job: GRPOJob) -> list[int]:
        declared = [self.tokenizer.eos_token_id, *job.rows.summary.stop_ids]
        for name in ("config.json", "generation_config.json"):
            with contextlib.suppress(OSError, ValueError):
                config = json.loads((job.model_folder / name).read_bytes())
                for part in (config, config.get("text_config") or {}):  # a vision model keeps them in the second
                    declared += ids if isinstance(ids := part.get("eos_token_id"), list) else [ids]
        return sorted({one for one in declared if isinstance(one, int)})


def prompt_options(config: PromptConfig, source: ModelSource) -> DataOptions:
    """The limits leave room for a completion."""
    options, new_tokens = data_options(config, source), _new_tokens(config, source)
    max_length, context = (limit and max(limit - new_tokens, 2) for limit in (options.max_length, options.context))
    return dataclasses.replace(options, max_length=max_length, context=context)


def _new_tokens(config: PromptConfig, source: ModelSource) -> int:
    context = config.max_length or source.context or math.inf
    new_tokens = config.max_new_tokens or int(min(_NEW_TOKENS, context / 2))
    if new_tokens >= context:
        limit = f"--max-length {context}" if config.max_length else f"the model's {context} positions"
        raise ConfigError(f"--max-new-tokens {new_tokens} leaves no room for a prompt within {limit}. Lower it.")
    return new_tokens
