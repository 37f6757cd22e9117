"""One GPU: the tests that need it, and then SFT and GRPO beside TRL. It needs no network, and ends within 10 minutes.

The model has the shape of Qwen3-0.6B and random weights, and its tokenizer and data are generated. Both sides keep
float32 weights, compute in bfloat16, and use fused AdamW with clipping and no activation checkpointing. Neither
downloads kernels from the Hub. Each runs once.

- SFT: 64 rows of about 512 tokens a step. All rows are equally long, so TRL pads nothing and gets flash attention. It
  runs in micro-batches of two sizes, and the better is the baseline.
- GRPO: 8 completions of 256 tokens for each of 8 prompts, with no KL penalty. A random model hardly ever stops sooner.
  Neither side uses vLLM. TRL samples with transformers' growing cache, and with its static one, which it compiles.
- Rates: from the clock at the ends of the steps, after a warm-up.
- Memory: the most that torch's allocator has reserved in the training process, in units of 10^9 bytes.
- The pause: from a SIGKILL of the only worker, just after a checkpoint, to the end of its replacement's first step.
  TRL does not restart. Its time from launch to the end of its first step is the least that a restart could take.

The tests stop when their share of the time is over, and the table says how many did not run.
"""

import contextlib
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks.experiment import Comparison, Experiment, Figures, Setup, Side
from benchmarks.journal import Journal
from benchmarks.processes import ROOT, Trial, TrialError, run_trial

TESTS, SHOAL_SFT, SHOAL_GRPO = "The tests marked `gpu`", "`shoal sft`", "`shoal grpo`"
_LIMIT_S, _LAST_TEST_S = 570, 60


@dataclass(frozen=True)
class Sizes:
    """`group` is both the prompts of a GRPO step and the completions of each."""

    model: str
    tests_s: int
    rows: int
    prompt_words: int
    answer_words: int
    group: int
    new_tokens: int
    sft_steps: int
    grpo_steps: int
    warm_up_steps: int = 2


FULL = Sizes("0.6B", 180, 64, prompt_words=120, answer_words=376, group=8, new_tokens=256, sft_steps=12, grpo_steps=5)
TINY = Sizes("tiny", 30, 8, prompt_words=4, answer_words=8, group=2, new_tokens=6, sft_steps=4, grpo_steps=3)


def refusal(setup: Setup) -> str | None:
    """Why the experiment cannot run here."""
    if not card(setup):
        return "the experiment gpu needs a GPU, and torch sees none here."
    if subprocess.run([setup.peer_python, "-c", "import trl, datasets"], capture_output=True).returncode:
        return f"{setup.peer_python} cannot import trl and datasets. Install them, or give --peer-python."
    return None


def card(setup: Setup) -> str:
    """The name of the first GPU, or nothing. Another process asks, so that this one takes none of its memory."""
    script = "import torch; print(torch.cuda.get_device_name() if torch.cuda.is_available() else '')"
    return subprocess.run([setup.shoal_python, "-c", script], stdout=subprocess.PIPE, text=True).stdout.strip()


