"""The commands and their flags. A recipe's flags are made from its settings."""

import argparse
import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from shoal import __version__, recipes
from shoal.cli._bench import SIZES
from shoal.recipes import (
    ALIASES,
    RECIPES,
    ChatConfig,
    EvalConfig,
    ExportConfig,
    PairConfig,
    PromptConfig,
    flag,
    nearest,
    settings_of,
)

_RUN_OR_SWEEP = "the run's or the sweep's directory, or a run's URL"
_ALSO_NEEDS = {"grpo": "--reward REWARD ", "distill": "--teacher NAME_OR_DIR "}


def build_parser() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    """The parser, and each command's."""
    parser = argparse.ArgumentParser(prog="shoal", description="Train models on machines that come and go.")
    parser.add_argument("--version", action="version", version=f"shoal {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    command = functools.partial(_add_command, commands)

    for name, recipe in RECIPES.items():
        usage = f"shoal {name} --model NAME_OR_DIR --data SOURCE {_ALSO_NEEDS.get(name, '')}--out DIR ..."
        summary = (getattr(recipes, name).__doc__ or "").partition(", and export")[0] + "."
        train = command(name, "_train", summary, usage)
        train.set_defaults(recipe=recipe)
        _add_settings(train, recipe.config)

    summary = "Write a run's best, last or any kept step as a model or an adapter. The run may still be going."
    export = command("export", "_export", summary, "shoal export RUN --to DIR ...")
    export.add_argument("directory", metavar="RUN", help="the run directory, or its URL")
    _add_settings(export, ExportConfig)

    summary = "Measure the loss or the reward of a run, an export or any model on some data."
    evaluate = command("eval", "_eval", summary, "shoal eval --model NAME_OR_DIR --data SOURCE ...")
    _add_settings(evaluate, EvalConfig)
    evaluate.add_argument("--json", action="store_true", dest="as_json", help="print one JSON object")

    chat = command("chat", "_chat", "Talk to a run, an export or any model.", "shoal chat RUN_OR_MODEL ...")
    chat.add_argument("model", metavar="RUN_OR_MODEL", help="a run's directory, or a model or an adapter")
    _add_settings(chat, ChatConfig)

    tune = command("tune", "_tune", "Sweep the settings of sft, dpo, grpo or distill, and find the best model.")
    tune.add_argument("file", type=Path, metavar="SWEEP.toml", help="a --config file whose values may be searches")
    tune.add_argument("--out", metavar="DIR", help="the sweep's directory, in place of the file's")
    tune.add_argument("--retry-failed", action="store_true", help="also resume the trials that failed")

    summary = "Show rows as the model sees them, and what is trained."
    data = command("data", "_show_data", summary, "shoal data SOURCE --model NAME ...")
    data.add_argument("sources", metavar="SOURCE", nargs="*", help="as --data")
    kind = data.add_mutually_exclusive_group()
    kind.add_argument("--prompts", action="store_true", help="read it as shoal grpo does: rows need only a prompt")
    kind.add_argument("--pairs", action="store_true", help="read it as shoal dpo does")
    _add_settings(data, PromptConfig, PairConfig)
    data.add_argument("--rows", type=int, default=3, metavar="N", help="how many rows to show (default: 3)")
    data.add_argument("--json", action="store_true", dest="as_json", help="print one JSON object")

    status = command("status", "_status", "Show a run's state, step and workers, or a sweep's trials.")
    status.add_argument("directory", metavar="DIR", help=_RUN_OR_SWEEP)
    status.add_argument("--json", action="store_true", dest="as_json", help="print one JSON object")

    summary = "Write one page on a run or a sweep, live or over: curves, failures and samples."
    report = command("report", "_report.command", summary)
    report.add_argument("directory", metavar="DIR", help=_RUN_OR_SWEEP)
    report.add_argument("--output", type=Path, metavar="F.html", help="where to write it (default: DIR/report.html)")

    scale = command("scale", "_scale", "Resize a live run.")
    scale.add_argument("directory", metavar="DIR", help="the run directory, or its URL")
    scale.add_argument("workers", nargs="?", metavar="N|MIN:MAX", help="how many workers it should have")
    scale.add_argument("--samplers", type=int, metavar="N", help="for a run with samplers, how many")
    scale.add_argument("--reward-workers", type=int, metavar="N", help="for a run that samples, how many")

    bench = command("bench", "_bench", "Measure a part of Shoal on this machine.")
    _add_benchmarks(bench.add_subparsers(required=True, metavar="BENCHMARK"))
    return parser, commands.choices


def _add_benchmarks(commands: Any) -> None:
    summary = "Time the sample queue's put and get, in Gbit/s."
    add = _add_command(commands, "queue", "_bench.queue", summary).add_argument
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

    summary = "Measure the memory that an engine's offload frees, and its GB/s."
    add = _add_command(commands, "offload", "_bench.offload", summary).add_argument
    add("--engine", choices=("fsdp", "megatron"), default="fsdp", help="(default: fsdp)")
    random_model = "a random Qwen3, of 0.6B parameters on a GPU and 64M on a CPU"
    add("--model", metavar="NAME_OR_DIR", help=f"(default: {random_model})")
    add("--memory-saver", action="store_true", help="on a GPU, offload through torch-memory-saver")
    add("--cycles", type=int, default=5, metavar="N", help="how many are timed, after three to warm up (default: 5)")
    add("--offload-dir", type=Path, metavar="DIR", help="on a CPU, where the state goes (default: in ~/.cache/shoal)")
    add("--output", type=Path, metavar="F.json", help="also write the results here")


def parse(argv: Sequence[str] | None) -> tuple[str, dict[str, Any]]:
    """The module of `shoal.cli` that runs the command, and the arguments of its `run`."""
    namespace, unknown = build_parser()[0].parse_known_args(argv)
    arguments = vars(namespace)
    module, chosen = arguments.pop("module"), arguments.pop("parser")
    if unknown:
        if not (word := unknown[0].partition("=")[0]).startswith("-"):
            chosen.error(f"did not expect {unknown[0]!r}")
        valid = chosen._option_string_actions  # noqa: SLF001 - argparse has no public list of flags
        guess = nearest(word.replace("_", "-"), valid, {flag(theirs): flag(ours) for theirs, ours in ALIASES.items()})
        chosen.error(f"there is no flag {word}. The nearest is {guess}.")
    return module, arguments


def _add_command(commands: Any, name: str, module: str, summary: str, usage: str | None = None) -> Any:
    parser = commands.add_parser(name, help=summary, description=summary, usage=usage, allow_abbrev=False)
    parser.set_defaults(module=module, parser=parser)
    return parser


class _Once(argparse.Action):
    def __call__(
        self, parser: argparse.ArgumentParser, given: argparse.Namespace, value: Any, flag: Any = None
    ) -> None:
        if hasattr(given, self.dest):
            parser.error(f"{flag} is given twice, and a run has only one.")
        setattr(given, self.dest, value)


def _add_settings(parser: argparse.ArgumentParser, *configs: type) -> None:
    """Add a flag for each setting. One that is not given is left out of the arguments, so that a file can set it."""
    parser.add_argument("--config", type=Path, metavar="F.toml", help="settings, named as these flags; flags win")
    for setting in {name: one for config in configs for name, one in settings_of(config).items()}.values():
        shown = "" if setting.default in (None, (), dataclasses.MISSING) else f" (default: {setting.default})".lower()
        options: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
        if setting.type is not bool:
            metavar = "|".join(setting.choices) or setting.meta.title or ("X" if setting.type is float else "N")
            options = {"action": "append" if setting.repeats else "store", "type": setting.type, "metavar": metavar}
        if setting.name == "data":  # A shell makes several words of a glob that has no quotes.
            options |= {"action": "extend", "nargs": "+"}
        if setting.name in ("env", "eval_data"):  # Beside --tool and --data, a user may well expect these to repeat.
            options["action"] = _Once
        text = (setting.meta.description or "").replace("%", "%%") + shown
        parser.add_argument(setting.flag, default=argparse.SUPPRESS, help=text, **options)
