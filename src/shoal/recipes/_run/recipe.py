"""`Recipe`: everything that sets one way of training apart from another."""

import inspect
import re
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

from shoal.errors import ConfigError
from shoal.recipes._run.config import TrainConfig
from shoal.recipes._run.job import Job
from shoal.recipes._run.loss import Loss
from shoal.recipes._run.setup import Setup


def train_on_data(job: Job) -> None:
    """What each worker runs, unless the recipe has a `train` of its own."""
    from shoal.recipes._run.learner import Learner  # which imports torch

    learner = Learner(job)
    for step in learner.steps():
        learner.report(step)
    learner.export(job.rows.summary.stop_ids)


@dataclass(frozen=True)
class Recipe:
    """A way to train a language model. Run it with `run_recipe`. docs/own-recipe.md has an example.

    Attributes:
        name: One word, which the run directory records.
        loss: `loss(logprobs, rows)` gets a micro-batch. For each `Row`, `logprobs` has a tensor with the
            log-probabilities of its target tokens. It returns `(summed_loss, weight)`, and a step minimises the sum
            of the losses over the sum of the weights. It may add a dict of further sums, which are divided in the
            same way and become metrics. Any further parameter without a default gets the setting of that name.
            The loss may be None only if `train` brings its own.
        config: The recipe's settings: `TrainConfig`, or a frozen dataclass that extends it.
        rates: The default learning rate, without and with LoRA.
        train: What each worker calls, with the `Job` and the arguments that `setup` adds. By default it trains on
            the rows of `data`.
        setup: What the driver does for the recipe, such as reading the data.
    """

    name: str
    loss: Loss | None
    _: KW_ONLY
    config: type[TrainConfig] = TrainConfig
    rates: tuple[float, float] = (2e-5, 2e-4)
    train: Callable[..., None] = train_on_data
    setup: type[Setup] = Setup

    def __post_init__(self) -> None:
        is_word = isinstance(self.name, str) and re.fullmatch(r"[\w-]+", self.name)
        if not is_word or self.name in ("trainer", "sweep"):  # what a run directory records for those two
            raise ConfigError(f"A recipe's name must be one word, other than trainer or sweep, not {self.name!r}.")
        for field, base in (("config", TrainConfig), ("setup", Setup)):
            if not (isinstance(given := getattr(self, field), type) and issubclass(given, base)):
                raise ConfigError(f"A recipe's {field} must be a class that extends {base.__name__}, not {given!r}.")
        if not callable(self.train):
            raise ConfigError(f"A recipe's train must be a function, not {self.train!r}.")
        if self.loss is not None or self.train is train_on_data:
            settings_of_loss(self)


def settings_of_loss(recipe: Recipe) -> list[str]:
    """The names of the settings that the loss asks for. Raises if the loss cannot be called with them."""
    try:
        signature = inspect.signature(recipe.loss)  # type: ignore[arg-type]
        taken = signature.bind_partial("logprobs", "rows").arguments
    except (TypeError, ValueError):
        raise ConfigError(f"A recipe's loss must be a function of (logprobs, rows), not {recipe.loss!r}.") from None
    names = []
    for name, parameter in signature.parameters.items():
        if name in taken or parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        is_setting, has_default = name in recipe.config.__dataclass_fields__, parameter.default is not parameter.empty
        if is_setting and has_default:
            raise ConfigError(f"The loss gets the setting {name}, so its own default would never be used. Remove that.")
        if not (is_setting or has_default):
            raise ConfigError(
                f"The loss takes {name}, and {recipe.config.__name__} has no such setting. "
                "Add it to a frozen dataclass that extends TrainConfig, and give that to Recipe as config=."
            )
        if is_setting:
            names.append(name)
    return names
