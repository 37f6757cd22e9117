"""The elastic trainer: run one function on workers that come and go."""

from typing import TYPE_CHECKING

from shoal._base import lazy_exports
from shoal._runs import Callback, Checkpoint, CheckpointConfig, Result
from shoal.errors import TrainingFailedError
from shoal.train._config import FailureConfig, RunConfig, ScalingConfig
from shoal.train._driver import DataParallelTrainer, TensorBoardCallback, TorchTrainer, WandbCallback
from shoal.train._loop import BatchSource, Turn
from shoal.train._worker import TrainContext, get_checkpoint, get_context, report

if TYPE_CHECKING:
    from shoal.train._driver import PRELOAD, StageWork, Work, make_work, rescale, run_work
    from shoal.train._loop import (
        ElasticLoop,
        LoopHook,
        SampleOrder,
        Step,
        StepBoundary,
        deterministic_kernels,
        fixed_threads,
        read_model_state,
    )
    from shoal.train._messages import Amend, Samples, Warn
    from shoal.train._rules import FAILURES
    from shoal.train._worker import (
        fetch_input_folder,
        get_device,
        prepare_data_loader,
        prepare_model,
        send_to_controller,
        stage_size,
        write_folder_to_driver,
    )
else:
    __getattr__ = lazy_exports(__name__)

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
