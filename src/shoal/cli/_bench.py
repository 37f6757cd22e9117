"""`shoal bench`. Each benchmark's flags are here, and its work is in `_bench_NAME`, imported only when it runs."""

import argparse
import contextlib
import importlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shoal._base import OutputKind
from shoal.cli._bench_sizes import SIZES
from shoal.errors import ConfigError
from shoal.recipes import nearest

_RESULTS = OutputKind(
    "a benchmark's results", rb'\[\s*\{\s*"scenario": "shoal\.queue|\{\s*"engine": "\w+",\s*"memory_saver": '
)


class _Parser(argparse.ArgumentParser):
    """Refuses unknown flags itself, since the parsers above it do not know which are near."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        arguments, unknown = super().parse_known_args(args, namespace)
        if unknown and (word := unknown[0].partition("=")[0]).startswith("-"):
            self.error(f"there is no flag {word}. The nearest is {nearest(word, self._option_string_actions)}.")
        return arguments, unknown


def add_benchmarks(parser: argparse.ArgumentParser) -> None:
    benchmarks = parser.add_subparsers(dest="benchmark", required=True, metavar="BENCHMARK", parser_class=_Parser)
    summary = "Time the sample queue's put and get, in Gbit/s."
    _add_queue_flags(benchmarks.add_parser("queue", help=summary, description=summary, allow_abbrev=False))
    summary = "Measure the memory that an engine's offload frees, and its GB/s."
    _add_offload_flags(benchmarks.add_parser("offload", help=summary, description=summary, allow_abbrev=False))


def run(benchmark: str, **flags: Any) -> None:
    importlib.import_module(f"shoal.cli._bench_{benchmark}").run(**flags)


def check_output(path: Path) -> None:
    """So that a bad path fails before the work."""
    with _explained(path):
        _RESULTS.check(path)
        path.open("a").close()


def write_output(path: Path, text: str, kind: OutputKind = _RESULTS) -> None:
    with _explained(path):
        kind.write(path, text.encode())


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}. Use a folder that can be written in.") from error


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
