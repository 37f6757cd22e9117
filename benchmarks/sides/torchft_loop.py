"""torchft, with two replica groups of one worker.

Gradients go through `Manager.allreduce` as one buffer: the DDP wrapper of torchft 0.2.0 fails an assertion in
the survivor when a reduction breaks.
"""

import argparse
import multiprocessing
import sys
from datetime import timedelta
from multiprocessing.connection import wait
from multiprocessing.synchronize import Barrier
from pathlib import Path
from typing import Any

import torch
from torch.distributed import TCPStore
from torchft import Manager, ProcessGroupGloo
from torchft.checkpointing.pg_transport import PGTransport
from torchft.coordination import LighthouseServer

from benchmarks.isolation import require_isolation
from benchmarks.journal import Journal
from benchmarks.sides.workload import WORKERS, WORKLOADS, Workload

# The network namespace is ours alone, so the port is free.
_LIGHTHOUSE = "127.0.0.1:29510"


def train(workload: Any, replica: int, heartbeat_ms: int, over_gloo: bool, ready: Barrier | None) -> None:
    journal = Journal(Path.cwd())
    model, optimizer = workload.build()

    def load_state(state: dict[str, dict[str, object]]) -> None:
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])

    store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    if ready:
        ready.wait()
    manager = Manager(
        pg=(group := ProcessGroupGloo()),
        checkpoint_transport=PGTransport(group, timedelta(minutes=1), torch.device("cpu")) if over_gloo else None,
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
    buffer = torch.zeros(sum(sizes) + 1)
    gradients = buffer[:-1]  # The last number is how much the step trains.
    for parameter, gradient in zip(model.parameters(), gradients.split(sizes), strict=True):
        parameter.grad = gradient.view_as(parameter)
    loss_of, workers = workload.stepper(replica), WORKERS
    if ready:
        ready.wait()

    while (step := manager.current_step()) < workload.steps:
        manager.start_quorum()
        gradients.zero_()
        if not isinstance(workload, Workload):  # As in Shoal, a worker that is alone has both cores.
            torch.set_num_threads(WORKERS // workers)
        loss, buffer[-1] = loss_of(model, step)
        if replica == 1 and step == workload.kill_step:
            journal.die_once(step)
        loss.backward()
        manager.allreduce(buffer).wait()
        if manager.should_commit():
            optimizer.step()
            workers = manager.num_participants()
            journal.step_done(manager.current_step() - 1, float(buffer[-1]) * workers, workers)
    manager.shutdown(wait=False)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--heartbeat-timeout-ms", type=int)
    parser.add_argument("--workload", default="recovery")
    parser.add_argument("--model", help="train this on --data, in place of the workload")
    parser.add_argument("--data", type=Path)
    parser.add_argument("--over-gloo", action="store_true", help="send a newcomer its state over gloo, and not HTTP")
    arguments = parser.parse_args()
    timeout_ms, workload = arguments.heartbeat_timeout_ms, WORKLOADS[arguments.workload]
    preload = ["benchmarks.sides.torchft_loop", "torch._dynamo"]
    if arguments.model:
        from benchmarks.sides.language_model import LanguageModel

        workload = LanguageModel(arguments.model, arguments.data)
        preload += [LanguageModel.__module__, "transformers.models.llama.modeling_llama"]
    require_isolation()

    heartbeat_ms, tuning = 100, {}
    if timeout_ms:
        heartbeat_ms = timeout_ms // 5
        tuning = {"heartbeat_timeout_ms": timeout_ms, "join_timeout_ms": timeout_ms, "quorum_tick_ms": 10}
    context = multiprocessing.get_context("fork" if workload.kill_step else "forkserver")
    context.set_forkserver_preload(preload)

    def start(replica: int, ready: Barrier | None) -> Any:
        (
            process := context.Process(target=train, args=(workload, replica, heartbeat_ms, arguments.over_gloo, ready))
        ).start()
        return process

    ready = context.Barrier(WORKERS + 1)
    replicas = [start(replica, ready) for replica in range(WORKERS)]
    # It has threads, so it starts after the forks.
    lighthouse = LighthouseServer(bind=_LIGHTHOUSE, min_replicas=1, **tuning)
    ready.wait(timeout=120)
    ready.wait(timeout=120)
    while not workload.kill_step:  # torchft replaces nobody. This does so as Shoal would: at once, by a warm fork.
        ended = wait([process.sentinel for process in replicas])
        replicas = [start(index, None) if one.sentinel in ended else one for index, one in enumerate(replicas)]
    for process in replicas:
        process.join()
    lighthouse.shutdown()
    sys.exit(replicas[0].exitcode)


if __name__ == "__main__":
    main()
