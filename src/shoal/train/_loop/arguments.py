"""Checks of `ElasticLoop`'s arguments."""

from collections.abc import Callable
from typing import Any

import torch

from shoal._base import check_count
from shoal._step import UserState
from shoal.errors import ConfigError


def engine_arguments(model: object, *arguments: Any) -> tuple[Any, Any]:
    """The dataset and the loss. An engine takes no optimizer, so they may each come one place sooner."""
    from shoal.engine import Engine  # only now, since it imports transformers

    if not isinstance(model, Engine):
        raise ConfigError(f"ElasticLoop trains a torch.nn.Module or an engine, not a {type(model).__name__}.")
    given = [argument for argument in arguments if argument is not None]
    if not 1 <= len(given) <= 2 or isinstance(given[0], torch.optim.Optimizer):
        raise ConfigError("An engine has its own optimizer. Write ElasticLoop(engine, dataset, global_batch_size=...).")
    return given[0], given[1] if len(given) == 2 else None


def refuse_for_engine(*, deterministic: bool, **settings: object) -> None:
    if deterministic:
        raise ConfigError("deterministic=True needs every worker to hold the whole model. Leave it off with an engine.")
    if given := [name for name, value in settings.items() if value is not None]:
        raise ConfigError(
            f"With an engine, leave out {given[0]}. Its OptimizerConfig has the schedule and the clipping."
        )


def check_given(check: Callable[[str, object], None], **values: object) -> None:
    for name, value in values.items():
        if value is not None:
            check(name, value)


def check_one_of(**counts: int | None) -> None:
    check_given(check_count, **counts)
    if None not in counts.values():
        raise ConfigError(f"Give {' or '.join(counts)}, not both.")


def refuse_for_source(*, steps: int | None, has_batch_settings: bool, drop_last: bool, loader_workers: int) -> None:
    if steps is None or has_batch_settings:
        raise ConfigError("With a BatchSource, give steps, and neither global_batch_size nor eval_dataset.")
    if drop_last:
        raise ConfigError("With a BatchSource, leave out drop_last. The source decides how large each batch is.")
    if loader_workers:
        raise ConfigError(
            "With a BatchSource, leave out loader_workers. Its batches are made in the worker as each step begins, "
            "so no other process can load them ahead."
        )


def refuse_changing_data(state: UserState, **loaded_by_forks: object) -> None:
    for argument, value in loaded_by_forks.items():
        for name in (name for name, one in state.objects.items() if one is value):
            raise ConfigError(
                f"{argument} is also state[{name!r}], and loader processes would not see it change. "
                "Use loader_workers=0."
            )
