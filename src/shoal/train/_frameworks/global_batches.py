"""A loader whose steps have the same samples under any number of workers.

A step's samples are dealt as evenly as they can be into *slots*, one for each micro-batch of each worker. The
frameworks give every slot's mean loss the same share of the gradient, so each micro-batch comes with a weight that
corrects that.
"""

import contextlib
import copy
import itertools
import math
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.data import DataLoader, IterableDataset


def can_divide(loader: object) -> bool:
    """Whether it makes batches of one size from single samples, and keeps no position of its own."""
    return isinstance(loader, DataLoader) and loader.batch_size is not None and not hasattr(loader, "state_dict")


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Within it, a sampler that draws from the global generators draws the same on every worker."""
    python, numpy = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)


class Share(NamedTuple):
    """A micro-batch's part in its step."""

    weight: float
    step_size: int  # in samples


def fewest_samples(model: torch.nn.Module) -> int:
    """How many a micro-batch should have, since BatchNorm may be unable to train on one."""
    return 2 if any(isinstance(one, _BatchNorm) for one in model.modules()) else 1


class GlobalBatches:
    """Iterates over one worker's micro-batches. Its other attributes are those of the loader that it replaces."""

    def __init__(
        self,
        loader: DataLoader[Any],
        *,
        size: int,
        rank: int,
        workers: int,
        micro_batch: int | None,
        samples: int | None,
        order: Callable[[int], Sequence[Any]],
        position: Callable[[], tuple[int, int]],
        fewest: int = 1,
    ) -> None:
        """Makes steps of `size` samples.

        Without a `micro_batch` size, a worker has one slot. `samples` is how many an epoch has, if that is known, and
        `order` gives an epoch's indices. `position` gives the epoch and the step in it from which to go on. It is only
        called as the first batch is taken, since a framework makes its iterator before it has loaded its checkpoint.
        A slot has at least `fewest` samples, unless those of a full step are smaller.
        """
        self._loader, self._order, self._position = loader, order, position
        self.size, self._rank, self._workers, self._micro_batch = size, rank, workers, micro_batch
        self._samples = samples - samples % size if samples is not None and loader.drop_last else samples
        self._fewest = fewest if size >= fewest * self.micro_batches(size) * workers else 1
        self._passes_skipped = 0
        self._start_afresh()

    def _start_afresh(self) -> None:
        loader = self._loader
        self._copy = copy.copy(loader)  # which keeps what a subclass does
        self._indices = _Replaceable()
        vars(self._copy).update(_iterator=None, in_order=True)
        if isinstance(loader.dataset, IterableDataset):  # Each worker reads the whole stream, and keeps its own part.
            batches = torch.utils.data.BatchSampler(loader.sampler, self.size, loader.drop_last)
            vars(self._copy).update(batch_size=self.size, batch_sampler=batches, collate_fn=list)
        else:
            vars(self._copy).update(batch_sampler=self._indices)
        self.shares: deque[Share] = deque()
        """One for each batch that has been taken. Whoever trains on a batch removes its share from the left."""

    def apart(self) -> "GlobalBatches":
        """A loader of this worker's whole epoch, for the user's own code. Iterating over it leaves the fit alone."""
        other = object.__new__(GlobalBatches)
        vars(other).update(vars(self), _position=lambda: (self._position()[0], 0))
        other._start_afresh()
        return other

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def micro_batches(self, samples: int) -> int:
        """How many each worker has in a step of that many samples."""
        return math.ceil(samples / (self._workers * (self._micro_batch or samples)))

    def __len__(self) -> int:
        if self._samples is None:
            raise TypeError("The dataset has no length.")
        steps, rest = divmod(self._samples, self.size)
        return steps * self.micro_batches(self.size) + (self.micro_batches(rest) if rest else 0)

    def __iter__(self) -> Iterator[Any]:
        epoch, step = self._position()
        self.shares.clear()
        self._copy.worker_init_fn = self.worker_init_fn  # Lightning sets its own on this object.
        is_stream = isinstance(self._loader.dataset, IterableDataset)
        for batch, share in (self._from_stream if is_stream else self._from_indices)(epoch, step):
            self.shares.append(share)
            yield batch

    def _from_indices(self, epoch: int, step: int) -> Iterator[tuple[Any, Share]]:
        self._tell_dataset(epoch)
        order, starts = self._order(epoch), range(step * self.size, self._samples or 0, self.size)

        def slots() -> Iterator[tuple[list[Any], Share]]:
            return (slot for start in starts for slot in self._deal(order[start : start + self.size]))

        self._indices.make = lambda: (indices for indices, _ in slots())
        return zip(self._copy, (share for _, share in slots()), strict=True)

    def _from_stream(self, epoch: int, step: int) -> Iterator[tuple[Any, Share]]:
        """For a stream of unknown length, `step` counts from the start of the fit, and so may lie in a later pass."""
        while True:
            self._tell_dataset(epoch + self._passes_skipped)
            steps = iter(self._copy)
            skipped = sum(1 for _ in itertools.islice(steps, step))
            if (first := next(steps, None)) is not None:
                break
            if not skipped or self._samples is not None:
                return
            step, self._passes_skipped = step - skipped, self._passes_skipped + 1
        for samples in itertools.chain([first], steps):
            for own, share in self._deal(samples):
                yield self._loader.collate_fn(own), share

    def _tell_dataset(self, epoch: int) -> None:
        if hasattr(self._loader.dataset, "set_epoch"):
            self._loader.dataset.set_epoch(epoch)

    def _deal(self, samples: Sequence[Any]) -> Iterator[tuple[list[Any], Share]]:
        """Where slots are of one size, each has the samples that the framework itself would give it.

        A slot that gets no sample must still take part in the step, so it repeats one at a weight of 0.
        """
        slots = self.micro_batches(len(samples)) * self._workers
        size, samples = len(samples), [*samples] * math.ceil(self._fewest / len(samples))
        filled = min(slots, len(samples) // self._fewest)
        for slot in range(self._rank, slots, self._workers):
            if slot >= filled:
                own = []
            elif self._micro_batch is None:
                own = samples[slot::filled]
            else:
                own = samples[slot * len(samples) // filled : (slot + 1) * len(samples) // filled]
            yield own or samples[: self._fewest], Share(len(own) * slots / len(samples), size)


class _Replaceable:
    """A batch sampler whose batches can be set anew, since a loader with persistent workers keeps its sampler."""

    make: Callable[[], Iterable[list[Any]]]

    def __iter__(self) -> Iterator[list[Any]]:
        return iter(self.make())
