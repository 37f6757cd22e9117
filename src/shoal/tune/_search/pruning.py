"""Rules that say which trials are too poor to go on. A higher score is better, and trials are known by number."""

import bisect
import collections
import math
import statistics


class Halving:
    """A trial passes a rung if its score is in the best `1 / factor` of those that got there before it."""

    def __init__(self, first: float, factor: float) -> None:
        self._first, self._factor = first, factor
        self._scores: dict[float, list[float]] = collections.defaultdict(list)  # by rung, ascending
        self._compared: set[tuple[int, float]] = set()

    def is_poor(self, number: int, time: float, score: float) -> bool:
        """A report is compared at the highest rung that it has reached, of those that the trial has no score at."""
        rung, chosen = self._first, None
        while rung <= time:
            chosen = chosen if (number, rung) in self._compared else rung
            rung *= self._factor
        if chosen is None:
            return False
        if math.isnan(score):
            return True
        self._compared.add((number, chosen))
        scores = self._scores[chosen]
        is_poor = bool(scores) and score < _quantile(scores, 1 - 1 / self._factor)
        bisect.insort(scores, score)
        return is_poor


class Median:
    """A trial goes on while its best score is at least the median of the others' means up to the same time."""

    def __init__(self, grace: float, required: int) -> None:
        self._grace, self._required = grace, required
        self._best: dict[int, float] = collections.defaultdict(lambda: -math.inf)
        # Of each trial's reports since the grace period: the time, and the sum of the scores so far.
        self._sums: dict[int, list[tuple[float, float]]] = collections.defaultdict(list)

    def is_poor(self, number: int, time: float, score: float) -> bool:
        self._best[number] = max(self._best[number], score)  # A NaN in second place never wins.
        if time < self._grace:
            return False
        own = self._sums[number]
        if own and time < own[-1][0]:  # The trial has gone back to a checkpoint.
            del own[bisect.bisect_left(own, time, key=lambda pair: pair[0]) :]
        own.append((time, score + (own[-1][1] if own else 0)))
        others = (sums for other, sums in self._sums.items() if other != number and sums[-1][0] >= time)
        means = [sums[count - 1][1] / count for sums in others if (count := _count_until(sums, time))]
        means = [*filter(math.isfinite, means)]
        return len(means) >= self._required and self._best[number] < statistics.median(means)


def _quantile(ascending: list[float], share: float) -> float:
    index, fraction = divmod(share * (len(ascending) - 1), 1)
    low, high = ascending[int(index)], ascending[min(int(index) + 1, len(ascending) - 1)]
    return low + fraction * (high - low)


def _count_until(sums: list[tuple[float, float]], time: float) -> int:
    return bisect.bisect_right(sums, time, key=lambda pair: pair[0])
