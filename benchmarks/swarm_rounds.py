"""What a round costs in each kind of swarm, with two peers and with four: its time, and a peer's bytes.

The peers are processes of one machine, on loopback, with one thread each and the swarm's default settings.

- `HivemindStrategy` trains one linear layer of 1.05 million weights. A batch is one sample and takes 0.1 s, and a
  step of the swarm is eight samples for each peer. So 0.8 s of a round is computing.
- `shoal sft --swarm` trains a GPT-2 of one layer and 0.83 million weights, in rounds of one step.

Time is the median of eight rounds, after three in which peers may still be joining. Bytes are all that the TCP
connections of a peer's libp2p daemon sent and received, with encryption and the peers' own messages: the mean of the
same eight rounds for Lightning, and of the whole run for `shoal sft`. Each figure is that of the peer with the most.
"""

import json
from functools import partial

from benchmarks.experiment import Comparison, Experiment, Figures, Setup, Side, Target
from benchmarks.processes import run_trial

KINDS = {"lightning": "`HivemindStrategy`", "sft": "`shoal sft --swarm`"}


def experiment(setup: Setup) -> Experiment:
    sides, comparisons = [], []
    for kind, title in KINDS.items():
        two, four = (Side(f"{title}, {count} peers", partial(_measure, setup, kind, count)) for count in (2, 4))
        sides += [two, four]
        names = [two.name, four.name]
        comparisons += [
            Comparison("A round (s)", "seconds", names, (), {two.name: Target(3)}),
            Comparison("A peer's traffic in a round (MB)", "megabytes", names, [two.name], {four.name: Target(1.6)}),
        ]
    return Experiment(sides, comparisons, repeats=3)


def _measure(setup: Setup, kind: str, count: int) -> Figures:
    with run_trial([setup.shoal_python, "-m", "benchmarks.sides.swarm_peers", kind, count]) as trial:
        peers = [json.loads((trial.directory / f"{number}.json").read_text()) for number in range(count)]
    return {figure: max(peer[figure] for peer in peers) for figure in ("seconds", "megabytes")}
