"""Sweeps: run one function with many configs, on one cluster, and compare the results."""

from shoal.train import Callback, Checkpoint, CheckpointConfig, FailureConfig, RunConfig, get_checkpoint, report
from shoal.tune._config import ASHAScheduler, OptunaSearch, TuneConfig, with_resources
from shoal.tune._context import TuneContext, TuneReportCallback, get_context
from shoal.tune._directory import CHECKPOINT_PATH_KEY
from shoal.tune._results import ResultGrid, TrialResult
from shoal.tune._space import choice, grid_search, loguniform, randint, uniform
from shoal.tune._tuner import Tuner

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
