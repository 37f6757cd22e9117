"""What every recipe does: settings, checks, the run directory, the model and its export."""

from typing import TYPE_CHECKING

from shoal._base import lazy_exports

if TYPE_CHECKING:
    from shoal.recipes._run.config import ALIASES, DataConfig, TrainConfig, load_config
    from shoal.recipes._run.driver import Driver, cluster_for
    from shoal.recipes._run.job import AnyJob, Job
    from shoal.recipes._run.learner import Sharded, Weights, Whole, check_device, step_metrics
    from shoal.recipes._run.resolving import data_options, uses_gpus
    from shoal.recipes._run.resume import REWARD_CODE, STOP_IDS, data_warnings, export_with
    from shoal.recipes._run.sharding import default_workers
    from shoal.recipes._run.trainer import Entry
else:
    __getattr__ = lazy_exports(__name__)
