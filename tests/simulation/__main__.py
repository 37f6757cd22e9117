"""Drives the trainer's real decision code through random faults, among simulated workers.

First, many short runs of up to five workers each get ten faults, close together. Each must finish, and none may commit
a step early, count a micro-batch twice, commit on replicas that differ, or blame a sound worker. Then one long run at
each size gives the share of a calm run's rate that is kept.
"""

import argparse
import random
import sys
from collections import Counter

from tests.simulation.world import Timing, World

KINDS = ["kill", "kill", "freeze", "hang", "slow", "corrupt", "nan", "notice", "short notice", "bad node"]
KINDS += ["capacity", "scale"]
MIX = {"kill": 50, "notice": 25, "slow": 10, "freeze": 5, "hang": 5, "corrupt": 2.5, "nan": 2.5}
BETWEEN_FAULTS_S = 24 * 3600  # of one worker


def short_run(seed):
    """Returns the faults that have struck."""
    chance = random.Random(seed)
    unit = chance.choice([None, None, None, 1, 2])
    least = chance.randint(1, 3)
    most = max(least + chance.randint(0, 2), least + -least % (unit or 1))
    timing = Timing(steps=20, save_s=chance.choice([0, 0.2]), slow_for_s=9, micro_batch_s=chance.choice([0.01, 0.1]))
    world = World(seed, least, most, elastic=unit is not None or chance.random() < 0.9, unit=unit, timing=timing)
    end = world.play([(chance.randint(0, 40), chance.choice(KINDS)) for _ in range(10)])
    assert end.state == "finished", end
    assert world.saved == 20 and set(world.finished_with) == ({20} if world.elastic else set())
    return world.struck


def rate_kept(workers, faults, seed):
    timing = Timing(
        **{"steps": 10**9, "checkpoint_every": 60, "micro_batches": 8 * workers, "micro_batch_s": 1.15},
        **{"reduce_s": 0.5, "update_s": 0.1, "start_s": 60, "connect_s": 3, "transfer_s": 5, "save_s": 20},
        **{"latency_s": 0.001, "turn_s": 0.25, "beat_s": 2.5, "heartbeat_timeout_s": 10, "step_timeout_s": None},
        **{"resize_interval_s": 5, "notice_s": 30, "slow_for_s": 600},
    )
    world, chance = (
        World(seed, workers // 2, workers, elastic=True, max_failures=None, timing=timing),
        random.Random(seed),
    )

    def run_to(step):
        while world.coordinator.group.step < step:
            world.turn()
        return world.now

    calm_step_s = -(run_to(2) - run_to(42)) / 40
    started, due = world.now, world.now
    kinds = [kind for kind, percent in MIX.items() for _ in range(round(faults * percent / 100))]
    for kind in chance.sample(kinds, len(kinds)):
        world.fault(kind)
        due += chance.expovariate(workers / BETWEEN_FAULTS_S)
        while world.now < due:
            world.turn()
            assert world.end is None, world.end
    return (world.coordinator.group.step - 42) * calm_step_s / (world.now - started)


def main():
    parser = argparse.ArgumentParser(prog="make simulation ARGS=", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", type=int, default=100_000, help="of the short runs, in all")
    parser.add_argument("--workers", type=int, nargs="*", default=[64, 256, 1024], help="the sizes of the long runs")
    parser.add_argument("--long-run-faults", type=int, default=120)
    arguments = parser.parse_args()
    struck, seed = Counter(), arguments.seed
    while struck.total() < arguments.faults:
        try:
            struck += short_run(seed)
        except AssertionError as error:
            error.add_note(f"To replay: make simulation ARGS='--seed {seed} --faults 1 --workers'")
            raise
        seed += 1
    print(
        f"{struck.total():,} faults in {seed - arguments.seed:,} runs:", *(f"{n} {kind}," for kind, n in struck.items())
    )
    for workers in arguments.workers:
        print(f"{workers} workers keep {rate_kept(workers, arguments.long_run_faults, arguments.seed):.1%}", flush=True)


if __name__ == "__main__":
    sys.exit(main())
