"""Which stored rows a run trains on or holds out, and how often. It follows from the rows and the settings alone."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shoal.errors import ConfigError

_MOST_ROWS = 200_000_000
_Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Selection:
    """A mix of sources, or one side of a held-out share.

    Attributes:
        sources: The name of each source, and its number of stored rows. They are stored in this order.
        weights: Each source's part of an epoch's rows. With None, an epoch has each row once.
        share: The part of the rows that is held out.
        is_held_out: Whether it selects that part, in which each row counts once.
    """

    sources: tuple[tuple[str, int], ...]
    weights: tuple[float, ...] | None = None
    share: float = 0.0
    is_held_out: bool = False

    def indices(self, keys: NDArray[np.uint64] | None) -> _Indices:
        """The stored rows, in the order of an epoch that is not shuffled. A share needs their content `keys`."""
        own = self.rows_of_sources(keys)
        if self.weights is None or self.is_held_out:
            return np.concatenate(own)
        counts = self.counts([*map(len, own)])
        rows = np.concatenate([*map(_repeated, own, counts)])
        places = np.concatenate([(np.arange(count) + 0.5) / count for count in counts])
        return rows[np.argsort(places, kind="stable")]

    def rows_of_sources(self, keys: NDArray[np.uint64] | None) -> list[_Indices]:
        """The rows of each source that are on this side."""
        ends = np.cumsum([size for _, size in self.sources])
        rows = np.arange(ends[-1])
        if self.share:
            assert keys is not None
            rows = np.flatnonzero(self._held_out(keys) == self.is_held_out)
        return np.split(rows, np.searchsorted(rows, ends[:-1]))

    def counts(self, sizes: list[int]) -> list[int]:
        """The rows that each source has in an epoch, which lasts until every source has been seen whole."""
        assert self.weights is not None
        for (name, _), size in zip(self.sources, sizes, strict=True):
            if not size:
                raise ConfigError(f"No row of --data {name} is left to train on. Leave it out, or give it more rows.")
        scale = max(size / weight for size, weight in zip(sizes, self.weights, strict=True))
        if (total := scale * math.fsum(self.weights)) > max(_MOST_ROWS, sum(sizes)):
            raise ConfigError(
                f"With these weights an epoch would have {total:,.0f} rows, and the limit is {_MOST_ROWS:,}. "
                "Give the largest source more weight, or use a part of it."
            )
        return [round(scale * weight) for weight in self.weights]

    def _held_out(self, keys: NDArray[np.uint64]) -> NDArray[np.bool_]:
        """The rows with the lowest keys. So neither their order nor the seed matters, and new rows move few others."""
        distinct, counts = np.unique(keys, return_counts=True)
        if len(distinct) < 2:
            raise ConfigError(
                f"--eval-data {self.share:g} cannot split the data, since equal rows stay together and no two of its "
                "rows differ. Give more rows, or a held-out file."
            )
        last = np.abs(np.cumsum(counts[:-1]) - self.share * len(keys)).argmin()
        held_out: NDArray[np.bool_] = keys <= distinct[last]
        return held_out


def _repeated(rows: _Indices, count: int) -> _Indices:
    """All the rows as often as they fit, and then some that are spread evenly over them."""
    times, rest = divmod(count, len(rows))
    return np.concatenate([np.tile(rows, times), rows[np.arange(rest) * len(rows) // max(rest, 1)]])
