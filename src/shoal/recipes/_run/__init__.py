"""What every recipe does: settings, checks, the run directory, the model and its export."""

from typing import TYPE_CHECKING

from shoal._base import lazy_exports

if TYPE_CHECKING:
    from shoal.recipes._run.config import ALIASES, DataConfig, TrainConfig, load_config
    from shoal.recipes._run.job import Job
    from shoal.recipes._run.launching import cluster_for, launch
    from shoal.recipes._run.learner import Learner, check_device
    from shoal.recipes._run.loss import Row, cross_entropy
    from shoal.recipes._run.publish import Publisher
    from shoal.recipes._run.recipe import Recipe
    from shoal.recipes._run.same_run import CODE, STOP_IDS, data_warnings, export_with
    from shoal.recipes._run.setup import Extras, Setup, data_options
else:
    __getattr__ = lazy_exports(__name__)
