"""Which configs a sweep tries, and which trials it stops early."""

from typing import TYPE_CHECKING

from shoal._base import lazy_exports

if TYPE_CHECKING:
    from shoal.tune._search.optuna_study import Study
    from shoal.tune._search.space import Draws, Options, Range, Space, choice, grid_search, loguniform, randint, uniform
    from shoal.tune._search.stored_space import decode, encode, plain
else:
    __getattr__ = lazy_exports(__name__)
