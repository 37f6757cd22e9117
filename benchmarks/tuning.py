"""The tuner: beside Ray Tune, with elastic and with fixed trials, and at two numbers of trials.

`tune` runs four trials in turn, each a two-worker `TorchTrainer` that imports torch and reports three times. One
script serves both libraries, in one environment, so that no side finds torch's files colder than another does. It is
timed from starting Python to the end of `fit()`. The Ray cluster is that of `ray`, and is already running. Trials'
drivers reserve a custom resource on its head, since under Ray Tune a CPU each would leave their workers too few.

`tune-elastic` trains five perceptrons, for 40 to 640 steps, on two CPUs. A worker has one thread, as it would have one
GPU. Every side must end on the same losses.

`tune-scale` runs trials that report once. A trial's cost is the time from the first trial's end to the end of `fit()`,
over their number.
"""

import json

from benchmarks.experiment import Comparison, Experiment, Figures, Setup, Side, Target
from benchmarks.processes import TrialError, run_trial
from benchmarks.ray_recovery import running_ray

EMBEDDED, ON_RAY = "Shoal, embedded", "Shoal on Ray"
RAY, RAY_TUNED = "Ray Tune with Ray Train, defaults", "Ray Tune with Ray Train, health check every 0.1 s"


def measure(python: object, module: str, *arguments: object, environment: dict[str, str] | None = None) -> Figures:
    with run_trial([python, "-m", f"benchmarks.sides.{module}", *arguments], environment) as trial:
        figures = json.loads((trial.directory / "figures.json").read_text())
    return {"seconds": figures.pop("ended") - trial.started, **figures}


def against_ray(setup: Setup) -> Experiment:
    addresses: list[str] = []

    def on_ray(library: str, *arguments: str) -> Figures:
        return measure(setup.peer_python, "four_trials", library, f"--address={addresses[-1]}", *arguments)

    sides = [
        Side(EMBEDDED, lambda: measure(setup.peer_python, "four_trials", "shoal")),
        Side(ON_RAY, lambda: on_ray("shoal")),
        Side(RAY_TUNED, lambda: on_ray("ray", "--health-check-interval-s=0.1")),
        Side(RAY, lambda: on_ray("ray"), once=True),
    ]
    targets = {EMBEDDED: Target(1 / 20), ON_RAY: Target(1 / 5)}
    comparison = Comparison("Four trials (s)", "seconds", [side.name for side in sides], [RAY_TUNED], targets)
    return Experiment(sides, [comparison], repeats=3, around=lambda: running_ray(setup, addresses))


def elastic(setup: Setup) -> Experiment:
    losses = set()

    def sweep(*workers: int) -> Figures:
        figures = measure(setup.shoal_python, "unequal_trials", *workers, environment={"OMP_NUM_THREADS": "1"})
        losses.add(figures["loss"])
        if max(losses) - min(losses) > 1e-3 * min(losses):
            raise TrialError(f"the sides trained different models: {losses}")
        return figures

    sides = [
        Side("1 to 2 workers", lambda: sweep(1, 2)),
        Side("1 worker", lambda: sweep(1, 1)),
        Side("2 workers", lambda: sweep(2, 2)),
    ]
    names = [side.name for side in sides]
    return Experiment(sides, [Comparison("Five unequal trials (s)", "seconds", names, ["1 worker"])], repeats=3)


def scale(setup: Setup) -> Experiment:
    def side(search: str, count: int) -> Side:
        return Side(f"{search}, {count:,} trials", lambda: measure(setup.shoal_python, "many_trials", search, count))

    sides, comparisons = [], []
    for search in ("random", "asha", "tpe"):
        few, many = side(search, 100), side(search, 1000)
        sides += [few, many]
        comparisons.append(
            Comparison("A trial (ms)", "ms", [few.name, many.name], [few.name], {many.name: Target(1.1)})
        )
    return Experiment(sides, comparisons, repeats=3)
