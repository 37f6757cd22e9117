"""Sampling episodes: the built-in sampler, the stage that runs a sampler, and how weights reach it."""

from typing import TYPE_CHECKING

from shoal._base import lazy_exports

if TYPE_CHECKING:
    from shoal.rollouts._sampling.layouts import Colocated, Policy, Separate
    from shoal.rollouts._sampling.stage import serve
else:
    __getattr__ = lazy_exports(__name__)
