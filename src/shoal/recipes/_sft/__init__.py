"""Supervised fine-tuning: cross-entropy on the target tokens of `--data`, with every default that a recipe has."""

from shoal.recipes._run import Recipe, cross_entropy

SFT = Recipe("sft", cross_entropy)
