"""The settings of the optimizer and its schedule. They can be made without torch."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field

from shoal._base import check_choice, check_count, check_kind, check_positive, check_range
from shoal.errors import ConfigError


@dataclass(frozen=True)
class OptimizerConfig:
    """The optimizer, with clipping and a schedule.

    Attributes:
        lr: The peak learning rate.
        weight_decay: AdamW's weight decay. It applies to matrices only.
        betas: AdamW's decay rates for the gradient's mean and square.
        eps: What AdamW adds to its denominator.
        max_grad_norm: Clip the gradient of the step's mean loss to this norm. None does not clip.
        schedule: The decay after warm-up: "constant", "linear" or "cosine". The last two need the run's length.
        warmup_steps: The steps over which the rate rises to `lr`.
        lr_overrides: The rates of particular steps, counted from 0, in place of the schedule's.
        final_lr: The rate that the decay ends at.
        kind: "adamw", which is the only one that an engine takes; or "adamw-8bit", "adafactor" or "sgd".
    """

    lr: float = 2e-5
    _: KW_ONLY
    weight_decay: float = 0.0
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    max_grad_norm: float | None = 1.0
    schedule: str = "constant"
    warmup_steps: int = 0
    lr_overrides: Mapping[int, float] | None = field(default=None, hash=False)
    final_lr: float = 0.0
    kind: str = "adamw"

    def __post_init__(self) -> None:
        check_range("lr", self.lr)
        check_range("final_lr", self.final_lr)
        check_choice("kind", self.kind, "adamw", "adamw-8bit", "adafactor", "sgd")
        check_range("weight_decay", self.weight_decay)
        if not isinstance(self.betas, tuple | list) or len(self.betas) != 2:
            raise ConfigError(f"betas must be a pair, such as (0.9, 0.999), not {self.betas!r}.")
        for beta in self.betas:
            check_range("Each of betas", beta, below=1)
        check_positive("eps", self.eps)
        if self.max_grad_norm is not None:
            check_positive("max_grad_norm", self.max_grad_norm)
        check_choice("schedule", self.schedule, "constant", "linear", "cosine")
        check_count("warmup_steps", self.warmup_steps, 0)
        check_kind("lr_overrides", overrides := self.lr_overrides or {}, Mapping)
        for step, rate in overrides.items():
            check_count("Each step in lr_overrides", step, 0)
            check_range("Each rate in lr_overrides", rate)
