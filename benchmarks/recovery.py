"""Launch time, and the pause after a worker is killed.

Two workers, of one thread each, train the small model of `sides.workload`. One sends itself SIGKILL between
the forward and backward passes of step 136, which is 36 steps after a checkpoint. It is rank 0, except
under torchft, which has no such rank.

- Launch: from starting the Python process to the end of its first step. It includes imports and starting
  the cluster, for Ray without its dashboard.
- Pause: from the SIGKILL to the end of the next step that any worker completes. Time spent on redoing
  steps after that is not included.
- Steps redone: steps that were complete before the kill and were computed again.

torchft goes on with the survivor alone, as Shoal does with `num_workers=(1, 2)`. It learns of a death from
missed heartbeats, so its pause is about its heartbeat timeout: it is shown with its defaults and with shorter
timeouts, and its shortest pause is the baseline. The price of a short timeout is that a stall of that length evicts a
healthy worker.

The plain function is one piece of code, given either `ray.train` or `shoal.train`. It reports only when it
checkpoints, since Ray Train takes one report for each health check. Tuned, Ray Train checks every 0.1 s
instead of every 2 s.
"""

from collections import Counter
from functools import partial
from pathlib import Path

from benchmarks.experiment import Comparison, Experiment, Figures, Setup, Side, Target
from benchmarks.journal import Journal
from benchmarks.processes import TrialError, run_trial

ELASTIC = "Shoal `ElasticLoop`, 1 to 2 workers"
FIXED = "Shoal `ElasticLoop`, 2 workers"
PLAIN = "Shoal, plain function"
TORCHFT = "torchft, defaults"
TORCHFT_TUNED = {f"torchft, {ms / 1000:g} s heartbeat timeout": ms for ms in (500, 100, 50, 20)}
RAY = "Ray Train, defaults"
RAY_TUNED = "Ray Train, tuned"


def experiment(setup: Setup) -> Experiment:
    shoal, peer = partial(partial, measure, setup.shoal_python), partial(partial, measure, setup.peer_python)
    sides = [
        Side(ELASTIC, shoal("shoal_loop", "recovery", "--min-workers=1")),
        *(Side(name, peer("torchft_loop", f"--heartbeat-timeout-ms={ms}")) for name, ms in TORCHFT_TUNED.items()),
        Side(FIXED, shoal("shoal_loop", "recovery")),
        Side(RAY_TUNED, peer("ray_train", "--health-check-interval-s=0.1")),
        Side(PLAIN, shoal("shoal_plain")),
        Side(TORCHFT, peer("torchft_loop"), once=True),
        Side(RAY, peer("ray_train"), once=True),
    ]
    comparisons = [
        Comparison(
            "Pause after SIGKILL (s)",
            "pause",
            [ELASTIC, FIXED, *TORCHFT_TUNED, TORCHFT],
            baseline=list(TORCHFT_TUNED),
            targets={ELASTIC: Target(1 / 4)},
            lower_is_better=True,
        ),
        Comparison(
            "Committed steps redone",
            "redone",
            [ELASTIC, FIXED, *TORCHFT_TUNED, PLAIN, RAY_TUNED],
            targets={ELASTIC: Target(0), FIXED: Target(0)},
        ),
        Comparison(
            "Pause of a plain function (s)",
            "pause",
            [PLAIN, RAY_TUNED, RAY],
            baseline=[RAY_TUNED],
            targets={PLAIN: Target(1 / 15)},
        ),
        Comparison(
            "Launch to first step (s)",
            "launch",
            [PLAIN, FIXED, RAY_TUNED, RAY],
            baseline=[RAY_TUNED],
            targets={PLAIN: Target(1 / 5), FIXED: Target(1 / 5)},
        ),
    ]
    return Experiment(sides, comparisons, repeats=3)


def measure(python: Path, side: str, *arguments: str) -> Figures:
    with run_trial([python, "-m", f"benchmarks.sides.{side}", *arguments]) as trial:
        journal = Journal(trial.directory)
        steps, kill = journal.steps(), journal.kill()
    completions = Counter(entry.step for entry in steps)
    if kill is None or completions[kill.step - 1] < 2 or not completions[kill.step]:
        raise TrialError("the run did not go from two workers, through a kill, to further steps")
    # The survivor may record the previous step a moment after the kill.
    resumed = next(entry for entry in steps if entry.time > kill.time and entry.step != kill.step - 1)
    return {
        "launch": steps[0].time - trial.started,
        "pause": resumed.time - kill.time,
        "redone": sum(count > 2 for step, count in completions.items() if step < kill.step),
    }
