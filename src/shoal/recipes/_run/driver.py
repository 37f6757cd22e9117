"""Sets up a recipe's run, runs it, and publishes its model."""

import contextlib
import dataclasses
import logging
import math
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ClassVar, Generic, Protocol

from shoal._base import restrict_copies
from shoal._data import StoredRows, load_tokenizer
from shoal._lm import FIRST_SCOPE, ModelSource, describe_model, fetch_weights, fingerprint, preload_modules
from shoal._runs import Callback, ErrorStatus, Facts, RunDirectory, directory_at
from shoal._step import OptimizerConfig
from shoal.cluster import Cluster, LocalCluster, RayCluster, runtime_of, trial_cluster
from shoal.errors import ConfigError, RunDirectoryError, ShoalError
from shoal.recipes._run import resolving, resume, sharding, swarm
from shoal.recipes._run.config import TrainConfig, derived_settings
from shoal.recipes._run.continuing import continued
from shoal.recipes._run.job import AnyJob, Config, Job, Rows
from shoal.recipes._run.publish import Publisher, check_can_publish, holds_step
from shoal.recipes._run.recorded_config import RecordedConfig
from shoal.recipes._run.scoping import choose_scope
from shoal.recipes._run.trainer import Entry, RecipeTrainer
from shoal.train import PRELOAD, Work

# Below the first, a device is not kept busy. Above the second, memory grows and speed does not.
_MICRO_BATCH_TOKENS = {"cpu": (256, 1024), "cuda": (1024, 8192)}
_TOKENS = ".tokens"
_GPUS_ON_RAY = 8  # that a step is cut for, since the true number changes from one resume to the next

_log = logging.getLogger("shoal")


class Watcher(Protocol):
    def reading(self, path: Path, rows: int) -> None: ...

    def training(self, job: AnyJob) -> contextlib.AbstractContextManager[Callback]: ...

    def invite(self, text: str) -> None: ...

    def published(self, model: str) -> None: ...

    def already_finished(self, model: str) -> None: ...


