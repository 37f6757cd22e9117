"""What one fault costs an `ElasticLoop` with its default settings.

But for the newcomer, micro-batches are sleeps, so that four workers on two cores do not slow each other.

- Late kill: four workers have eight micro-batches of 50 ms each. One gets SIGKILL in the middle of its seventh.
- Slow worker: the same, but from the tenth step on one worker takes five times as long. The rate is that of the next
  30 steps, which include those before the deal adapts, over that of the steps before. No deal can keep over 80%.
- Hang: one of two workers stops for good in a step of 1 s, and goes on sending heartbeats.
- Notice: both workers' nodes are drained with 4 s of notice, 1 s into a step that is one micro-batch of 8 s for each.
  Two new nodes come when those have gone.
- Newcomer: one worker trains a perceptron of 84 million parameters with AdamW, which is 1 GB of state, and a second
  joins. A step's idle time is all that the first worker spends outside its micro-batches. Its wait is the most by which
  that exceeds the median of the later steps, with their all-reduce and update. A step has 8 micro-batches of 64
  vectors, or in the short steps of 4.
"""

import json
from functools import partial

from benchmarks.experiment import Comparison, Experiment, Figures, Setup, Side, Target
from benchmarks.processes import run_trial


def experiment(setup: Setup) -> Experiment:
    def side(name: str, scenario: str, *, once: bool = False) -> Side:
        return Side(name, partial(_measure, setup, scenario), once)

    def comparison(title: str, figure: str, target: Target, *sides: Side) -> Comparison:
        return Comparison(title, figure, [one.name for one in sides], targets={sides[0].name: target})

    kill, slow = side("A late kill", "late_kill"), side("One of four five times slower", "slow")
    hang, notice = side("A hang", "hang", once=True), side("A short notice", "notice")
    joins = side("A newcomer takes 1 GB", "newcomer"), side("The same, in short steps", "newcomer_in_short_steps")
    comparisons = [
        comparison("Micro-batches computed again", "again", Target(7), kill),
        comparison("Rate kept (%)", "kept", Target(72, at_least=True), slow),
        comparison("Until the eviction (s)", "seconds", Target(120), hang),
        comparison("Steps replayed", "replayed", Target(0), notice),
        comparison("The survivor's longest wait (s)", "wait", Target(0.35), *joins),
        Comparison("The survivor's computing, a step alone (s)", "computing", [one.name for one in joins]),
    ]
    return Experiment([kill, slow, hang, notice, *joins], comparisons, repeats=3)


def _measure(setup: Setup, scenario: str) -> Figures:
    with run_trial([setup.shoal_python, "-m", "benchmarks.sides.one_fault", scenario]) as trial:
        return dict(json.loads((trial.directory / "figures.json").read_text()))
