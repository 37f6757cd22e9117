"""Seeds the random generators of an episode's process. Forks would otherwise all draw the same numbers."""

import gc
import random
import sys
from typing import Any

import xxhash


class EpisodeSeeder:
    """Made in the server, after the user's code is imported, so that it also finds the generators which that made."""

    def __init__(self) -> None:
        self._numpy = sys.modules.get("numpy.random")
        kinds = {random.Random, *((self._numpy.RandomState, self._numpy.Generator) if self._numpy else ())}
        self._generators: list[Any] = [one for one in gc.get_objects() if type(one) in kinds]

    def seed(self, seed: list[int]) -> None:
        for generator in self._generators:
            # A generator's own next number keeps it apart from the others. It repeats if the user gave it a seed.
            number = xxhash.xxh32_intdigest(repr([*seed, generator.random()]).encode())
            if hasattr(generator, "bit_generator"):
                generator.bit_generator.state = type(generator.bit_generator)(number).state
            else:
                generator.seed(number)
        random.seed(number := xxhash.xxh3_64_intdigest(repr(seed).encode()))
        if self._numpy:
            self._numpy.seed(number >> 32)
        if torch := sys.modules.get("torch"):
            torch.default_generator.manual_seed(number)
