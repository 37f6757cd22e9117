"""What fault tolerance costs when nothing fails.

Two workers, of one thread each, train the larger model of `sides.workload`, whose steps take over 100 ms on
a CPU core. The rate is taken over all steps after a warm-up, with no checkpoints on either side. Shoal
reports its loss every step.

The peer is plain `DistributedDataParallel` over gloo, with `gradient_as_bucket_view` and the allocator
settings that Shoal gives its workers.

A shared machine's speed can drift by more within seconds than the two differ. So besides runs of their own, they
take turns of four steps in one pair of workers, and the figure is the ratio of their median turns.
"""

from functools import partial
from pathlib import Path

from benchmarks.experiment import Comparison, Experiment, Figures, Setup, Side, Target
from benchmarks.journal import Journal
from benchmarks.processes import run_trial
from shoal.cluster._environment import MALLOC_TUNABLES

SHOAL = "Shoal `ElasticLoop`"
DDP = "DDP, same allocator"
TURNS = "`ElasticLoop` over DDP, taking turns"
WARM_UP_STEPS = 5


def experiment(setup: Setup) -> Experiment:
    shoal = [setup.shoal_python, "-m", "benchmarks.sides.shoal_loop", "throughput"]
    ddp = [setup.peer_python, "-m", "benchmarks.sides.ddp"]
    sides = [
        Side(SHOAL, partial(measure, shoal, {})),
        Side(DDP, partial(measure, ddp, {"GLIBC_TUNABLES": MALLOC_TUNABLES})),
        Side(TURNS, partial(_measure_turns, setup.shoal_python)),
    ]
    target = Target(0.97, at_least=True)
    comparisons = [
        Comparison("Steps/s with no faults", "rate", [SHOAL, DDP], [DDP], {SHOAL: target}),
        Comparison("The same, as a ratio", "ratio", [TURNS], targets={TURNS: target}),
    ]
    return Experiment(sides, comparisons, repeats=5)


def _measure_turns(python: Path) -> Figures:
    with run_trial([python, "-m", "benchmarks.sides.taking_turns"]) as trial:
        return {"ratio": float((trial.directory / "ratio").read_text())}


def measure(command: list[object], environment: dict[str, str]) -> Figures:
    with run_trial(command, environment) as trial:
        journal = Journal(trial.directory)
        first, last = WARM_UP_STEPS - 1, journal.steps()[-1].step
        return {"rate": (last - first) / (journal.first_done(last) - journal.first_done(first))}
