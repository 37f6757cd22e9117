"""The flags of `shoal bench`."""

import argparse
from collections.abc import Callable
from pathlib import Path

from shoal.cli._bench.queue_sizes import SIZES


def add_benchmarks(add_command: Callable[[str, str, str], argparse.ArgumentParser]) -> None:
    _add_queue_flags(add_command("queue", "_bench.queue", "Time the sample queue's put and get, in Gbit/s."))
    summary = "Measure the memory that an engine's offload frees, and its GB/s."
    _add_offload_flags(add_command("offload", "_bench.offload", summary))


def _add_offload_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--engine", choices=("fsdp", "megatron"), default="fsdp", help="(default: fsdp)")
    add(
        "--model", metavar="NAME_OR_DIR", help="(default: a random Qwen3, of 0.6B parameters on a GPU and 64M on a CPU)"
    )
    add("--memory-saver", action="store_true", help="on a GPU, offload through torch-memory-saver")
    add("--cycles", type=int, default=5, metavar="N", help="how many are timed, after three to warm up (default: 5)")
    add("--offload-dir", type=Path, metavar="DIR", help="on a CPU, where the state goes (default: in ~/.cache/shoal)")
    add("--output", type=Path, metavar="F.json", help="also write the results here")


def _add_queue_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--config", choices=SIZES, metavar="NAME", help=f"{', '.join(SIZES)} (default: every size that fits)")
    add("--rounds", type=int, default=20, metavar="N", help="puts and gets of each size (default: 20)")
    add("--shards", type=int, default=8, metavar="N", help="storage processes (default: 8)")
    add("--transport", choices=("auto", "tcp"), default="auto", help="auto uses shared memory (default: auto)")
    add("--cluster", choices=("local", "ray"), help="ray spreads the shards over its nodes (default: local)")
    add("--ip", metavar="ADDR", help="put every shard on the Ray node that has this address")
    add("--interface", metavar="NAME_OR_NETWORK", help="on Ray, the network to use (default: Ray's own)")
    add("--no-encrypt-bulk", action="store_false", dest="encrypt_bulk", help="on Ray, send values unencrypted")
    add("--output", type=Path, metavar="F.json", help="also write the results here")
    add("--profile", action="store_true", help="in each size's first round, wait for a profiler's flag files")
