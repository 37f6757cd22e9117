"""Rewards for `shoal grpo`, as plain functions. Importing them loads neither torch nor transformers.

A reward takes lists by name, with an entry for each completion. It returns a number for each, or None where it does
not apply.
"""

from shoal.rewards._built_in import exact, math, number, regex
from shoal.rewards._trl import TRLReward, from_trl

__all__ = ["exact", "from_trl", "math", "number", "regex"]
