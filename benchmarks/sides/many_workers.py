"""The real controller, with workers that are only sockets: `many_workers COUNT`.

One other process speaks for all of them. Each beats, votes and reports as a worker does, and computes nothing.
"""

import json
import multiprocessing
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import msgspec
import zmq

from shoal._base.process_limits import allow_many_open
from shoal._supervision import Boot, Pulse
from shoal.cluster import LocalCluster
from shoal.cluster._local.cluster import _LocalRuntime, _Process
from shoal.cluster._runtime import Exited, ProcessEvent, ProcessSpec, Slot, Started
from shoal.train import Callback, DataParallelTrainer, RunConfig, ScalingConfig
from shoal.train import _messages as m

FIRST, LAST, STEPS = 5, 45, 10_000
NODE_SIZE = 8


class Simulated:
    def __init__(self, context: zmq.Context[Any], boot: Boot) -> None:
        self.socket = context.socket(zmq.DEALER)
        self.socket.routing_id = boot.name.encode()
        self.socket.curve_publickey, self.socket.curve_secretkey = zmq.curve_keypair()
        self.socket.curve_serverkey = boot.address.secret.encode()
        self.socket.connect(boot.address.endpoint)
        self.step: int | None = None
        self.size = 0
        self.send(m.Hello())

    def send(self, message: m.Message) -> None:
        self.socket.send(msgspec.msgpack.encode(message))

    def answer(self, message: m.ToWorker, steps: list[int]) -> None:
        ready = m.Ready(self.step, m.Schedule(STEPS, None, None))
        match message:
            case m.Enter() | m.Abort():
                self.send(ready)
            case m.Plan():
                self.step, self.size = steps[0], message.placement.world_size
                self.send(m.Joined())
                self.send(m.Vote(self.step))
            case m.Commit():
                assert self.step is not None
                self.send(m.Report({"loss": 1.0, "step": self.step, "workers": self.size}, self.step, None, None))
                ready.holds = steps[0] = self.step = self.step + 1
                self.send(ready if message.regroup else m.Vote(self.step))


def simulate(orders: Connection) -> None:
    """An order is a worker's `Boot`, or the name of one that dies."""
    allow_many_open()
    context, poller, decoder = zmq.Context(), zmq.Poller(), msgspec.msgpack.Decoder(m.ToWorker)
    context.max_sockets = 1 << 14
    poller.register(orders, zmq.POLLIN)
    workers: dict[Any, Simulated] = {}
    steps, beat_at = [0], 0.0
    while True:
        for socket, _ in poller.poll(100):
            if socket in workers:
                workers[socket].answer(decoder.decode(socket.recv()), steps)
        while orders.poll():
            if isinstance(order := orders.recv(), str):
                socket = next(one for one in workers if one.routing_id == order.encode())
                poller.unregister(workers.pop(socket).socket)
                socket.close(0)
            else:
                worker = Simulated(context, order)
                workers[worker.socket] = worker
                poller.register(worker.socket, zmq.POLLIN)
        if time.monotonic() >= beat_at:
            beat_at = time.monotonic() + 1
            for worker in workers.values():
                worker.send(m.Beat(Pulse()))


class Runtime(_LocalRuntime):
    """Nodes and reservations are the local cluster's own."""

    def __init__(self, orders: Connection) -> None:
        super().__init__()
        self._orders = orders

    def warm_up(self, modules: tuple[str, ...]) -> None:
        pass

    def start(self, slot: Slot, spec: ProcessSpec, notify: Callable[[ProcessEvent], None]) -> None:
        boot = msgspec.msgpack.decode(spec.payload, type=Boot)

        def kill() -> None:
            self._orders.send(boot.name)
            self._on_event(slot, Exited("exit", -9))

        self._processes[slot] = _Process(notify, kill)
        self._orders.send(boot)
        notify(Started(1))

    def kill_one(self) -> None:
        self.stop(next(iter(self._processes)))


class SimulatedCluster(LocalCluster):
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime


class Meter(Callback):
    """Takes milliseconds of processor time: the controller's, and the whole driver's, which adds ZeroMQ's thread."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime, self.figures = runtime, dict[str, float]()
        self.since, self.whole_again = (time.thread_time(), time.process_time()), False

    def lap(self, name: str, repeats: int = 1) -> None:
        before, self.since = self.since, (time.thread_time(), time.process_time())
        for key, start, end in zip((f"own {name}", name), before, self.since, strict=True):
            self.figures[key] = 1000 * (end - start) / repeats

    def on_report(self, metrics: dict[str, Any], checkpoint: object) -> None:
        if metrics["step"] == 0:
            self.lap("start")
        elif metrics["step"] == FIRST:
            self.lap("warm")
        elif metrics["step"] == LAST:
            self.lap("step", LAST - FIRST)
            self.runtime.kill_one()
        elif self.whole_again:
            self.lap("recovery")
            raise Measured

    def on_event(self, event: dict[str, Any]) -> None:
        self.whole_again |= "step" in self.figures and event["event"] == "regrouped"


class Measured(BaseException):
    pass


def measure(count: int, folder: Path) -> dict[str, float]:
    theirs, ours = multiprocessing.Pipe(duplex=False)
    simulator = multiprocessing.get_context("spawn").Process(target=simulate, args=(theirs,), daemon=True)
    simulator.start()
    cluster = SimulatedCluster(runtime := Runtime(ours))
    for _ in range(count // NODE_SIZE):
        cluster.add_node(cpus=NODE_SIZE)
    meter = Meter(runtime)
    config = RunConfig(storage_path=str(folder), callbacks=[meter])
    try:
        DataParallelTrainer(print, scaling_config=ScalingConfig(count), run_config=config, cluster=cluster).fit()
    except Measured:
        return meter.figures
    finally:
        simulator.kill()
    raise AssertionError("the run ended before it was measured")


if __name__ == "__main__":
    Path("figures.json").write_text(json.dumps(measure(int(sys.argv[1]), Path.cwd())))
