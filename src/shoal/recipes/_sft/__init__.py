"""Supervised fine-tuning: `config` has the settings, `driver` sets a run up, and `worker` is the algorithm."""

from typing import TYPE_CHECKING

from shoal._base import lazy_exports

if TYPE_CHECKING:
    from shoal.recipes._sft.driver import SFTDriver
else:
    __getattr__ = lazy_exports(__name__)
