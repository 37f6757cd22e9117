"""Sweeps: run one function with many configs, on one cluster, and compare the results."""

from shoal._base import refusing_names, stand_in_for
from shoal._runs import Checkpoint, CheckpointConfig
from shoal.train import get_checkpoint, report
from shoal.tune import search
from shoal.tune._callbacks import Callback, TrialInfo
from shoal.tune._config import (
    ConcurrencyLimiter,
    FailureConfig,
    OptunaSearch,
    RunConfig,
    TrialFunction,
    TuneConfig,
    with_parameters,
    with_resources,
)
from shoal.tune._directory import CHECKPOINT_PATH_KEY, SweepDirectory
from shoal.tune._results import ResultGrid, TrialResult
from shoal.tune._same_sweep import ResumeCheck
from shoal.tune._schedulers import ASHAScheduler, MedianStoppingRule, PopulationBasedTraining
from shoal.tune._search import (
    Computed,
    Distribution,
    Options,
    Range,
    Space,
    choice,
    grid_search,
    lograndint,
    loguniform,
    plain,
    qlograndint,
    qloguniform,
    qrandint,
    qrandn,
    quniform,
    randint,
    randn,
    sample_from,
    uniform,
)
from shoal.tune._spec import SweepSpec
from shoal.tune._trials import TuneContext, TuneReportCallback, get_context
from shoal.tune._tuner import Tuner, fit_sweep
from shoal.tune._unsupported import OTHERS, SCHEDULERS, SEARCHERS, STOPPERS
from shoal.tune.schedulers import AsyncHyperBandScheduler
from shoal.tune.stopper import (
    CombinedStopper,
    ExperimentPlateauStopper,
    MaximumIterationStopper,
    Stopper,
    TimeoutStopper,
    TrialPlateauStopper,
)

__all__ = [
    "CHECKPOINT_PATH_KEY",
    "ASHAScheduler",
    "AsyncHyperBandScheduler",
    "Callback",
    "Checkpoint",
    "CheckpointConfig",
    "CombinedStopper",
    "ConcurrencyLimiter",
    "ExperimentPlateauStopper",
    "FailureConfig",
    "MaximumIterationStopper",
    "MedianStoppingRule",
    "OptunaSearch",
    "PopulationBasedTraining",
    "ResultGrid",
    "RunConfig",
    "Stopper",
    "TimeoutStopper",
    "TrialInfo",
    "TrialPlateauStopper",
    "TrialResult",
    "TuneConfig",
    "TuneContext",
    "TuneReportCallback",
    "Tuner",
    "choice",
    "get_checkpoint",
    "get_context",
    "grid_search",
    "lograndint",
    "loguniform",
    "qlograndint",
    "qloguniform",
    "qrandint",
    "qrandn",
    "quniform",
    "randint",
    "randn",
    "report",
    "sample_from",
    "uniform",
    "with_parameters",
    "with_resources",
]

Result, Trial = TrialResult, TrialInfo  # Ray Tune's names for them
__getattr__ = refusing_names(__name__, OTHERS | SCHEDULERS | SEARCHERS | STOPPERS)
stand_in_for(__name__, "callback experiment integration logger result result_grid tune_config tuner")
stand_in_for(__name__, "integration.ray_train integration.pytorch_lightning integration.keras integration.xgboost")
