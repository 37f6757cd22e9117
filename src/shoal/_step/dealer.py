"""Deciding which worker computes each micro-batch, by how fast the workers have been. It does no I/O.

Every worker has a `Dealer`, and tells it the same figures. So all of them reach the same deal, with no messages.
"""

import statistics
from collections.abc import Collection, Mapping, Sequence

from shoal._step.micro_batches import balance

_ALIKE = 1.2  # Paces within this factor of the usual one are noise.
_WORTH_SHARE = 0.1  # of a step's computing
_PATIENCE_S = 0.5  # How much time even deals may waste before the deal goes by speed.
_PROBE_AFTER = 25  # A worker that is too slow to be dealt anything is tried again after this many of its micro-batches.
_WORTH_GIVING_UP_S = 0.1

Deal = list[list[int]]
"""For each rank, the indices of its micro-batches."""


class Dealer:
    """A *pace* is a worker's time for a piece of work, over the usual worker's. The deal is even while that is as good.

    Attributes:
        unit_s: The usual worker's seconds for a sample or a token. 0 until a step has been timed.
    """

    def __init__(self, paces: Sequence[float], unit_s: float) -> None:
        self.unit_s, self._latest, self._before = unit_s, list(paces), list(paces)
        self._idle_units = [0.0] * len(paces)
        self._wasted_s = 0.0

    @property
    def paces(self) -> list[float]:
        """The better of each worker's last two, since one slow step may be a stall that is over."""
        return list(map(min, self._latest, self._before))

    @property
    def is_by_speed(self) -> bool:
        return self._wasted_s >= _PATIENCE_S

    def observe(self, seconds: Sequence[float], costs: Sequence[float]) -> None:
        """Each rank has taken these seconds for micro-batches of this total cost."""
        rates = {rank: seconds[rank] / cost for rank, cost in enumerate(costs) if cost and seconds[rank] > 0}
        if not rates:
            return
        self.unit_s, longest = statistics.median_low(rates.values()), max(costs)
        for rank in range(len(costs)):
            self._idle_units[rank] = 0.0 if rank in rates else self._idle_units[rank] + longest
        for rank, rate in rates.items():
            pace = rate / self.unit_s
            rounded = 1.0 if 1 / _ALIKE < pace < _ALIKE else float(f"{pace:.2g}")
            self._before[rank], self._latest[rank] = self._latest[rank], rounded

    def deal(self, costs: Sequence[int], indices: Collection[int], late_s: Mapping[int, float] | None = None) -> Deal:
        """Deal these micro-batches. Some ranks may be able to begin only after `late_s` seconds."""
        late = {rank: seconds / self.unit_s for rank, seconds in (late_s or {}).items() if self.unit_s}
        paces, even_paces = self.paces, [1.0] * len(self._latest)
        even = balance(costs, even_paces, indices, late)
        by_speed = even if paces == even_paces else balance(costs, paces, indices, late)
        longest = _longest(even, costs, paces)
        if (saved := longest - _longest(by_speed, costs, paces)) <= _WORTH_SHARE * longest:
            self._wasted_s /= 2
            return even
        self._wasted_s = min(self._wasted_s + saved * self.unit_s, 4 * _PATIENCE_S)
        return self._with_probe(by_speed, costs) if self.is_by_speed else even

    def forecast(self, costs: Sequence[int]) -> Deal:
        """The likely deal of a whole step. Unlike `deal` it changes nothing, so workers need not call it alike."""
        return balance(costs, self.paces if self.is_by_speed else [1.0] * len(self._latest))

    def deal_again(self, costs: Sequence[int], indices: Collection[int], without: Collection[int] = ()) -> Deal:
        """Deal what a step still lacks, by the paces of that very step."""
        paces = [None if rank in without else pace for rank, pace in enumerate(self._latest)]
        return balance(costs, paces, indices)

    def should_give_up(
        self,
        deal: Deal,
        costs: Sequence[int],
        rank: int,
        done: int,
        *,
        waited_s: float,
        computed_s: float,
        reduce_s: float,
    ) -> bool:
        """Whether the step would end sooner if this rank left the rest of its part to a second deal.

        It has waited for `waited_s` before it could begin, and then finished `done` micro-batches in `computed_s`.
        Another all-reduce takes `reduce_s`.
        """
        finished, left = (sum(costs[index] for index in part) for part in (deal[rank][:done], deal[rank][done:]))
        usual_s = self.unit_s * min(self._latest[rank], self._before[rank])
        own_unit_s = computed_s / finished if finished else usual_s
        if len(deal) == 1 or not self.unit_s or waited_s + computed_s < finished * usual_s * 2 + _WORTH_GIVING_UP_S / 4:
            return False
        others_end_s = _longest([*deal[:rank], [], *deal[rank + 1 :]], costs, self.paces) * self.unit_s
        shared_s = max(left / (len(deal) - 1), max(costs[index] for index in deal[rank][done:])) * self.unit_s
        end_if_kept = waited_s + computed_s + left * own_unit_s
        end_if_given_up = max(waited_s + computed_s, others_end_s) + reduce_s + shared_s
        return end_if_kept - end_if_given_up > max(_WORTH_GIVING_UP_S, _WORTH_SHARE * end_if_kept)

    def _with_probe(self, deal: Deal, costs: Sequence[int]) -> Deal:
        """Only a worker that computes is timed, so one that has got nothing for long gets one micro-batch."""
        busiest = max(deal, key=len)
        for rank, pace in enumerate(self.paces):
            if busiest and not deal[rank] and self._idle_units[rank] >= _PROBE_AFTER * pace * costs[busiest[-1]]:
                deal[rank].append(busiest.pop())
        return deal


def _longest(deal: Deal, costs: Sequence[int], paces: Sequence[float]) -> float:
    return max(pace * sum(costs[index] for index in part) for part, pace in zip(deal, paces, strict=True))
