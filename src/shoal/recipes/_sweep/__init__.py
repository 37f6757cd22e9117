"""`shoal tune`: a sweep whose trials are runs of a recipe."""

from typing import TYPE_CHECKING

from shoal._base import lazy_exports

if TYPE_CHECKING:
    from shoal.recipes._sweep.file import read_sweep
    from shoal.recipes._sweep.trial import run_of, run_sweep
else:
    __getattr__ = lazy_exports(__name__)
