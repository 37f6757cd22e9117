"""Runs SFT, GRPO and a sweep under random faults, and compares each with a calm run.

An episode is one job under the faults of one seed. The seed fixes their kinds, steps and victims, but not the instant
at which each lands, so a rare failure may take a few replays.
"""

import argparse
import collections
import itertools
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from transformers.utils.logging import disable_progress_bar

from tests.isolation import ENTER
from tests.soak.jobs import JOBS
from tests.soak.world import World, leftovers, plan_of

_DISK = "48m"


def main():
    parser = argparse.ArgumentParser(prog="make soak ARGS=", description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="of the first episode; the others count up from it")
    parser.add_argument("--faults", type=int, default=2000, help="go on until this many have landed")
    parser.add_argument("--episode", type=int, default=100, help="the faults of one episode")
    parser.add_argument("--job", choices=JOBS, action="append", help="default: each in turn")
    parser.add_argument("--keep", type=Path, default=Path("runs/soak"), help="where failed episodes are kept")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not arguments.inside:
        os.execvp(ENTER[0], [*ENTER, sys.executable, "-m", "tests.soak", "--inside", *sys.argv[1:]])
    with tempfile.TemporaryDirectory(prefix="soak") as scratch:
        return soak(arguments, Path(scratch))


def soak(arguments, scratch):
    disable_progress_bar()
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", "/dev/shm"], check=True)
    landed, failures, prepared = collections.Counter(), 0, {}
    for seed, name in zip(itertools.count(arguments.seed), itertools.cycle(arguments.job or JOBS)):
        job, started = JOBS[name], time.monotonic()
        steps, folder, disk = int(job.steps_a_fault * arguments.episode), scratch / name, scratch / "disk"
        if name not in prepared:
            folder.mkdir()
            prepared[name] = job.prepare(folder, steps)
            World(job, prepared[name], folder, folder / "calm.log").run()
        disk.mkdir(exist_ok=True)
        subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={_DISK}", "tmpfs", disk], check=True)
        world = World(job, prepared[name], disk, log := scratch / f"{seed}.log")
        try:
            world.run(plan_of(job, seed, arguments.episode, steps))
            job.compare(world.out, folder / "out")
            outcome = "equal to the calm run"
        except AssertionError as error:
            failures, kept = failures + 1, keep(world, log, arguments.keep / f"{name}-{seed}")
            replay = f"--job {name} --seed {seed} --episode {arguments.episode} --faults 1"
            outcome = f"FAILED: {error}\n  See {kept}. To replay: make soak ARGS='{replay}'"
        subprocess.run(["umount", "--lazy", disk], check=True)
        landed += world.landed
        print(f"{name}, seed {seed}: {world.landed.total()} faults, {time.monotonic() - started:.0f} s: {outcome}")
        sys.stdout.flush()
        if landed.total() >= arguments.faults or not world.landed:
            break
    print(f"{landed.total():,} faults, {failures} failed episodes:", *(f"{n} {kind}" for kind, n in landed.items()))
    return int(failures > 0 or landed.total() < arguments.faults)


def keep(world, log, folder):
    for name in leftovers():
        if name.startswith("process"):
            psutil.Process(int(name.split()[1])).kill()
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(world.disk, folder, ignore_dangling_symlinks=True)
    shutil.copy(log, folder / "soak.log")
    return folder


if __name__ == "__main__":
    sys.exit(main())
