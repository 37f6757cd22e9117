"""Measures Shoal beside its peers, and prints the results as Markdown.

The sides of an experiment take turns, in alternating order, so that a machine whose speed drifts favours
none of them. All run in a network namespace that has only loopback.
"""

import argparse
import signal
import sys
import time
from pathlib import Path

from benchmarks import (
    agent,
    calm_cost,
    churn,
    data,
    distill,
    dpo,
    faults,
    fsdp,
    grpo,
    isolation,
    queue,
    ray_recovery,
    recovery,
    resuming,
    scale,
    sft,
    slurm,
    swarm,
    swarm_rounds,
    table,
    throughput,
    tuning,
    vllm,
)
from benchmarks.experiment import Experiment, Figures, Setup
from benchmarks.processes import ROOT, TrialError
from tests.cluster.slurm import obstacle as slurm_obstacle

EXPERIMENTS = {
    "recovery": recovery.experiment,
    "ray": ray_recovery.experiment,
    "slurm": slurm.experiment,
    "churn": churn.experiment,
    "churn-sft": churn.language_model,
    "faults": faults.experiment,
    "calm-cost": calm_cost.experiment,
    "scale": scale.experiment,
    "data": data.experiment,
    "resume": resuming.experiment,
    "throughput": throughput.experiment,
    "sft": sft.experiment,
    "dpo": dpo.experiment,
    "grpo": grpo.experiment,
    "agent": agent.experiment,
    "distill": distill.experiment,
    "vllm": vllm.experiment,
    "queue": queue.experiment,
    "fsdp": fsdp.experiment,
    "tune": tuning.against_ray,
    "tune-elastic": tuning.elastic,
    "tune-scale": tuning.scale,
    "swarm": swarm.experiment,
    "swarm-rounds": swarm_rounds.experiment,
}
ON_GSM8K = {"sft": sft.MODEL, "grpo": sft.MODEL, "churn-sft": sft.MODEL, "swarm": swarm.MODEL, "data": sft.MODEL}
ON_GSM8K |= {"dpo": sft.MODEL, "distill": sft.MODEL, "vllm": sft.MODEL}
MODELS = [*ON_GSM8K.items(), ("resume", sft.MODEL), ("agent", sft.MODEL), ("distill", distill.TEACHER)]


def main() -> int:
    arguments = _parse_arguments()
    if not isolation.is_isolated():
        for model in {model for name, model in MODELS if name in arguments.names}:
            sft.download_model(model)
        isolation.restart_isolated()
    # Unwinding kills the trial in progress.
    for number in signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, signal.default_int_handler)

    setup = Setup(Path(sys.executable), arguments.peer_python.absolute(), arguments.gsm8k.absolute(), arguments.vllm)
    machine = table.describe_machine(setup)
    lines, failures = [table.HEADER], 0
    for name in arguments.names:
        experiment = EXPERIMENTS[name](setup)
        with experiment.around():
            results, failed = _run(experiment, arguments.repeats or experiment.repeats)
        failures += failed
        experiment.after(results)
        for comparison in experiment.comparisons:
            lines += table.rows(comparison, results)
    print(*lines, "", machine, sep="\n")
    return 1 if failures else 0


def _run(experiment: Experiment, repeats: int) -> tuple[dict[str, list[Figures]], int]:
    """Returns the figures of each side's runs, and the number of runs that failed."""
    results: dict[str, list[Figures]] = {side.name: [] for side in experiment.sides}
    failures = 0
    for repeat in range(repeats):
        for side in experiment.sides[:: -1 if repeat % 2 else 1]:
            if side.once and repeat:
                continue
            started = time.monotonic()
            try:
                figures = side.measure()
            except TrialError as error:
                failures += 1
                outcome = f"FAILED: {error}"
            else:
                results[side.name].append(figures)
                outcome = ", ".join(f"{name} {value:.4g}" for name, value in figures.items())
            elapsed = time.monotonic() - started
            print(f"[{repeat + 1}/{repeats}] {side.name} ({elapsed:.0f} s): {outcome}", file=sys.stderr)
    return results, failures


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{', '.join(EXPERIMENTS)} (default: all)")
    parser.add_argument("--repeats", type=int, help="runs of each side (default: the experiment's own)")
    parser.add_argument(
        "--gsm8k", type=Path, default=ROOT.parent / "shared/data/gsm8k", help="the folder with train.jsonl"
    )
    parser.add_argument("--peer-python", type=Path, default=ROOT / ".venv-bench/bin/python")
    parser.add_argument("--vllm", type=Path, help="the vllm program (default: $SHOAL_TEST_VLLM, or the one on PATH)")
    arguments = parser.parse_args()

    arguments.vllm = vllm.find_program(arguments.vllm)
    if arguments.vllm is None and "vllm" in arguments.names:
        parser.error("there is no vLLM. Give --vllm the path of its program.")
    if arguments.vllm is None and not arguments.names:
        print("There is no vLLM, so the experiment vllm is left out.", file=sys.stderr)
    if (no_slurm := slurm_obstacle()) and "slurm" in arguments.names:
        parser.error(no_slurm)
    if no_slurm and not arguments.names:
        print(f"The experiment slurm is left out: {no_slurm}", file=sys.stderr)
    absent = {"vllm": arguments.vllm is None, "slurm": no_slurm}
    arguments.names = arguments.names or [name for name in EXPERIMENTS if not absent.get(name)]
    if unknown := [name for name in arguments.names if name not in EXPERIMENTS]:
        parser.error(f"no experiment is named {unknown[0]}. Choose from {', '.join(EXPERIMENTS)}.")
    if arguments.repeats is not None and arguments.repeats < 1:
        parser.error("--repeats must be 1 or more.")
    if not arguments.peer_python.exists():
        parser.error(f"{arguments.peer_python} does not exist. `make bench` installs the peers there.")
    if ON_GSM8K.keys() & arguments.names and not (arguments.gsm8k / "train.jsonl").exists():
        parser.error(f"{arguments.gsm8k} has no train.jsonl. Give --gsm8k the folder that holds GSM8K.")
    return arguments


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
