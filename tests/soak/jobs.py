"""What the soak runs, and what it compares with a calm run."""

from dataclasses import dataclass
from pathlib import Path

import tomli_w
import torch
from safetensors.torch import load_file

from tests.cli.conftest import tiny_folder, write_sums
from tests.grpo.conftest import VARIETY, policy_folder
from tests.support import read_lines

_COMMON = {
    "device": "cpu",
    "batch_size": 6,
    "micro_batch_tokens": 64,
    "lr": 1e-3,
    "deterministic": True,
    "checkpoint_every": 20,
    "heartbeat_timeout": 2,
    "max_failures": -1,
}
_EXACT = ("step", "epoch", "tokens", "target_tokens", "reward")


@dataclass(frozen=True)
class Job:
    command: str
    settings: dict
    steps_a_fault: float
    tolerance: float = 0
    trials: int = 1

    def prepare(self, folder, steps):
        """Returns the words of its command, but for `--out`."""
        model = folder / "model"
        if self.command == "grpo":
            policy_folder(model)
        else:
            tiny_folder(model, "llama", attention_dropout=0.1)
        settings = _COMMON | self.settings | {"steps": steps // self.trials}
        settings |= {"model": str(model), "data": str(write_sums(folder / "sums.jsonl", 100))}
        (file := folder / "settings.toml").write_text(tomli_w.dumps(settings))
        return ["tune", file, "--retry-failed"] if self.command == "tune" else [self.command, "--config", file]

    def runs(self, out):
        return sorted(Path(out).glob("trials/*/run")) if self.command == "tune" else [Path(out)]

    def compare(self, out, calm):
        """Each step's tokens and loss show which rows it had."""
        assert len(self.runs(out)) == self.trials, f"there are {len(self.runs(out))} trials"
        for run, other in zip(self.runs(out), self.runs(calm), strict=True):
            ours, theirs = (read_lines(one / "metrics.jsonl") for one in (run, other))
            unmatched = {row["step"] for row in theirs} - {row["step"] for row in ours}
            assert len(ours) == len(theirs), f"{len(ours)} lines for {len(theirs)} steps, and none for {unmatched}"
            for row, expected in zip(ours, theirs, strict=True):
                same = all(row.get(key) == expected.get(key) for key in _EXACT)
                assert same and abs(row["loss"] - expected["loss"]) <= self.tolerance, f"{row} is not {expected}"
            for path in run.glob("samples/*.jsonl"):
                assert read_lines(path) == read_lines(other / "samples" / path.name), f"{path.name} differs"
            weights = (load_file(one / "model/model.safetensors") for one in (run, other))
            torch.testing.assert_close(*weights, rtol=0, atol=self.tolerance)


_GRPO = {"reward": [VARIETY], "batch_size": 3, "group_size": 4, "max_new_tokens": 6, "checkpoint_every": 10}
JOBS = {
    "sft": Job("sft", {"workers": "1:2"}, 10),
    "grpo": Job("grpo", _GRPO | {"workers": "1:2"}, 4),
    "samplers": Job("grpo", _GRPO | {"workers": 1, "samplers": 1}, 4),
    "fsdp": Job("sft", {"engine": "fsdp:d2", "deterministic": False, "lr": 1e-4, "checkpoint_every": 10}, 5, 1e-4),
    "sweep": Job("tune", {"workers": "1:2", "lr": {"grid": [1e-3, 2e-3, 3e-3]}}, 15, trials=3),
}
