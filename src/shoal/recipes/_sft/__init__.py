"""Supervised fine-tuning: `config` has the settings, `driver` sets a run up, and `worker` is the algorithm."""
