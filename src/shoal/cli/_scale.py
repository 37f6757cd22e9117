"""`shoal scale`: changes the number of a live run's workers, samplers or reward workers."""

from shoal._base import counted
from shoal.errors import ConfigError
from shoal.recipes import MAX_PROCESSES, parse_workers
from shoal.rollouts import REWARD, SAMPLER
from shoal.train import rescale


def run(directory: str, workers: str | None, samplers: int | None, reward_workers: int | None) -> None:
    stages = {SAMPLER: ("sampler", samplers), REWARD: ("reward worker", reward_workers)}
    asked = {role: (noun, count) for role, (noun, count) in stages.items() if count is not None}
    if workers is None and not asked:
        raise ConfigError("Give a number of workers, --samplers N or --reward-workers N.")
    for noun, count in asked.values():
        if not 1 <= count < MAX_PROCESSES:
            raise ConfigError(f"The number of {noun}s must be from 1 to {MAX_PROCESSES - 1}, not {count}.")
    if workers is not None:
        minimum, maximum = parse_workers(workers, "The number of workers")
        rescale(directory, minimum, maximum)
        _confirm(("" if minimum == maximum else f"{minimum} to ") + counted(maximum, "worker"))
    for role, (noun, count) in asked.items():
        rescale(directory, count, count, role)
        _confirm(counted(count, noun))


def _confirm(asked: str) -> None:
    print(f"The run now asks for {asked}. `shoal status` shows how many it has.")
