"""`shoal bench queue`. A GB is 10^9 bytes, and a Gbit 10^9 bits."""

import functools
import json
import logging
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import numpy as np

from shoal._base import OutputKind, available_memory, counted
from shoal.cli._bench.queue_sizes import SIZES, Size
from shoal.cli._output_file import check_output, write_output
from shoal.cluster import LocalCluster, RayCluster
from shoal.errors import ConfigError
from shoal.queue import SampleQueue, connect

Transport = Literal["auto", "tcp"]

_ANSWERS = {"init_ready": "put_start", "put_done": "get_prepare", "get_ready": "get_start"}
_FLAG = OutputKind("a flag file", rb"\Z")  # which is empty
_COLUMNS = "{:<8}{:>10}  {:<4}" + "{:>9}" * 5


def run(
    config: str | None,
    rounds: int,
    shards: int,
    transport: Transport,
    cluster: str | None,
    ip: str | None,
    interface: str | None,
    encrypt_bulk: bool,
    output: Path | None,
    profile: bool,
) -> None:
    for flag, count in (("--rounds", rounds), ("--shards", shards)):
        if count < 1:
            raise ConfigError(f"{flag} must be 1 or more, not {count}.")
    names = _sizes_that_fit([config] if config else list(SIZES), shards, transport)
    for stage in (*_ANSWERS, *_ANSWERS.values()) if profile else ():  # all of which are removed in time
        _FLAG.check(Path(f"{stage}.flag"))
    if output is not None:
        check_output(output)
    scenario = f"shoal.queue, {counted(shards, 'shard')}, transport {transport}"
    on_ray = cluster == "ray" or (cluster is None and ip is not None)
    if on_ray:
        scenario += f", on {ip or 'Ray'}{'' if encrypt_bulk else ', unencrypted'}"
    elif ip or interface:
        raise ConfigError("--ip and --interface are for Ray's nodes. Add --cluster ray.")
    with RayCluster(interface=interface, encrypt_bulk=encrypt_bulk) if on_ray else LocalCluster() as nodes:
        start = functools.partial(SampleQueue.start, shards, cluster=nodes, node=ip, replicas=1)
        print(f"{scenario}: Gbit/s over {counted(rounds, 'round')}. Each get reads every byte.")
        print(_COLUMNS.format("size", "payload", "", "first", "mean", "max", "min", "p99"), flush=True)
        records = []
        for name in names:
            for operation, rates in _measure(SIZES[name], rounds, start, transport, profile).items():
                records.append(record := _record(scenario, name, operation, rates))
                figures = (f"{rate:.2f}" for rate in (rates[0], *record["stats_gbps"].values()))
                print(_COLUMNS.format(name, record["data_volume"], operation, *figures), flush=True)
            if output is not None:
                write_output(output, json.dumps(records, indent=2) + "\n")


def _sizes_that_fit(names: list[str], shards: int, transport: Transport) -> list[str]:
    """Those of the sizes, given in rising order, that fit in memory. Raises if none does."""
    available, fitting = available_memory(), []
    for name in names:
        if (needed := SIZES[name].memory_needed(shards, transport)) <= available:
            fitting.append(name)
            continue
        reason = f"{name} needs {_volume(needed)} of memory, and {_volume(available)} is available"
        if not fitting:
            raise ConfigError(f"The size {reason}. Choose a smaller --config or fewer --shards, or free some memory.")
        print(f"Skipping a size: {reason}.", file=sys.stderr)
    return fitting


def _measure(
    size: Size, rounds: int, start: Callable[[int], SampleQueue], transport: Transport, profile: bool
) -> dict[str, list[float]]:
    """Each round's Gbit/s, in a new queue."""
    for stage in _ANSWERS if profile else ():
        _FLAG.check(flag := Path(f"{stage}.flag"))
        flag.unlink(missing_ok=True)
    from shoal.cli._bench.queue_rounds import make_payload, run_rounds

    # torch warns of its own internals when the first jagged tensor is made.
    logging.getLogger("torch.fx._symbolic_trace").setLevel(logging.ERROR)
    with start(size.capacity_bytes) as queue, connect(queue.address, transport) as client:
        timed = list(run_rounds(client, make_payload(size), rounds, _wait_for_profiler if profile else None))
    gigabits = size.bytes * 8 / 1e9
    return {"PUT": [gigabits / one.put for one in timed], "GET": [gigabits / one.get for one in timed]}


def _wait_for_profiler(stage: str) -> None:
    """Write this stage's flag file and wait for the answer. That is removed, so that the next size waits again."""
    ours, answer = Path(f"{stage}.flag"), Path(f"{_ANSWERS[stage]}.flag")
    write_output(ours, "", _FLAG)
    print(f"Wrote {ours}. Waiting for {answer} in {Path.cwd()}.", file=sys.stderr, flush=True)
    while not answer.exists():
        time.sleep(0.02)
    answer.unlink(missing_ok=True)


def _record(scenario: str, name: str, operation: str, rates: list[float]) -> dict[str, Any]:
    stats = {"mean": np.mean(rates), "max": max(rates), "min": min(rates), "p99": np.percentile(rates, 99)}
    return {
        "scenario": scenario,
        "setting": name,
        "data_volume": _volume(SIZES[name].bytes),
        "operation": operation,
        "payload_gb": SIZES[name].bytes / 1e9,
        "stats_gbps": stats,
    }


def _volume(size: int) -> str:
    return f"{size / 1e9:.2f} GB" if size >= 1e9 else f"{size / 1e6:.2f} MB"
