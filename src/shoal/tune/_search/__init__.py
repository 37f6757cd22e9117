"""Which configs a sweep tries, and which trials it stops early."""

from typing import TYPE_CHECKING

from shoal._base import lazy_exports

if TYPE_CHECKING:
    from shoal.tune._search.computed import (
        Changes,
        by_name,
        changes_between,
        copy_containers,
        with_changes,
        with_computed,
        without_numpy,
    )
    from shoal.tune._search.optuna_study import Study
    from shoal.tune._search.pruning import Halving, Median
    from shoal.tune._search.space import (
        Computed,
        Distribution,
        Draws,
        Options,
        Range,
        Space,
        choice,
        grid_search,
        is_domain,
        lograndint,
        loguniform,
        qlograndint,
        qloguniform,
        qrandint,
        qrandn,
        quniform,
        randint,
        randn,
        sample_from,
        uniform,
    )
    from shoal.tune._search.stored_space import decode, encode, plain
else:
    __getattr__ = lazy_exports(__name__)
