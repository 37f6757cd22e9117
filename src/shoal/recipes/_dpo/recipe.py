"""DPO's loss (Rafailov et al., 2023, equation 7), and what its driver and its workers do."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shoal import _data  # Its exports load at their first use, as do those of `_run`.
from shoal.recipes import _run
from shoal.recipes._dpo.config import DPOConfig

if TYPE_CHECKING:
    from torch import Tensor


def dpo_loss(
    logprobs: "list[Tensor]", rows: "list[_run.ScoredRow]", *, beta: float
) -> "tuple[Tensor, int, dict[str, Tensor]]":
    """Summed over pairs. Each pair's chosen row comes just before its rejected one. softplus(-x) is -log sigmoid(x)."""
    import torch  # `shoal --help` imports this module

    from shoal._base import copy_to_device

    current = torch.stack([values.sum() for values in logprobs])
    reference = copy_to_device(torch.tensor([row.reference for row in rows], dtype=current.dtype), current.device)
    rewards = beta * (current - reference)
    chosen, rejected = rewards[0::2], rewards[1::2]
    sums = {
        "reward_chosen": chosen.sum(),
        "reward_rejected": rejected.sum(),
        "reward_margin": (chosen - rejected).sum(),
        "reward_accuracy": (chosen > rejected).sum(),
    }
    return torch.nn.functional.softplus(rejected - chosen).sum(), len(chosen), sums


def train(job: _run.Job) -> None:
    learner = _run.Learner(job, dropout=False, reference=True)
    for step in learner.steps():
        learner.report(step)
    learner.export(job.rows.summary.stop_ids)


class DPOSetup(_run.Setup):
    def read(self, config: Any, files: Sequence[Path], cache: Path, on_progress: Callable[[int], None]) -> Any:
        options = _run.data_options(config, self.source)
        return _data.prepare(files, self.tokenizer, options, cache, on_progress, self.resuming, pairs=True)


DPO = _run.Recipe("dpo", dpo_loss, config=DPOConfig, rates=(1e-6, 1e-5), train=train, setup=DPOSetup)
