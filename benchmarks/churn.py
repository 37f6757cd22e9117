"""Throughput while one of two workers is killed every 15 s, and replaced.

Two workers of one thread each train the perceptron of `throughput`, and all but torchft save every 20 steps. After 15
calm seconds, the older worker gets SIGKILL from outside, three times in all.

- Kept: the samples trained from the first kill until the fourth is due, each counted once, over what the calm rate
  would have trained. torchft's survivor trains half a batch a step, which counts as half.
- The calm rate is from the same run, since this machine's speed drifts by more than the loss that is measured. It is
  that of all steps by two workers, but for each worker's first.

torchft has a heartbeat timeout of 0.1 s, and Ray Train is tuned as in `recovery`.

`churn-sft` does the same to SmolLM2-135M-Instruct on GSM8K, at two rows a step, and counts tokens. It kills four times
at intervals of 15 s, or three times at 30 s. torchft has Shoal's allocator settings, a heartbeat timeout of 1 s, and
each of its two ways to send a newcomer the state.
"""

import itertools
from functools import partial
from pathlib import Path

from benchmarks.experiment import Comparison, Experiment, Figures, Setup, Side, Target
from benchmarks.journal import Entry, Journal
from benchmarks.processes import TrialError, run_trial
from benchmarks.recovery import ELASTIC, RAY_TUNED
from benchmarks.sft import MODEL
from shoal.cluster._environment import MALLOC_TUNABLES

TORCHFT = "torchft, 0.1 s heartbeat timeout"


def experiment(setup: Setup) -> Experiment:
    def side(python: Path, module: str, *arguments: str) -> partial[Figures]:
        return partial(_measure, setup, 15, 3, {}, python, "-m", module, *arguments)

    shoal, peer = partial(side, setup.shoal_python), partial(side, setup.peer_python)
    sides = [
        Side(ELASTIC, shoal("benchmarks.sides.shoal_loop", "churn", "--min-workers=1")),
        Side(TORCHFT, peer("benchmarks.sides.torchft_loop", "--workload=churn", "--heartbeat-timeout-ms=100")),
        Side(RAY_TUNED, peer("benchmarks.sides.ray_train", "--workload=churn", "--health-check-interval-s=0.1"), True),
    ]
    names = [one.name for one in sides]
    comparisons = [
        Comparison("Calm throughput kept (%)", "kept", names, targets={ELASTIC: Target(95, at_least=True)}),
        Comparison("A calm step (s)", "step", names),
    ]
    return Experiment(sides, comparisons, repeats=3)


def language_model(setup: Setup) -> Experiment:
    inputs = [f"--model={MODEL}", f"--data={setup.gsm8k / 'train.jsonl'}"]
    sft = [setup.shoal_python, "-m", "shoal", "sft", *inputs, "--out=out", "--workers=1:2", "--batch-size=2"]
    sft.append("--dtype=float32")
    sft.append("--micro-batch-tokens=128")
    torchft = [setup.peer_python, "-m", "benchmarks.sides.torchft_loop", *inputs, "--workload=churn"]
    torchft = [30, 3, {"GLIBC_TUNABLES": MALLOC_TUNABLES}, *torchft, "--heartbeat-timeout-ms=1000"]
    sides = [
        Side("`shoal sft`, a kill every 15 s", partial(_measure, setup, 15, 4, {}, *sft)),
        Side("`shoal sft`, every 30 s", partial(_measure, setup, 30, 3, {}, *sft)),
        Side("torchft, every 30 s, state over HTTP", partial(_measure, setup, *torchft)),
        Side("torchft, every 30 s, state over gloo", partial(_measure, setup, *torchft, "--over-gloo"), once=True),
    ]
    names = [one.name for one in sides]
    targets = {names[0]: Target(65, at_least=True), names[1]: Target(80, at_least=True)}
    comparisons = [
        Comparison("Calm throughput kept (%)", "kept", names, targets=targets),
        Comparison("Tokens/s under the kills", "rate", names, names[2:]),
        Comparison("A calm step (s)", "step", names),
    ]
    return Experiment(sides, comparisons, repeats=3)


def _measure(setup: Setup, every_s: float, count: int, environment: dict[str, str], *command: object) -> Figures:
    killer = [setup.shoal_python, "-m", "benchmarks.sides.killer", every_s, count]
    with run_trial([*killer, *command], environment) as trial:
        journal = Journal(trial.directory)
        steps, kills = journal.steps(), journal.kills()
    if len({kill.pid for kill in kills}) != count + 1:
        raise TrialError("a worker was not replaced in time to be killed")
    calm = [(later.time - earlier.time, later.work) for earlier, later in _calm_pairs(steps)]
    seconds, work = map(sum, zip(*calm, strict=True))
    first, last = kills[0], kills[-1]
    trained = {entry.step: entry.work for entry in steps if first.step <= entry.step < last.step}
    rate = sum(trained.values()) / (last.time - first.time)
    return {"kept": 100 * rate / (work / seconds), "rate": rate, "step": seconds / len(calm)}


def _calm_pairs(steps: list[Entry]) -> list[tuple[Entry, Entry]]:
    """Successive steps of one worker, beside the same other."""
    pairs, company = [], {}
    for entry in steps:
        company.setdefault(entry.step, set()).add(entry.pid)
    for pid in {entry.pid for entry in steps}:
        for earlier, later in itertools.pairwise(entry for entry in steps if entry.pid == pid):
            together = earlier.workers == later.workers == 2 and company[earlier.step] == company[later.step]
            if together and later.step == earlier.step + 1:
                pairs.append((earlier, later))
    return pairs