class Driver(Generic[Config, Rows]):
    """A recipe says how its files are read, how large its steps are, and what its processes run."""

    name: ClassVar[str]
    worker: ClassVar[str]
    """`module:function`. The function takes the job. Only workers import its module."""
    rates: ClassVar[tuple[float, float]]
    """The default learning rate, without and with LoRA."""

    source: ModelSource
    tokenizer: Any
    cluster: Cluster
    gpus: int
    resuming: bool
    """Whether the run directory has checkpoints or a model, and so tokens that the run must keep."""
    revision: str | None = None
    """The commit on the Hub that a new run takes its model from. A sweep gives all its trials the same one."""

    def read(self, config: Config, path: Path, cache: Path, on_progress: Callable[[int], None]) -> Rows:
        raise NotImplementedError

    def locate(self, config: Config) -> Config:
        """Check what can be checked before the slow imports."""
        return resolving.locate(config)

    def resolve(self, config: Config) -> Config:
        """Fill in what depends on the machine and the model."""
        return resolving.resolve(config, self.source, self.cluster, self.gpus, self.rates[bool(config.lora)])

    def steps_per_epoch(self, config: Config, rows: Rows) -> int:
        return math.ceil(len(rows) / config.batch_size)

    def tokens(self, config: Config, rows: Rows) -> tuple[float, int]:
        """How many a step computes, and how many should not be split over micro-batches."""
        return min(config.batch_size, len(rows)) * rows.summary.tokens / len(rows), 0

    def plan_work(
        self, job: Job[Config, Rows], cluster: Cluster
    ) -> contextlib.AbstractContextManager[tuple[tuple[Any, ...], Callable[[Work], Work]]]:
        """While the run lasts: the worker's arguments after the job, and what the recipe adds to its work."""
        return contextlib.nullcontext(((), lambda work: work))

    def own_facts(self, job: Job[Config, Rows]) -> Facts:
        """What else a resume of this recipe may not change, such as the user's own code that it calls."""
        return {}

    def mends(self, before: Facts, error: ErrorStatus) -> bool:
        """Whether that code differs from the stored facts only where the error that stopped the run asked for it."""
        return False

    def saves_samples(self, config: Config) -> bool:
        return False

    def preload(self) -> tuple[str, ...]:
        return (self.worker.partition(":")[0],)

    def run(self, given: Config, watcher: Watcher) -> None:
        config = self.locate(dataclasses.replace(given, may_change=()))  # which config.toml must not keep
        with cluster_for(config) as cluster, directory_at(config.out) as directory, contextlib.ExitStack() as stack:
            resume.check_ours(directory)
            self.resuming = resume.has_results(directory)
            member = stack.enter_context(swarm.reached(config, directory, cluster)) if config.swarm else None
            config = self._open_model(config, cluster, directory)
            with _leaving_no_tokens_if_refused(directory):
                job = self._plan(config, directory, watcher)
                fetch_weights(config.model, self.source)
                facts = resume.facts_of(job, weights := fingerprint(self.source.folder)) | self.own_facts(job)
                resume.check_same_run(directory, job, facts, given, self.mends)
                job = continued(job, directory)
                if not holds_step(directory.model, job.steps):
                    check_can_publish(directory)
                elif _has_nothing_to_do(job, directory):
                    _evict_other_tokens(job, directory)
                    watcher.already_finished(directory.locate(directory.model))
                    return
                else:
                    job = dataclasses.replace(job, export_to=None)
                scope = resume.stored_scope(directory) or choose_scope(job, self.tokenizer)
                job = dataclasses.replace(job, scope=scope)
                if member is not None:
                    job = member.enter(job, given, weights, {}, watcher.invite)
            _evict_other_tokens(job, directory)
            resume.record(directory, job, facts, given, self.source.revision)
            recorded = RecordedConfig(job, directory, derived_settings(given, job.config))
            if self.saves_samples(config):
                _restrict(directory.samples, *filter(None, (config.data, config.eval_data)))
            _warn_of_settings(job)
            with watcher.training(job) as progress, self.plan_work(job, cluster) as (arguments, amend):
                callbacks = [recorded, Publisher(job, directory, self.tokenizer, weights, watcher.published), progress]
                RecipeTrainer(Entry(self.worker, job, *arguments), job, amend, cluster, directory, callbacks).fit()
            if member is not None and holds_step(directory.model, job.steps):
                member.linger()

    def _open_model(self, config: Config, cluster: Cluster, directory: RunDirectory) -> Config:
        warm_up = runtime_of(cluster).warm_up  # the fork server imports while this process does
        warm_up((*PRELOAD, *self.preload(), *sharding.preload_modules(config)))
        model, revision = resume.find_base(directory, config.model)
        self.source = describe_model(model, revision or self.revision)
        # A run of the first release keeps the template that made its tokens, and that release read no processor's.
        self.tokenizer = load_tokenizer(model, self.source.revision, resume.stored_scope(directory) != FIRST_SCOPE)
        warm_up(preload_modules(self.source.model_type, lora=bool(config.lora)))
        sharding.check_model(config, self.source.folder)
        self.cluster, self.gpus = cluster, sum(node.gpus for node in cluster.nodes)
        return self.resolve(dataclasses.replace(config, model=model))

    def _tokenize(self, config: Config, file: str, directory: RunDirectory, cache: str, watcher: Watcher) -> Rows:
        path = Path(file)
        for entry in (entries := directory.path / _TOKENS / cache).glob("*/"):
            directory.fetch(entry)
        _restrict(entries, file)  # while the copy is written
        rows = self.read(config, path, entries, lambda count: watcher.reading(path, count))
        _restrict(entries, file)
        _check_vocabulary(config.model, self.source, self.tokenizer, rows)
        for warning in rows.summary.warnings():
            _log.warning("%s: %s", path.name, warning)
        return rows

    def _plan(self, config: Config, directory: RunDirectory, watcher: Watcher) -> Job[Config, Rows]:
        """Read the data, and fill in what depends on it. If that depended on the workers, so would the result."""
        rows = self._tokenize(config, config.data, directory, "train", watcher)
        held_out = self._tokenize(config, config.eval_data, directory, "eval", watcher) if config.eval_data else None
        steps = config.steps or (config.epochs or 1) * self.steps_per_epoch(config, rows)
        warmup = int(0.03 * steps) if config.warmup_steps is None else config.warmup_steps
        step_tokens, together = self.tokens(config, rows)
        least, most = _MICRO_BATCH_TOKENS[config.device]
        gpus = self.gpus if config.cluster == "local" else _GPUS_ON_RAY
        parts = max(gpus - 1 if config.device == "cuda" else 0, 3)  # and a remainder makes one more
        budget = config.micro_batch_tokens or int(min(max(step_tokens / parts, together, least), most))
        assert config.lr is not None
        return Job(
            recipe=self.name,
            config=dataclasses.replace(config, warmup_steps=warmup, micro_batch_tokens=budget),
            model_folder=self.source.folder,
            rows=rows,
            held_out=held_out,
            steps=steps,
            seed=resume.seed_of(directory, config),
            optimizer=OptimizerConfig(
                config.lr,
                weight_decay=config.weight_decay,
                max_grad_norm=config.max_grad_norm or None,
                schedule=config.schedule,
                warmup_steps=warmup,
            ),
            dtype="bfloat16" if config.dtype == "bfloat16" else "float32",
            export_to=directory.staging / "model",
        )


