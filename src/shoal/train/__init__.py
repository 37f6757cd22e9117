"""The elastic trainer: run one function on workers that come and go."""

from typing import TYPE_CHECKING

from shoal._base.lazy import lazy_names
from shoal.errors import TrainingFailedError
from shoal.train._callback import Callback
from shoal.train._checkpoint import Checkpoint
from shoal.train._config import CheckpointConfig, FailureConfig, RunConfig, ScalingConfig
from shoal.train._context import TrainContext, get_checkpoint, get_context, report
from shoal.train._result import Result
from shoal.train._source import BatchSource, Turn
from shoal.train._trackers import TensorBoardCallback, WandbCallback
from shoal.train._trainer import DataParallelTrainer, TorchTrainer

if TYPE_CHECKING:
    from shoal.train._loop import ElasticLoop, Step
    from shoal.train._torch import get_device, prepare_data_loader, prepare_model

__all__ = [
    "BatchSource",
    "Callback",
    "Checkpoint",
    "CheckpointConfig",
    "DataParallelTrainer",
    "ElasticLoop",
    "FailureConfig",
    "Result",
    "RunConfig",
    "ScalingConfig",
    "Step",
    "TensorBoardCallback",
    "TorchTrainer",
    "TrainContext",
    "TrainingFailedError",
    "Turn",
    "WandbCallback",
    "get_checkpoint",
    "get_context",
    "get_device",
    "prepare_data_loader",
    "prepare_model",
    "report",
]

# These import torch, which takes seconds, and which a driver can do without.
_LAZY = {
    "ElasticLoop": "_loop",
    "Step": "_loop",
    "get_device": "_torch",
    "prepare_data_loader": "_torch",
    "prepare_model": "_torch",
}

if not TYPE_CHECKING:
    __getattr__ = lazy_names(__name__, _LAZY)
