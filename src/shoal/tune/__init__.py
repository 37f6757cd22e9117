"""Sweeps: run one function with many configs, on one cluster, and compare the results."""

from shoal._runs import Callback, Checkpoint, CheckpointConfig
from shoal.train import FailureConfig, RunConfig, get_checkpoint, report
from shoal.tune._config import ASHAScheduler, OptunaSearch, Trainable, TuneConfig, with_resources
from shoal.tune._directory import CHECKPOINT_PATH_KEY, SweepDirectory
from shoal.tune._results import ResultGrid, TrialResult
from shoal.tune._same_sweep import ResumeCheck
from shoal.tune._search import Options, Range, Space, choice, grid_search, loguniform, plain, randint, uniform
from shoal.tune._sweep import SweepSpec
from shoal.tune._trials import TuneContext, TuneReportCallback, get_context
from shoal.tune._tuner import Tuner, fit_sweep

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
