"""Parses the command line. A command's module is imported only when it runs, so `--help` is instant."""

import argparse
import contextlib
import dataclasses
import importlib
import io
import os
import re
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

from shoal import __version__, errors
from shoal._base import never_fail_to_print, reader_has_gone
from shoal.cli._bench import add_benchmarks
from shoal.cli._text import visible
from shoal.errors import ShoalError, TrainingFailedError
from shoal.recipes import ALIASES, GRPOConfig, PromptConfig, TrainConfig, flag, nearest, settings_of


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. Returns 0, 1 if training failed, 2 for bad input, 130 after Ctrl-C or 141 for a closed pipe.

    Raises:
        SystemExit: With 128 plus the signal's number, after SIGTERM or SIGHUP.
    """
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # users' text must print in any locale
    arguments = _parse(argv)
    if arguments["command"] in ("sft", "grpo", "tune"):
        never_fail_to_print()
    try:
        with _unwinding_signals():
            importlib.import_module(f"shoal.cli._{arguments.pop('command')}").run(**arguments)
        sys.stdout.flush()
    except ShoalError as error:
        text, status = _explain(error)
        print(f"error: {visible(text)}", file=sys.stderr)
        return status
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 141 if reader_has_gone() else 0


def _explain(error: ShoalError) -> tuple[str, int]:
    """The text and exit status of an error. A worker's traceback is shown only if Shoal did not foresee it."""
    if not isinstance(error, TrainingFailedError):
        return str(error), 2
    if error.error_type not in errors.__all__:
        return str(error), 1
    advice = re.findall(r"^(?:The worker ran out of memory|Step \d+ is saved).*", str(error), re.MULTILINE)
    bad_input = error.error_type in errors._BAD_INPUT
    return "\n".join([error.error_message, *advice]), 2 if bad_input else 1


@contextlib.contextmanager
def _unwinding_signals() -> Iterator[None]:
    """Make SIGTERM and SIGHUP raise, so that the run directory is left in order. `nohup` is respected."""

    def leave(number: int, _: object) -> None:
        raise SystemExit(128 + number)

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(number) is signal.SIG_DFL:
                    stack.callback(signal.signal, number, signal.signal(number, leave))
        yield


def build_parser() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    """The parser, and each command's."""
    parser = argparse.ArgumentParser(prog="shoal", description="Train models on machines that come and go.")
    parser.add_argument("--version", action="version", version=f"shoal {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, usage: str | None = None) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, usage=usage, allow_abbrev=False)

    sft = command(
        "sft", "Fine-tune a causal language model.", "shoal sft --model NAME_OR_DIR --data FILE --out DIR ..."
    )
    _add_settings(sft, TrainConfig)

    usage = "shoal grpo --model NAME_OR_DIR --data FILE --reward REWARD --out DIR ..."
    _add_settings(command("grpo", "Train a causal language model on rewards for what it writes.", usage), GRPOConfig)

    tune = command("tune", "Sweep the settings of sft or grpo, and find the best model.")
    tune.add_argument("file", type=Path, metavar="SWEEP.toml", help="a --config file whose values may be searches")
    tune.add_argument("--out", metavar="DIR", help="the sweep's directory, in place of the file's")
    tune.add_argument("--retry-failed", action="store_true", help="also resume the trials that failed")

    data = command("data", "Show rows as the model sees them, and what is trained.", "shoal data FILE --model NAME ...")
    data.add_argument("file", metavar="FILE", nargs="?", help="the data file")
    data.add_argument("--prompts", action="store_true", help="read it as shoal grpo does: rows need only a prompt")
    _add_settings(data, PromptConfig)
    data.add_argument("--rows", type=int, default=3, metavar="N", help="how many rows to show (default: 3)")
    data.add_argument("--json", action="store_true", dest="as_json", help="print one JSON object")

    status = command("status", "Show a run's state, step and workers, or a sweep's trials.")
    status.add_argument("directory", metavar="DIR", help="the run's or the sweep's directory, or a run's URL")
    status.add_argument("--json", action="store_true", dest="as_json", help="print one JSON object")

    report = command("report", "Write one page on a run or a sweep, live or over: curves, failures and samples.")
    report.add_argument("directory", metavar="DIR", help="the run's or the sweep's directory, or a run's URL")
    report.add_argument("--output", type=Path, metavar="F.html", help="where to write it (default: DIR/report.html)")

    scale = command("scale", "Resize a live run.")
    scale.add_argument("directory", metavar="DIR", help="the run directory, or its URL")
    scale.add_argument("workers", nargs="?", metavar="N|MIN:MAX", help="how many workers it should have")
    scale.add_argument("--samplers", type=int, metavar="N", help="for shoal grpo with samplers, how many")
    scale.add_argument("--reward-workers", type=int, metavar="N", help="for shoal grpo, how many")

    add_benchmarks(command("bench", "Measure a part of Shoal on this machine."))

    return parser, commands.choices


def _parse(argv: Sequence[str] | None) -> dict[str, object]:
    parser, commands = build_parser()
    arguments, unknown = parser.parse_known_args(argv)
    if unknown:
        chosen, word = commands[arguments.command], unknown[0].partition("=")[0]
        if not word.startswith("-"):
            chosen.error(f"did not expect {unknown[0]!r}")
        valid = {name: name for name in chosen._option_string_actions}
        valid |= {flag(theirs): flag(ours) for theirs, ours in ALIASES.items() if flag(ours) in valid}
        chosen.error(f"there is no flag {word}. The nearest is {valid[nearest(word.replace('_', '-'), valid)]}.")
    return vars(arguments)


def _add_settings(parser: argparse.ArgumentParser, config: type) -> None:
    """A flag for each setting. Only those that are given appear, so that they override a file's."""
    parser.add_argument("--config", type=Path, metavar="F.toml", help="settings, named as these flags; flags win")
    for setting in settings_of(config).values():
        about, default = setting.about, setting.default
        shown = "" if default in (None, (), dataclasses.MISSING) else f" (default: {str(default).lower()})"
        text = about.help.replace("%", "%%") + shown
        if setting.type is bool:
            parser.add_argument(
                setting.flag, action=argparse.BooleanOptionalAction, default=argparse.SUPPRESS, help=text
            )
        else:
            metavar, action = "|".join(about.choices) or about.metavar, "append" if setting.repeats else "store"
            parser.add_argument(
                setting.flag, action=action, type=setting.type, default=argparse.SUPPRESS, metavar=metavar, help=text
            )
