"""The pause after a worker is killed, for Shoal and Ray Train on one Ray cluster.

The cluster has a head and two nodes of one CPU each, and lasts through all the runs. Every side has one worker
on each node, and the same environment. The model, the kill and the measures are those of `recovery`, but a launch
does not include starting the cluster.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from benchmarks.experiment import Comparison, Experiment, Setup, Side, Target
from benchmarks.processes import service
from benchmarks.recovery import RAY, RAY_TUNED, measure

ELASTIC = "Shoal on Ray, `ElasticLoop`, 1 to 2 workers"
FIXED = "Shoal on Ray, `ElasticLoop`, 2 workers"
PLAIN = "Shoal on Ray, plain function"


@contextmanager
def running_ray(setup: Setup, addresses: list[str]) -> Iterator[None]:
    with service([setup.peer_python, "-m", "benchmarks.sides.ray_cluster"]) as address:
        addresses.append(address)
        yield


def experiment(setup: Setup) -> Experiment:
    addresses: list[str] = []

    def side(name: str, *arguments: str, once: bool = False) -> Side:
        return Side(name, lambda: measure(setup.peer_python, *arguments, f"--address={addresses[-1]}"), once)

    sides = [
        side(PLAIN, "shoal_plain"),
        side(RAY_TUNED, "ray_train", "--health-check-interval-s=0.1"),
        side(FIXED, "shoal_loop", "recovery"),
        side(ELASTIC, "shoal_loop", "recovery", "--min-workers=1"),
        side(RAY, "ray_train", once=True),
    ]
    names = [ELASTIC, FIXED, PLAIN, RAY_TUNED, RAY]
    comparisons = [
        Comparison("Pause on Ray (s)", "pause", names, [RAY_TUNED], dict.fromkeys(names[:3], Target(1 / 20))),
        Comparison("Launch on a running Ray (s)", "launch", names, [RAY_TUNED]),
    ]
    return Experiment(sides, comparisons, repeats=3, around=lambda: running_ray(setup, addresses))
