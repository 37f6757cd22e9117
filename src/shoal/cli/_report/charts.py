"""Where a chart's lines, dots and ticks go. `page.html` draws them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, TypeGuard

Point = tuple[float, float]

_MOST_POINTS = 300  # in one line, which is about one for every two pixels
_LARGEST = 1e100


def is_number(value: Any) -> TypeGuard[float]:
    """Whether it is a number that can be drawn."""
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < _LARGEST


@dataclass(frozen=True)
class Series:
    name: str
    points: Sequence[Point]
    color: int | None = 0
    """None is grey, and has no entry in the legend."""
    line: bool = True
    dots: bool = False


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    ticks: list[tuple[float, str]]
    log: bool = False

    @classmethod
    def over(cls, values: Sequence[float], *, whole: bool = False, log: bool = False) -> "Axis":
        low, high = min(values), max(values)
        if log:
            powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
            ticks = [(10.0**power, f"{10.0**power:g}") for power in powers[:: len(powers) // 6 + 1]]
            return cls(10.0 ** powers[0], 10.0 ** powers[-1], ticks, log)
        if high - low <= max(abs(high) * 1e-9, 1 / _LARGEST):
            margin = 1 if whole else abs(high) / 10 if abs(high) > 1 / _LARGEST else 1
            low, high = low - max(margin, abs(low) * 1e-6), high + max(margin, abs(high) * 1e-6)
        unit = 10.0 ** math.floor(math.log10((high - low) / 5))
        step = next(unit * factor for factor in (1, 2, 5, 10) if (high - low) / (unit * factor) <= 5.001)
        step = max(step, 1) if whole else step
        marks = [count * step for count in range(math.floor(low / step), math.ceil(high / step) + 1)]
        return cls(marks[0], marks[-1], [(mark, f"{mark:,.10g}") for mark in marks])

    @classmethod
    def of_names(cls, names: Sequence[str]) -> "Axis":
        """An axis of names, with the first at 0, the next at 1, and so on."""
        room = max(56 // len(names), 2)
        cut = [name if len(name) <= room else f"…{name[1 - room :]}" for name in names]
        return cls(-0.5, len(names) - 0.5, list(enumerate(cut)))

    def fraction(self, value: float) -> float:
        value, low, high = map(math.log if self.log else float, (value, self.low, self.high))
        return (value - low) / (high - low)


@dataclass(frozen=True)
class Chart:
    title: str
    x_label: str
    series: Sequence[Series]
    x_axis: Axis
    y_axis: Axis
    marks: Sequence[tuple[float, str]] = ()
    """Vertical lines, each with its label."""
    width: int = 520
    height: int = 230

    LEFT, RIGHT, TOP, BOTTOM = 62, 20, 10, 40

    def x(self, value: float) -> float:
        return round(self.LEFT + self.x_axis.fraction(value) * (self.width - self.LEFT - self.RIGHT), 1)

    def y(self, value: float) -> float:
        bottom = self.height - self.BOTTOM
        return round(bottom - self.y_axis.fraction(value) * (bottom - self.TOP), 1)

    def path(self, series: Series) -> str:
        return " ".join(f"{self.x(x)},{self.y(y)}" for x, y in series.points)


def curves(title: str, x_label: str, series: Sequence[Series], marks: Sequence[tuple[float, str]] = ()) -> Chart:
    """A chart of values by step or by report. A long line is averaged down to fewer points."""
    series = [
        Series(one.name, list(_thinned(one.points)), one.color, one.line, one.dots or len(one.points) == 1)
        for one in series
        if one.points
    ]
    xs, ys = zip(*(point for one in series for point in one.points), strict=True)
    x_axis = Axis.over(xs, whole=True)
    marks = [mark for mark in marks if x_axis.low <= mark[0] <= x_axis.high]
    return Chart(title, x_label, series, x_axis, Axis.over(ys), marks)


def _thinned(points: Sequence[Point]) -> Iterator[Point]:
    size = -(-len(points) // _MOST_POINTS)
    for start in range(0, len(points), size):
        xs, ys = zip(*points[start : start + size], strict=True)
        yield fmean(xs), fmean(ys)
