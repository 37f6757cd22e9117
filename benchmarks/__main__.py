"""Measures Shoal beside its peers, and prints the results as Markdown.

The sides of an experiment take turns, in alternating order, so that a machine whose speed drifts favours
none of them. All but `gpu` run in a network namespace that has only loopback.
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
    gpu,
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
    "gpu": gpu.experiment,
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
    # `gpu` starts no peer that listens, and a rented machine may not allow a namespace.
    if arguments.names != ["gpu"] and not isolation.is_isolated():
        for model in {model for name, model in MODELS if name in arguments.names}:
            sft.download_model(model)
        isolation.restart_isolated()
    # Unwinding kills the trial in progress.
    for number in signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, signal.default_int_handler)

    setup = _setup(arguments)
    machine = table.describe_machine(setup, f"one {gpu.card(setup)}" if "gpu" in arguments.names else "no GPU used")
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


def _setup(arguments: argparse.Namespace) -> Setup:
    peer_python, gsm8k = arguments.peer_python.absolute(), arguments.gsm8k.absolute()
    return Setup(Path(sys.executable), peer_python, gsm8k, arguments.vllm, arguments.tiny)


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{', '.join(EXPERIMENTS)} (default: all)")
    parser.add_argument("--repeats", type=int, help="runs of each side (default: the experiment's own)")
    parser.add_argument(
        "--gsm8k", type=Path, default=ROOT.parent / "shared/data/gsm8k", help="the folder with train.jsonl"
    )
    parser.add_argument("--peer-python", type=Path, default=ROOT / ".venv-bench/bin/python")
    parser.add_argument("--vllm", type=Path, help="the vllm program (default: $SHOAL_TEST_VLLM, or the one on PATH)")
    parser.add_argument("--tiny", action="store_true", help="give gpu a tiny model, only to see that it runs")
    arguments = parser.parse_args()

    arguments.vllm = vllm.find_program(arguments.vllm)
    if arguments.vllm is None and "vllm" in arguments.names:
        parser.error("there is no vLLM. Give --vllm the path of its program.")
    if "slurm" in arguments.names and (reason := slurm.obstacle()):
        parser.error(reason)
    if not arguments.names:
        reasons = {
            "vllm": arguments.vllm is None and "There is no vLLM.",
            "slurm": slurm.obstacle(),
            "gpu": not gpu.card(_setup(arguments)) and "There is no GPU.",
        }
        for name in filter(reasons.get, reasons):
            print(f"The experiment {name} is left out. {reasons[name]}", file=sys.stderr)
        arguments.names = [name for name in EXPERIMENTS if not reasons.get(name)]
    if unknown := [name for name in arguments.names if name not in EXPERIMENTS]:
        parser.error(f"no experiment is named {unknown[0]}. Choose from {', '.join(EXPERIMENTS)}.")
    if arguments.repeats is not None and arguments.repeats < 1:
        parser.error("--repeats must be 1 or more.")
    if not arguments.peer_python.exists():
        parser.error(f"{arguments.peer_python} does not exist. `make bench` installs the peers there.")
    if "gpu" in arguments.names and (why := gpu.refusal(_setup(arguments))):
        parser.error(why)
    if ON_GSM8K.keys() & arguments.names and not (arguments.gsm8k / "train.jsonl").exists():
        parser.error(f"{arguments.gsm8k} has no train.jsonl. Give --gsm8k the folder that holds GSM8K.")
    return arguments


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
