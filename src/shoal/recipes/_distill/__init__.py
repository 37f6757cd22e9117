"""On-policy distillation: the student samples, and learns to give its own tokens the teacher's probabilities."""

from shoal.recipes._distill.config import DistillConfig, DistillSettings
from shoal.recipes._distill.recipe import DISTILL
