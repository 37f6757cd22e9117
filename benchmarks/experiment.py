"""What an experiment declares: the sides to run, and the comparisons to draw."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path

Figures = Mapping[str, float]


@dataclass(frozen=True)
class Setup:
    shoal_python: Path
    peer_python: Path
    gsm8k: Path
    vllm: Path | None
    tiny: bool = False


@dataclass(frozen=True)
class Side:
    """One program in one setting. A side that no target depends on may run `once`, to save time."""

    name: str
    measure: Callable[[], Figures]
    once: bool = False


@dataclass(frozen=True)
class Comparison:
    """One figure across several sides.

    Attributes:
        baseline: The sides that the others are divided by. Of several, the one with the best median.
        targets: Bounds by side, on the ratio if there is a baseline and else on the figure itself.
        lower_is_better: Whether the best median is the lowest, as for a time.
    """

    title: str
    figure: str
    sides: Sequence[str]
    baseline: Sequence[str] = ()
    targets: Mapping[str, "Target"] | None = None
    lower_is_better: bool = False


@dataclass(frozen=True)
class Target:
    bound: float
    at_least: bool = False

    def met_by(self, value: float) -> bool:
        return value >= self.bound if self.at_least else value <= self.bound

    def __str__(self) -> str:
        return f"{'≥' if self.at_least else '≤'} {self.bound:.3g}"


@dataclass(frozen=True)
class Experiment:
    sides: Sequence[Side]
    comparisons: Sequence[Comparison]
    repeats: int
    around: Callable[[], AbstractContextManager[object]] = nullcontext
    """What all its runs share."""
    after: Callable[[Mapping[str, Sequence[Figures]]], None] = lambda results: None
    """Takes the figures of each side's runs."""
