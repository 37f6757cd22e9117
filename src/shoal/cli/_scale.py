"""`shoal scale`."""

from shoal.cli._text import counted
from shoal.recipes._settings import parse_workers
from shoal.train._remote import rescale


def run(directory: str, workers: str) -> None:
    minimum, maximum = parse_workers(workers, "The number of workers")
    rescale(directory, minimum, maximum)
    asked = ("" if minimum == maximum else f"{minimum} to ") + counted(maximum, "worker")
    print(f"The run now asks for {asked}. `shoal status` shows how many it has.")
