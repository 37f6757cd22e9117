"""`Setup`: what the driver does differently for each recipe."""

import contextlib
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from shoal import _data  # whose exports load at their first use
from shoal._base import absolute, expand, kept_exports, model_folder, require
from shoal._runs import ErrorStatus, Facts, url_of
from shoal.errors import ConfigError, ShoalError
from shoal.recipes._parse_settings import flag
from shoal.recipes._rows_in_memory import IN_MEMORY
from shoal.recipes._run.config import DataConfig
from shoal.recipes._run.job import Job

if TYPE_CHECKING:  # `shoal --help` reads the recipes, and should not wait for these
    from shoal._lm import ModelSource
    from shoal.cluster import Cluster
    from shoal.train import StageWork


@dataclass(frozen=True)
class Extras:
    """What a recipe adds to the work of a run.

    Attributes:
        arguments: For the recipe's `train`, after the job.
        stages: Processes that run beside the workers.
        inputs: The names of further files that workers may fetch, by their folder.
        memory_advice: What else to lower if a worker runs out of memory.
        obstacle: Returns an error once something that all the processes need is lost. The run then fails with it.
        saves_samples: Whether text from the data goes into `samples/`, which must then be as private as the data.
    """

    arguments: tuple[Any, ...] = ()
    stages: "tuple[StageWork, ...]" = ()
    inputs: Mapping[str, Sequence[str]] = field(default_factory=dict)
    memory_advice: str = ""
    obstacle: Callable[[], ShoalError | None] | None = None
    saves_samples: bool = False


@dataclass
class Setup:
    """The driver's part of a recipe. This one reads `data` as `sft` does. Extend it to read or run anything else.

    Attributes:
        source: What is known of the base model before its weights are read.
        tokenizer: The base model's.
        cluster: Where the run's processes start.
        gpus: How many GPUs the cluster has now, or else will have once its autoscaler has added a GPU node.
        resuming: Whether the run directory has checkpoints or a model, and so tokens that the run must keep.
        preload: Further modules for the fork server to import before it starts a process.
        aim: The held-out metric by which a step is the best, without its prefix, and which end of it is best.
    """

    source: "ModelSource"
    tokenizer: Any
    cluster: "Cluster"
    gpus: int
    resuming: bool
    preload: ClassVar[tuple[str, ...]] = ()
    aim: ClassVar[tuple[str, Literal["min", "max"]]] = "loss", "min"

    @staticmethod
    def locate(config: Any) -> Any:
        """Make the config's paths absolute, and check what can be checked before the slow imports."""
        for tracker in config.report_to:
            require(tracker, tracker)
        if config.quantize is not None or config.optimizer == "adamw-8bit":
            require("bitsandbytes", "quantize")
        out = url_of(config.out) or absolute(config.out.removeprefix("file://"))

        def checked(name: str, path: str) -> str:
            if Path(path).resolve().is_relative_to(os.path.realpath(Path(out, "model"))):
                raise ConfigError(
                    f"{flag(name)} {path} is where the run would put its own model. Choose another --out."
                )
            return path

        def source(name: str, text: str) -> str:
            if text.startswith(IN_MEMORY):
                fix = f"Give them again, or a file of them, as {flag(name)}."
                raise ConfigError(f"That run's {name} was rows in memory. {fix}")
            return checked(name, str(_data.parse_source(text, flag(name))))

        sources = tuple(source("data", text) for text in config.sources)
        located: dict[str, Any] = {"out": out, "data": sources[0] if len(sources) == 1 else sources}
        if config.eval_data is not None:
            share = _data.share_of(config.eval_data)
            located["eval_data"] = source("eval_data", config.eval_data) if share is None else repr(share)
        if config.chat_template is not None and os.path.exists(expand(config.chat_template)):  # noqa: PTH110
            located["chat_template"] = absolute(config.chat_template)
        # Another run's model/ may be gone, and this run may be based on an export that it has kept.
        is_gone = not expand(config.model).exists() and bool(kept_exports(expand(config.model)))
        if not is_gone and model_folder(config.model):
            located["model"] = checked("model", absolute(config.model))
        return replace(config, **located)

    def resolve(self, config: Any) -> Any:
        """Fill in the recipe's own defaults. `device` is already chosen. The other shared ones come afterwards."""
        return config

    def read(self, config: Any, files: Sequence[Path], cache: Path, on_progress: Callable[[int], None]) -> Any:
        """Tokenize data files into the folder `cache`, and return their rows. `on_progress` takes the count so far."""
        options = data_options(config, self.source)
        return _data.prepare(files, self.tokenizer, options, cache, on_progress, self.resuming)

    def check(self, job: Job) -> None:
        """Refuse a job that the recipe cannot run, before the run is recorded."""

    def steps_per_epoch(self, config: Any, rows: Any) -> int:
        """How many steps one pass over the rows takes."""
        return math.ceil(len(rows) / int(config.batch_size))

    def tokens(self, config: Any, rows: Any) -> tuple[float, int]:
        """How many tokens a step computes, and how many should fit in one micro-batch. They size micro-batches."""
        return min(config.batch_size, len(rows)) * rows.summary.tokens / len(rows), 0

    def own_facts(self, job: Job) -> Facts:
        """What else a resume may not change, such as the user's code that the recipe calls."""
        return {}

    def mended_facts(self, before: Facts, error: ErrorStatus) -> set[str]:
        """Which of those differ from the stored facts only where the error that stopped the run asked for it."""
        return set()

    def beside(self, job: Job) -> contextlib.AbstractContextManager[Extras]:
        """Start what must run beside the workers, and stop it when the block ends."""
        return contextlib.nullcontext(Extras())


def data_options(config: DataConfig, source: "ModelSource") -> "_data.DataOptions":
    context = source.context or math.inf
    if config.max_length is not None and config.max_length > context:
        raise ConfigError(f"--max-length {config.max_length} is more than the model's {context} positions. Lower it.")
    names = {one.name for one in fields(_data.DataOptions)} & vars(config).keys() - {"context"}
    return _data.DataOptions(**{name: getattr(config, name) for name in names}, context=source.context)
