"""torchft, with two replica groups of one worker.

Gradients go through `Manager.allreduce` as one buffer: the DDP wrapper of torchft 0.2.0 fails an assertion in
the survivor when a reduction breaks.
"""

import argparse
import multiprocessing
import sys
from datetime import timedelta
from multiprocessing.synchronize import Barrier
from pathlib import Path

import torch
from torch.distributed import TCPStore
from torchft import Manager, ProcessGroupGloo
from torchft.coordination import LighthouseServer

from benchmarks.isolation import require_isolation
from benchmarks.journal import Journal
from benchmarks.sides.workload import RECOVERY, WORKERS, summed_loss

# The network namespace is ours alone, so the port is free.
_LIGHTHOUSE = "127.0.0.1:29510"


def train(replica: int, heartbeat_ms: int, ready: Barrier) -> None:
    journal = Journal(Path.cwd())
    model, optimizer = RECOVERY.build()

    def load_state(state: dict[str, dict[str, object]]) -> None:
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])

    store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    ready.wait()
    manager = Manager(
        pg=ProcessGroupGloo(),
        load_state_dict=load_state,
        state_dict=lambda: {"model": model.state_dict(), "optimizer": optimizer.state_dict()},
        min_replica_size=1,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        lighthouse_addr=f"http://{_LIGHTHOUSE}",
        replica_id=f"replica{replica}",
        hostname="127.0.0.1",
        heartbeat_interval=timedelta(milliseconds=heartbeat_ms),
        init_sync=False,
    )
    sizes = [parameter.numel() for parameter in model.parameters()]
    gradients = torch.zeros(sum(sizes))
    for parameter, gradient in zip(model.parameters(), gradients.split(sizes), strict=True):
        parameter.grad = gradient.view_as(parameter)
    batch = next(iter(RECOVERY.batches(replica)))
    ready.wait()

    while (step := manager.current_step()) < RECOVERY.steps:
        manager.start_quorum()
        gradients.zero_()
        loss, weight = summed_loss(model, batch)
        if replica == 1 and step == RECOVERY.kill_step:
            journal.die_once(step)
        (loss / weight).backward()
        manager.allreduce(gradients).wait()
        if manager.should_commit():
            optimizer.step()
            journal.step_done(manager.current_step() - 1)
    manager.shutdown(wait=False)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--heartbeat-timeout-ms", type=int)
    timeout_ms = parser.parse_args().heartbeat_timeout_ms
    require_isolation()

    heartbeat_ms, tuning = 100, {}
    if timeout_ms:
        heartbeat_ms = timeout_ms // 5
        tuning = {"heartbeat_timeout_ms": timeout_ms, "join_timeout_ms": timeout_ms, "quorum_tick_ms": 10}
    context = multiprocessing.get_context("fork")
    ready = context.Barrier(WORKERS + 1)
    survivor, victim = (context.Process(target=train, args=(i, heartbeat_ms, ready)) for i in range(WORKERS))
    survivor.start()
    victim.start()
    # It has threads, so it starts after the forks.
    lighthouse = LighthouseServer(bind=_LIGHTHOUSE, min_replicas=1, **tuning)
    ready.wait(timeout=120)
    ready.wait(timeout=120)
    survivor.join()
    victim.join()
    lighthouse.shutdown()
    sys.exit(survivor.exitcode)


if __name__ == "__main__":
    main()
