"""Direct preference optimization: training on pairs of a chosen and a rejected answer."""

from shoal.recipes._dpo.config import DPOConfig, DPOSettings, PairConfig
from shoal.recipes._dpo.recipe import DPO
