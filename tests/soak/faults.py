"""What the soak does to a live run. Each returns whether it found something to strike."""

import contextlib
import io
import os
import signal
import threading
import time
from pathlib import Path

import psutil

from shoal.cli import main
from tests.support import events, is_alive, send, status


def _one(chance, some):
    return [chance.choice(some)] if some else []


def _started(world, kind):
    """Members, and also those that are still on their way in."""
    ours = {one.pid for one in world.descendants()}
    pids = [event["pid"] for run in world.runs() for event in events(run, f"{kind}_started")]
    return [pid for pid in pids if pid in ours and is_alive(pid)]


def _servers(world):
    with contextlib.suppress(psutil.Error):
        return [one for one in psutil.Process(world.driver.pid).children() if "_fork_server" in " ".join(one.cmdline())]
    return []


def _freeze(world, chance, pids):
    """It wakes before or after its eviction, or never."""
    if (seconds := chance.choice([0.3, 2.0, 2.3, None])) is not None:
        world.later(seconds, lambda: send(signal.SIGCONT, pids))
    return send(signal.SIGSTOP, pids)


def kill_worker(world, chance):
    return send(signal.SIGKILL, _one(chance, _started(world, "worker")))


def kill_all_workers(world, chance):
    return send(signal.SIGKILL, _started(world, "worker"))


def freeze_worker(world, chance):
    return _freeze(world, chance, _one(chance, _started(world, "worker")))


def drain_worker(world, chance):
    return send(signal.SIGTERM, _one(chance, _started(world, "worker")))


def _order(world, chance, name, *kinds):
    """`site/sitecustomize.py` has what a process then does."""
    pids = _one(chance, [pid for kind in kinds for pid in _started(world, kind)])
    for pid in pids:
        (world.orders / f"{pid}.new").write_text(name)
        (world.orders / f"{pid}.new").rename(world.orders / str(pid))
    return send(signal.SIGUSR1, pids)


def _wrong_among_replicas(world, chance, name):
    """The run then gets a step further, since a NaN on every worker at once is rightly put down to the data."""
    is_replicated = "engine" not in world.job.settings and any(len(status(run)["workers"]) > 1 for run in world.runs())
    return is_replicated and _order(world, chance, name, "worker") and world.go_on(3)


def hang_process(world, chance):
    return _order(world, chance, "hang", "worker", "stage")


def slow_worker(world, chance):
    return _order(world, chance, "lag", "worker")


def corrupt_worker(world, chance):
    return _wrong_among_replicas(world, chance, "flip_a_bit")


def nan_on_worker(world, chance):
    return _wrong_among_replicas(world, chance, "compute_nan")


def short_notice(world, chance):
    pids = _started(world, "worker")
    world.later(chance.uniform(0.1, 1), lambda: send(signal.SIGKILL, pids))
    return send(signal.SIGTERM, pids)


def bad_node(world, chance):
    """A worker dies, and so does each that starts in the next second."""
    before, until = set(_started(world, "worker")), time.monotonic() + 1
    struck = kill_worker(world, chance)
    while struck and time.monotonic() < until:
        send(signal.SIGKILL, set(_started(world, "worker")) - before)
        time.sleep(0.02)
    return struck


def resize(world, chance):
    live = [run for run in world.runs() if status(run)["state"] == "running"]
    most = 2 if world.job.command == "tune" else 3  # a trial cannot be larger than its cluster
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        return any(main(["scale", str(run), str(chance.randint(1, most))]) == 0 for run in _one(chance, live))


def kill_stage(world, chance):
    return send(chance.choice([signal.SIGKILL, signal.SIGTERM]), _one(chance, _started(world, "stage")))


def freeze_stage(world, chance):
    return _freeze(world, chance, _one(chance, _started(world, "stage")))


def kill_queue(world, chance):
    """Its shard's parent process or its controller, which are the first processes of a run."""
    first = sorted(child.pid for server in _servers(world) for child in server.children())[:2]
    world.excuse()
    return send(signal.SIGKILL, _one(chance, first))


def kill_queue_shard(world, chance):
    """The shard's parent process starts another, so the run must go on."""
    with contextlib.suppress(psutil.Error):
        first = sorted((child for server in _servers(world) for child in server.children()), key=lambda one: one.pid)[
            :2
        ]
        return send(signal.SIGKILL, [shard.pid for one in first for shard in one.children()])
    return False


def kill_trial_driver(world, chance):
    workers = set(_started(world, "worker"))
    children = sorted(child.pid for server in _servers(world) for child in server.children())
    return send(signal.SIGKILL, _one(chance, [pid for pid in children if pid not in workers]))


def kill_fork_server(world, chance):
    if world.job.command == "grpo":  # the queue goes with it
        world.excuse()
    return send(signal.SIGKILL, [one.pid for one in _servers(world)])


def kill_driver(world, chance):
    world.excuse()
    return send(signal.SIGKILL, [world.driver.pid])


def stop_driver(world, chance):
    world.excuse()
    return send(signal.SIGTERM, [world.driver.pid])


def fill_disk(world, chance):
    """For a while. What the run frees meanwhile is taken too."""
    over, ballast = threading.Event(), world.disk / f"ballast-{chance.getrandbits(32)}"

    def fill():
        with ballast.open("wb", buffering=0) as file:
            while not over.wait(0.005):
                with contextlib.suppress(OSError):
                    while True:
                        file.write(bytes(1 << 20))
        ballast.unlink()

    world.excuse()
    world.later(chance.uniform(0.2, 2), over.set)
    world.later(0, fill)
    return True


def damage_checkpoint(world, chance):
    """The newest, and then all the workers die, so that it is needed."""
    newest = [path for run in world.runs() for path in sorted(run.glob("checkpoints/step-*"))[-1:]]
    with contextlib.suppress(OSError, IndexError):  # it may be pruned meanwhile
        path = chance.choice(sorted(filter(Path.is_file, chance.choice(newest).rglob("*"))))
        size, how = path.stat().st_size, chance.choice(["flip", "cut", "remove"])
        if how == "remove":
            path.unlink()
        elif how == "cut":
            os.truncate(path, size // 2)
        else:
            with path.open("r+b") as file:
                byte = os.pread(file.fileno(), 1, at := chance.randrange(size))
                os.pwrite(file.fileno(), bytes([byte[0] ^ 1]), at)
        kill_all_workers(world, chance)
        return True
    return False


# Those that cost a new start of Python are the rarest.
_ALWAYS = {kill_worker: 24, drain_worker: 14, resize: 14, freeze_worker: 8, kill_all_workers: 6, damage_checkpoint: 5}
_ALWAYS |= {fill_disk: 5, kill_driver: 1.5, stop_driver: 0.75, kill_fork_server: 0.75}
_ALWAYS |= {hang_process: 5, slow_worker: 5, corrupt_worker: 10, nan_on_worker: 10, short_notice: 4, bad_node: 2}
WEIGHTS = {
    "sft": _ALWAYS,
    "grpo": _ALWAYS | {kill_stage: 16, freeze_stage: 6, kill_queue: 1.5, kill_queue_shard: 5},
    "tune": _ALWAYS | {kill_trial_driver: 8},
}
