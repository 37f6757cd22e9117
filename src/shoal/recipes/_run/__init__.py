"""What every recipe does: settings, checks, the run directory, the model and its export."""

from typing import TYPE_CHECKING

from shoal._base import lazy_exports

if TYPE_CHECKING:
    from shoal.recipes._run.config import ALIASES, ComputeSettings, DataConfig, TrainConfig, load_config
    from shoal.recipes._run.job import Job, best_step
    from shoal.recipes._run.launching import cluster_for, evaluate_only, launch
    from shoal.recipes._run.learner import Learner, check_device
    from shoal.recipes._run.loss import Row, cross_entropy
    from shoal.recipes._run.publish import Publisher, holds_step, keep_template
    from shoal.recipes._run.recipe import Recipe
    from shoal.recipes._run.reference import ScoredRow
    from shoal.recipes._run.same_run import (
        CODE,
        STOP_IDS,
        RunIdentity,
        data_warnings,
        export_with,
        find_base,
        is_base,
        read_run,
    )
    from shoal.recipes._run.setup import Extras, Setup, data_options
else:
    __getattr__ = lazy_exports(__name__)