def experiment(setup: Setup) -> Experiment:
    sizes = TINY if setup.tiny else FULL
    runner = _Runner(setup, sizes)
    trl_sft = {f"TRL, {rows} rows at a time": rows for rows in (sizes.rows // 4, sizes.rows // 2)}
    trl_grpo = {"TRL, a growing cache": [], "TRL, a static cache": ["--cache=static"]}
    sides = [
        Side(TESTS, runner.tests),
        Side(SHOAL_SFT, runner.shoal_sft),
        *(Side(name, partial(runner.trl_sft, rows)) for name, rows in trl_sft.items()),
        Side(SHOAL_GRPO, runner.shoal_grpo),
        *(Side(name, partial(runner.trl_grpo, flags)) for name, flags in trl_grpo.items()),
    ]
    sft, grpo = [SHOAL_SFT, *trl_sft], [SHOAL_GRPO, *trl_grpo]
    comparisons = [
        Comparison("Tests passed", "passed", [TESTS]),
        Comparison("Tests skipped", "skipped", [TESTS]),
        Comparison("Tests left out for lack of time", "left", [TESTS]),
        Comparison("SFT tokens/s", "rate", sft, list(trl_sft)),
        Comparison("SFT peak GPU memory (GB)", "memory", sft),
        Comparison("Pause after a kill (s)", "pause", [SHOAL_SFT]),
        Comparison("Launch to the first step's end (s)", "launch", sft),
        Comparison("GRPO steps/min", "rate", grpo, list(trl_grpo)),
        Comparison("GRPO peak GPU memory (GB)", "memory", grpo),
    ]
    return Experiment(sides, comparisons, repeats=1, around=runner.with_inputs)


class _Runner:
    """Runs the sides on the same inputs. Those of one round share its limit of time."""

    def __init__(self, setup: Setup, sizes: Sizes) -> None:
        self._setup, self._sizes = setup, sizes
        self._inputs, self._tokens_in_row = Path(), 0
        self._deadline, self._have_run = 0.0, list[object]()

    @contextlib.contextmanager
    def with_inputs(self) -> Iterator[None]:
        sizes, self._deadline = self._sizes, time.monotonic() + _LIMIT_S
        shape = [sizes.model, sizes.rows * sizes.sft_steps, sizes.prompt_words, sizes.answer_words]
        with tempfile.TemporaryDirectory(prefix="bench") as folder:
            with self._run(self._setup.shoal_python, "gpu_inputs", folder, *shape) as trial:
                self._inputs, self._tokens_in_row = Path(folder), _figures(trial)["tokens_in_row"]
            yield

    def tests(self) -> Figures:
        seconds = self._sizes.tests_s
        with self._run(self._setup.shoal_python, "gpu_tests", seconds, limit_s=seconds + _LAST_TEST_S) as trial:
            return _figures(trial)

    def shoal_sft(self) -> Figures:
        with self._run(self._setup.shoal_python, "gpu_shoal", "sft", *self._sft_flags()) as trial:
            journal = Journal(trial.directory)
            kill = journal.kills()[0]
            resumed = next(entry.time for entry in journal.steps() if entry.pid != kill.pid)
            return {**self._sft_figures(trial), "pause": resumed - kill.time}

    def trl_sft(self, rows: int) -> Figures:
        flags = [*self._sft_flags(), f"--micro-batch-size={rows}"]
        with self._run(self._setup.peer_python, "trl_sft", *flags) as trial:
            return self._sft_figures(trial)

    def shoal_grpo(self) -> Figures:
        with self._run(self._setup.shoal_python, "gpu_shoal", "grpo", *self._grpo_flags()) as trial:
            return self._measured(trial, self._sizes.grpo_steps, 60)

    def trl_grpo(self, flags: list[str]) -> Figures:
        flags = [*self._grpo_flags(), f"--micro-batch-size={self._sizes.group**2 // 2}", *flags]
        with self._run(self._setup.peer_python, "trl_grpo", *flags) as trial:
            return self._measured(trial, self._sizes.grpo_steps, 60)

    def _sft_flags(self) -> list[str]:
        return self._flags(self._sizes.sft_steps, self._sizes.rows)

    def _grpo_flags(self) -> list[str]:
        sizes = self._sizes
        own = [f"--group-size={sizes.group}", f"--max-new-tokens={sizes.new_tokens}"]
        return [*self._flags(sizes.grpo_steps, sizes.group), *own]

    def _flags(self, steps: int, batch_size: int) -> list[str]:
        inputs = [f"--model={self._inputs / 'model'}", f"--data={self._inputs / 'rows.jsonl'}"]
        return [*inputs, f"--steps={steps}", f"--batch-size={batch_size}"]

    def _sft_figures(self, trial: Trial) -> Figures:
        return self._measured(trial, self._sizes.sft_steps, self._sizes.rows * self._tokens_in_row)

    def _measured(self, trial: Trial, steps: int, per_step: float) -> Figures:
        journal, warm_up = Journal(trial.directory), self._sizes.warm_up_steps
        seconds = journal.first_done(steps - 1) - journal.first_done(warm_up - 1)
        return {
            "rate": per_step * (steps - warm_up) / seconds,
            "memory": journal.gpu_bytes() / 1e9,
            "launch": journal.first_done(0) - trial.started,
        }

    def _run(
        self, python: Path, side: str, *arguments: object, limit_s: float = _LIMIT_S
    ) -> contextlib.AbstractContextManager[Trial]:
        if (side, arguments) in self._have_run:  # --repeats has begun another round
            self._deadline, self._have_run = time.monotonic() + _LIMIT_S, []
        self._have_run.append((side, arguments))
        if (left_s := self._deadline - time.monotonic()) <= 0:
            raise TrialError("the experiment's time was over before it could start")
        environment = {
            "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0],
            # A machine with no network may have its packages in a folder of their own.
            "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "src"), *_python_path()]),
        }
        command = [python, "-m", f"benchmarks.sides.{side}", *arguments]
        return run_trial(command, environment, timeout_s=min(left_s, limit_s))


def _python_path() -> list[str]:
    return [str(Path(one).resolve()) for one in os.environ.get("PYTHONPATH", "").split(os.pathsep) if one]


def _figures(trial: Trial) -> dict[str, int]:
    return json.loads((trial.directory / "figures.json").read_text())
