"""Supervised fine-tuning: cross-entropy on the target tokens of `--data`, with every default that a recipe has."""

from shoal.recipes._run import Recipe, cross_entropy
from shoal.recipes._sft.driver import SFTDriver

SFT = Recipe("sft", cross_entropy)
