"""`shoal tune`: a sweep whose trials are runs of a recipe."""

from shoal.recipes._sweep.file import read_sweep
from shoal.recipes._sweep.launching import run_of, run_sweep
