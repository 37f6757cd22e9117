"""What `srun` starts on each node: it tells the driver what Slurm gave it there, and then is that node's agent.

Its standard input and output lead to the process that started the step. The first line of input is an `Order`, so the
driver's secret is in no command line or file. When the input ends, that process has gone, and the agent goes too.
"""

import contextlib
import os
import signal
import sys
import threading

import msgspec

from shoal.cluster import _messages as m
from shoal.cluster._agents import Agent, AgentSettings
from shoal.cluster._environment import address_towards
from shoal.cluster._gpus import visible_cards_without_bfloat16
from shoal.cluster._resources import Node
from shoal.errors import ClusterError

# The lines that the agent prints.
SERVING, WARNED, TERMINATED, FAILED = "shoal: serving", "shoal: warned", "shoal: terminated", "shoal: failed: "
_ANSWER_S = 20.0
# These describe the agent's step, which has one task. Libraries would take each worker for rank 0 of 1.
_OF_THE_STEP = ("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID", "SLURM_NNODES")


class Order(msgspec.Struct):
    settings: AgentSettings
    job: str
    node: str
    notice_s: float


def main() -> None:
    # Slurm may send its warning to every process of the step. They inherit this mask, and so survive it.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR1})
    threading.Thread(target=_pass_on_warnings, daemon=True).start()
    try:
        _serve(msgspec.json.decode(sys.stdin.buffer.readline(), type=Order))
    except ClusterError as error:
        _say(f"{FAILED}{error}")
        sys.exit(1)


def _serve(order: Order) -> None:
    for name in _OF_THE_STEP:
        os.environ.pop(name, None)
    # Without GPUs from Slurm, any that are visible belong to other jobs.
    devices = tuple(os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")) if os.environ.get("SLURM_STEP_GPUS") else ()
    old_cards = tuple(visible_cards_without_bfloat16().values()) if devices else ()
    driver = order.settings.driver.endpoint.removeprefix("tcp://")
    with Agent(order.settings, address_towards(driver.rpartition(":")[0])) as agent:

        def on_sigterm(*_: object) -> None:
            agent.post(m.Leaving(order.settings.name, order.notice_s))
            _say(TERMINATED)

        signal.signal(signal.SIGTERM, on_sigterm)
        threading.Thread(target=_quit_at_end_of_input, args=(agent,), daemon=True).start()
        node = Node(order.node, int(os.environ["SLURM_CPUS_ON_NODE"]), len(devices), address=agent.address)
        if not agent.introduce(m.Introduction(order.job, node, devices, old_cards), _ANSWER_S):
            raise ClusterError(
                f"It cannot reach the driver at {driver}. Open the firewall between nodes, or set interface= "
                "(--interface) to one that they share."
            )
        _say(SERVING)
        agent.serve()


def _say(line: str) -> None:
    """Safe in a signal handler, and after `srun` has gone."""
    with contextlib.suppress(OSError):
        os.write(sys.stdout.fileno(), f"{line}\n".encode(errors="replace"))


def _pass_on_warnings() -> None:
    while signal.sigwait({signal.SIGUSR1}):
        _say(WARNED)


def _quit_at_end_of_input(agent: Agent) -> None:
    while os.read(sys.stdin.fileno(), 1024):  # not through `sys.stdin`, whose lock would hold up the exit
        pass
    agent.post(m.Quit())