def cluster_for(config: TrainConfig) -> Cluster:
    if (shared := trial_cluster()) is not None:
        return shared
    if config.cluster == "ray":
        return RayCluster(interface=config.interface, encrypt_bulk=config.encrypt_bulk)
    return LocalCluster()


@contextlib.contextmanager
def _leaving_no_tokens_if_refused(directory: RunDirectory) -> Iterator[None]:
    """A run that has no results keeps them, since it may soon be started again with the same data."""

    def caches_and_entries() -> set[Path]:
        return {*directory.path.glob(f"{_TOKENS}/*/"), *directory.path.glob(f"{_TOKENS}/*/*/")}

    before = caches_and_entries()
    try:
        yield
    except ShoalError:
        for folder in caches_and_entries() - before if resume.has_results(directory) else ():
            directory.discard(folder)
            shutil.rmtree(folder, ignore_errors=True)
        raise


def _evict_other_tokens(job: AnyJob, directory: RunDirectory) -> None:
    """Only once the run is accepted: a template that writes the date cannot make the run's own tokens again."""
    for rows in filter(None, (job.rows, job.held_out)):
        for entry in rows.folder.parent.glob("*/"):
            directory.discard(entry)  # which affects only those that now go
        rows.evict_others()


def _has_nothing_to_do(job: AnyJob, directory: RunDirectory) -> bool:
    """For a run whose model has been exported."""
    owes_evaluation = job.owes_evaluation(job.steps, job.evaluated)
    if directory.before.state == "finished" and not owes_evaluation:
        return True
    if resume.can_train_on(directory):
        return False
    if owes_evaluation:
        raise ConfigError(
            f"{directory.location} has finished, and has no checkpoint left to evaluate on --eval-data. Leave that "
            f"out. A new run with --model {directory.locate(directory.model)} evaluates it before its first step."
        )
    return True


def _restrict(folder: Path, *sources: str) -> None:
    try:
        restrict_copies(folder, *map(Path, sources))
    except OSError as error:
        raise RunDirectoryError(f"Cannot write {folder}: {error.strerror}. Give --out another place.") from error


def _check_vocabulary(model: str, source: ModelSource, tokenizer: Any, rows: StoredRows[Any]) -> None:
    if source.vocabulary is not None and (largest := rows.largest_id()) >= source.vocabulary:
        raise ConfigError(
            f"The tokenizer of --model {model} gives the id {largest} ({tokenizer.decode([largest])!r}), and the model "
            f"has embeddings for only {source.vocabulary} tokens. Use its own tokenizer, or save it again after "
            "`resize_token_embeddings`."
        )


def _warn_of_settings(job: AnyJob) -> None:
    if job.optimizer.warmup_steps >= job.steps:
        _log.warning(
            "--warmup-steps %d covers the whole run, so the learning rate never reaches --lr. Lower it below %d.",
            job.optimizer.warmup_steps,
            job.steps,
        )
    if job.config.device == "cpu" and job.dtype == "bfloat16" and not _cpu_has_bfloat16():
        _log.warning("This CPU has no bfloat16 instructions, so --dtype bfloat16 is far slower than float32.")


def _cpu_has_bfloat16() -> bool:
    try:
        return "bf16" in Path("/proc/cpuinfo").read_text()  # avx512_bf16 or amx_bf16; on Arm, bf16
    except OSError:
        return False
