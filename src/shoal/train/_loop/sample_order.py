"""Which samples make each step. It does not depend on the workers."""

import numpy as np

from shoal.train._loop.randomness import derive_seed


class SampleOrder:
    """The samples of each step: every one once an epoch, in an order fixed by the seed.

    With `drop_last`, the samples at the end of an epoch's order that fill no whole batch are left out.
    """

    def __init__(self, size: int, batch_size: int, seed: int, *, shuffle: bool, drop_last: bool = False) -> None:
        self.size, self.batch_size, self.seed, self.shuffle = size, batch_size, seed, shuffle
        self.steps_per_epoch = size // batch_size if drop_last else -(-size // batch_size)
        self._epoch, self._permutation = -1, np.arange(0)

    def samples(self, step: int) -> list[int]:
        epoch, step_in_epoch = divmod(step, self.steps_per_epoch)
        start = step_in_epoch * self.batch_size
        stop = min(start + self.batch_size, self.size)
        if not self.shuffle:
            return list(range(start, stop))
        if epoch != self._epoch:
            # RandomState's stream is frozen across NumPy versions, so a resumed run keeps its order.
            generator = np.random.RandomState(derive_seed(self.seed, "epoch", epoch))
            self._epoch, self._permutation = epoch, generator.permutation(self.size)
        return [int(sample) for sample in self._permutation[start:stop]]
