"""Training over a slow link: distilgpt2 on GSM8K, in float32, between two peers with a core each.

Each peer has a network namespace, and a veth pair that `tc` limits to 100 Mbit/s each way joins them. It adds no delay.

- Bytes per token: all that crossed the link, both ways, over the tokens that both peers computed. For Shoal that is its
  whole run. For hivemind it is a few steps after the first, since each takes as long as the next.
- Time computing: the share of a peer's time that its own steps take, the mean of the two peers. The rest is exchanging,
  and waiting for the other. Start-up and evaluation are left out.
- Held-out loss: on the first rows of test.jsonl. The synchronous run is `shoal sft` with no swarm, and with both peers'
  rows in each of as many steps. That is the update that averaging every step makes, so it need not cross the link.

`hivemind.Optimizer` is set to send as little as it can while it averages every step: 16-bit gradients, and no weights.
"""

import json
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import mean, median
from typing import Any

from benchmarks.experiment import Comparison, Experiment, Figures, Setup, Side, Target
from benchmarks.processes import ROOT, TrialError, run_trial

MODEL = "distilbert/distilgpt2"
STEPS, ROWS, EVAL_EVERY, EVAL_ROWS, LR = 300, 2, 50, 64, 1e-4
HOSTS = ("10.9.0.1", "10.9.0.2")
CURVES = ROOT / "docs/swarm-curves.svg"

SWARM, EVERY_STEP, SYNCHRONOUS = "`shoal sft --swarm`", "`hivemind.Optimizer`, every step", "Synchronous"


def experiment(setup: Setup) -> Experiment:
    sides = [
        Side(SWARM, partial(_measure_swarm, setup)),
        Side(EVERY_STEP, partial(_measure_hivemind, setup)),
        Side(SYNCHRONOUS, partial(_measure_synchronous, setup)),
    ]
    linked, trained = [SWARM, EVERY_STEP], [SWARM, SYNCHRONOUS]
    comparisons = [
        Comparison("Bytes per token", "bytes", linked, [SWARM], {EVERY_STEP: Target(100, at_least=True)}),
        Comparison("Time computing (%)", "computing", linked, (), {SWARM: Target(90, at_least=True)}),
        Comparison("Tokens/s over the link", "rate", linked, [EVERY_STEP]),
        Comparison("Held-out loss", f"loss {STEPS}", trained, [SYNCHRONOUS], {SWARM: Target(1.03)}),
        Comparison("Tokens trained", f"tokens {STEPS}", trained, [SYNCHRONOUS]),
    ]
    return Experiment(sides, comparisons, repeats=1, after=partial(_plot, setup))


def _sft(setup: Setup, held_out: str, rows: int) -> list[object]:
    with (setup.gsm8k / "test.jsonl").open() as lines:
        Path(held_out).write_text("".join(islice(lines, EVAL_ROWS)))
    data = [f"--data={setup.gsm8k / 'train.jsonl'}", f"--eval-data={held_out}", f"--eval-every={EVAL_EVERY}"]
    settings = [f"--model={MODEL}", f"--steps={STEPS}", f"--batch-size={rows}", f"--lr={LR}"]
    return [setup.shoal_python, "-m", "shoal", "sft", *data, "--dtype=float32", *settings]


def _linked(setup: Setup, address_file: str, *commands: list[object]) -> list[object]:
    words = json.dumps([address_file, *commands], default=str)
    return ["unshare", "--net", setup.shoal_python, "-m", "benchmarks.sides.slow_link", words]


def _measure_swarm(setup: Setup) -> Figures:
    with tempfile.NamedTemporaryFile(suffix=".jsonl") as held_out:
        common = [*_sft(setup, held_out.name, ROWS), "--swarm-min-peers=2"]
        founder = [*common, "--out=0", "--swarm=new", f"--swarm-listen={HOSTS[0]}"]
        other = [*common, "--out=1", "--swarm={address}", f"--swarm-listen={HOSTS[1]}"]
        other += ["--swarm-secret-file=0/swarm/secret"]
        with run_trial(_linked(setup, "0/swarm/address", founder, other)) as trial:
            peers = [_rows(trial.directory / name / "metrics.jsonl") for name in "01"]
            crossed = int((trial.directory / "bytes").read_text())
            if len({(trial.directory / name / "model/model.safetensors").read_bytes() for name in "01"}) > 1:
                raise TrialError("the peers ended on different weights")
    tokens = sum(row["tokens"] for rows in peers for row in rows)
    return {"bytes": crossed / tokens, **_pace([rows[1:] for rows in peers]), **_curve(peers)}


def _measure_hivemind(setup: Setup) -> Figures:
    side = [setup.shoal_python, "-m", "benchmarks.sides.hivemind_steps", setup.gsm8k / "train.jsonl"]
    with run_trial(_linked(setup, "address", [*side, "0"], [*side, "1", "{address}"])) as trial:
        peers = [_rows(trial.directory / f"{name}.jsonl")[1:] for name in "01"]
    tokens = sum(row["tokens"] for rows in peers for row in rows)
    return {"bytes": sum(row["bytes"] for row in peers[0]) / tokens, **_pace(peers)}


def _measure_synchronous(setup: Setup) -> Figures:
    with (
        tempfile.NamedTemporaryFile(suffix=".jsonl") as held_out,
        run_trial([*_sft(setup, held_out.name, 2 * ROWS), "--out=out"]) as trial,
    ):
        return _curve([_rows(trial.directory / "out/metrics.jsonl")])


def _rows(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def _pace(peers: list[list[dict[str, Any]]]) -> Figures:
    totals = [{key: sum(row[key] for row in rows) for key in ("seconds", "swarm_seconds", "tokens")} for rows in peers]
    return {
        "computing": mean(100 * one["seconds"] / (one["seconds"] + one["swarm_seconds"]) for one in totals),
        "rate": sum(one["tokens"] / (one["seconds"] + one["swarm_seconds"]) for one in totals),
    }


def _curve(peers: list[list[dict[str, Any]]]) -> Figures:
    """In the middle of a round the peers' weights differ, and the loss is the mean of theirs."""
    figures = {"tokens 0": 0.0, "loss 0": next(rows[0]["initial_eval_loss"] for rows in peers if rows[0]["step"] == 1)}
    every = [row for rows in peers for row in rows]
    for step in range(EVAL_EVERY, STEPS + 1, EVAL_EVERY):
        figures[f"tokens {step}"] = sum(row["target_tokens"] for row in every if row["step"] <= step)
        figures[f"loss {step}"] = mean(row["eval_loss"] for row in every if row["step"] == step)
    return figures


def _plot(setup: Setup, results: Mapping[str, Sequence[Figures]]) -> None:
    steps = range(0, STEPS + 1, EVAL_EVERY)
    curves = {
        side.strip("`"): [
            [median(run[f"{axis} {step}"] for run in runs) for step in steps] for axis in ("tokens", "loss")
        ]
        for side in (SWARM, SYNCHRONOUS)
        if (runs := results[side])
    }
    command = [str(setup.peer_python), "-m", "benchmarks.sides.plot", str(CURVES), "Tokens trained", "Held-out loss"]
    subprocess.run(command, input=json.dumps(curves), text=True, cwd=ROOT, check=True)
