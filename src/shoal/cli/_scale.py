"""`shoal scale`."""

from pathlib import Path

from shoal.recipes._settings import parse_workers
from shoal.train._directory import RunDirectory
from shoal.train._remote import rescale


def run(directory: Path, workers: str) -> None:
    rescale(RunDirectory(directory), *parse_workers(workers, "The number of workers"))
    print(f"The run now asks for {workers.strip()} workers. `shoal status` shows when it has them.")
