"""Sweeps: run one function with many configs, on one cluster, and compare the results."""

from typing import TYPE_CHECKING

from shoal._base import lazy_exports
from shoal._runs import Callback, Checkpoint, CheckpointConfig
from shoal.train import FailureConfig, RunConfig, get_checkpoint, report
from shoal.tune._config import ASHAScheduler, OptunaSearch, TuneConfig, with_resources
from shoal.tune._directory import CHECKPOINT_PATH_KEY
from shoal.tune._results import ResultGrid, TrialResult
from shoal.tune._search import choice, grid_search, loguniform, randint, uniform
from shoal.tune._trials import TuneContext, TuneReportCallback, get_context
from shoal.tune._tuner import Tuner

if TYPE_CHECKING:
    from shoal.tune._config import Trainable
    from shoal.tune._directory import SweepDirectory
    from shoal.tune._same_sweep import ResumeCheck
    from shoal.tune._search import Options, Range, Space, plain  # Stored sweeps find `Range` here too.
    from shoal.tune._spec import SweepSpec
    from shoal.tune._tuner import fit_sweep
else:
    __getattr__ = lazy_exports(__name__)

__all__ = [
    "CHECKPOINT_PATH_KEY",
    "ASHAScheduler",
    "Callback",
    "Checkpoint",
    "CheckpointConfig",
    "FailureConfig",
    "OptunaSearch",
    "ResultGrid",
    "RunConfig",
    "TrialResult",
    "TuneConfig",
    "TuneContext",
    "TuneReportCallback",
    "Tuner",
    "choice",
    "get_checkpoint",
    "get_context",
    "grid_search",
    "loguniform",
    "randint",
    "report",
    "uniform",
    "with_resources",
]
